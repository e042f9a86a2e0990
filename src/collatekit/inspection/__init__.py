"""Looking at batches before a model is trained on them."""
