"""Bilinear sampling on a 3 x 3 grid that is rotated at each pixel, which is the input of a rotated convolution."""

import jax.numpy as jnp

from sgf_jax.ops.array_types import FeatureMap
from sgf_jax.ops.backend import get_implementation
from sgf_jax.ops.cpu import rotated_sampling as cpu
from sgf_jax.ops.rotated_grid import GRID_OFFSETS, Angles, GridSamples, rotate_offsets
from sgf_jax.ops.sampling import sample_bilinear


def sample_rotated_grid(x: FeatureMap, angles: Angles) -> GridSamples:
    """Returns each pixel's rotated 3 x 3 neighborhood, with the nine samples concatenated in row-major order.

    Args:
        x: The feature map, which is 0 outside its bounds.
        angles: The rotation of the grid at each pixel, in radians from +x toward +y.
    """
    implementation = get_implementation(
        "rotated_sampling", reference=_reference_sample_rotated_grid, cpu=cpu.sample_rotated_grid
    )
    return implementation(x, angles)


def _reference_sample_rotated_grid(x: FeatureMap, angles: Angles) -> GridSamples:
    _, height, width, _ = x.shape
    dy, dx = rotate_offsets(GRID_OFFSETS, angles)
    # `sample_bilinear` replicates the edge, so one pixel of zero padding makes every point beyond it 0.
    rows = jnp.arange(1, height + 1)[:, None, None] + dy
    columns = jnp.arange(1, width + 1)[:, None] + dx
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return sample_bilinear(padded, rows, columns).reshape(*angles.shape, -1)
