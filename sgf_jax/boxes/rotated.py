"""Rotated boxes in JAX: cx, cy, long side, short side, and the long side's angle in radians from +x toward +y.

Leading axes broadcast.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Boxes = Float[Array, "*#n 5"]

_VARIANCE_DIVISOR = 12  # a uniform distribution over a length s has the variance s**2 / 12
_MIN_DETERMINANT = 1e-12  # prevents a division by zero for empty boxes


def compute_bounds(boxes: Boxes) -> Float[Array, "*n 4"]:
    """Returns the enclosing axis-aligned boxes, as x1, y1, x2, y2."""
    _, _, long_side, short_side, angle = jnp.unstack(boxes, axis=-1)
    abs_cos = jnp.abs(jnp.cos(angle))
    abs_sin = jnp.abs(jnp.sin(angle))
    width = long_side * abs_cos + short_side * abs_sin
    height = long_side * abs_sin + short_side * abs_cos
    half_sizes = jnp.stack([width, height], axis=-1) / 2
    return jnp.concatenate([boxes[..., :2] - half_sizes, boxes[..., :2] + half_sizes], axis=-1)


def contains_points(boxes: Boxes, points: Float[Array, "*#n 2"]) -> Bool[Array, "*n"]:
    """Returns whether each point (x, y) lies strictly inside the corresponding box."""
    center_x, center_y, long_side, short_side, angle = jnp.unstack(boxes, axis=-1)
    dx = points[..., 0] - center_x
    dy = points[..., 1] - center_y
    cos = jnp.cos(angle)
    sin = jnp.sin(angle)
    is_within_long_side = 2 * jnp.abs(dx * cos + dy * sin) < long_side
    is_within_short_side = 2 * jnp.abs(dy * cos - dx * sin) < short_side
    return is_within_long_side & is_within_short_side


def enforce_min_side(boxes: Boxes, min_side_length: float) -> Boxes:
    """Returns `boxes` with the same centers and angles, and with each side at least `min_side_length` long."""
    return boxes.at[..., 2:4].max(min_side_length)


def compute_probiou(boxes1: Boxes, boxes2: Boxes) -> Float[Array, "*n"]:
    """Returns the probabilistic IoU (ProbIoU) of corresponding boxes. It ranks anchors, and is not used in evaluation.

    Each box is modeled as the Gaussian with its mean and covariance. ProbIoU is 1 minus the Hellinger distance of the
    two Gaussians, which is `sqrt(1 - BC)` for their Bhattacharyya coefficient BC.
    """
    xx1, yy1, xy1 = _compute_covariance(boxes1)
    xx2, yy2, xy2 = _compute_covariance(boxes2)
    xx = (xx1 + xx2) / 2
    yy = (yy1 + yy2) / 2
    xy = (xy1 + xy2) / 2
    dx = boxes1[..., 0] - boxes2[..., 0]
    dy = boxes1[..., 1] - boxes2[..., 1]
    determinant = jnp.maximum(xx * yy - xy**2, _MIN_DETERMINANT)
    # The geometric mean of the determinants of the two covariance matrices.
    mean_determinant = boxes1[..., 2] * boxes1[..., 3] * boxes2[..., 2] * boxes2[..., 3] / _VARIANCE_DIVISOR**2
    shape_factor = jnp.sqrt(mean_determinant / determinant)
    distance_factor = jnp.exp((2 * xy * dx * dy - yy * dx**2 - xx * dy**2) / (8 * determinant))
    coefficient = jnp.minimum(shape_factor * distance_factor, 1)
    # This equals 1 - sqrt(1 - coefficient), in which small values would be lost to cancellation.
    return coefficient / (1 + jnp.sqrt(1 - coefficient))


def _compute_covariance(boxes: Boxes) -> tuple[Float[Array, "*n"], Float[Array, "*n"], Float[Array, "*n"]]:
    """Returns the entries xx, yy and xy of the covariance matrix of a uniform distribution over each box."""
    long_variance = boxes[..., 2] ** 2 / _VARIANCE_DIVISOR
    short_variance = boxes[..., 3] ** 2 / _VARIANCE_DIVISOR
    cos = jnp.cos(boxes[..., 4])
    sin = jnp.sin(boxes[..., 4])
    xx = long_variance * cos**2 + short_variance * sin**2
    yy = long_variance * sin**2 + short_variance * cos**2
    xy = (long_variance - short_variance) * cos * sin
    return xx, yy, xy
