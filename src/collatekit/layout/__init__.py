"""Where each token goes in a batch, and what it may see: padded, packed, shared or grouped, and the way back."""
