"""The moments of a softmax over a few bins, with the sums as one matrix product."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sgf_jax.ops.backend import insert_fusion_barrier


def compute_softmax_moments(
    logits: Float[Array, "*n sides bins"],
) -> tuple[Float[Array, "*n sides"], Float[Array, "*n sides"]]:
    """Returns the expected bin index under `softmax(logits)`, and `logsumexp(logits)`.

    Reductions along so short an axis are slow. One matrix product gives both the normalizer and the first moment.
    """
    side_count, bin_count = logits.shape[-2:]
    max_logits = lax.stop_gradient(insert_fusion_barrier(insert_fusion_barrier(logits).max(axis=-1)))
    shifted_logits = insert_fusion_barrier(logits - max_logits[..., None])
    weights = insert_fusion_barrier(jnp.exp(shifted_logits.reshape(-1, side_count * bin_count)))
    sums = insert_fusion_barrier(jnp.matmul(weights, _build_moment_matrix(side_count, bin_count), precision="highest"))
    normalizers, first_moments = (half.reshape(max_logits.shape) for half in jnp.split(sums, 2, axis=1))
    return first_moments / normalizers, jnp.log(normalizers) + max_logits


def _build_moment_matrix(side_count: int, bin_count: int) -> Float[np.ndarray, "sides*bins 2*sides"]:
    """Returns a matrix whose left half sums each side's bins, and whose right half also weights them by their index."""
    identity = np.eye(side_count)
    sum_block = np.kron(identity, np.ones((bin_count, 1)))
    first_moment_block = np.kron(identity, np.arange(bin_count)[:, None])
    return np.hstack([sum_block, first_moment_block]).astype(np.float32)
