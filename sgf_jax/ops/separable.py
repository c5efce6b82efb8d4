"""Separable linear maps of a feature map: one constant matrix for the rows and one for the columns, in float32."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sgf_jax.ops.array_types import FeatureMap

# Takes the interpolation matrix of one axis, and returns that axis's matrix for each term of a sum.
TermBuilder = Callable[[np.ndarray], list[np.ndarray]]


def transform_rows(matrix: Float[np.ndarray, "h_out h"], x: FeatureMap) -> Float[Array, "b h_out w c"]:
    """Returns the product of `matrix` with the height axis of `x`."""

    @jax.custom_vjp
    def transform(x: FeatureMap) -> FeatureMap:
        return _multiply_rows(matrix, x)

    def transform_forward(x: FeatureMap) -> tuple[FeatureMap, None]:
        return _multiply_rows(matrix, x), None

    def transform_backward(_residuals: None, gradient: FeatureMap) -> tuple[FeatureMap]:
        # XLA multiplies faster by a constant that is already transposed.
        return (_multiply_rows(matrix.T, gradient),)

    transform.defvjp(transform_forward, transform_backward)
    return transform(x.astype(jnp.float32))


def _multiply_rows(matrix: Float[np.ndarray, "h_out h"], x: FeatureMap) -> Float[Array, "b h_out w c"]:
    batch_size, height, width, channel_count = x.shape
    # With a matrix per image, the product needs no transposition of x.
    batched_matrix = jnp.broadcast_to(matrix.astype(np.float32), (batch_size, *matrix.shape))
    product = jnp.einsum("brh,bhn->brn", batched_matrix, x.reshape(batch_size, height, -1), precision="highest")
    return product.reshape(batch_size, -1, width, channel_count)


def transform_columns(matrix: Float[np.ndarray, "w_out w"], x: FeatureMap) -> Float[Array, "b h w_out c"]:
    """Returns the product of `matrix` with the width axis of `x`."""
    return jnp.einsum("sw,bhwc->bhsc", matrix.astype(np.float32), x, precision="highest")


def build_bilinear_weights(
    coordinates: Float[np.ndarray, " outputs"], input_length: int
) -> Float[np.ndarray, "outputs input_length"]:
    """Returns the matrix that interpolates one axis linearly at `coordinates`, which are fractional pixel indices."""
    return np.maximum(0, 1 - np.abs(coordinates[:, None] - np.arange(input_length)))


def upsample_and_filter(
    maps: Sequence[Float[Array, "b _rows _columns q"]],
    height: int,
    width: int,
    *,
    build_row_terms: TermBuilder,
    build_column_terms: TermBuilder,
) -> list[FeatureMap]:
    """Upsamples `maps` bilinearly with aligned corners, applies a linear filter, and concatenates their channels.

    The filter is a sum of separable terms, and is applied to the interpolation matrices, so it adds no pass over the
    output. Each map becomes the sum of `row_matrix @ map @ column_matrix.T` over the terms.

    Args:
        maps: Small feature maps with equal channel counts.
        height: The upsampled height.
        width: The upsampled width.
        build_row_terms: Returns each term's row matrix, which may be complex.
        build_column_terms: Returns each term's column matrix, which is real.

    Returns:
        One float32 feature map, or the real and the imaginary part if the row matrices are complex.
    """
    widened_maps = []
    row_matrices = []
    for map_index, small_map in enumerate(maps):
        batch_size, row_count, column_count, channel_count = small_map.shape
        row_terms = build_row_terms(_build_upsampling_matrix(row_count, height))
        column_terms = build_column_terms(_build_upsampling_matrix(column_count, width))
        # The terms are interleaved along the rows, so the product with the row matrix also sums over them.
        widened_map = transform_columns(np.concatenate(column_terms), small_map)
        widened_map = widened_map.reshape(batch_size, -1, len(column_terms[0]), channel_count)
        row_matrices.append(np.stack(row_terms, axis=-1).reshape(height, -1))
        # Each map is zero in the channels of the others, so one product writes the concatenated full-size output.
        channel_padding = (map_index * channel_count, (len(maps) - 1 - map_index) * channel_count)
        widened_maps.append(jnp.pad(widened_map, ((0, 0), (0, 0), (0, 0), channel_padding)))
    stacked_maps = jnp.concatenate(widened_maps, axis=1)
    row_matrix = np.hstack(row_matrices)
    if np.iscomplexobj(row_matrix):
        return [transform_rows(row_matrix.real, stacked_maps), transform_rows(row_matrix.imag, stacked_maps)]
    return [transform_rows(row_matrix, stacked_maps)]


def _build_upsampling_matrix(input_length: int, output_length: int) -> Float[np.ndarray, "output_length input_length"]:
    """Returns the matrix that interpolates one axis with aligned corners."""
    return build_bilinear_weights(np.linspace(0, input_length - 1, output_length), input_length)
