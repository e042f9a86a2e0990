"""Training objectives: arrays and a random source in, arrays out. A batch's tokens lie end to end."""
