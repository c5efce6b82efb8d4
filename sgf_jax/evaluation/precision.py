"""Average precision (AP) of one class at one IoU threshold.

The precision envelope, or interpolated precision, at a recall is the maximum precision at that recall or any higher
one. COCO and DOTA average it over fixed recall levels, and VisDrone integrates it exactly.
"""

import numpy as np
from jaxtyping import Bool, Float


def compute_precision_envelope(is_true_positive: Bool[np.ndarray, " k"]) -> Float[np.ndarray, " true_positives"]:
    """Returns the precision envelope at each true positive, given one class's detections by descending score."""
    detection_counts = np.flatnonzero(is_true_positive) + 1
    true_positive_counts = np.arange(1, len(detection_counts) + 1)
    precisions = true_positive_counts / detection_counts
    return np.maximum.accumulate(precisions[::-1])[::-1]


def compute_sampled_ap(
    envelope: Float[np.ndarray, " true_positives"], ground_truth_count: int, recall_levels: Float[np.ndarray, " levels"]
) -> float:
    """Returns the envelope's mean over `recall_levels`. Precision is 0 at levels that the detections do not reach."""
    recalls = np.arange(1, len(envelope) + 1) / ground_truth_count
    return np.append(envelope, 0)[np.searchsorted(recalls, recall_levels)].mean()


def compute_all_point_ap(envelope: Float[np.ndarray, " true_positives"], ground_truth_count: int) -> float:
    """Returns the exact area under the envelope. Each true positive adds `1 / ground_truth_count` of recall."""
    return envelope.sum() / ground_truth_count
