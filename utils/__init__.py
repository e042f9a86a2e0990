"""Tools for contributors and maintainers. None of this is installed."""
