"""Exact IoU and non-maximum suppression (NMS) in NumPy. Only pairs whose bounding boxes overlap are computed."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Real

from sgf_jax.boxes.corners import Corners, boxes_to_corners, compute_signed_areas, corners_to_xyxy

_NMS_BLOCK_SIZE = 64  # the boxes that one iteration of NMS decides
_PAIRS_PER_CHUNK = 2048  # their intermediate arrays fit in a core's cache
_RELATIVE_AREA_TOLERANCE = 1e-11  # the terms of two disjoint polygons cancel only to this precision
_MIN_DIVISOR = np.finfo(float).tiny


class _Edges(NamedTuple):
    """Polygon edges, each from (x, y) to (x + dx, y + dy)."""

    x: np.ndarray
    y: np.ndarray
    dx: np.ndarray
    dy: np.ndarray

    def interpolate_y(self, x: np.ndarray) -> np.ndarray:
        """Returns each edge's y at `x`, clamped to the edge's end points."""
        fractions = ((x - self.x) / np.where(self.dx == 0, 1, self.dx)).clip(0, 1)
        return self.y + fractions * self.dy


def compute_polygon_iou(boxes1: Corners, boxes2: Corners) -> Float[np.ndarray, " n"]:
    """Returns the IoU of corresponding quadrilaterals, which need not be convex."""
    boxes1 = boxes1.astype(np.float64, copy=False)
    boxes2 = boxes2.astype(np.float64, copy=False)
    areas1 = np.abs(compute_signed_areas(boxes1))
    areas2 = np.abs(compute_signed_areas(boxes2))
    intersection_areas = compute_intersection_areas(boxes1, boxes2)
    is_intersecting = intersection_areas > _RELATIVE_AREA_TOLERANCE * np.maximum(areas1, areas2)
    intersection_areas = np.where(is_intersecting, np.minimum(intersection_areas, np.minimum(areas1, areas2)), 0)
    union_areas = areas1 + areas2 - intersection_areas
    return (intersection_areas / np.maximum(union_areas, _MIN_DIVISOR)).clip(0, 1)


def compute_xyxy_iou(boxes1: Float[np.ndarray, "n 4"], boxes2: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, " n"]:
    """Returns the IoU of corresponding axis-aligned boxes."""
    top_left = np.maximum(boxes1[:, :2], boxes2[:, :2])
    bottom_right = np.minimum(boxes1[:, 2:], boxes2[:, 2:])
    intersection_areas = (bottom_right - top_left).clip(0).prod(axis=1)
    areas1 = (boxes1[:, 2:] - boxes1[:, :2]).prod(axis=1)
    areas2 = (boxes2[:, 2:] - boxes2[:, :2]).prod(axis=1)
    return intersection_areas / np.maximum(areas1 + areas2 - intersection_areas, _MIN_DIVISOR)


def compute_intersection_areas(boxes1: Corners, boxes2: Corners) -> Float[np.ndarray, " n"]:
    """Returns the area of the intersection of corresponding quadrilaterals, which need not be convex."""
    origins = boxes1[:, :1].astype(np.float64)  # small coordinates lose less to cancellation
    boxes1 = boxes1 - origins
    boxes2 = boxes2 - origins
    areas = np.empty(len(boxes1))
    for start in range(0, len(boxes1), _PAIRS_PER_CHUNK):
        chunk = slice(start, start + _PAIRS_PER_CHUNK)
        areas[chunk] = _integrate_edge_pairs(boxes1[chunk], boxes2[chunk])
    return areas


def _integrate_edge_pairs(boxes1: Corners, boxes2: Corners) -> Float[np.ndarray, " n"]:
    """Returns the intersection areas, without clipping one polygon by the other.

    A polygon is the signed sum of the trapezoids under its edges, so the intersection of two polygons is a signed sum
    over all pairs of their edges. Over the x interval that two edges share, their trapezoids intersect in the area
    under the lower edge: min(y1, y2) = (y1 + y2) / 2 - |y1 - y2| / 2. The first term cancels around a closed polygon,
    which leaves the integral of |y1 - y2| / 2. Shared edges and empty boxes need no special case.
    """
    # The arrays broadcast to (edges of boxes1, edges of boxes2, n). NumPy is fastest with the long axis innermost.
    edges1 = _extract_edges(boxes1, broadcast_axis=1)
    edges2 = _extract_edges(boxes2, broadcast_axis=0)
    left = np.maximum(edges1.x + np.minimum(edges1.dx, 0), edges2.x + np.minimum(edges2.dx, 0))
    right = np.minimum(edges1.x + np.maximum(edges1.dx, 0), edges2.x + np.maximum(edges2.dx, 0))
    right = np.maximum(right, left)
    left_differences = edges1.interpolate_y(left) - edges2.interpolate_y(left)
    right_differences = edges1.interpolate_y(right) - edges2.interpolate_y(right)
    # Twice the mean of |y1 - y2| is the sum of its end values, with a correction if the edges cross in between.
    end_sums = np.abs(left_differences) + np.abs(right_differences)
    crossing_corrections = 2 * np.minimum(left_differences * right_differences, 0) / np.maximum(end_sums, _MIN_DIVISOR)
    signed_widths = np.sign(edges1.dx) * np.sign(edges2.dx) * (right - left)
    return np.abs((signed_widths * (end_sums + crossing_corrections)).sum(axis=(0, 1))) / 4


def _extract_edges(corners: Corners, *, broadcast_axis: int) -> _Edges:
    """Returns arrays of the shape (4, n), with a new axis of length 1 at `broadcast_axis`."""
    start_points = np.ascontiguousarray(corners.transpose(2, 1, 0))
    edge_vectors = np.roll(start_points, -1, axis=1) - start_points
    x, y = np.expand_dims(start_points, 1 + broadcast_axis)
    dx, dy = np.expand_dims(edge_vectors, 1 + broadcast_axis)
    return _Edges(x, y, dx, dy)


def find_overlapping_pairs(
    boxes1: Real[np.ndarray, "n 4"], boxes2: Real[np.ndarray, "m 4"], mask: Bool[np.ndarray, "n m"] | bool = True
) -> tuple[Int[np.ndarray, " pairs"], ...]:
    """Returns the indices into `boxes1` and `boxes2` of the axis-aligned boxes that overlap, where `mask` is true."""
    left1, top1, right1, bottom1 = boxes1.T[..., None]
    left2, top2, right2, bottom2 = boxes2.T
    return np.nonzero((left1 < right2) & (left2 < right1) & (top1 < bottom2) & (top2 < bottom1) & mask)


def compute_iou_matrix(
    boxes1: Corners, boxes2: Corners, mask: Bool[np.ndarray, "n m"] | bool = True
) -> Float[np.ndarray, "n m"]:
    """Returns the IoU of every quadrilateral in `boxes1` with every one in `boxes2`, or 0 where `mask` is false."""
    rows, columns = find_overlapping_pairs(corners_to_xyxy(boxes1), corners_to_xyxy(boxes2), mask)
    iou_matrix = np.zeros((len(boxes1), len(boxes2)))
    iou_matrix[rows, columns] = compute_polygon_iou(boxes1[rows], boxes2[columns])
    return iou_matrix


def apply_nms(
    boxes: Float[np.ndarray, "n box"],
    labels: Int[np.ndarray, " n"],
    iou_threshold: float,
    cross_class_iou_threshold: float,
    max_detections: int,
) -> Int[np.ndarray, " k"]:
    """Returns the indices of the boxes that greedy NMS keeps, in ascending order.

    The boxes are processed in blocks. Within a block, suppression is resolved sequentially. The block's remaining boxes
    then suppress all later boxes in one vectorized step.

    Args:
        boxes: Axis-aligned boxes (4 columns) or rotated boxes (5 columns), sorted by descending score.
        labels: The class ID of each box.
        iou_threshold: A box is suppressed if its IoU with a kept box of the same class exceeds this.
        cross_class_iou_threshold: The same for a kept box of another class. 1 disables suppression across classes.
        max_detections: The largest number of indices to return.
    """
    boxes = boxes.astype(np.float64)
    corners = boxes_to_corners(boxes)
    bounds = corners_to_xyxy(corners).astype(np.float32)

    def compute_iou(indices1: Int[np.ndarray, " pairs"], indices2: Int[np.ndarray, " pairs"]) -> np.ndarray:
        if boxes.shape[1] == 4:
            return compute_xyxy_iou(boxes[indices1], boxes[indices2])
        return compute_polygon_iou(corners[indices1], corners[indices2])

    def compute_suppression_matrix(
        row_indices: Int[np.ndarray, " rows"], column_indices: Int[np.ndarray, " columns"]
    ) -> Bool[np.ndarray, "rows columns"]:
        """Returns whether each row's box, if it is kept, suppresses each column's box."""
        rows, columns = find_overlapping_pairs(bounds[row_indices], bounds[column_indices])
        indices1 = row_indices[rows]
        indices2 = column_indices[columns]
        thresholds = np.where(labels[indices1] == labels[indices2], iou_threshold, cross_class_iou_threshold)
        can_suppress = (indices1 < indices2) & (thresholds < 1)
        iou = compute_iou(indices1[can_suppress], indices2[can_suppress])
        suppression_matrix = np.zeros((len(row_indices), len(column_indices)), bool)
        suppression_matrix[rows[can_suppress], columns[can_suppress]] = iou > thresholds[can_suppress]
        return suppression_matrix

    keep_indices: list[int] = []
    pending_indices = np.arange(len(boxes))
    while len(pending_indices) > 0 and len(keep_indices) < max_detections:
        block_indices = pending_indices[:_NMS_BLOCK_SIZE]
        pending_indices = pending_indices[_NMS_BLOCK_SIZE:]
        keep_mask = np.ones(len(block_indices), bool)
        for row, suppressed_mask in enumerate(compute_suppression_matrix(block_indices, block_indices)):
            if keep_mask[row]:
                keep_mask &= ~suppressed_mask
        block_keep_indices = block_indices[keep_mask]
        keep_indices += block_keep_indices.tolist()
        is_suppressed = compute_suppression_matrix(block_keep_indices, pending_indices).any(axis=0)
        pending_indices = pending_indices[~is_suppressed]
    return np.array(keep_indices[:max_detections], int)
