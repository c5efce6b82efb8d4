"""Operator implementations that are tuned for XLA's CPU backend.

Each computes the same values and gradients as its definition in `sgf_jax.ops`, which is its only caller.
"""
