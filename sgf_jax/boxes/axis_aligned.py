"""Axis-aligned boxes in JAX: x1, y1, x2, y2 in float pixels, where the width is x2 - x1. Leading axes broadcast."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

Boxes = Float[Array, "*#n 4"]

_EPSILON = 1e-7  # prevents a division by zero for empty boxes


def compute_iou(boxes1: Boxes, boxes2: Boxes) -> Float[Array, "*n"]:
    """Returns the intersection over union (IoU) of corresponding boxes."""
    left1, top1, right1, bottom1 = jnp.unstack(boxes1, axis=-1)
    left2, top2, right2, bottom2 = jnp.unstack(boxes2, axis=-1)
    intersection_width = jnp.maximum(jnp.minimum(right1, right2) - jnp.maximum(left1, left2), 0)
    intersection_height = jnp.maximum(jnp.minimum(bottom1, bottom2) - jnp.maximum(top1, top2), 0)
    intersection_area = intersection_width * intersection_height
    area1 = (right1 - left1) * (bottom1 - top1)
    area2 = (right2 - left2) * (bottom2 - top2)
    union_area = area1 + area2 - intersection_width * intersection_height
    return intersection_area / (union_area + _EPSILON)


def compute_ciou(boxes1: Boxes, boxes2: Boxes) -> Float[Array, "*n"]:
    """Returns the complete IoU (CIoU) of corresponding boxes.

    That is the IoU minus two penalties: the squared distance of the centers over the squared diagonal of the enclosing
    box, and the difference of the aspect ratios. The second penalty's weight, alpha, has no gradient.
    """
    left1, top1, right1, bottom1 = jnp.unstack(boxes1, axis=-1)
    left2, top2, right2, bottom2 = jnp.unstack(boxes2, axis=-1)
    iou = compute_iou(boxes1, boxes2)
    enclosing_width = jnp.maximum(right1, right2) - jnp.minimum(left1, left2)
    enclosing_height = jnp.maximum(bottom1, bottom2) - jnp.minimum(top1, top2)
    squared_distance = ((left1 + right1 - left2 - right2) ** 2 + (top1 + bottom1 - top2 - bottom2) ** 2) / 4
    aspect_angle1 = jnp.arctan((right1 - left1) / (bottom1 - top1 + _EPSILON))
    aspect_angle2 = jnp.arctan((right2 - left2) / (bottom2 - top2 + _EPSILON))
    aspect_penalty = (2 / jnp.pi * (aspect_angle1 - aspect_angle2)) ** 2
    alpha = lax.stop_gradient(aspect_penalty / (aspect_penalty - iou + (1 + _EPSILON)))
    distance_penalty = squared_distance / (enclosing_width**2 + enclosing_height**2 + _EPSILON)
    return iou - distance_penalty - alpha * aspect_penalty


def contains_points(boxes: Boxes, points: Float[Array, "*#n 2"]) -> Bool[Array, "*n"]:
    """Returns whether each point (x, y) lies strictly inside the corresponding box."""
    left, top, right, bottom = jnp.unstack(boxes, axis=-1)
    x, y = jnp.unstack(points, axis=-1)
    return (x > left) & (x < right) & (y > top) & (y < bottom)


def enforce_min_side(boxes: Boxes, min_side_length: float) -> Boxes:
    """Returns `boxes` with the same centers, and with each side at least `min_side_length` long."""
    sizes = boxes[..., 2:] - boxes[..., :2]
    margins = jnp.maximum(min_side_length - sizes, 0) / 2
    return boxes + jnp.concatenate([-margins, margins], axis=-1)
