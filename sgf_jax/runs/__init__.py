"""The run directory, its checkpoints and their migration, and the loading of trained models."""
