"""Training: the automatic config, the schedule, the optimizer, the compiled step and the loop."""
