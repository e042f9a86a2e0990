"""The mirror of `transformers.data`, of which the collators are all that collatekit has."""
