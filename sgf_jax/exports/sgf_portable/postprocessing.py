"""Converts a network's outputs to detections in the source image as sgf-jax does, for NumPy or PyTorch arrays."""

import math

from .arrays import Array, Detections, get_array_namespace
from .boxes import xyxy_to_rotated
from .nms import rotated_nms, vote_on_boxes
from .preprocessing import PreparedImage
from .settings import Settings
from .tiles import Tile, merge_tiles


def finish(
    settings: Settings, frame: PreparedImage, boxes: Array, scores: Array, labels: Array, threshold: float = 0.25
) -> Detections:
    """Returns one image's boxes, scores and class IDs, in its own pixels and sorted by descending score.

    It applies the threshold and any NMS and box voting to each tile, and then merges the tiles.

    Args:
        settings: The content of export.json, which a loaded network has as `settings`.
        frame: The result of `prepare`.
        boxes: The network's boxes for `frame.inputs`, of shape (tiles, k, 4 or 5).
        scores: Their scores, of shape (tiles, k).
        labels: Their class IDs, of shape (tiles, k).
        threshold: The minimum score of a detection.
    """
    if hasattr(boxes, "detach"):  # merging modifies boxes in place, which autograd must not record
        boxes = boxes.detach()
        scores = scores.detach()
    tile_count = len(frame.tiles)
    boxes = boxes.reshape(tile_count, -1, boxes.shape[-1])
    scores = scores.reshape(tile_count, -1)
    labels = labels.reshape(tile_count, -1)
    map_boxes_to_source = _map_rotated_boxes if settings["rotated"] else _map_axis_aligned_boxes
    tile_detections = []
    for index, tile in enumerate(frame.tiles):
        candidates = (boxes[index], scores[index], labels[index])
        tile_boxes, tile_scores, tile_class_ids = _filter_candidates(settings, candidates, threshold)
        source_boxes, visible_mask = map_boxes_to_source(tile_boxes, frame, tile)
        tile_detections.append((source_boxes[visible_mask], tile_scores[visible_mask], tile_class_ids[visible_mask]))
    return merge_tiles(tile_detections, frame.tiles, settings["tiling"])


def _filter_candidates(settings: Settings, candidates: Detections, threshold: float) -> Detections:
    """Returns one tile's detections after NMS, box voting and the threshold. `candidates` are sorted by score."""
    boxes, scores, class_ids = candidates
    nms = settings["nms"]
    voting = settings["box_voting"]
    # Voting can raise a score above the threshold.
    min_score = threshold / voting["max_score_gain"] if voting else threshold
    count = int((scores >= min_score).sum())
    if not nms:
        return boxes[:count], scores[:count], class_ids[:count]

    rotated_boxes = boxes if settings["rotated"] else xyxy_to_rotated(boxes)
    keep_indices = rotated_nms(
        rotated_boxes[:count],
        class_ids[:count],
        same_class=nms["same_class"],
        other_class=nms["other_class"],
        limit=nms["limit"],
    )
    if not voting:
        return boxes[keep_indices], scores[keep_indices], class_ids[keep_indices]

    voted_boxes, voted_scores = vote_on_boxes(
        boxes,
        scores,
        class_ids,
        keep_indices,
        iou_threshold=nms["same_class"],
        typical_support=voting["typical_support"],
        max_score_gain=voting["max_score_gain"],
    )
    score_values = voted_scores.tolist()
    order = [index for index, score in enumerate(score_values) if score >= threshold]
    order.sort(key=lambda index: score_values[index], reverse=True)
    return voted_boxes[order], voted_scores[order], class_ids[keep_indices][order]


def _map_axis_aligned_boxes(boxes: Array, prepared_image: PreparedImage, tile: Tile) -> tuple[Array, Array]:
    """Returns the boxes in source pixels, clipped to `tile`, and a mask of those that still have an area."""
    xp = get_array_namespace(boxes)
    offset_x, offset_y = prepared_image.padding_offset
    scale_x, scale_y = prepared_image.scale_factor
    width, height = prepared_image.resized_size
    x1, x2 = (boxes[:, 0::2].T - offset_x).clip(0, width) / scale_x + tile.left
    y1, y2 = (boxes[:, 1::2].T - offset_y).clip(0, height) / scale_y + tile.top
    return xp.stack([x1, y1, x2, y2], axis=1), (x2 > x1) & (y2 > y1)


def _map_rotated_boxes(boxes: Array, prepared_image: PreparedImage, tile: Tile) -> tuple[Array, Array]:
    """Returns the boxes in source pixels, with the long side first, and a mask of those that touch `tile`.

    They are not clipped, because that would change their angles.
    """
    xp = get_array_namespace(boxes)
    offset_x, offset_y = prepared_image.padding_offset
    scale_x, scale_y = prepared_image.scale_factor
    x, y, widths, heights, angles = boxes.T
    x = x - offset_x
    y = y - offset_y
    outside_x = abs(x - x.clip(0, prepared_image.resized_size.width))
    outside_y = abs(y - y.clip(0, prepared_image.resized_size.height))
    visible_mask = xp.maximum(outside_x, outside_y) <= heights / 2

    # Unequal scale factors make a parallelogram of a box. The result keeps its width's side and its area.
    dx = xp.cos(angles) / scale_x
    dy = xp.sin(angles) / scale_y
    width_scales = xp.hypot(dx, dy)
    widths = widths * width_scales
    heights = heights / width_scales / (scale_x * scale_y)
    # This wraps the angle to [-pi / 2, pi / 2), and adds pi / 2 where the two sides are swapped.
    angle_offsets = xp.where(widths < heights, math.pi, math.pi / 2)
    angles = (xp.arctan2(dy, dx) + angle_offsets) % math.pi - math.pi / 2
    center_x = x / scale_x + tile.left
    center_y = y / scale_y + tile.top
    long_sides = xp.maximum(widths, heights)
    short_sides = xp.minimum(widths, heights)
    return xp.stack([center_x, center_y, long_sides, short_sides, angles], axis=1), visible_mask
