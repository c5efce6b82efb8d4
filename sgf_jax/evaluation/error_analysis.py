"""Diagnostics for reports: precision-recall curves, a confusion matrix, and the false positives and false negatives."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sgf_jax.boxes.tables import UNKNOWN_CLASS, BoxTable, EvaluationInputs
from sgf_jax.evaluation.matching import UNMATCHED, find_candidate_pairs, match_greedily
from sgf_jax.evaluation.visdrone import is_in_ignored_region

# Round values that a user can type: 0.001 to 0.009, and 0.01 to 0.99.
_CANDIDATE_SCORE_THRESHOLDS = np.append(np.arange(1, 10) / 1000, np.arange(1, 100) / 100)


class PrecisionRecallCurve(NamedTuple):
    """Precision and recall with each distinct detection score as the score threshold, in descending order."""

    thresholds: Float[np.ndarray, " points"]
    precision: Float[np.ndarray, " points"]
    recall: Float[np.ndarray, " points"]

    @property
    def f1(self) -> Float[np.ndarray, " points"]:
        """The harmonic mean of precision and recall."""
        return 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-12)

    def get_operating_point(self, threshold: float) -> tuple[float, float]:
        """Returns the precision and recall of the detections that score at least `threshold`, or zeros if none does."""
        point_count = np.count_nonzero(self.thresholds >= threshold)
        if point_count == 0:
            return 0.0, 0.0
        return float(self.precision[point_count - 1]), float(self.recall[point_count - 1])


class ErrorAnalysis:
    """Matches detections to ground truth greedily at IoU threshold 0.5, and analyzes the result at any score threshold.

    Difficult objects, their matched detections, and unmatched detections in ignored regions are excluded: they count
    neither as true positives nor as errors. Every `threshold` parameter is a minimum detection score.

    Attributes:
        class_names: The data set's class names.
        ground_truth: The ground-truth boxes that are not excluded.
        detections: The detections that are not excluded.
    """

    def __init__(self, inputs: EvaluationInputs, *, axis_aligned: bool) -> None:
        self.class_names = inputs.class_names
        self._image_count = len(inputs.image_sizes)
        self._axis_aligned = axis_aligned

        detections = inputs.detections[inputs.detections.class_ids != UNKNOWN_CLASS]
        matches = self._match_boxes(detections, inputs.ground_truth)
        is_difficult = inputs.ground_truth.difficult
        is_matched = matches != UNMATCHED
        is_excluded = is_in_ignored_region(detections, inputs)
        is_excluded[is_matched] = is_difficult[matches[is_matched]]
        self.ground_truth = inputs.ground_truth[~is_difficult]
        self.detections = detections[~is_excluded]
        # Maps indices into all ground truth to indices into self.ground_truth. UNMATCHED is -1, the appended entry.
        index_mapping = np.append(np.cumsum(~is_difficult) - 1, UNMATCHED)
        self._matches = index_mapping[matches[~is_excluded]]

    def compute_curve(self, class_id: int | None = None) -> PrecisionRecallCurve:
        """Returns the curve of one class, or by default of all classes pooled."""
        scores = self.detections.scores
        is_true_positive = self._matches != UNMATCHED
        ground_truth_count = len(self.ground_truth)
        if class_id is not None:
            class_mask = self.detections.class_ids == class_id
            scores = scores[class_mask]
            is_true_positive = is_true_positive[class_mask]
            ground_truth_count = int(np.count_nonzero(self.ground_truth.class_ids == class_id))
        order = np.argsort(-scores, kind="stable")
        scores = scores[order]
        # A threshold cannot separate equal scores, so the curve has a point at the last detection of each score.
        point_indices = np.flatnonzero(np.diff(scores, append=-1))
        true_positive_counts = np.cumsum(is_true_positive[order])[point_indices]
        return PrecisionRecallCurve(
            thresholds=scores[point_indices],
            precision=true_positive_counts / (point_indices + 1),
            recall=true_positive_counts / max(ground_truth_count, 1),
        )

    def suggest_threshold(self) -> float | None:
        """Returns the round score threshold that maximizes F1 over all classes, or None without any true positive.

        If several thresholds tie, it returns their median.
        """
        curve = self.compute_curve()
        # For each candidate, the number of points at or above it. With no such point, F1 is 0.
        point_counts = np.searchsorted(-curve.thresholds, -_CANDIDATE_SCORE_THRESHOLDS, side="right")
        f1_scores = np.append(0, curve.f1)[point_counts]
        if f1_scores.max() == 0:
            return None
        best_thresholds = _CANDIDATE_SCORE_THRESHOLDS[f1_scores == f1_scores.max()]
        return float(best_thresholds[len(best_thresholds) // 2])

    def classify_outcomes(
        self, threshold: float
    ) -> tuple[Bool[np.ndarray, " k"], Bool[np.ndarray, " k"], Bool[np.ndarray, " n"]]:
        """Returns masks of the true and false positives in `detections`, and the false negatives in `ground_truth`."""
        reaches_threshold = self.detections.scores >= threshold
        is_true_positive = reaches_threshold & (self._matches != UNMATCHED)
        is_false_positive = reaches_threshold & ~is_true_positive
        is_false_negative = np.ones(len(self.ground_truth), bool)
        is_false_negative[self._matches[is_true_positive]] = False
        return is_true_positive, is_false_positive, is_false_negative

    def compute_confusion_matrix(self, threshold: float) -> Int[np.ndarray, "classes+1 classes+1"]:
        """Returns counts by ground-truth class (rows) and predicted class (columns). The last index is background.

        A false positive that matches a false negative when classes are disregarded counts as one misclassification.
        """
        is_true_positive, is_false_positive, is_false_negative = self.classify_outcomes(threshold)
        false_positives = self.detections[is_false_positive]
        false_negatives = self.ground_truth[is_false_negative]
        matches = self._match_boxes(_remove_classes(false_positives), _remove_classes(false_negatives))
        background_id = len(self.class_names)
        matrix = np.zeros((background_id + 1, background_id + 1), int)

        correct_class_ids = self.detections.class_ids[is_true_positive]
        np.add.at(matrix, (correct_class_ids, correct_class_ids), 1)
        is_matched = matches != UNMATCHED
        actual_class_ids = np.full(len(false_positives), background_id)
        actual_class_ids[is_matched] = false_negatives.class_ids[matches[is_matched]]
        np.add.at(matrix, (actual_class_ids, false_positives.class_ids), 1)
        undetected_class_ids = np.delete(false_negatives.class_ids, matches[is_matched])
        np.add.at(matrix[:, background_id], undetected_class_ids, 1)
        return matrix

    def rank_worst_images(self, threshold: float) -> Int[np.ndarray, " images"]:
        """Returns the indices of the images with any error, by descending count of false positives and negatives."""
        _, is_false_positive, is_false_negative = self.classify_outcomes(threshold)
        error_image_indices = np.append(
            self.detections.image_indices[is_false_positive], self.ground_truth.image_indices[is_false_negative]
        )
        error_counts = np.bincount(error_image_indices, minlength=self._image_count)
        return np.argsort(-error_counts, kind="stable")[: np.count_nonzero(error_counts)]

    def _match_boxes(self, detections: BoxTable, ground_truth: BoxTable) -> Int[np.ndarray, " k"]:
        pairs = find_candidate_pairs(detections, ground_truth, axis_aligned=self._axis_aligned)
        return match_greedily(pairs, len(detections), len(ground_truth))


def _remove_classes(boxes: BoxTable) -> BoxTable:
    """Returns `boxes` with a single class, for class-agnostic matching."""
    return BoxTable(boxes.image_indices, np.zeros_like(boxes.class_ids), boxes.corners)
