"""Masking as upstream does it, with its order of random draws."""
