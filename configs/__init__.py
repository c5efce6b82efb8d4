"""The shipped ml_collections configs."""
