"""The `dota` protocol and the angle metrics, against hand-computed values."""

import numpy as np
import pytest

from sgf_jax.boxes.tables import DetectionTable
from sgf_jax.evaluation.dota import score_dota
from tests.samples import ImageCase, create_annotations, create_evaluation_inputs


def create_box(center_x, degrees=0):
    """Returns a rotated box of 40 x 20 pixels."""
    return center_x, 0, 40, 20, np.radians(degrees)


def compute_metrics(annotations, detected_boxes):
    """Returns the overall metrics of one image with these boxes and one empty image."""
    images = [ImageCase(annotations, detected_boxes), ImageCase(create_annotations([]))]
    return score_dota(create_evaluation_inputs(images)).overall


def test_one_true_positive_and_one_false_negative():
    metrics = compute_metrics(create_annotations([create_box(0), create_box(100)]), [create_box(0)])
    assert metrics["AP50"] == pytest.approx(54.545, abs=1e-3)  # 6 of the 11 recall levels
    assert metrics["AP50_all_point"] == pytest.approx(50, abs=1e-3)


@pytest.mark.parametrize("detected_box", [create_box(15), (0, 0, 20, 20, 0)], ids=["IoU 0.4545", "IoU exactly 0.5"])
def test_a_true_positive_needs_an_iou_strictly_above_the_threshold(detected_box):
    metrics = compute_metrics(create_annotations([create_box(0)]), [detected_box])
    assert metrics["AP50"] == 0
    assert metrics["angle_error"] is None


def test_a_detection_whose_best_ground_truth_is_already_matched_is_a_false_positive():
    metrics = compute_metrics(create_annotations([create_box(0), create_box(6)]), [create_box(0), create_box(1)])
    assert metrics["AP50_all_point"] == 50


def test_difficult_objects_and_their_detections_are_ignored():
    annotations = create_annotations([create_box(0), create_box(100), create_box(200)], difficult=[True, False, True])
    metrics = compute_metrics(annotations, [create_box(0), create_box(0), create_box(100)])
    assert metrics["AP"] == pytest.approx(100)


def test_instance_weighted_ap_weights_classes_by_object_count():
    cars = [create_box(0), create_box(100), create_box(200)]
    bus = create_box(300)
    metrics = compute_metrics(create_annotations([*cars, bus], [0, 0, 0, 1]), detected_boxes=cars)
    assert metrics["AP50"] == pytest.approx(50)
    assert metrics["AP50_instance_weighted"] == pytest.approx(75)


def test_angle_error_compares_long_sides_modulo_180_degrees():
    annotations = create_annotations([create_box(0, degrees=89), create_box(100, degrees=30), create_box(200)])
    box_with_swapped_sides = (200, 0, 20, 40, np.radians(90 + 13))
    detected_boxes = [create_box(0, degrees=-89), create_box(100, degrees=36), box_with_swapped_sides]
    metrics = compute_metrics(annotations, detected_boxes)
    # The errors are 2, 6 and 13 degrees.
    assert metrics["angle_error"] == pytest.approx(7, abs=1e-3)
    assert metrics["AA5"] == pytest.approx(100 / 3, abs=1e-3)
    assert metrics["AA10"] == pytest.approx(200 / 3, abs=1e-3)


def test_a_non_rectangular_detection_uses_its_polygon_iou():
    # This rhombus has an IoU of exactly 0.5 with the ground truth, and its minimum-area rectangle has a higher one.
    rhombus = np.array([[(0.0, -10), (20, 0), (0, 10), (-20, 0)]])
    inputs = create_evaluation_inputs([ImageCase(create_annotations([create_box(0)]))])

    def compute_ap50(corners):
        detections = DetectionTable.from_arrays(image_indices=0, class_ids=0, corners=corners, scores=[1])
        return score_dota(inputs._replace(detections=detections)).overall["AP50"]

    assert compute_ap50(0.99 * rhombus) == 0
    assert compute_ap50(1.01 * rhombus) == pytest.approx(100)
