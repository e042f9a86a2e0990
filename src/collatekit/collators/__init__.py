"""`Collator`, and one file for each collator of our own."""
