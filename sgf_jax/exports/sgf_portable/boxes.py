"""Box geometry for NumPy or PyTorch arrays.

An axis-aligned box is (x1, y1, x2, y2). A rotated box is (cx, cy, width, height, angle), where the angle is that of
the width's side, in radians. Corners have the shape (n, 4, 2).
"""

import math
from typing import NamedTuple

from .arrays import Array, get_array_namespace

_CORNER_SIGNS = ((-1, -1), (1, -1), (1, 1), (-1, 1))  # along the width and the height
_XYXY_CORNER_COLUMNS = [0, 1, 2, 1, 2, 3, 0, 3]  # x and y of each corner, in the same order


class _Edges(NamedTuple):
    """Polygon edges, each from (x, y) to (x + dx, y + dy)."""

    x: Array
    y: Array
    dx: Array
    dy: Array


def boxes_to_corners(boxes: Array) -> Array:
    """Returns the float64 corners of axis-aligned or rotated boxes."""
    xp = get_array_namespace(boxes)
    boxes = xp.asarray(boxes, dtype=xp.float64)
    if boxes.shape[1] == 4:
        return boxes[:, _XYXY_CORNER_COLUMNS].reshape(-1, 4, 2)
    centers = boxes[:, :2]
    cos = xp.cos(boxes[:, 4])
    sin = xp.sin(boxes[:, 4])
    width_axes = xp.stack([cos, sin], axis=1) * boxes[:, 2:3] / 2
    height_axes = xp.stack([-sin, cos], axis=1) * boxes[:, 3:4] / 2
    corners = [
        centers + width_sign * width_axes + height_sign * height_axes for width_sign, height_sign in _CORNER_SIGNS
    ]
    return xp.stack(corners, axis=1)


def xyxy_to_rotated(boxes: Array) -> Array:
    """Returns axis-aligned boxes as rotated boxes with an angle of 0."""
    xp = get_array_namespace(boxes)
    top_left = boxes[:, :2]
    bottom_right = boxes[:, 2:]
    angles = xp.zeros_like(boxes[:, :1])
    return xp.concatenate([(top_left + bottom_right) / 2, bottom_right - top_left, angles], axis=1)


def fit_axis_aligned_box(points: Array) -> Array:
    """Returns the smallest axis-aligned box that contains `points`, of shape (n, 2)."""
    xp = get_array_namespace(points)
    return xp.concatenate([xp.amin(points, axis=0), xp.amax(points, axis=0)])


def fit_min_area_rectangle(points: Array) -> Array:
    """Returns the rotated box of minimum area that contains `points`, of shape (n, 2), with its long side first.

    One side of that box is parallel to the line through two of the points, so each such direction is tried.
    """
    xp = get_array_namespace(points)
    dx, dy = (points[:, None] - points).reshape(-1, 2).T
    angles = (xp.arctan2(dy, dx) + math.pi / 2) % math.pi - math.pi / 2
    cos = xp.cos(angles)
    sin = xp.sin(angles)
    rotations = xp.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)
    projections = rotations @ points.T
    side_lengths = xp.amax(projections, axis=2) - xp.amin(projections, axis=2)

    best_index = int(side_lengths.prod(axis=1).argmin())
    rotated_center = xp.amin(projections[best_index], axis=1) + side_lengths[best_index] / 2
    center_x, center_y = rotated_center @ rotations[best_index]
    width, height = side_lengths[best_index]
    angle = angles[best_index]
    if width < height:
        width, height = height, width
        angle = angle % math.pi - math.pi / 2  # adds pi / 2, and wraps to [-pi / 2, pi / 2)
    return xp.stack([center_x, center_y, width, height, angle])


def compute_intersection_areas(corners1: Array, corners2: Array) -> Array:
    """Returns the intersection area of each pair of quadrilaterals. The first axis is broadcast.

    A polygon is a signed sum of the areas under its edges, so an intersection is a signed sum over all pairs of edges.
    Over their common x interval, two edges share the area under the lower one. That is their mean height, which
    cancels around a closed polygon, minus half their vertical distance. So only the distances are integrated.
    """
    xp = get_array_namespace(corners1)
    edges1 = _get_edges(corners1[:, :, None], xp.roll(corners1, -1, 1)[:, :, None])
    edges2 = _get_edges(corners2[:, None], xp.roll(corners2, -1, 1)[:, None])
    left = xp.maximum(edges1.x + edges1.dx.clip(max=0), edges2.x + edges2.dx.clip(max=0))
    right = xp.minimum(edges1.x + edges1.dx.clip(min=0), edges2.x + edges2.dx.clip(min=0))
    right = xp.maximum(right, left)

    left_offset = _interpolate_y(edges1, left) - _interpolate_y(edges2, left)
    right_offset = _interpolate_y(edges1, right) - _interpolate_y(edges2, right)
    distance_sum = abs(left_offset) + abs(right_offset)
    # Where two edges cross, the region between them is two triangles rather than a trapezoid.
    crossing_correction = 2 * (left_offset * right_offset).clip(max=0) / distance_sum.clip(min=1e-300)
    twice_mean_distance = distance_sum + crossing_correction
    signed_terms = xp.sign(edges1.dx) * xp.sign(edges2.dx) * (right - left) * twice_mean_distance
    return abs(signed_terms.sum(axis=(1, 2))) / 4


def _get_edges(starts: Array, ends: Array) -> _Edges:
    deltas = ends - starts
    return _Edges(x=starts[..., 0], y=starts[..., 1], dx=deltas[..., 0], dy=deltas[..., 1])


def _interpolate_y(edges: _Edges, x: Array) -> Array:
    """Returns each edge's y at `x`, or at the nearest end point if `x` is outside the edge."""
    nonzero_dx = edges.dx + (edges.dx == 0)  # a vertical edge has an empty x interval, so any divisor works
    fraction = ((x - edges.x) / nonzero_dx).clip(0, 1)
    return edges.y + fraction * edges.dy
