"""Behavior that all protocols share: breakdowns, degenerate inputs, and the cap on detections."""

import numpy as np
import pytest

from sgf_jax.evaluation.protocols import PROTOCOLS, compute_detailed_scores
from sgf_jax.structures import ANY_CLASS
from tests.samples import ImageCase, create_annotations, create_evaluation_inputs

SMALL_SQUARE_BOX = (0, 0, 31, 31)
MEDIUM_ELONGATED_BOX = (100, 100, 250, 130)  # with aspect ratio 5
# At precision 1. It depends on the recall levels that each protocol samples.
AP_AT_HALF_RECALL = {"coco": 50.495, "coco-uncapped": 50.495, "uavdt": 50.495, "visdrone": 50, "dota": 54.545}


def get_ap50_by_subset(breakdown):
    return {name: metrics["AP50"] for name, metrics in breakdown.items()}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_breakdowns_assign_a_detection_to_the_subset_of_its_ground_truth(protocol):
    medium_detection_of_small_box = (0, 0, 40, 31)
    images = [
        ImageCase(create_annotations([SMALL_SQUARE_BOX, MEDIUM_ELONGATED_BOX]), [medium_detection_of_small_box]),
        ImageCase(create_annotations([SMALL_SQUARE_BOX]), [SMALL_SQUARE_BOX]),
    ]
    groups = {"day": [0], "night": [1], "empty": []}
    scores = compute_detailed_scores(create_evaluation_inputs(images), protocol, groups)
    assert get_ap50_by_subset(scores.per_size) == pytest.approx({"small": 100, "medium": 0})
    assert get_ap50_by_subset(scores.per_aspect) == pytest.approx({"1 to 1.2": 100, "over 4": 0})
    expected_per_group = {"day": AP_AT_HALF_RECALL[protocol], "night": 100}
    assert get_ap50_by_subset(scores.per_group) == pytest.approx(expected_per_group, abs=1e-3)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_ap_is_zero_without_detections(protocol):
    inputs = create_evaluation_inputs([ImageCase(create_annotations([SMALL_SQUARE_BOX]))])
    assert compute_detailed_scores(inputs, protocol).overall["AP"] == 0


@pytest.mark.parametrize("protocol", ["visdrone", "dota"])
def test_ap_is_none_if_all_ground_truth_is_ignored(protocol):
    annotations = create_annotations([MEDIUM_ELONGATED_BOX], difficult=[True], ignored_regions=[(0, 0, 300, 300)])
    inputs = create_evaluation_inputs([ImageCase(annotations, [MEDIUM_ELONGATED_BOX])])
    assert compute_detailed_scores(inputs, protocol).overall["AP"] is None


def test_a_cap_that_excludes_many_objects_logs_a_warning(capsys):
    boxes = [(20 * index, 0, 20 * index + 9, 9) for index in range(400)]
    inputs = create_evaluation_inputs([ImageCase(create_annotations(boxes), boxes)])
    for protocol, expected_ap50 in {"coco": 26, "coco-uncapped": 100, "dota": 100}.items():
        assert round(compute_detailed_scores(inputs, protocol).overall["AP50"]) == expected_ap50
    assert capsys.readouterr().err.count("75% of the objects cannot be matched") == 1


@pytest.mark.parametrize("seed", range(4))
def test_coco_uncapped_equals_coco_below_the_cap(seed):
    rng = np.random.default_rng(seed)
    region_class_ids = np.array([0, 1, ANY_CLASS])  # two crowds, and one region that both protocols disregard
    region_count = len(region_class_ids)
    images = []
    for object_count in (0, 25, 40):
        origins = rng.integers(0, 100, (region_count + object_count, 2))
        boxes = np.hstack([origins, origins + rng.integers(10, 40, origins.shape)])
        class_ids = rng.integers(2, size=object_count).tolist()
        annotations = create_annotations(boxes[region_count:], class_ids, ignored_regions=boxes[:region_count])
        annotations = annotations._replace(region_class_ids=region_class_ids)
        detected_boxes = np.tile(boxes, (2, 1)) + rng.integers(-3, 4, (2 * len(boxes), 4))
        detected_class_ids = rng.integers(2, size=len(detected_boxes)).tolist()
        scores = rng.random(len(detected_boxes)).round(1)
        images.append(ImageCase(annotations, detected_boxes, detected_class_ids, scores))
    inputs = create_evaluation_inputs(images)
    coco_metrics = PROTOCOLS["coco"](inputs).overall
    expected = {name: coco_metrics[name] for name in ("AP", "AP50", "AP75")}
    assert PROTOCOLS["coco-uncapped"](inputs).overall == pytest.approx(expected, abs=1e-9)
