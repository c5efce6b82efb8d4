"""Attention whose softmax is normalized after the product with the values."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sgf_jax.ops.backend import insert_fusion_barrier


def attend_to_values(
    logits: Float[Array, "b heads n n"], value: Float[Array, "b n heads v"]
) -> Float[Array, "b n heads v"]:
    """Returns `softmax(logits) @ value` in float32.

    XLA's own fusion of a softmax is slow, and dividing the n x v outputs costs less than dividing the n x n weights.
    """
    # If the logits' scaling were fused into the subtraction, a fused multiply-add would round differently from the
    # maximum, and exp could overflow.
    logits = insert_fusion_barrier(logits)
    max_logits = lax.stop_gradient(insert_fusion_barrier(logits.max(axis=-1, keepdims=True)))
    weights = insert_fusion_barrier(jnp.exp(logits - max_logits))
    weighted_sums = insert_fusion_barrier(jnp.einsum("bhqk,bkhd->bqhd", weights, value))
    normalizers = insert_fusion_barrier(weights.sum(axis=-1))
    return weighted_sums / normalizers.swapaxes(1, 2)[..., None]
