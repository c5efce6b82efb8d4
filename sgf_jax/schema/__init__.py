"""The config: the types, ranges and descriptions of its fields, and how it is loaded. None of it imports JAX."""
