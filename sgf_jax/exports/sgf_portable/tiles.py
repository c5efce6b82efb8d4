"""Splits a large image into overlapping tiles, and merges their detections, for NumPy or PyTorch arrays."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .arrays import Array, Detections, ImageSize, get_array_namespace
from .boxes import boxes_to_corners, compute_intersection_areas, fit_axis_aligned_box, fit_min_area_rectangle
from .settings import Settings

IndexPair = tuple[int, int]

_TRUNCATED_PRIORITY = 0.5  # multiplies a truncated box's score when a group's best box is chosen


class Tile(NamedTuple):
    """A rectangle in the pixels of the source image."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> ImageSize:
        """The width and height."""
        return ImageSize(width=self.right - self.left, height=self.bottom - self.top)


def compute_tile_grid(size: ImageSize, tile_size: ImageSize, *, border_width: int, min_overlap: float) -> list[Tile]:
    """Returns evenly spaced tiles of equal size, in row-major order.

    Args:
        size: The size of the area to cover.
        tile_size: The size of a tile, which is clipped to `size`.
        border_width: The offset of that area from the image's top left corner, in pixels.
        min_overlap: The fraction of a tile's side that adjacent tiles have in common, at least.
    """
    column_spans = _compute_spans(size.width, tile_size.width, offset=border_width, min_overlap=min_overlap)
    row_spans = _compute_spans(size.height, tile_size.height, offset=border_width, min_overlap=min_overlap)
    return [Tile(left, top, right, bottom) for top, bottom in row_spans for left, right in column_spans]


def _compute_spans(length: int, tile_length: int, *, offset: int, min_overlap: float) -> list[tuple[int, int]]:
    """Returns the start and the end of each tile along one axis."""
    tile_length = min(tile_length, length)
    interval_count = math.ceil((length - tile_length) / (tile_length * (1 - min_overlap)))
    stride = (length - tile_length) / max(interval_count, 1)
    starts = [offset + round(index * stride) for index in range(interval_count + 1)]
    return [(start, start + tile_length) for start in starts]


def merge_tiles(tile_detections: Sequence[Detections], tiles: Sequence[Tile], tiling: Settings) -> Detections:
    """Returns the detections of all tiles without duplicates, sorted by descending score.

    An inner edge is an edge of a tile that is not an edge of the image. Margins are fractions of a tile's long side.

    1. A box whose center is within `edge_margin` of an inner edge is dropped, as the adjacent tile covers more of it.
    2. Boxes from different tiles form a group if their IoU, within the area that both tiles cover, exceeds
       `same_object_iou`. That restriction also matches a truncated box with the complete one.
    3. Each group keeps its best box, with the group's highest score. A box within `truncation_margin` of an inner edge
       counts as truncated, and has a lower priority. If the best box is truncated, it grows to enclose the group.
    4. A group's best box suppresses the ungrouped boxes that have a lower score, overlap it by more than
       `same_location_iou`, and are clear of its tile's inner edges. Otherwise each tile would add its false positives.

    Args:
        tile_detections: Each tile's detections, in the pixels of the source image.
        tiles: The result of `compute_tile_grid`.
        tiling: The `tiling` section of export.json, which holds the margins and thresholds.
    """
    if len(tiles) == 1:
        return tile_detections[0]
    tile_boxes, tile_scores, tile_class_ids = zip(*tile_detections, strict=True)
    xp = get_array_namespace(tile_boxes[0])
    boxes = xp.concatenate(tile_boxes)
    scores = xp.concatenate(tile_scores).tolist()
    class_ids = xp.concatenate(tile_class_ids)
    tile_indices = []
    for tile_index, boxes_in_tile in enumerate(tile_boxes):
        tile_indices += [tile_index] * len(boxes_in_tile)
    corners = boxes_to_corners(boxes)
    bounds = xp.concatenate([xp.amin(corners, axis=1), xp.amax(corners, axis=1)], axis=1).tolist()
    image_bounds = Tile(tiles[0].left, tiles[0].top, tiles[-1].right, tiles[-1].bottom)

    keep_indices = set()
    is_truncated = []
    for index, (x, y) in enumerate(corners.mean(axis=1).tolist()):
        tile = tiles[tile_indices[index]]
        if _measure_clearance((x, y, x, y), tile, image_bounds) >= tiling["edge_margin"]:
            keep_indices.add(index)
        is_truncated.append(_measure_clearance(bounds[index], tile, image_bounds) < tiling["truncation_margin"])

    ious = _compute_cross_tile_ious(corners, sorted(keep_indices), tile_indices, tiles)
    duplicate_pairs = [pair for pair, iou in ious.items() if iou > tiling["same_object_iou"]]
    duplicate_pairs.sort(key=lambda pair: sum(scores[index] for index in pair), reverse=True)
    fit_box = fit_axis_aligned_box if boxes.shape[1] == 4 else fit_min_area_rectangle
    best_indices = set()
    for group in _group_pairs(duplicate_pairs, tile_indices):
        best_index = max(group, key=lambda index: scores[index] * (_TRUNCATED_PRIORITY if is_truncated[index] else 1))
        best_indices.add(best_index)
        keep_indices -= set(group) - {best_index}
        scores[best_index] = max(scores[index] for index in group)
        if is_truncated[best_index]:
            boxes[best_index] = fit_box(corners[group].reshape(-1, 2))

    overlapping_pairs = [pair for pair, iou in ious.items() if iou > tiling["same_location_iou"]]
    for pair in overlapping_pairs:
        for best_index, index in itertools.permutations(pair):
            if best_index in best_indices and index not in best_indices and scores[index] < scores[best_index]:
                best_tile = tiles[tile_indices[best_index]]
                if _measure_clearance(bounds[index], best_tile, image_bounds) > tiling["edge_margin"]:
                    keep_indices.discard(index)

    order = sorted(keep_indices, key=lambda index: (-scores[index], index))
    merged_scores = xp.asarray([scores[index] for index in order], dtype=tile_scores[0].dtype)
    return boxes[order], merged_scores, class_ids[order]


def _measure_clearance(box: Sequence[float], tile: Tile, image_bounds: Tile) -> float:
    """Returns the distance from an axis-aligned box to the nearest inner edge of `tile`, over the tile's long side.

    It is negative if the box crosses that edge.
    """
    x1, y1, x2, y2 = box
    distances = (x1 - tile.left, y1 - tile.top, tile.right - x2, tile.bottom - y2)
    edges = zip(distances, tile, image_bounds, strict=True)
    inner_distances = [distance for distance, tile_edge, image_edge in edges if tile_edge != image_edge]
    return min(inner_distances) / max(tile.size)


def _compute_cross_tile_ious(
    corners: Array, indices: Sequence[int], tile_indices: Sequence[int], tiles: Sequence[Tile]
) -> dict[IndexPair, float]:
    """Returns the IoU of each pair of nearby boxes from two tiles, within the area that both tiles cover.

    Only the boxes at `indices`, which are sorted, are compared.
    """
    xp = get_array_namespace(corners)
    top_left = xp.amin(corners, axis=1)
    bottom_right = xp.amax(corners, axis=1)
    indices_by_tile = {
        tile_index: xp.asarray(list(group))
        for tile_index, group in itertools.groupby(indices, key=lambda index: tile_indices[index])
    }
    ious: dict[IndexPair, float] = {}
    for tile_index1, tile_index2 in itertools.combinations(indices_by_tile, 2):
        region = _intersect_tiles(tiles[tile_index1], tiles[tile_index2])
        if min(region.size) <= 0:
            continue
        region_box = xp.asarray(region, dtype=xp.float64)
        region_corners = boxes_to_corners(region_box[None])
        indices1 = _select_overlapping(indices_by_tile[tile_index1], top_left, bottom_right, region_box)
        indices2 = _select_overlapping(indices_by_tile[tile_index2], top_left, bottom_right, region_box)
        starts_before_end = top_left[indices1, None] < bottom_right[indices2]
        ends_after_start = bottom_right[indices1, None] > top_left[indices2]
        rows, columns = xp.where((starts_before_end & ends_after_start).all(axis=2))
        indices1 = indices1[rows]
        indices2 = indices2[columns]

        intersection_areas = compute_intersection_areas(corners[indices1], corners[indices2])
        visible_areas1 = compute_intersection_areas(corners[indices1], region_corners)
        visible_areas2 = compute_intersection_areas(corners[indices2], region_corners)
        pair_ious = intersection_areas / (visible_areas1 + visible_areas2 - intersection_areas).clip(min=1e-12)
        pairs = zip(indices1.tolist(), indices2.tolist(), strict=True)
        ious.update(zip(pairs, pair_ious.tolist(), strict=True))
    return ious


def _intersect_tiles(tile1: Tile, tile2: Tile) -> Tile:
    """Returns the area that both tiles cover. If they are disjoint, its width or height is at most 0."""
    return Tile(
        left=max(tile1.left, tile2.left),
        top=max(tile1.top, tile2.top),
        right=min(tile1.right, tile2.right),
        bottom=min(tile1.bottom, tile2.bottom),
    )


def _select_overlapping(indices: Array, top_left: Array, bottom_right: Array, region_box: Array) -> Array:
    """Returns those of `indices` whose bounding boxes overlap the axis-aligned `region_box`."""
    overlaps_by_axis = (top_left[indices] < region_box[2:]) & (bottom_right[indices] > region_box[:2])
    return indices[overlaps_by_axis.all(axis=1)]


def _group_pairs(pairs: Sequence[IndexPair], tile_indices: Sequence[int]) -> list[list[int]]:
    """Returns the groups that result from joining `pairs` in order. A group has at most one box from each tile."""
    group_by_index: dict[int, list[int]] = {}
    for index1, index2 in pairs:
        group = group_by_index.get(index1, [index1]) + group_by_index.get(index2, [index2])
        if len({tile_indices[index] for index in group}) == len(group):
            group_by_index.update(dict.fromkeys(group, group))
    return [group for index, group in group_by_index.items() if index == group[0]]
