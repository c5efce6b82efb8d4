"""Non-maximum suppression (NMS) with exact rotated IoU, and box voting, for NumPy or PyTorch arrays."""

from .arrays import Array, get_array_namespace
from .boxes import boxes_to_corners, compute_intersection_areas

_MIN_IOU = 1e-9  # rounding error gives disjoint boxes an IoU below this, which a threshold of 0 must ignore
_MIN_SCORE = 1e-37  # close to the smallest normal float32; prevents a division by zero


def rotated_nms(boxes: Array, labels: Array, same_class: float, other_class: float, limit: int) -> list[int]:
    """Returns the indices of the boxes that greedy NMS keeps.

    Args:
        boxes: Rows of (cx, cy, width, height, angle in radians), sorted by descending score.
        labels: The class ID of each box.
        same_class: The IoU above which a kept box suppresses a later box of its class.
        other_class: The IoU above which it suppresses a later box of another class.
        limit: The maximum number of boxes to keep.
    """
    xp = get_array_namespace(boxes)
    boxes = xp.asarray(boxes, dtype=xp.float64)
    corners = boxes_to_corners(boxes)
    centers = boxes[:, :2]
    areas = boxes[:, 2] * boxes[:, 3]
    radii = xp.hypot(boxes[:, 2], boxes[:, 3]) / 2
    is_pending = areas >= 0  # true for every valid box
    keep_indices: list[int] = []
    while len(keep_indices) < limit and is_pending.any():
        index = int(xp.asarray(is_pending, dtype=xp.uint8).argmax())  # PyTorch has no argmax of booleans
        keep_indices.append(index)
        is_pending[index] = False

        # Two boxes can intersect only if their circumscribed circles do.
        origin = centers[index]
        dx, dy = (centers - origin).T
        (neighbors,) = xp.where(is_pending & (xp.hypot(dx, dy) < radii + radii[index]))
        intersection_areas = compute_intersection_areas(corners[index, None] - origin, corners[neighbors] - origin)
        ious = intersection_areas / (areas[index] + areas[neighbors] - intersection_areas)
        is_same_class = labels[neighbors] == labels[index]
        exceeds_threshold = xp.where(is_same_class, ious > same_class, ious > other_class)
        is_pending[neighbors[exceeds_threshold & (ious > _MIN_IOU)]] = False
    return keep_indices


def vote_on_boxes(
    boxes: Array,
    scores: Array,
    class_ids: Array,
    keep_indices: list[int],
    *,
    iou_threshold: float,
    typical_support: float,
    max_score_gain: float,
) -> tuple[Array, Array]:
    """Returns the boxes and scores at `keep_indices`, refined by box voting (Gidaris and Komodakis, 2015).

    A candidate votes for each earlier kept box of its class with which its IoU exceeds `iou_threshold`. The kept box
    becomes the mean of its voters, weighted by their squared scores relative to its own. The sum of the weights is the
    box's support. The score grows with it, because several anchors detect a true object and few a false positive.

    Args:
        boxes: All candidates as (x1, y1, x2, y2), sorted by descending score.
        scores: Their scores.
        class_ids: Their classes.
        keep_indices: The candidates that NMS kept.
        iou_threshold: The IoU that a voter must exceed.
        typical_support: The support at which a low score is unchanged.
        max_score_gain: The largest factor by which a score grows.
    """
    xp = get_array_namespace(boxes)
    kept_boxes = boxes[keep_indices]
    kept_scores = scores[keep_indices]
    top_left = xp.maximum(kept_boxes[:, None, :2], boxes[:, :2])
    bottom_right = xp.minimum(kept_boxes[:, None, 2:], boxes[:, 2:])
    intersection_areas = (bottom_right - top_left).clip(min=0).prod(axis=2)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    union_areas = areas[keep_indices][:, None] + areas - intersection_areas

    indices = xp.arange(len(boxes), device=boxes.device)
    is_later = indices[keep_indices][:, None] < indices
    is_same_class = class_ids[keep_indices][:, None] == class_ids
    is_voter = (intersection_areas > iou_threshold * union_areas) & is_same_class & is_later

    weights = (is_voter * scores / kept_scores[:, None].clip(min=_MIN_SCORE)) ** 2
    support = 1 + weights.sum(axis=1)  # a kept box votes for itself
    voted_boxes = (kept_boxes + weights @ boxes) / support[:, None]
    gains = xp.sqrt(support / typical_support).clip(max=max_score_gain)
    return voted_boxes, xp.tanh(gains * kept_scores)  # tanh is monotonic, and stays below 1
