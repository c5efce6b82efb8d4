"""File formats for detections. Each module has both the writer and the reader of its format. None imports JAX."""
