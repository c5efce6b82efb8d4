"""Chooses an evaluation protocol, and runs it on an entire split and on subsets by size, aspect ratio and group."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float

from sgf_jax.boxes.corners import Corners
from sgf_jax.boxes.tables import BoxTable, EvaluationInputs
from sgf_jax.console import get_logger
from sgf_jax.datasets.source import DatasetInfo
from sgf_jax.evaluation.coco import COCO_MAX_DETECTIONS, MAX_AREA_BY_SIZE, score_coco, score_coco_uncapped, score_uavdt
from sgf_jax.evaluation.dota import score_dota
from sgf_jax.evaluation.matching import CandidatePairs, compute_areas, find_candidate_pairs
from sgf_jax.evaluation.scores import Metrics, Scores
from sgf_jax.evaluation.visdrone import VISDRONE_MAX_DETECTIONS, score_visdrone

logger = get_logger(__name__)

PROTOCOLS: dict[str, Callable[[EvaluationInputs], Scores]] = {
    "coco": score_coco,
    "coco-uncapped": score_coco_uncapped,
    "visdrone": score_visdrone,
    "uavdt": score_uavdt,
    "dota": score_dota,
}

_MAX_ASPECT_RATIO_BY_BIN = {"1 to 1.2": 1.2, "1.2 to 2": 2.0, "2 to 4": 4.0, "over 4": np.inf}
_MAX_FRACTION_BEYOND_CAP = 0.05  # of the objects; above it, a protocol's cap on detections distorts the metrics
_SUBSET_METRIC_NAMES = ("AP", "AP50", "AP75", "AP50_instance_weighted", "angle_error", "AA5", "AA10")

_SubsetMasks = tuple[Bool[np.ndarray, " n"], Bool[np.ndarray, " k"]]  # over the ground truth and over the detections


def choose_default_protocol(info: DatasetInfo, ground_truth: BoxTable, *, rotated_detections: bool) -> str:
    """Returns the protocol that the data set's literature uses.

    `coco` is replaced by `coco-uncapped` if its cap on detections would make over 5% of the objects unmatchable, except
    on VisDrone, whose published results have that cap.
    """
    if info.format == "uavdt":
        return "uavdt"
    if info.rotated and rotated_detections:
        return "dota"
    if info.format != "visdrone" and _compute_fraction_beyond_cap(ground_truth, "coco") > _MAX_FRACTION_BEYOND_CAP:
        return "coco-uncapped"
    return "coco"


def compute_scores(inputs: EvaluationInputs, protocol: str) -> Scores:
    """Returns the protocol's metrics, with the image and object counts but without additional breakdowns."""
    scores = PROTOCOLS[protocol](inputs)
    return dataclasses.replace(scores, images=len(inputs.image_sizes), objects=len(inputs.ground_truth))


def compute_detailed_scores(
    inputs: EvaluationInputs, protocol: str, groups: Mapping[str, Sequence[int]] | None = None
) -> Scores:
    """Returns `compute_scores` plus breakdowns by object size, aspect ratio and image group.

    Each subset is evaluated as a separate data set. If the protocol defines its own breakdown by size, that is kept.

    Args:
        inputs: The ground truth and the detections.
        protocol: A key of `PROTOCOLS`.
        groups: The image indices of each group, by group name.
    """
    ground_truth = inputs.ground_truth
    detections = inputs.detections
    fraction_beyond_cap = _compute_fraction_beyond_cap(ground_truth, protocol)
    if fraction_beyond_cap > _MAX_FRACTION_BEYOND_CAP:
        logger.warning(
            f"The {protocol} protocol caps the detections per image, so {fraction_beyond_cap:.0%} of the objects "
            "cannot be matched. The protocols coco-uncapped and dota have no cap."
        )
    scores = compute_scores(inputs, protocol)
    pairs = find_candidate_pairs(detections, ground_truth, axis_aligned=protocol != "dota")
    best_pairs = pairs.select_best_per_detection()

    per_size = scores.per_size
    if not per_size:
        size_subsets = _partition_into_bins(
            MAX_AREA_BY_SIZE,
            ground_truth_values=compute_areas(ground_truth, axis_aligned=False),
            detection_values=compute_areas(detections, axis_aligned=False),
            best_pairs=best_pairs,
        )
        per_size = _score_subsets(inputs, protocol, size_subsets)
    aspect_subsets = _partition_into_bins(
        _MAX_ASPECT_RATIO_BY_BIN,
        ground_truth_values=_compute_aspect_ratios(ground_truth.corners),
        detection_values=_compute_aspect_ratios(detections.corners),
        best_pairs=best_pairs,
    )
    group_subsets = {
        name: (np.isin(ground_truth.image_indices, image_indices), np.isin(detections.image_indices, image_indices))
        for name, image_indices in (groups or {}).items()
    }
    return dataclasses.replace(
        scores,
        per_size=per_size,
        per_aspect=_score_subsets(inputs, protocol, aspect_subsets),
        per_group=_score_subsets(inputs, protocol, group_subsets),
    )


def _partition_into_bins(
    upper_bounds: Mapping[str, float],
    ground_truth_values: Float[np.ndarray, " n"],
    detection_values: Float[np.ndarray, " k"],
    best_pairs: CandidatePairs,
) -> dict[str, _SubsetMasks]:
    """Returns the subset of each bin, given the bins' inclusive upper bounds in ascending order.

    A detection in `best_pairs` goes to the bin of its ground-truth box. Otherwise, a true positive near a bin edge
    would become a false positive in one bin and a false negative in the other.
    """
    bin_edges = list(upper_bounds.values())
    ground_truth_bins = np.searchsorted(bin_edges, ground_truth_values)
    detection_bins = np.searchsorted(bin_edges, detection_values)
    detection_bins[best_pairs.detection_indices] = ground_truth_bins[best_pairs.ground_truth_indices]
    return {name: (ground_truth_bins == index, detection_bins == index) for index, name in enumerate(upper_bounds)}


def _score_subsets(inputs: EvaluationInputs, protocol: str, subsets: Mapping[str, _SubsetMasks]) -> dict[str, Metrics]:
    """Returns the metrics of each subset that has ground truth which the protocol does not ignore."""
    metrics_by_subset = {}
    for subset_name, (ground_truth_mask, detection_mask) in subsets.items():
        if not ground_truth_mask.any():
            continue
        metrics = PROTOCOLS[protocol](inputs.select(ground_truth_mask, detection_mask)).overall
        if metrics["AP"] is not None:
            metrics_by_subset[subset_name] = {name: metrics[name] for name in _SUBSET_METRIC_NAMES if name in metrics}
    return metrics_by_subset


def _compute_fraction_beyond_cap(ground_truth: BoxTable, protocol: str) -> float:
    """Returns the fraction of the objects that even a perfect detector cannot match under `protocol`."""
    if protocol in ("dota", "coco-uncapped"):
        return 0.0
    if protocol == "visdrone":
        group_keys = ground_truth.image_indices
        max_detections = VISDRONE_MAX_DETECTIONS
    else:
        group_keys = ground_truth.image_indices + 1j * ground_truth.class_ids  # a complex number as a two-part key
        max_detections = COCO_MAX_DETECTIONS
    _, object_counts = np.unique(group_keys, return_counts=True)
    excess_count = np.maximum(object_counts - max_detections, 0).sum()
    return float(excess_count / max(len(ground_truth), 1))


def _compute_aspect_ratios(corners: Corners) -> Float[np.ndarray, " n"]:
    """Returns the long side divided by the short side, where each side is the mean of two opposite edges."""
    edge_lengths = np.hypot(*(corners - np.roll(corners, shift=1, axis=1)).T)
    lengths1 = edge_lengths[0] + edge_lengths[2]
    lengths2 = edge_lengths[1] + edge_lengths[3]
    ratios = np.maximum(lengths1, lengths2) / np.maximum(np.minimum(lengths1, lengths2), 1e-9)
    return ratios.round(6)  # so that floating-point error does not move a ratio of exactly 2 into the next bin
