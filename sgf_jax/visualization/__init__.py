"""Draws boxes, grids of samples and heat maps. It needs no JAX."""
