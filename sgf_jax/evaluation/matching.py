"""Matches detections to ground truth, vectorized over all images and classes of a split.

At a given IoU threshold, detections are processed by descending score. A detection is a true positive if an unmatched
ground-truth box of the same image and class reaches the threshold; it is then matched to the box with the highest IoU.
Any other detection is a false positive, and a ground-truth box that stays unmatched is a false negative.

A dense IoU matrix would need quadratic memory on an orthophoto with 100,000 objects. So a sweep along the x axis finds
the pairs of boxes that intersect, and matching runs on the sparse list of pairs that reach the lowest threshold.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sgf_jax.boxes.corners import compute_signed_areas, xyxy_to_xywh
from sgf_jax.boxes.overlap import compute_polygon_iou
from sgf_jax.boxes.tables import BoxTable

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100
UNMATCHED = -1  # in place of a ground-truth index

_MIN_IOU = IOU_THRESHOLDS[0]
_MIN_AREA = np.finfo(float).tiny  # avoids division by zero
_PAIRS_PER_CHUNK = 1 << 16  # bounds the sweep's memory


class CandidatePairs(NamedTuple):
    """Pairs of a detection and a ground-truth box, sorted by detection index and then by descending IoU."""

    detection_indices: Int[np.ndarray, " pairs"]
    ground_truth_indices: Int[np.ndarray, " pairs"]
    ious: Float[np.ndarray, " pairs"]

    def select(self, rows: np.ndarray) -> "CandidatePairs":
        """Returns the pairs at `rows`, which is a boolean mask or an index array."""
        return CandidatePairs(self.detection_indices[rows], self.ground_truth_indices[rows], self.ious[rows])

    def select_best_per_detection(self) -> "CandidatePairs":
        """Returns each detection's pair with the highest IoU."""
        is_first_of_detection = np.diff(self.detection_indices, prepend=-1) != 0
        return self.select(is_first_of_detection)


def find_candidate_pairs(
    detections: BoxTable, ground_truth: BoxTable, *, axis_aligned: bool, prefer_last_on_tie: bool = False
) -> CandidatePairs:
    """Returns the pairs of the same image and class that have an IoU of at least 0.5.

    Args:
        detections: The detected boxes.
        ground_truth: The ground-truth boxes.
        axis_aligned: Whether to use the IoU of the enclosing axis-aligned boxes, and not the exact polygon IoU.
        prefer_last_on_tie: Whether, among ground-truth boxes of equal IoU, the last one ranks first, as in pycocotools.
    """
    detection_areas = compute_areas(detections, axis_aligned=axis_aligned)
    ground_truth_areas = compute_areas(ground_truth, axis_aligned=axis_aligned)
    chunks = []
    for detection_indices, ground_truth_indices, intersection_areas in iterate_overlapping_pairs(
        detections, ground_truth, by_class=True
    ):
        areas1 = detection_areas[detection_indices]
        areas2 = ground_truth_areas[ground_truth_indices]
        if not axis_aligned:
            intersection_areas = np.minimum(intersection_areas, np.minimum(areas1, areas2))
        ious = intersection_areas / np.maximum(areas1 + areas2 - intersection_areas, _MIN_AREA)
        chunk = CandidatePairs(detection_indices, ground_truth_indices, ious).select(ious >= _MIN_IOU)
        if not axis_aligned:
            # For polygons, that IoU was an upper bound. The exact IoU is computed only for the pairs that passed it.
            exact_ious = compute_polygon_iou(
                detections.corners[chunk.detection_indices], ground_truth.corners[chunk.ground_truth_indices]
            )
            chunk = chunk._replace(ious=exact_ious).select(exact_ious >= _MIN_IOU)
        chunks.append(chunk)
    pairs = CandidatePairs(*(np.concatenate(column_chunks) for column_chunks in zip(*chunks, strict=True)))
    tie_breaker = -pairs.ground_truth_indices if prefer_last_on_tie else pairs.ground_truth_indices
    return pairs.select(np.lexsort((tie_breaker, -pairs.ious, pairs.detection_indices)))


def compute_areas(boxes: BoxTable, *, axis_aligned: bool) -> Float[np.ndarray, " n"]:
    """Returns the areas of the enclosing axis-aligned boxes, or else of the polygons themselves."""
    if axis_aligned:
        return xyxy_to_xywh(boxes.bounds)[:, 2:].prod(axis=1)
    return np.abs(compute_signed_areas(boxes.corners))


def iterate_overlapping_pairs(
    boxes1: BoxTable, boxes2: BoxTable, *, by_class: bool
) -> Iterator[tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"], Float[np.ndarray, " n"]]]:
    """Finds the pairs in the same image, and if `by_class` of the same class, whose axis-aligned bounds intersect.

    This is a sweep along the x axis. With `boxes2` sorted by group and left edge, the candidates for a box of `boxes1`
    are a contiguous range: those whose left edge lies between that box's left edge minus the group's maximum width, and
    that box's right edge.

    Yields:
        At least one chunk of indices into `boxes1`, indices into `boxes2`, and intersection areas.
    """
    group_ids1, group_ids2 = _compute_group_ids(boxes1, boxes2, by_class=by_class)
    left1, top1, right1, bottom1 = np.ascontiguousarray(boxes1.bounds.T)
    left2, top2, right2, bottom2 = np.ascontiguousarray(boxes2.bounds.T)
    max_widths = np.zeros(max(group_ids1.max(initial=0), group_ids2.max(initial=0)) + 1)
    np.maximum.at(max_widths, group_ids2, right2 - left2)

    # NumPy orders complex numbers lexicographically, which gives searchsorted a two-part key.
    sweep_order = np.lexsort((left2, group_ids2))
    sorted_keys = (group_ids2 + 1j * left2)[sweep_order]
    range_starts = np.searchsorted(sorted_keys, group_ids1 + 1j * (left1 - max_widths[group_ids1]))
    range_ends = np.searchsorted(sorted_keys, group_ids1 + 1j * right1)
    candidate_counts = range_ends - range_starts

    cumulative_counts = np.cumsum(candidate_counts)
    chunk_multiples = np.arange(_PAIRS_PER_CHUNK, cumulative_counts.max(initial=0), _PAIRS_PER_CHUNK)
    chunk_boundaries = np.unique(np.searchsorted(cumulative_counts, chunk_multiples))
    for start, end in itertools.pairwise([0, *chunk_boundaries, len(boxes1)]):
        counts = candidate_counts[start:end]
        indices1 = np.repeat(np.arange(start, end), counts)
        # The concatenation of arange(range_start, range_end) over this chunk's boxes.
        sweep_positions = np.arange(len(indices1)) + np.repeat(range_ends[start:end] - np.cumsum(counts), counts)
        indices2 = sweep_order[sweep_positions]

        # Most candidates fail the test along y, so it comes first.
        heights = np.minimum(bottom1[indices1], bottom2[indices2]) - np.maximum(top1[indices1], top2[indices2])
        overlaps_in_y = heights > 0
        indices1 = indices1[overlaps_in_y]
        indices2 = indices2[overlaps_in_y]
        widths = np.minimum(right1[indices1], right2[indices2]) - np.maximum(left1[indices1], left2[indices2])
        intersection_areas = widths * heights[overlaps_in_y]
        overlaps_in_x = widths > 0
        yield indices1[overlaps_in_x], indices2[overlaps_in_x], intersection_areas[overlaps_in_x]


def _compute_group_ids(
    boxes1: BoxTable, boxes2: BoxTable, *, by_class: bool
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " m"]]:
    """Returns for both tables a non-negative ID of each box's image, or if `by_class` of its image and class."""
    if not by_class:
        return boxes1.image_indices, boxes2.image_indices
    # Class IDs start at -1, which stands for an unknown class or any class.
    groups_per_image = max(boxes1.class_ids.max(initial=0), boxes2.class_ids.max(initial=0)) + 2
    group_ids1 = boxes1.image_indices * groups_per_image + boxes1.class_ids + 1
    group_ids2 = boxes2.image_indices * groups_per_image + boxes2.class_ids + 1
    return group_ids1, group_ids2


def match_greedily(
    pairs: CandidatePairs, detection_count: int, ground_truth_count: int
) -> Int[np.ndarray, " detections"]:
    """Returns each detection's ground-truth index, or `UNMATCHED`.

    The result is that of a loop in which each detection, in index order, takes the unmatched ground-truth box with
    which it has the highest IoU. It is computed in vectorized rounds: every detection proposes its best remaining box,
    and the proposal is accepted if no earlier unmatched detection has that box among its candidates.
    """
    matches = np.full(detection_count, UNMATCHED)
    is_ground_truth_matched = np.zeros(ground_truth_count, bool)
    while len(pairs.detection_indices):
        earliest_detection_indices = np.full(ground_truth_count, detection_count)
        np.minimum.at(earliest_detection_indices, pairs.ground_truth_indices, pairs.detection_indices)
        proposals = pairs.select_best_per_detection()
        is_accepted = earliest_detection_indices[proposals.ground_truth_indices] == proposals.detection_indices
        accepted = proposals.select(is_accepted)
        matches[accepted.detection_indices] = accepted.ground_truth_indices
        is_ground_truth_matched[accepted.ground_truth_indices] = True
        has_unmatched_detection = matches[pairs.detection_indices] == UNMATCHED
        pairs = pairs.select(has_unmatched_detection & ~is_ground_truth_matched[pairs.ground_truth_indices])
    return matches


def match_detections(
    detections: BoxTable, ground_truth: BoxTable, crowds: BoxTable
) -> tuple[Bool[np.ndarray, "thresholds k"], Bool[np.ndarray, "thresholds k"]]:
    """Returns which detections are true positives and which are ignored, at each of `IOU_THRESHOLDS`.

    Boxes are compared as axis-aligned boxes, and detections are matched in their table's order. An unmatched detection
    is ignored, and so is no false positive, if a crowd box of its class covers the threshold's fraction of its area.
    """
    pairs = find_candidate_pairs(detections, ground_truth, axis_aligned=True, prefer_last_on_tie=True)
    is_true_positive = np.zeros((len(IOU_THRESHOLDS), len(detections)), bool)
    for threshold_index, iou_threshold in enumerate(IOU_THRESHOLDS):
        matches = match_greedily(pairs.select(pairs.ious >= iou_threshold), len(detections), len(ground_truth))
        is_true_positive[threshold_index] = matches != UNMATCHED

    covered_areas = np.zeros(len(detections))
    for detection_indices, _, intersection_areas in iterate_overlapping_pairs(detections, crowds, by_class=True):
        np.maximum.at(covered_areas, detection_indices, intersection_areas)
    covered_fractions = covered_areas / np.maximum(compute_areas(detections, axis_aligned=True), _MIN_AREA)
    is_ignored = ~is_true_positive & (covered_fractions >= IOU_THRESHOLDS[:, None])
    return is_true_positive, is_ignored


def compute_group_ranks(group_ids: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Returns for each element the number of earlier elements with the same ID."""
    order = np.argsort(group_ids, kind="stable")
    sorted_ids = group_ids[order]
    group_starts = np.searchsorted(sorted_ids, sorted_ids)
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - group_starts
    return ranks


def rank_by_class(
    class_ids: Int[np.ndarray, " k"], scores: Float[np.ndarray, " k"], selected_class_ids: Int[np.ndarray, " classes"]
) -> list[np.ndarray]:
    """Returns for each selected class the indices of its detections, by descending score. Ties keep their order."""
    order = np.lexsort((-scores, class_ids))
    sorted_class_ids = class_ids[order]
    starts = np.searchsorted(sorted_class_ids, selected_class_ids, side="left")
    ends = np.searchsorted(sorted_class_ids, selected_class_ids, side="right")
    return [order[start:end] for start, end in zip(starts, ends, strict=True)]
