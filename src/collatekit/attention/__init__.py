"""The inputs that keep packed examples apart in a model."""
