"""Which examples share a row or a batch."""
