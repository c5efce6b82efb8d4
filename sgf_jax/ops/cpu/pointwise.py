"""1 x 1 convolution as a matrix product, with the kernel's gradient summed over chunks of pixels."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sgf_jax.ops.array_types import FeatureMap, Kernel, OutputFeatureMap
from sgf_jax.ops.backend import insert_fusion_barrier
from sgf_jax.ops.collectives import mark_device_varying

_InputPixels = Float[Array, "pixels c"]
_OutputPixels = Float[Array, "pixels c_out"]
_Matrix = Float[Array, "c c_out"]

# XLA transposes the input to compute the kernel's gradient, which is faster on chunks that fit in the cache.
_PIXELS_PER_CHUNK = 256
_MIN_CHUNK_COUNT = 8
_MAX_CHUNKED_MATRIX_SIZE = _PIXELS_PER_CHUNK**2  # each chunk writes a partial gradient of this size


def pointwise_conv2d(x: FeatureMap, kernel: Kernel, stride: int) -> OutputFeatureMap:
    """Returns the convolution of `x` with a 1 x 1 `kernel`, which may be grouped."""
    group_count = x.shape[-1] // kernel.shape[2]
    subsampled = x[:, ::stride, ::stride]
    return _project_channels(subsampled, _build_block_diagonal(kernel[0, 0], group_count))


def weighted_group_conv2d(
    maps: Sequence[FeatureMap], weights: Float[Array, "maps groups"], kernel: Kernel
) -> OutputFeatureMap:
    """Returns the grouped 1 x 1 convolution of `WeightedGroupInputs(maps, weights)`.

    The kernel's rows are weighted and reordered, which saves weighting and interleaving the much larger feature maps.
    """
    group_count = weights.shape[1]
    outputs_per_group = kernel.shape[-1] // group_count
    kernels_by_map = jnp.split(kernel[0, 0], len(maps))
    matrices = []
    for group_weights, map_kernel in zip(weights, kernels_by_map, strict=True):
        weighted_kernel = map_kernel * group_weights.repeat(outputs_per_group)
        matrices.append(_build_block_diagonal(weighted_kernel, group_count))
    return _project_channels(jnp.concatenate(maps, axis=-1), jnp.concatenate(matrices))


def _build_block_diagonal(kernel: Float[Array, "c_per_group c_out"], group_count: int) -> _Matrix:
    """Returns the dense matrix that is equivalent to a grouped 1 x 1 kernel."""
    if group_count == 1:
        return kernel
    channels_per_group, output_channel_count = kernel.shape
    block = np.ones((channels_per_group, output_channel_count // group_count), bool)
    block_mask = np.kron(np.eye(group_count, dtype=bool), block)
    return jnp.where(block_mask, jnp.tile(kernel, (group_count, 1)), 0)


def _project_channels(x: FeatureMap, matrix: _Matrix) -> OutputFeatureMap:
    pixels = x.reshape(-1, x.shape[-1])
    return _multiply_pixels(pixels, mark_device_varying(matrix)).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _multiply_pixels(pixels: _InputPixels, matrix: _Matrix) -> _OutputPixels:
    return pixels @ matrix


def _multiply_pixels_forward(
    pixels: _InputPixels, matrix: _Matrix
) -> tuple[_OutputPixels, tuple[_InputPixels, _Matrix]]:
    return pixels @ matrix, (pixels, matrix)


def _multiply_pixels_backward(
    residuals: tuple[_InputPixels, _Matrix], gradient: _OutputPixels
) -> tuple[_InputPixels, _Matrix]:
    pixels, matrix = residuals
    chunk_count, remainder = divmod(len(pixels), _PIXELS_PER_CHUNK)
    if remainder != 0 or chunk_count < _MIN_CHUNK_COUNT or matrix.size > _MAX_CHUNKED_MATRIX_SIZE:
        return gradient @ matrix.T, (pixels.T @ gradient).astype(matrix.dtype)
    pixel_chunks = pixels.reshape(chunk_count, _PIXELS_PER_CHUNK, -1)
    gradient_chunks = gradient.reshape(chunk_count, _PIXELS_PER_CHUNK, -1)
    partial_gradients = jnp.einsum("npc,npo->nco", pixel_chunks, gradient_chunks, preferred_element_type=jnp.float32)
    return gradient @ matrix.T, insert_fusion_barrier(partial_gradients).sum(axis=0).astype(matrix.dtype)


_multiply_pixels.defvjp(_multiply_pixels_forward, _multiply_pixels_backward)
