"""Orthogonalizes kernel updates with the Newton-Schulz iteration, as in Muon (Jordan et al., 2024).

A kernel's update, viewed as a matrix U S V^T of fan-in by output channels, is replaced by approximately U V^T. All its
singular directions then get steps of a similar length.
"""

import collections
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sgf_jax.ops.backend import insert_fusion_barrier
from sgf_jax.runs.trees import Shape

_UPDATE_RMS = 0.2  # about that of Adam's update, so that one learning rate serves all parameters
# Jordan's iteration count and polynomial, with which the singular values end between 0.68 and 1.21.
_ITERATION_COUNT = 5
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NORM_EPSILON = 1e-7
_MIN_ELONGATED_ASPECT_RATIO = 2  # from this ratio, iterating on the Gram matrix alone takes fewer operations


def orthogonalize_kernels(vector: Float[Array, " n"], shapes: Sequence[Shape]) -> Float[Array, " n"]:
    """Returns `vector` with each kernel's update orthogonalized. Depthwise kernels mix no channels, and are unchanged.

    Args:
        vector: The concatenated updates of the kernels.
        shapes: The shapes of the kernels, whose last two axes are the input and the output channels.
    """
    split_offsets = np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int)
    segments = jnp.split(vector, split_offsets)
    # One batched product per matrix shape compiles and runs faster than one product per kernel.
    indices_by_matrix_shape = collections.defaultdict[Shape, list[int]](list)
    for index, shape in enumerate(shapes):
        is_depthwise = shape[-2] == 1
        if not is_depthwise:
            fan_in = math.prod(shape[:-1])
            indices_by_matrix_shape[fan_in, shape[-1]].append(index)
    for matrix_shape, indices in indices_by_matrix_shape.items():
        matrices = jnp.stack([segments[index] for index in indices]).reshape(-1, *matrix_shape)
        # A semi-orthogonal matrix has a root mean square of 1 / sqrt(max(rows, columns)).
        scale_factor = _UPDATE_RMS * math.sqrt(max(matrix_shape))
        for index, matrix in zip(indices, _apply_newton_schulz(matrices) * scale_factor, strict=True):
            segments[index] = matrix.ravel()
    return lax.optimization_barrier(jnp.concatenate(segments))


def _apply_newton_schulz(matrices: Float[Array, "n rows columns"]) -> Float[Array, "n rows columns"]:
    """Scales each matrix to a Frobenius norm of 1, and then iterates X <- X p(X^T X) for a quadratic polynomial p.

    A wide matrix uses the equivalent X <- p(X X^T) X, whose Gram matrix is smaller.
    """
    _, row_count, column_count = matrices.shape
    norms = jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True)
    matrices = insert_fusion_barrier(matrices / (norms + _NORM_EPSILON))
    is_tall = row_count >= column_count
    gram_size = min(row_count, column_count)
    identity = np.eye(gram_size, dtype=np.float32)

    def compute_gram(x: Array) -> Array:
        subscripts = "nri,nrj->nij" if is_tall else "nic,njc->nij"
        return jnp.einsum(subscripts, x, x, precision="highest")

    def evaluate_polynomial(gram: Array) -> Array:
        constant, linear, quadratic = _COEFFICIENTS
        return constant * identity + linear * gram + quadratic * _multiply_matrices(gram, gram)

    def apply_factor(x: Array, factor: Array) -> Array:
        return _multiply_matrices(x, factor) if is_tall else _multiply_matrices(factor, x)

    def update_matrices(_iteration: int, x: Array) -> Array:
        return apply_factor(x, evaluate_polynomial(compute_gram(x)))

    def update_gram_and_product(_iteration: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        gram, product = carry
        factor = evaluate_polynomial(gram)
        next_gram = _multiply_matrices(_multiply_matrices(factor, gram), factor)
        return next_gram, _multiply_matrices(product, factor)

    if max(row_count, column_count) < _MIN_ELONGATED_ASPECT_RATIO * gram_size:
        return lax.fori_loop(0, _ITERATION_COUNT, update_matrices, matrices)

    # Every factor is a polynomial of the initial Gram matrix, so an elongated matrix is multiplied only once, by the
    # product of all factors.
    initial_gram = compute_gram(matrices)
    initial_product = jnp.broadcast_to(identity, initial_gram.shape)
    _, product = lax.fori_loop(0, _ITERATION_COUNT, update_gram_and_product, (initial_gram, initial_product))
    return apply_factor(matrices, product)


def _multiply_matrices(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision="highest")
