"""Conversions in NumPy between axis-aligned boxes, rotated boxes, and four (x, y) corners, which can hold either.

An axis-aligned box is x1, y1, x2, y2. A rotated box is cx, cy, long side, short side, and the long side's angle in
radians from +x toward +y.
"""

import cv2
import numpy as np
from jaxtyping import Bool, Float

Corners = Float[np.ndarray, "n 4 2"]
RotatedBoxes = Float[np.ndarray, "n 5"]

_XYXY_COLUMNS_BY_CORNER = [[0, 1], [2, 1], [2, 3], [0, 3]]
_SIGNS_BY_CORNER = [(-1, -1), (1, -1), (1, 1), (-1, 1)]
_AXIS_ALIGNMENT_TOLERANCE = 1e-3  # in pixels
_ANGLE_TOLERANCE = 1e-6  # in radians; a few times the spacing of float32 at pi / 2
_XYWH_DECIMALS = 9


def boxes_to_corners(boxes: Float[np.ndarray, "n box"]) -> Corners:
    """Returns the corners of axis-aligned boxes (4 columns) or rotated boxes (5 columns), clockwise in the image."""
    if boxes.shape[1] == 4:
        return boxes[:, _XYXY_COLUMNS_BY_CORNER]
    half_side_vectors = compute_box_axes(boxes) * boxes[:, 2:4, None] / 2
    return boxes[:, None, :2] + np.array(_SIGNS_BY_CORNER, boxes.dtype) @ half_side_vectors


def compute_box_axes(boxes: RotatedBoxes) -> Float[np.ndarray, "n 2 2"]:
    """Returns two unit vectors (x, y) for each box: along its long side, and along its short side."""
    cos = np.cos(boxes[:, 4])
    sin = np.sin(boxes[:, 4])
    return np.stack([cos, sin, -sin, cos], axis=-1).reshape(-1, 2, 2)


def corners_to_xyxy(corners: Corners) -> Float[np.ndarray, "n 4"]:
    """Returns the axis-aligned box that encloses each quadrilateral."""
    points = np.ascontiguousarray(corners.swapaxes(0, 1))  # NumPy reduces a short inner axis slowly
    return np.concatenate([points.min(axis=0), points.max(axis=0)], axis=1)


def xywh_to_xyxy(boxes: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "n 4"]:
    """Converts left, top, width, height to x1, y1, x2, y2."""
    top_left = boxes[:, :2]
    return np.concatenate([top_left, top_left + boxes[:, 2:]], axis=1)


def xyxy_to_xywh(boxes: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "n 4"]:
    """Converts x1, y1, x2, y2 to left, top, width, height in float64.

    The result is rounded, so that it recovers the exact numbers of a file that was read with `xywh_to_xyxy`. The last
    bit decides the match when an IoU equals its threshold.
    """
    top_left = boxes[:, :2]
    return np.concatenate([top_left, boxes[:, 2:] - top_left], axis=1).astype(np.float64).round(_XYWH_DECIMALS)


def is_rotated(corners: Corners) -> Bool[np.ndarray, " n"]:
    """Returns whether each quadrilateral has an edge that is neither horizontal nor vertical."""
    edge_extents = np.abs(corners - np.roll(corners, 1, axis=1))
    return edge_extents.min(axis=2).max(axis=1) > _AXIS_ALIGNMENT_TOLERANCE


def fit_min_area_rectangles(corners: Corners) -> RotatedBoxes:
    """Returns the canonical rotated box of minimum area around each quadrilateral, for any order of its corners."""
    # OpenCV's result depends on the order of the points.
    corner_order = np.lexsort(corners.transpose(2, 0, 1))
    sorted_corners = np.take_along_axis(corners, corner_order[..., None], axis=1).astype(np.float32)
    boxes = []
    for points in sorted_corners:
        center, size, angle_degrees = cv2.minAreaRect(points)
        boxes.append((*center, *size, np.radians(angle_degrees)))
    return canonicalize_rotated_boxes(np.reshape(boxes, (-1, 5)))


def canonicalize_rotated_boxes(boxes: RotatedBoxes) -> RotatedBoxes:
    """Returns the same boxes with the long side first, and with the angle in [-pi/2, pi/2)."""
    side_lengths = boxes[:, 2:4]
    angle_offsets = np.where(boxes[:, 2] < boxes[:, 3], np.pi / 2, 0.0)
    angles = (boxes[:, 4] + angle_offsets + np.pi / 2) % np.pi - np.pi / 2
    angles[angles > np.pi / 2 - _ANGLE_TOLERANCE] = -np.pi / 2  # otherwise rounding to float32 could give pi / 2
    return np.column_stack([boxes[:, :2], side_lengths.max(axis=1), side_lengths.min(axis=1), angles])


def compute_signed_areas(polygons: Float[np.ndarray, "n points 2"]) -> Float[np.ndarray, " n"]:
    """Returns each polygon's area by the shoelace formula. It is positive if the points are clockwise in the image."""
    x, y = np.moveaxis(polygons - polygons[:, :1], -1, 0)
    return (x[:, :-1] * y[:, 1:] - x[:, 1:] * y[:, :-1]).sum(axis=1) / 2


def fix_corner_order(corners: Corners) -> Corners:
    """Returns `corners`, with those of each self-intersecting quadrilateral sorted by their angle around its center."""
    # The sign of the area of three consecutive corners is the orientation at the middle one. A convex quadrilateral has
    # four equal signs and a concave one three, while a self-intersecting one has two of each.
    triangles = [np.roll(corners, shift, axis=1)[:, :3] for shift in range(4)]
    orientations = np.stack([compute_signed_areas(triangle) for triangle in triangles], axis=1)
    is_self_intersecting = ((orientations > 0).sum(axis=1) == 2) & ((orientations < 0).sum(axis=1) == 2)
    dx, dy = np.moveaxis(corners - corners.mean(axis=1, keepdims=True), -1, 0)
    corner_order = np.arctan2(dy, dx).argsort()
    sorted_corners = np.take_along_axis(corners, corner_order[..., None], axis=1)
    return np.where(is_self_intersecting[:, None, None], sorted_corners, corners)
