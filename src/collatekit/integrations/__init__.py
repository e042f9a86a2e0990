"""Glue for other libraries. Nothing here imports them."""
