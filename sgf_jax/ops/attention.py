"""Scaled dot-product attention."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgf_jax.ops.backend import get_implementation
from sgf_jax.ops.cpu import attention as cpu


def dot_product_attention(
    query: Float[Array, "b n heads d"], key: Float[Array, "b n heads d"], value: Float[Array, "b n heads v"]
) -> Float[Array, "b n heads v"]:
    """Returns `softmax(query @ key.T / sqrt(d)) @ value` for each head. The logits and the softmax are float32."""
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32) * key.shape[-1] ** -0.5
    if value.dtype != jnp.float32:  # the tuned implementation is for float32 only
        return _reference_attend_to_values(logits, value)
    implementation = get_implementation("attention", reference=_reference_attend_to_values, cpu=cpu.attend_to_values)
    return implementation(logits, value)


def _reference_attend_to_values(
    logits: Float[Array, "b heads n n"], value: Float[Array, "b n heads v"]
) -> Float[Array, "b n heads v"]:
    weights = jax.nn.softmax(logits).astype(value.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)
