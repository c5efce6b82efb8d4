"""Box voting after NMS."""

import math

import numpy as np
import pytest

from sgf_jax.boxes.voting import vote_on_boxes
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import BoxPredictions
from sgf_jax.schema.loading import load_config


def test_box_becomes_the_weighted_mean_of_overlapping_boxes_of_its_class():
    boxes = np.array([(0, 0, 10, 10), (50, 50, 60, 60), (1, 0, 11, 10), (0, 1, 10, 11), (5, 0, 15, 10)], float)
    scores = np.array([0.4, 0.3, 0.2, 0.2, 0.2])
    class_ids = np.array([0, 0, 0, 1, 0])
    actual_boxes, actual_scores = vote_on_boxes(
        boxes, scores, class_ids, keep_indices=np.array([0, 1]), iou_threshold=0.6
    )
    # The only vote has the weight (0.2 / 0.4)^2 = 1/4, so it moves the first box by 1/5 of a pixel.
    np.testing.assert_allclose(actual_boxes, [(0.2, 0, 10.2, 10), (50, 50, 60, 60)])
    np.testing.assert_allclose(actual_scores, [math.tanh(0.4 * (1.25 / 3) ** 0.5), math.tanh(0.3 / 3**0.5)])


@pytest.mark.parametrize("seed", range(4))
def test_score_threshold_filters_detections_without_changing_the_votes(seed):
    rng = np.random.default_rng(seed)
    candidate_count = 900
    top_left = rng.integers(0, 12, (candidate_count, 2)) * 30 + rng.normal(0, 1.5, (candidate_count, 2))
    boxes = np.hstack([top_left, top_left + 20])
    scores = np.sort(rng.random(candidate_count) ** 3)[::-1]
    candidates = BoxPredictions(boxes, scores, np.zeros(candidate_count, int))
    model = build_model(load_config("sffnet:n"), 1)

    unfiltered = model.apply_nms(candidates, max_detections=1000, multi_label=False)
    filtered = model.apply_nms(candidates, max_detections=1000, multi_label=False, threshold=0.3)

    assert 0 < len(filtered.scores) < len(unfiltered.scores)
    assert (np.diff(unfiltered.scores) <= 0).all()
    for actual, expected in zip(filtered, unfiltered.select(unfiltered.scores >= 0.3), strict=True):
        np.testing.assert_array_equal(actual, expected)
