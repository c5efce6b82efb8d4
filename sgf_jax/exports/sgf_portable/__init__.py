"""SFFNet and SGFNet outside JAX. Each export holds a copy of this package, which imports nothing from sgf-jax.

Preprocessing and postprocessing accept NumPy or PyTorch arrays, and import neither library. The networks are PyTorch
modules with the file and class names of their Flax counterparts in `sgf_jax.models`. Their attribute names are the
keys of weights.safetensors, so renaming an attribute makes stored weights unreadable.
"""
