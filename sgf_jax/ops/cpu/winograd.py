"""3 x 3 convolution by Winograd's minimal filtering algorithm F(4 x 4, 3 x 3).

Each 4 x 4 output tile depends on a 6 x 6 input tile. The input tile and the kernel are transformed to 6 x 6 values by
polynomial evaluation and interpolation at six points per axis. At each of the 36 points, the sum over input channels is
one matrix product, and a last transform gives the output tile. That takes 36 multiplications in place of 144.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sgf_jax.ops.array_types import CONV_DIMENSION_NUMBERS, FeatureMap, OutputFeatureMap
from sgf_jax.ops.backend import insert_fusion_barrier
from sgf_jax.ops.collectives import mark_device_varying

_Kernel3x3 = Float[Array, "3 3 c c_out"]

_KERNEL_SIZE = 3
_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = _OUTPUT_TILE_SIZE + _KERNEL_SIZE - 1  # also the number of points per axis
# The sixth point is infinity. These points cause less rounding error than integers do.
_FINITE_POINTS = np.array([0, 2 / 3, -2 / 3, 1.5, -1.5])

# Measured limits, beyond which the transforms cost more than the saved multiplications.
_MAX_CACHED_ELEMENTS = 1 << 19
_MIN_LARGE_BATCH_SIZE = 8
_MIN_CHANNELS_IF_CACHED = 32
_MIN_CHANNELS_IN_SMALL_BATCH = 64
_MIN_CHANNELS_IN_LARGE_BATCH = 128
_MIN_PIXELS_PER_CHANNEL = 4


def _build_evaluation_matrix(coefficient_count: int) -> Float[np.ndarray, "6 coefficients"]:
    """Returns the Vandermonde matrix of the six points. A polynomial's value at infinity is its last coefficient."""
    finite_rows = np.vander(_FINITE_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


_KERNEL_TRANSFORM = _build_evaluation_matrix(_KERNEL_SIZE)
_OUTPUT_TRANSFORM = _build_evaluation_matrix(_OUTPUT_TILE_SIZE)
_INPUT_TRANSFORM = np.linalg.inv(_build_evaluation_matrix(_INPUT_TILE_SIZE)).T


def dense_conv2d(x: FeatureMap, kernel: _Kernel3x3, stride: int) -> OutputFeatureMap:
    """Returns the convolution of `x` with an ungrouped 3 x 3 `kernel`, by Winograd's algorithm where that is faster.

    `stride` must be 1.
    """
    assert stride == 1
    if x.dtype == jnp.float32 and _is_winograd_faster(x, kernel):
        return _winograd_conv2d(x, mark_device_varying(kernel))
    return lax.conv_general_dilated(
        x, kernel, window_strides=(1, 1), padding=[(1, 1), (1, 1)], dimension_numbers=CONV_DIMENSION_NUMBERS
    )


def _is_winograd_faster(x: FeatureMap, kernel: _Kernel3x3) -> bool:
    """The input's transform is amortized over channels, unless it fits in the cache, and the kernel's over pixels."""
    if x.size <= _MAX_CACHED_ELEMENTS:
        min_channel_count = _MIN_CHANNELS_IF_CACHED
    elif len(x) < _MIN_LARGE_BATCH_SIZE:
        min_channel_count = _MIN_CHANNELS_IN_SMALL_BATCH
    else:
        min_channel_count = _MIN_CHANNELS_IN_LARGE_BATCH
    channel_counts = kernel.shape[2:]
    pixel_count = x.size // x.shape[-1]
    return min(channel_counts) >= min_channel_count and pixel_count >= _MIN_PIXELS_PER_CHANNEL * max(channel_counts)


@jax.custom_vjp
def _winograd_conv2d(x: FeatureMap, kernel: _Kernel3x3) -> OutputFeatureMap:
    batch_size, height, width, _ = x.shape
    tile_row_count = math.ceil(height / _OUTPUT_TILE_SIZE)
    tile_column_count = math.ceil(width / _OUTPUT_TILE_SIZE)
    transformed_kernel = _transform_kernel(kernel)
    transformed_input = _transform_tiles(_INPUT_TRANSFORM, x)
    products = insert_fusion_barrier(transformed_input @ transformed_kernel.reshape(-1, *kernel.shape[2:]))
    products = products.reshape(_INPUT_TILE_SIZE, _INPUT_TILE_SIZE, batch_size, tile_row_count, tile_column_count, -1)
    # Each new axis is inserted after the index of its tile, so that a reshape assembles the tiles into a map.
    tiles = _combine_linearly(_OUTPUT_TRANSFORM.T, jnp.unstack(products, axis=1), axis=4)
    tiles = _combine_linearly(_OUTPUT_TRANSFORM.T, list(tiles), axis=2)
    padded_output = tiles.reshape(batch_size, _OUTPUT_TILE_SIZE * tile_row_count, -1, tiles.shape[-1])
    return padded_output[:, :height, :width]


def _winograd_conv2d_forward(
    x: FeatureMap, kernel: _Kernel3x3
) -> tuple[OutputFeatureMap, tuple[FeatureMap, _Kernel3x3]]:
    return _winograd_conv2d(x, kernel), (x, kernel)


def _winograd_conv2d_backward(
    residuals: tuple[FeatureMap, _Kernel3x3], gradient: OutputFeatureMap
) -> tuple[FeatureMap, _Kernel3x3]:
    x, kernel = residuals
    # Without the barrier, XLA would keep the forward pass's transformed input, which is 2.25 times as large as x.
    x, gradient = insert_fusion_barrier((x, gradient))
    transformed_input = _transform_tiles(_INPUT_TRANSFORM, x)
    transformed_gradient = _transform_tiles(_OUTPUT_TRANSFORM, gradient)
    products = insert_fusion_barrier(jnp.einsum("pnc,pno->pco", transformed_input, transformed_gradient))
    products = products.reshape(_INPUT_TILE_SIZE, _INPUT_TILE_SIZE, *kernel.shape[2:])
    kernel_gradient_rows = _combine_linearly(_KERNEL_TRANSFORM.T, list(products), axis=0)
    flipped_kernel = insert_fusion_barrier(kernel[::-1, ::-1].swapaxes(2, 3))
    input_gradient = _winograd_conv2d(gradient, flipped_kernel)
    kernel_gradient = _combine_linearly(_KERNEL_TRANSFORM.T, jnp.unstack(kernel_gradient_rows, axis=1), axis=1)
    return input_gradient, kernel_gradient


_winograd_conv2d.defvjp(_winograd_conv2d_forward, _winograd_conv2d_backward)


def _transform_kernel(kernel: _Kernel3x3) -> Float[Array, "6 6 c c_out"]:
    transformed_rows = _combine_linearly(_KERNEL_TRANSFORM, list(kernel), axis=0)
    return _combine_linearly(_KERNEL_TRANSFORM, jnp.unstack(transformed_rows, axis=1), axis=1)


def _transform_tiles(matrix: Float[np.ndarray, "6 tile_size"], x: FeatureMap) -> Float[Array, "36 tiles c"]:
    """Returns `matrix @ tile @ matrix.T` for the tiles of `x`, which are four pixels apart. Tiles of size 6 overlap."""
    tile_size = matrix.shape[1]
    margin = (tile_size - _OUTPUT_TILE_SIZE) // 2
    _, height, width, channel_count = x.shape
    last_top = (height - 1) // _OUTPUT_TILE_SIZE * _OUTPUT_TILE_SIZE
    last_left = (width - 1) // _OUTPUT_TILE_SIZE * _OUTPUT_TILE_SIZE
    row_padding = (margin, margin + last_top + _OUTPUT_TILE_SIZE - height)
    column_padding = (margin, margin + last_left + _OUTPUT_TILE_SIZE - width)
    padded = insert_fusion_barrier(jnp.pad(x, ((0, 0), row_padding, column_padding, (0, 0))))
    tile_rows = [padded[:, row : row + last_top + 1 : _OUTPUT_TILE_SIZE] for row in range(tile_size)]
    transformed_rows = _combine_linearly(matrix, tile_rows, axis=0)
    tile_columns = [
        transformed_rows[:, :, :, column : column + last_left + 1 : _OUTPUT_TILE_SIZE] for column in range(tile_size)
    ]
    return _combine_linearly(matrix, tile_columns, axis=1).reshape(_INPUT_TILE_SIZE**2, -1, channel_count)


def _combine_linearly(matrix: Float[np.ndarray, "outputs inputs"], inputs: Sequence[Array], *, axis: int) -> Array:
    """Returns `matrix @ inputs`, with the outputs stacked along a new `axis`. XLA fuses it into one loop."""
    trailing_shape = (1,) * (inputs[0].ndim - axis)
    columns = matrix.T.astype(inputs[0].dtype).reshape(len(inputs), -1, *trailing_shape)
    terms = [column * jnp.expand_dims(array, axis) for column, array in zip(columns, inputs, strict=True)]
    return insert_fusion_barrier(functools.reduce(operator.add, terms))
