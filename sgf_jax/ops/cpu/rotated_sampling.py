"""Sampling on a rotated 3 x 3 grid, as a weighted sum of shifted copies of the input.

At any angle, the grid stays inside a 5 x 5 window. So each grid point's sample is a sum over the window's taps that the
point can reach, with bilinear weights that depend on the angle and are mostly 0. That replaces the gather in the
forward pass, and the scatter in the backward pass.
"""

import functools
import itertools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sgf_jax.ops.array_types import FeatureMap
from sgf_jax.ops.cpu.shifts import create_shifted_copies
from sgf_jax.ops.rotated_grid import GRID_OFFSETS, Angles, GridSamples, Offset, rotate_offsets

_TermWeights = Float[Array, "b h w terms"]

_WINDOW_SHAPE = (5, 5)
_WINDOW_OFFSETS: list[Offset] = list(itertools.product(range(-2, 3), range(-2, 3)))  # in row-major order


class _Term(NamedTuple):
    """The contribution of one tap of the window to the sample of one grid point."""

    point_index: int
    tap_offset: Offset


def _list_reachable_taps(point_offset: Offset) -> list[Offset]:
    """Returns the taps that have a nonzero weight for a grid point at some angle."""
    if point_offset == (0, 0):
        return [(0, 0)]
    if 0 in point_offset:  # the middle of a side, which moves on a circle of radius 1
        return GRID_OFFSETS
    # A corner moves on a circle of radius sqrt(2), so it reaches all but the window's center and corners.
    return [(dy, dx) for dy, dx in _WINDOW_OFFSETS if 0 < abs(dy) + abs(dx) < 4]


_TERMS = [
    _Term(point_index, tap_offset)
    for point_index, point_offset in enumerate(GRID_OFFSETS)
    for tap_offset in _list_reachable_taps(point_offset)
]


@jax.custom_vjp
def sample_rotated_grid(x: FeatureMap, angles: Angles) -> GridSamples:
    """Returns each pixel's 3 x 3 neighborhood, rotated by its angle, with zero padding."""
    weights = lax.optimization_barrier(_compute_weights(angles))  # otherwise XLA recomputes them for each channel
    return jnp.concatenate(_sum_terms_by_point(x, weights), axis=-1).astype(x.dtype)


def _sample_rotated_grid_forward(x: FeatureMap, angles: Angles) -> tuple[GridSamples, tuple[FeatureMap, Angles]]:
    return sample_rotated_grid(x, angles), (x, angles)


def _sample_rotated_grid_backward(
    residuals: tuple[FeatureMap, Angles], gradient: GridSamples
) -> tuple[FeatureMap, Angles]:
    x, angles = residuals
    weights, weight_derivatives = lax.optimization_barrier(
        jax.jvp(_compute_weights, (angles,), (jnp.ones_like(angles),))
    )
    point_gradients = jnp.split(gradient, len(GRID_OFFSETS), axis=-1)
    point_derivatives = _sum_terms_by_point(x, weight_derivatives)
    input_gradient = _compute_input_gradient(weights, gradient).astype(x.dtype)
    angle_terms = (
        point_gradient * derivative
        for point_gradient, derivative in zip(point_gradients, point_derivatives, strict=True)
    )
    return input_gradient, functools.reduce(operator.add, angle_terms).sum(axis=-1)


sample_rotated_grid.defvjp(_sample_rotated_grid_forward, _sample_rotated_grid_backward)


def _compute_weights(angles: Angles) -> _TermWeights:
    """Returns the bilinear weight of each term."""
    point_dy, point_dx = rotate_offsets([GRID_OFFSETS[term.point_index] for term in _TERMS], angles)
    tap_dy, tap_dx = np.array([term.tap_offset for term in _TERMS], np.float32).T
    return _compute_axis_weights(point_dy, tap_dy) * _compute_axis_weights(point_dx, tap_dx)


def _compute_axis_weights(
    point_coordinates: Float[Array, "b h w terms"], tap_coordinates: Float[np.ndarray, " terms"]
) -> _TermWeights:
    """Returns `max(0, 1 - |point - tap|)`, in a form whose derivative at an integer equals `map_coordinates`'."""
    lower_coordinates = jnp.floor(point_coordinates)
    is_lower_tap = lower_coordinates == tap_coordinates
    lower_weights = 1 - (point_coordinates - lower_coordinates)
    is_upper_tap = lower_coordinates + 1 == tap_coordinates
    upper_weights = point_coordinates - lower_coordinates
    return jnp.where(is_lower_tap, lower_weights, jnp.where(is_upper_tap, upper_weights, 0))


def _sum_terms_by_point(x: FeatureMap, weights: _TermWeights) -> list[FeatureMap]:
    """Returns the weighted sum of the shifted inputs for each of the nine grid points."""
    input_by_tap = dict(zip(_WINDOW_OFFSETS, create_shifted_copies(x, _WINDOW_SHAPE), strict=True))
    products_by_point: list[list[FeatureMap]] = [[] for _ in GRID_OFFSETS]
    for term_index, term in enumerate(_TERMS):
        term_weights = weights[..., term_index : term_index + 1]
        products_by_point[term.point_index].append(term_weights * input_by_tap[term.tap_offset])
    return [functools.reduce(operator.add, products) for products in products_by_point]


def _compute_input_gradient(weights: _TermWeights, gradient: GridSamples) -> FeatureMap:
    # The output that reads a pixel through a tap is at the opposite shift, so the order of the offsets is reversed.
    opposite_offsets = _WINDOW_OFFSETS[::-1]
    weights_by_tap = dict(zip(opposite_offsets, create_shifted_copies(weights, _WINDOW_SHAPE), strict=True))
    gradient_by_tap = dict(zip(opposite_offsets, create_shifted_copies(gradient, _WINDOW_SHAPE), strict=True))
    channel_count = gradient.shape[-1] // len(GRID_OFFSETS)
    products = []
    for term_index, term in enumerate(_TERMS):
        term_weights = weights_by_tap[term.tap_offset][..., term_index : term_index + 1]
        point_channels = slice(term.point_index * channel_count, (term.point_index + 1) * channel_count)
        products.append(term_weights * gradient_by_tap[term.tap_offset][..., point_channels])
    return functools.reduce(operator.add, products)
