"""The sparse search for overlapping boxes, against a dense IoU matrix."""

import numpy as np
import pytest

from sgf_jax.boxes.overlap import compute_iou_matrix
from sgf_jax.evaluation import matching
from tests.samples import ImageCase, create_annotations, create_evaluation_inputs


def generate_rotated_boxes(rng, count):
    centers = rng.uniform(-20, 20, (count, 2))
    sides_and_angles = rng.lognormal(3.3, 0.4, (count, 3))
    return np.column_stack([centers, sides_and_angles])


@pytest.mark.parametrize("seed", range(3))
def test_candidate_pairs_match_a_dense_iou_matrix(seed, monkeypatch):
    monkeypatch.setattr(matching, "_PAIRS_PER_CHUNK", 100)
    rng = np.random.default_rng(seed)
    images = []
    for count in (60, 2, 90):
        annotations = create_annotations(generate_rotated_boxes(rng, count), [0, 1] * (count // 2))
        images.append(ImageCase(annotations, generate_rotated_boxes(rng, count), [1, 0] * (count // 2)))
    inputs = create_evaluation_inputs(images)
    detections = inputs.detections
    ground_truth = inputs.ground_truth

    pairs = matching.find_candidate_pairs(detections, ground_truth, axis_aligned=False)
    actual = sorted(zip(pairs.detection_indices, pairs.ground_truth_indices, strict=True))

    is_same_image = detections.image_indices[:, None] == ground_truth.image_indices
    is_same_class = detections.class_ids[:, None] == ground_truth.class_ids
    ious = compute_iou_matrix(detections.corners, ground_truth.corners, is_same_image & is_same_class)
    expected = list(zip(*np.nonzero(ious >= 0.5), strict=True))
    assert actual == expected
    assert len(actual) > 50
