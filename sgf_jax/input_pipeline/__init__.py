"""The input pipeline: resizing, augmentation, training targets, and batching with Grain."""
