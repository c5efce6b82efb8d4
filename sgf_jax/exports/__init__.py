"""Exports to PyTorch, ONNX and the SFFNet authors' state dict.

`sgf_portable` and example.py are copied into exports, so they import nothing from sgf-jax.
"""
