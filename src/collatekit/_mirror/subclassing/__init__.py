"""What lets subclasses of upstream's classes work: their overrides, and the options that we add."""
