"""The softmax over the few bins of a discrete distribution, as the distribution focal loss (DFL) uses for box sides."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgf_jax.ops.backend import get_implementation
from sgf_jax.ops.cpu import bins as cpu

SideValues = Float[Array, "*n sides"]


def compute_softmax_moments(logits: Float[Array, "*n sides bins"]) -> tuple[SideValues, SideValues]:
    """Returns the expected bin index under `softmax(logits)`, and `logsumexp(logits)`."""
    implementation = get_implementation(
        "softmax_moments", reference=_reference_softmax_moments, cpu=cpu.compute_softmax_moments
    )
    return implementation(logits)


def _reference_softmax_moments(logits: Float[Array, "*n sides bins"]) -> tuple[SideValues, SideValues]:
    bin_count = logits.shape[-1]
    expected_bins = (jax.nn.softmax(logits) * jnp.arange(bin_count)).sum(axis=-1)
    return expected_bins, jax.nn.logsumexp(logits, axis=-1)
