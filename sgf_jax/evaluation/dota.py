"""The `dota` protocol, as DOTA_devkit computes task 1 and as the DroneVehicle literature uses it, plus angle errors.

IoU is exact between the two quadrilaterals, and must be strictly above the threshold. Each detection is compared only
with the ground-truth box of its class with which it has the highest IoU. The highest-scoring detection of such a box is
a true positive. Later ones are false positives, even if another unmatched box would reach the threshold. Difficult
objects, and the detections assigned to them, are ignored. AP is PASCAL VOC 2007's 11-point interpolated AP.
"""

import numpy as np
from jaxtyping import Bool, Float

from sgf_jax.boxes.corners import fit_min_area_rectangles
from sgf_jax.boxes.tables import EvaluationInputs
from sgf_jax.evaluation.matching import IOU_THRESHOLDS, CandidatePairs, find_candidate_pairs, rank_by_class
from sgf_jax.evaluation.precision import compute_all_point_ap, compute_precision_envelope, compute_sampled_ap
from sgf_jax.evaluation.scores import Metrics, Scores, summarize_average_precisions

# The devkit's own expression. Through floating-point error, a recall of exactly 0.3, 0.6 or 0.7 is below its level.
_RECALL_LEVELS = np.arange(0, 1.1, 0.1)


def score_dota(inputs: EvaluationInputs) -> Scores:
    """Returns the DOTA metrics.

    AP, AP50 and AP75 are unweighted means over the classes that have ground truth, and their `_instance_weighted`
    variants weight classes by object count. `AP50_all_point` is the exact area under the precision envelope. The angle
    metrics are over the true positives at IoU threshold 0.5.
    """
    ground_truth = inputs.ground_truth
    detections = inputs.detections
    best_pairs = find_candidate_pairs(detections, ground_truth, axis_aligned=False).select_best_per_detection()
    is_true_positive, is_ignored = _classify_detections(inputs, best_pairs)

    class_ids, object_counts = np.unique(ground_truth.class_ids[~ground_truth.difficult], return_counts=True)
    rankings = rank_by_class(detections.class_ids, detections.scores, class_ids)
    eleven_point_aps = np.zeros((len(class_ids), len(IOU_THRESHOLDS)))
    all_point_aps = np.zeros_like(eleven_point_aps)
    for class_index, threshold_index in np.ndindex(eleven_point_aps.shape):
        ranking = rankings[class_index]
        ranking = ranking[~is_ignored[threshold_index, ranking]]
        envelope = compute_precision_envelope(is_true_positive[threshold_index, ranking])
        object_count = int(object_counts[class_index])
        eleven_point_aps[class_index, threshold_index] = compute_sampled_ap(envelope, object_count, _RECALL_LEVELS)
        all_point_aps[class_index, threshold_index] = compute_all_point_ap(envelope, object_count)

    is_true_positive_at_iou_50 = is_true_positive[0]
    matched_pairs = best_pairs.select(is_true_positive_at_iou_50[best_pairs.detection_indices])
    angle_errors = _compute_angle_errors(inputs, matched_pairs)
    matched_class_ids = detections.class_ids[matched_pairs.detection_indices]

    overall = summarize_average_precisions(eleven_point_aps)
    for name, value in summarize_average_precisions(eleven_point_aps, weights=object_counts).items():
        overall[f"{name}_instance_weighted"] = value
    overall["AP50_all_point"] = summarize_average_precisions(all_point_aps)["AP50"]
    overall |= _summarize_angle_errors(angle_errors)
    per_class = {}
    for class_id, class_aps in zip(class_ids, eleven_point_aps, strict=True):
        angle_metrics = _summarize_angle_errors(angle_errors[matched_class_ids == class_id])
        per_class[inputs.class_names[class_id]] = summarize_average_precisions(class_aps[None]) | angle_metrics
    return Scores("dota", overall, per_class)


def _classify_detections(
    inputs: EvaluationInputs, best_pairs: CandidatePairs
) -> tuple[Bool[np.ndarray, "thresholds k"], Bool[np.ndarray, "thresholds k"]]:
    """Returns which detections are true positives and which are ignored, given each detection's best pair."""
    is_true_positive = np.zeros((len(IOU_THRESHOLDS), len(inputs.detections)), bool)
    is_ignored = np.zeros_like(is_true_positive)
    for threshold_index, iou_threshold in enumerate(IOU_THRESHOLDS):
        pairs = best_pairs.select(best_pairs.ious > iou_threshold)
        is_ignored[threshold_index, pairs.detection_indices] = inputs.ground_truth.difficult[pairs.ground_truth_indices]
        # An image's detections are sorted by descending score, so a box's first pair has its best detection.
        _, first_pair_indices = np.unique(pairs.ground_truth_indices, return_index=True)
        is_true_positive[threshold_index, pairs.detection_indices[first_pair_indices]] = True
    return is_true_positive & ~is_ignored, is_ignored


def _compute_angle_errors(inputs: EvaluationInputs, pairs: CandidatePairs) -> Float[np.ndarray, " pairs"]:
    """Returns the angle between the long sides of each pair's boxes, from 0 to 90 degrees."""
    detected_angles = fit_min_area_rectangles(inputs.detections.corners[pairs.detection_indices])[:, 4]
    ground_truth_angles = fit_min_area_rectangles(inputs.ground_truth.corners[pairs.ground_truth_indices])[:, 4]
    differences = np.degrees(detected_angles - ground_truth_angles)
    return np.abs((differences + 90) % 180 - 90)


def _summarize_angle_errors(angle_errors: Float[np.ndarray, " pairs"]) -> Metrics:
    """Returns the mean error in degrees, and the angle accuracies: the percentages within 5 and 10 degrees."""
    if len(angle_errors) == 0:
        return {"angle_error": None, "AA5": None, "AA10": None}
    return {
        "angle_error": float(angle_errors.mean()),
        "AA5": float(np.mean(100 * (angle_errors <= 5))),
        "AA10": float(np.mean(100 * (angle_errors <= 10))),
    }
