"""Bilinear sampling with one gather per corner, in which one index fetches all channels of a pixel."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sgf_jax.ops.array_types import FeatureMap
from sgf_jax.ops.backend import insert_fusion_barrier

_Coordinates = Float[Array, "b *points"]
_Samples = Float[Array, "b *points c"]
_Inputs = tuple[FeatureMap, _Coordinates, _Coordinates]


class _Corners(NamedTuple):
    """The four pixels around each point. Each list has one array per corner."""

    indices: list[Int[Array, "b *points"]]  # into the flattened pixels of the whole batch
    weights: list[Float[Array, "b *points"]]
    row_derivatives: list[Float[Array, "b *points"]]  # of the weights, with respect to the point's row
    column_derivatives: list[Float[Array, "b *points"]]


@jax.custom_vjp
def sample_bilinear(x: FeatureMap, rows: _Coordinates, columns: _Coordinates) -> _Samples:
    """Returns the float32 bilinear interpolation of `x` at fractional pixel indices, with replicate padding."""
    corners = _find_corners(x, rows, columns)
    corner_values = _gather_pixels(x, corners.indices)
    weights = [weight[..., None] for weight in corners.weights]
    return insert_fusion_barrier(_sum_products(corner_values, weights))


def _sample_bilinear_forward(x: FeatureMap, rows: _Coordinates, columns: _Coordinates) -> tuple[_Samples, _Inputs]:
    """The residuals are only the inputs. Automatic differentiation would save the values at each corner."""
    return sample_bilinear(x, rows, columns), (x, rows, columns)


def _sample_bilinear_backward(residuals: _Inputs, gradient: _Samples) -> _Inputs:
    x, rows, columns = residuals
    gradient = insert_fusion_barrier(gradient)
    corners = _find_corners(x, rows, columns)
    pixel_gradients = jnp.zeros_like(x, jnp.float32).reshape(-1, x.shape[-1])
    for indices, weight in zip(corners.indices, corners.weights, strict=True):
        weighted_gradient = insert_fusion_barrier(gradient * weight[..., None])
        pixel_gradients = pixel_gradients.at[indices].add(weighted_gradient, mode="promise_in_bounds")
    corner_values = _gather_pixels(x, corners.indices)
    weight_gradients = [insert_fusion_barrier(values * gradient).sum(axis=-1) for values in corner_values]
    row_gradient = _sum_products(weight_gradients, corners.row_derivatives)
    column_gradient = _sum_products(weight_gradients, corners.column_derivatives)
    return pixel_gradients.reshape(x.shape).astype(x.dtype), row_gradient, column_gradient


sample_bilinear.defvjp(_sample_bilinear_forward, _sample_bilinear_backward)


def _find_corners(x: FeatureMap, rows: _Coordinates, columns: _Coordinates) -> _Corners:
    batch_size, height, width, _ = x.shape
    point_axes = (1,) * (rows.ndim - 1)
    image_start_rows = height * jnp.arange(batch_size).reshape(-1, *point_axes)
    corners = _Corners(indices=[], weights=[], row_derivatives=[], column_derivatives=[])
    for dy, dx in itertools.product((0, 1), repeat=2):
        corner_rows = jnp.floor(rows) + dy
        corner_columns = jnp.floor(columns) + dx
        row_starts = (image_start_rows + corner_rows.clip(0, height - 1).astype(int)) * width
        corners.indices.append(row_starts + corner_columns.clip(0, width - 1).astype(int))
        row_weights = 1 - jnp.abs(rows - corner_rows)
        column_weights = 1 - jnp.abs(columns - corner_columns)
        corners.weights.append(row_weights * column_weights)
        # Along an axis, the derivative of the weight is -1 for the lower pixel index and +1 for the higher one.
        corners.row_derivatives.append((2 * dy - 1) * column_weights)
        corners.column_derivatives.append((2 * dx - 1) * row_weights)
    return insert_fusion_barrier(corners)


def _gather_pixels(x: FeatureMap, indices_by_corner: Sequence[Int[Array, "b *points"]]) -> list[_Samples]:
    pixels = insert_fusion_barrier(x.reshape(-1, x.shape[-1]))
    return [jnp.take(pixels, indices, axis=0, mode="clip") for indices in indices_by_corner]


def _sum_products(values: Sequence[Array], weights: Sequence[Array]) -> Array:
    products = (value * weight for value, weight in zip(values, weights, strict=True))
    return functools.reduce(operator.add, products)
