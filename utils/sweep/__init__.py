"""`make sweep`: packing on every causal and masked architecture of the installed transformers."""
