"""The high-pass filter of upsampled maps, computed from the small maps."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Float
from scipy.ndimage import correlate1d

from sgf_jax.ops.array_types import FeatureMap
from sgf_jax.ops.separable import upsample_and_filter


def subtract_box_mean(maps: Sequence[Float[Array, "b _rows _columns q"]], height: int, width: int) -> FeatureMap:
    """Returns `maps`, upsampled to `height` x `width`, minus the mean of each 3 x 3 window, with zero padding.

    That is a sum of two separable terms: the upsampling, and minus the upsampling with both matrices averaged.
    """
    (high_pass,) = upsample_and_filter(
        maps,
        height,
        width,
        build_row_terms=lambda matrix: [matrix, -_average_adjacent_rows(matrix)],
        build_column_terms=lambda matrix: [matrix, _average_adjacent_rows(matrix)],
    )
    return high_pass


def _average_adjacent_rows(matrix: np.ndarray) -> np.ndarray:
    return correlate1d(matrix, np.full(3, 1 / 3), axis=0, mode="constant")
