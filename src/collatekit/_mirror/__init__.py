"""What imitates transformers below its public names. Its quirks are its specification, and stay out of the core."""
