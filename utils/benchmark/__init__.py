"""`make benchmark`: collatekit against the real transformers, in turn, on one thread."""
