"""Anchor points: the centers of the feature pyramid's cells, from which the heads predict boxes."""

import functools
import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgf_jax.structures import ImageSize


@dataclass(frozen=True)
class AnchorGrid:
    """One anchor point per cell of each pyramid level, ordered by level, then row, then column.

    Attributes:
        image_size: The size of the network's input, whose sides are multiples of every stride.
        level_strides: The stride of each level in input pixels, from the finest to the coarsest.
    """

    image_size: ImageSize
    level_strides: tuple[int, ...]

    @property
    def anchor_count(self) -> int:
        """The number of anchors on all levels."""
        return len(self.strides)

    @functools.cached_property
    def centers(self) -> Float[np.ndarray, "anchors 2"]:
        """Each anchor's (x, y) in input pixels."""
        level_centers = []
        for stride in self.level_strides:
            row_indices, column_indices = np.indices(self.get_level_shape(stride))
            cells = np.column_stack([column_indices.ravel(), row_indices.ravel()])
            level_centers.append((cells + 0.5) * stride)
        return np.concatenate(level_centers).astype(np.float32)

    @functools.cached_property
    def strides(self) -> Float[np.ndarray, " anchors"]:
        """The stride of each anchor's level."""
        cell_counts = [math.prod(self.get_level_shape(stride)) for stride in self.level_strides]
        return np.repeat(np.array(self.level_strides, np.float32), cell_counts)

    def get_level_shape(self, stride: int) -> tuple[int, int]:
        """Returns the numbers of rows and columns of the level with `stride`."""
        return self.image_size.height // stride, self.image_size.width // stride

    def get_window_indices(self, top_left: Float[Array, "n 2"], side_length: int) -> Int[Array, "n window"]:
        """Returns, for each square, distinct anchor indices that include all anchors strictly inside it.

        Every square gets the same number of indices, so a window that would cross the image's edge is shifted inward.

        Args:
            top_left: Each square's corner as (x, y), in input pixels.
            side_length: The side length of all squares, in input pixels.
        """
        level_indices = []
        level_offset = 0
        for stride in self.level_strides:
            row_count, column_count = self.get_level_shape(stride)
            window_columns = min(math.ceil(side_length / stride), column_count)
            window_rows = min(math.ceil(side_length / stride), row_count)
            max_start = np.array([column_count - window_columns, row_count - window_rows])
            start = jnp.clip(jnp.floor(top_left / stride + 0.5), 0, max_start).astype(int)
            start_column = start[:, :1]
            start_row = start[:, 1:]
            cell_offsets = (np.arange(window_rows)[:, None] * column_count + np.arange(window_columns)).ravel()
            level_indices.append(level_offset + start_row * column_count + start_column + cell_offsets)
            level_offset += row_count * column_count
        return jnp.concatenate(level_indices, axis=1)
