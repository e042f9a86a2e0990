"""All that knows `Trainer`, trl or accelerate. They are imported only once a user hands us a trainer."""
