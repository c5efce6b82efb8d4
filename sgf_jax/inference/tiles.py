"""Sliced inference: divides a large image into overlapping tiles, and merges the detections of those tiles."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from sgf_jax.boxes.corners import Corners, boxes_to_corners, corners_to_xyxy, fit_min_area_rectangles
from sgf_jax.boxes.overlap import compute_intersection_areas, find_overlapping_pairs
from sgf_jax.formats.interface import has_rotated_layout
from sgf_jax.models.detection_model import BoxPredictions
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.structures import ImageSize

Tiles = Int[np.ndarray, "tiles 4"]  # left, top, right, bottom

# These three are fractions of a tile's side. An inner edge is a tile's edge that is not an edge of the image.
TILE_OVERLAP = 0.2  # the minimum overlap of adjacent tiles
_EDGE_MARGIN = TILE_OVERLAP / 4  # a box centered this near an inner edge is left to the tile that covers more of it
_TRUNCATION_MARGIN = 0.01  # a box that ends this near an inner edge may continue beyond it

# IoU thresholds for two tiles' boxes, within the region that both tiles cover.
_SAME_OBJECT_IOU = 0.5
_SAME_LOCATION_IOU = 0.2

_TRUNCATED_PRIORITY = 0.5  # multiplies a truncated box's score when a group's best box is chosen
_MIN_RELATIVE_SCALE = 0.5  # an image is tiled if resizing would shrink it below this fraction of the training scale
_MIN_TILE_SIDE = 32  # pixels


def choose_tile_side(size: ImageSize, config: ExperimentConfig, training_scale: float) -> int:
    """Returns the side of a tile in the image's pixels, or 0 if the image is not tiled.

    Args:
        size: The image's size.
        config: Its `eval.tile` is the side itself, or 0 to never tile, or negative to tile only large images.
        training_scale: The run's median of input pixels per source pixel.
    """
    is_automatic = config.eval.tile < 0
    untiled_scale = config.eval.image_size / max(size)
    if is_automatic and untiled_scale >= training_scale * _MIN_RELATIVE_SCALE:
        return 0
    return _compute_tile_side(config, training_scale)


def describe_tiling(config: ExperimentConfig, training_scale: float) -> dict[str, float]:
    """Returns the `tiling` section of export.json, with which an export tiles and merges as this module does."""
    return {
        "side": _compute_tile_side(config, training_scale),
        "is_forced": config.eval.tile > 0,
        "min_scale": training_scale * _MIN_RELATIVE_SCALE,
        "overlap": TILE_OVERLAP,
        "edge_margin": _EDGE_MARGIN,
        "truncation_margin": _TRUNCATION_MARGIN,
        "same_object_iou": _SAME_OBJECT_IOU,
        "same_location_iou": _SAME_LOCATION_IOU,
    }


def compute_tile_grid(size: ImageSize, side_length: int) -> Tiles:
    """Returns evenly spaced tiles of equal size, in row-major order. A `side_length` of 0 gives a single tile."""
    column_spans = _compute_spans(size.width, side_length)
    row_spans = _compute_spans(size.height, side_length)
    return np.array([(left, top, right, bottom) for top, bottom in row_spans for left, right in column_spans])


def merge_tiles(tile_detections: Sequence[BoxPredictions], tiles: Tiles, *, multi_label: bool) -> BoxPredictions:
    """Returns the detections of all tiles without duplicates, sorted by descending score.

    Plain NMS across tiles would fail, because a box that a tile's edge truncates has a low IoU with the complete box
    from the adjacent tile. So the IoU of two tiles' boxes is computed after clipping both to the region that both
    tiles cover. That matches two complete boxes, a complete box with a truncated one, and the fragments of an object
    that is too large for any tile. The steps are:

    1. A box whose center is near an inner edge is dropped, because the adjacent tile covers more of its object.
    2. Pairs of boxes whose clipped IoU exceeds `_SAME_OBJECT_IOU` are joined into groups, greedily by descending sum
       of scores. A group has at most one box per tile, since each tile has had its own NMS.
    3. Each group keeps its best box, with the group's highest score. Truncated boxes have a lower priority. If the best
       box is truncated, it grows to enclose the group.
    4. A group's best box suppresses the ungrouped boxes that have a lower score, overlap it by more than
       `_SAME_LOCATION_IOU`, and lie well inside its tile. That tile covered them and detected nothing, and without
       this step the false positives of all overlapping tiles would add up.

    Args:
        tile_detections: Each tile's detections, in pixels of the complete image.
        tiles: The result of `compute_tile_grid`.
        multi_label: Whether an object may be detected under several classes. If so, only boxes of one class match.
    """
    if len(tile_detections) == 1:
        return tile_detections[0]
    boxes, scores, class_ids = (np.concatenate(arrays) for arrays in zip(*tile_detections, strict=True))
    box_counts = [len(detections.scores) for detections in tile_detections]
    tile_indices = np.repeat(np.arange(len(tiles)), box_counts)
    inner_edges = _find_inner_edges(tiles)[tile_indices]
    tile_side = max(tiles[0, 2:] - tiles[0, :2])
    corners = boxes_to_corners(boxes.astype(np.float64))
    bounds = corners_to_xyxy(corners)

    # Step 1.
    centers_as_boxes = np.tile(corners.mean(axis=1), 2)
    keep_mask = _measure_clearance(centers_as_boxes, inner_edges) >= _EDGE_MARGIN * tile_side

    # Step 2.
    box_indices_by_tile = [np.flatnonzero(keep_mask & (tile_indices == index)) for index in range(len(tiles))]
    pairs, ious = _compute_cross_tile_ious(corners, bounds, box_indices_by_tile, tiles)
    if multi_label:
        ious = np.where(class_ids[pairs[:, 0]] == class_ids[pairs[:, 1]], ious, 0)
    same_object_pairs = pairs[ious > _SAME_OBJECT_IOU]
    pair_order = np.argsort(-scores[same_object_pairs].sum(axis=1), kind="stable")
    groups = _group_pairs(same_object_pairs[pair_order].tolist(), tile_indices.tolist())

    # Step 3.
    is_truncated = _measure_clearance(bounds, inner_edges) < _TRUNCATION_MARGIN * tile_side
    priorities = scores * np.where(is_truncated, _TRUNCATED_PRIORITY, 1)
    is_ungrouped = keep_mask.copy()
    fit_boxes = fit_min_area_rectangles if has_rotated_layout(boxes) else corners_to_xyxy
    for group in groups:
        best_index = group[priorities[group].argmax()]
        is_ungrouped[group] = False
        keep_mask[group] = False
        keep_mask[best_index] = True
        scores[best_index] = scores[group].max()
        if is_truncated[best_index]:
            group_points = corners[group].reshape(1, -1, 2)
            boxes[best_index] = fit_boxes(group_points)[0]

    # Step 4. Either box of a pair may suppress the other, so each pair is tested in both orders.
    same_location_pairs = pairs[ious > _SAME_LOCATION_IOU]
    suppressors, candidates = np.concatenate([same_location_pairs, same_location_pairs[:, ::-1]]).T
    is_best_of_group = keep_mask & ~is_ungrouped
    has_lower_score = scores[candidates] < scores[suppressors]
    is_inside_tile = _measure_clearance(bounds[candidates], inner_edges[suppressors]) > _EDGE_MARGIN * tile_side
    is_suppressed = is_best_of_group[suppressors] & is_ungrouped[candidates] & has_lower_score & is_inside_tile
    keep_mask[candidates[is_suppressed]] = False

    detections = BoxPredictions(boxes=boxes, scores=scores, labels=class_ids).select(keep_mask)
    return detections.select(np.argsort(-detections.scores, kind="stable"))


def _compute_tile_side(config: ExperimentConfig, training_scale: float) -> int:
    """Returns `eval.tile`, or if that is negative, a side that is derived from the training scale.

    Tiles get the scale at which a typical training image is evaluated, but are not enlarged more than in training.
    """
    if config.eval.tile >= 0:
        return config.eval.tile
    evaluation_scale = training_scale
    if not config.train.zoom:
        training_long_side = config.train.source_size or config.train.image_size
        evaluation_scale *= config.eval.image_size / training_long_side
    tile_scale = max(min(evaluation_scale, 1), training_scale)
    return max(round(config.eval.image_size / tile_scale), _MIN_TILE_SIDE)


def _compute_spans(image_length: int, side_length: int) -> list[tuple[int, int]]:
    """Returns the start and the end of each tile along one axis."""
    tile_length = min(side_length or image_length, image_length)
    last_start = image_length - tile_length
    max_stride = tile_length * (1 - TILE_OVERLAP)
    tile_count = math.ceil(last_start / max_stride) + 1
    starts = np.linspace(0, last_start, tile_count).round().astype(int).tolist()
    return [(start, start + tile_length) for start in starts]


def _find_inner_edges(tiles: Tiles) -> Float[np.ndarray, "tiles 4"]:
    """Returns `tiles`, with each edge that is also an edge of the image moved outward to infinity."""
    image_bounds = np.concatenate([tiles[0, :2], tiles[-1, 2:]])
    is_inner_edge = tiles != image_bounds
    return np.where(is_inner_edge, tiles, [-np.inf, -np.inf, np.inf, np.inf])


def _measure_clearance(
    bounds: Float[np.ndarray, "n 4"], inner_edges: Float[np.ndarray, "n 4"]
) -> Float[np.ndarray, " n"]:
    """Returns each xyxy box's distance to the nearest of its inner edges, which is negative if it crosses one."""
    return ((bounds - inner_edges) * (1, 1, -1, -1)).min(axis=1)


def _compute_cross_tile_ious(
    corners: Corners,
    bounds: Float[np.ndarray, "n 4"],
    box_indices_by_tile: Sequence[Int[np.ndarray, " _boxes"]],
    tiles: Tiles,
) -> tuple[Int[np.ndarray, "pairs 2"], Float[np.ndarray, " pairs"]]:
    """Returns the index pairs of overlapping boxes from two tiles, and their IoU within the region that both cover."""

    def clip_boxes(tile_index: int, region: Int[np.ndarray, "4"]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the tile's boxes that overlap `region`, and their areas inside it."""
        box_indices = box_indices_by_tile[tile_index]
        overlapping_rows, _ = find_overlapping_pairs(bounds[box_indices], region[None])
        box_indices = box_indices[overlapping_rows]
        region_corners = boxes_to_corners(np.tile(region, (len(box_indices), 1)))
        return box_indices, compute_intersection_areas(corners[box_indices], region_corners)

    pairs = []
    ious = []
    upper_triangle = ~np.tri(len(tiles), dtype=bool)  # selects each unordered pair of tiles once
    for tile_index1, tile_index2 in zip(*find_overlapping_pairs(tiles, tiles, upper_triangle), strict=True):
        top_left = np.maximum(tiles[tile_index1, :2], tiles[tile_index2, :2])
        bottom_right = np.minimum(tiles[tile_index1, 2:], tiles[tile_index2, 2:])
        shared_region = np.concatenate([top_left, bottom_right])
        box_indices1, clipped_areas1 = clip_boxes(tile_index1, shared_region)
        box_indices2, clipped_areas2 = clip_boxes(tile_index2, shared_region)
        rows1, rows2 = find_overlapping_pairs(bounds[box_indices1], bounds[box_indices2])
        intersection_areas = compute_intersection_areas(corners[box_indices1[rows1]], corners[box_indices2[rows2]])
        union_areas = clipped_areas1[rows1] + clipped_areas2[rows2] - intersection_areas
        pairs.append(np.column_stack([box_indices1[rows1], box_indices2[rows2]]))
        ious.append(intersection_areas / np.maximum(union_areas, 1e-12))
    return np.concatenate(pairs), np.concatenate(ious)


def _group_pairs(pairs: Sequence[Sequence[int]], tile_indices: Sequence[int]) -> list[list[int]]:
    """Returns the groups of box indices that result from joining `pairs` in order.

    A pair is skipped if the joined group would have two boxes of one tile.
    """
    group_by_box: dict[int, list[int]] = {}
    for index1, index2 in pairs:
        joined_group = group_by_box.get(index1, [index1]) + group_by_box.get(index2, [index2])
        distinct_tile_indices = {tile_indices[index] for index in joined_group}
        if len(distinct_tile_indices) == len(joined_group):
            group_by_box |= dict.fromkeys(joined_group, joined_group)
    return [group for index, group in group_by_box.items() if index == group[0]]
