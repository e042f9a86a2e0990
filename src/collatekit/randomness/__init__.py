"""Where random numbers come from: a generator's stream, or a function of seed, epoch and example."""
