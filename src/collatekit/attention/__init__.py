"""What keeps packed examples apart in a model, and the trial that finds it."""
