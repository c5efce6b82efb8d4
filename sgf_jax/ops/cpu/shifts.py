"""Shifted copies of a feature map, which turn a small window operation into elementwise arithmetic."""

import jax.numpy as jnp
from jax import lax

from sgf_jax.ops.array_types import FeatureMap
from sgf_jax.ops.backend import insert_fusion_barrier


def create_shifted_copies(
    x: FeatureMap, window_shape: tuple[int, int], *, stride: int = 1, pad_value: float = 0.0
) -> list[FeatureMap]:
    """Returns the input that each tap of a centered window reads, in row-major order of the taps.

    Args:
        x: The feature map.
        window_shape: The window's height and width, both odd.
        stride: The window's stride.
        pad_value: The value of pixels outside `x`.
    """
    window_height, window_width = window_shape
    row_padding = (window_height // 2, window_height // 2)
    column_padding = (window_width // 2, window_width // 2)
    padded = jnp.pad(x, ((0, 0), row_padding, column_padding, (0, 0)), constant_values=pad_value)
    padded = insert_fusion_barrier(padded)  # otherwise each consumer checks the bounds of every pixel
    batch_size, height, width, channel_count = x.shape
    return [
        lax.slice(
            padded,
            start_indices=(0, top, left, 0),
            limit_indices=(batch_size, top + height, left + width, channel_count),
            strides=(1, stride, stride, 1),
        )
        for top in range(window_height)
        for left in range(window_width)
    ]
