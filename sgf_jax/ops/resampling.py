"""Changes of resolution, and separable filters. All but nearest-neighbor upsampling are float32 matrix products."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.ndimage import correlate1d

from sgf_jax.ops.array_types import FeatureMap
from sgf_jax.ops.backend import get_implementation
from sgf_jax.ops.cpu import resampling as cpu
from sgf_jax.ops.filters import box_mean
from sgf_jax.ops.separable import build_bilinear_weights, transform_columns, transform_rows, upsample_and_filter


class LazyUpsampledMaps(NamedTuple):
    """Small feature maps that stand for their bilinear upsampling, with aligned corners and concatenated channels.

    The upsampling is deferred because a separable filter of its result is a filter of the interpolation matrices, which
    costs no more than the upsampling itself.
    """

    maps: Sequence[Float[Array, "b _rows _columns q"]]
    height: int
    width: int

    def materialize(self) -> FeatureMap:
        """Returns the upsampled feature map, in float32."""
        (upsampled,) = upsample_and_filter(
            self.maps,
            self.height,
            self.width,
            build_row_terms=lambda matrix: [matrix],
            build_column_terms=lambda matrix: [matrix],
        )
        return upsampled

    def subtract_box_mean(self) -> FeatureMap:
        """Returns the upsampled feature map minus the mean of each 3 x 3 window, with zero padding."""
        implementation = get_implementation(
            "box_mean", reference=_reference_subtract_box_mean, cpu=cpu.subtract_box_mean
        )
        return implementation(self.maps, self.height, self.width)


def _reference_subtract_box_mean(
    maps: Sequence[Float[Array, "b _rows _columns q"]], height: int, width: int
) -> FeatureMap:
    upsampled = LazyUpsampledMaps(maps, height, width).materialize()
    return upsampled - box_mean(upsampled)


def upsample_nearest(x: FeatureMap) -> Float[Array, "b 2*h 2*w c"]:
    """Returns `x` with each pixel repeated 2 x 2 times."""
    batch_size, height, width, channel_count = x.shape
    repeated = jnp.broadcast_to(x[:, :, None, :, None], (batch_size, height, 2, width, 2, channel_count))
    return repeated.reshape(batch_size, 2 * height, 2 * width, channel_count)


def resize_bilinear(x: FeatureMap, height: int, width: int) -> Float[Array, "b height width c"]:
    """Returns `x` in float32, resized with half-pixel centers, as with PyTorch's `align_corners=False`."""
    row_matrix = _build_resizing_matrix(x.shape[1], height)
    column_matrix = _build_resizing_matrix(x.shape[2], width)
    return transform_rows(row_matrix, transform_columns(column_matrix, x))


def _build_resizing_matrix(input_length: int, output_length: int) -> Float[np.ndarray, "output_length input_length"]:
    coordinates = (np.arange(output_length) + 0.5) * input_length / output_length - 0.5
    return build_bilinear_weights(coordinates.clip(0, input_length - 1), input_length)


def average_pool_to_sizes(x: FeatureMap, sizes: Sequence[int]) -> list[Float[Array, "b s s c"]]:
    """Returns the adaptive average pooling of `x` to s x s, in the dtype of `x`, for each s in `sizes`.

    One pass over `x` pools the rows for all sizes.
    """
    _, height, width, _ = x.shape
    row_matrix = np.concatenate([_build_pooling_matrix(height, size) for size in sizes])
    pooled_rows_by_size = jnp.split(transform_rows(row_matrix, x), np.cumsum(sizes)[:-1], axis=1)
    return [
        transform_columns(_build_pooling_matrix(width, size), pooled_rows).astype(x.dtype)
        for size, pooled_rows in zip(sizes, pooled_rows_by_size, strict=True)
    ]


def average_pool_to_size(x: FeatureMap, height: int, width: int) -> Float[Array, "b height width c"]:
    """Returns the adaptive average pooling of `x` to `height` x `width`, in float32."""
    pooled_rows = transform_rows(_build_pooling_matrix(x.shape[1], height), x)
    return transform_columns(_build_pooling_matrix(x.shape[2], width), pooled_rows)


def _build_pooling_matrix(pixel_count: int, bin_count: int) -> Float[np.ndarray, "bin_count pixel_count"]:
    """As in PyTorch, bin i of s averages the pixels from floor(i n / s) to ceil((i + 1) n / s) of n, exclusive."""
    bin_indices, pixel_indices = np.ogrid[:bin_count, :pixel_count]
    starts = np.floor(bin_indices * pixel_count / bin_count)
    stops = np.ceil((bin_indices + 1) * pixel_count / bin_count)
    is_in_bin = (pixel_indices >= starts) & (pixel_indices < stops)
    return is_in_bin / is_in_bin.sum(axis=1, keepdims=True)


def filter_separably(x: FeatureMap, vertical_taps: Sequence[float], horizontal_taps: Sequence[float]) -> FeatureMap:
    """Returns each channel's cross-correlation with a separable kernel, in float32 and with replicate padding.

    Args:
        x: The feature map.
        vertical_taps: The 1-D kernel along the height axis.
        horizontal_taps: The 1-D kernel along the width axis.
    """
    _, height, width, _ = x.shape
    vertical_filter = correlate1d(np.eye(height), vertical_taps, axis=0, mode="nearest")
    horizontal_filter = correlate1d(np.eye(width), horizontal_taps, axis=0, mode="nearest")
    return transform_rows(vertical_filter, transform_columns(horizontal_filter, x))
