"""Box voting: each box that NMS keeps is refined by the candidates that it has suppressed.

The box becomes the mean of its voters, weighted by their squared scores, as in Gidaris and Komodakis (2015). Its score
grows with the sum of the same weights, because several anchors detect a true object and few produce a false positive.
"""

import numpy as np
from jaxtyping import Float, Int

from sgf_jax.boxes.overlap import compute_xyxy_iou, find_overlapping_pairs

# A box's support is the sum of its voters' squared scores, divided by its own squared score. Confident detections on
# VisDrone have a median support of about 3, at which a low score is unchanged.
TYPICAL_SUPPORT = 3.0
MAX_SCORE_GAIN = 2.0


def vote_on_boxes(
    boxes: Float[np.ndarray, "n 4"],
    scores: Float[np.ndarray, " n"],
    labels: Int[np.ndarray, " n"],
    keep_indices: Int[np.ndarray, " k"],
    iou_threshold: float,
) -> tuple[Float[np.ndarray, "k 4"], Float[np.ndarray, " k"]]:
    """Returns the refined boxes and scores of the candidates at `keep_indices`, in the same order.

    Args:
        boxes: The axis-aligned boxes of all candidates, sorted by descending score.
        scores: The score of each candidate.
        labels: The class ID of each candidate.
        keep_indices: The candidates that NMS has kept.
        iou_threshold: A candidate votes for each earlier kept box of its class with which its IoU exceeds this.
    """
    nms_boxes = boxes[keep_indices]
    nms_scores = scores[keep_indices]
    is_same_class = labels[keep_indices, None] == labels
    is_later_candidate = keep_indices[:, None] < np.arange(len(labels))
    # Each vote is a pair of an index into `nms_boxes` and an index into `boxes`.
    nms_indices, voter_indices = find_overlapping_pairs(nms_boxes, boxes, mask=is_same_class & is_later_candidate)
    is_above_threshold = compute_xyxy_iou(nms_boxes[nms_indices], boxes[voter_indices]) > iou_threshold
    nms_indices = nms_indices[is_above_threshold]
    voter_indices = voter_indices[is_above_threshold]

    weights = (scores[voter_indices] / np.maximum(nms_scores[nms_indices], np.finfo(np.float32).tiny)) ** 2
    support = 1 + np.bincount(nms_indices, weights, minlength=len(keep_indices))  # each box also votes for itself
    weighted_box_sums = nms_boxes.astype(np.float64)
    np.add.at(weighted_box_sums, nms_indices, weights[:, None] * boxes[voter_indices])
    refined_boxes = weighted_box_sums / support[:, None]

    score_gains = np.minimum(np.sqrt(support / TYPICAL_SUPPORT), MAX_SCORE_GAIN)
    refined_scores = np.tanh(score_gains * nms_scores)  # tanh is monotonic and stays below 1
    return refined_boxes.astype(boxes.dtype), refined_scores.astype(scores.dtype)
