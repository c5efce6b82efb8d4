"""Precision-recall curves and confusion matrices, against hand-computed values."""

import numpy as np
import pytest

from sgf_jax.evaluation.error_analysis import ErrorAnalysis
from tests.samples import ImageCase, create_annotations, create_evaluation_inputs

CAR, BUS, VAN = range(3)


def create_box(left):
    return left, 0, left + 10, 10


# Cars at x = 0 and 20, a bus at 40, a difficult car at 60, and an ignored region around 80.
ANNOTATIONS = create_annotations(
    [create_box(0), create_box(20), create_box(40), create_box(60)],
    [CAR, CAR, BUS, CAR],
    difficult=[False, False, False, True],
    ignored_regions=[(75, 0, 99, 30)],
)
DETECTIONS = [
    (create_box(0), CAR, 0.9),  # true positive
    (create_box(60), CAR, 0.85),  # matches the difficult car
    (create_box(40), VAN, 0.8),  # misclassifies the bus
    (create_box(80), CAR, 0.75),  # in the ignored region
    (create_box(0), CAR, 0.6),  # duplicate
    (create_box(20), CAR, 0.4),  # true positive
    (create_box(120), BUS, 0.1),  # on background
]


@pytest.fixture(scope="module")
def analysis():
    """Image 0 has one car with a perfect detection, and image 1 has the annotations and detections above."""
    perfect_image = ImageCase(create_annotations([create_box(0)]), [create_box(0)], [CAR], [0.95])
    boxes, class_ids, scores = map(list, zip(*DETECTIONS, strict=True))
    images = [perfect_image, ImageCase(ANNOTATIONS, boxes, class_ids, scores)]
    return ErrorAnalysis(create_evaluation_inputs(images, size=(200, 200)), axis_aligned=True)


def test_curve_excludes_ignored_detections(analysis):
    curve = analysis.compute_curve()
    assert curve.thresholds.tolist() == [0.95, 0.9, 0.8, 0.6, 0.4, 0.1]
    np.testing.assert_allclose(curve.precision, [1, 1, 2 / 3, 2 / 4, 3 / 5, 3 / 6])
    np.testing.assert_allclose(curve.recall, np.array([1, 2, 2, 2, 3, 3]) / 4)


def test_operating_point_per_class(analysis):
    assert analysis.compute_curve(CAR).get_operating_point(0.5) == (2 / 3, 2 / 3)
    assert analysis.compute_curve(BUS).get_operating_point(0.5) == (0, 0)


def test_suggested_threshold_maximizes_f1(analysis):
    curve = analysis.compute_curve()
    point_index = np.count_nonzero(curve.thresholds >= analysis.suggest_threshold()) - 1
    assert curve.f1[point_index] > 0.666


def test_confusion_matrix_counts_misclassifications_and_background_errors(analysis):
    assert analysis.compute_confusion_matrix(0.5).tolist() == [
        [2, 0, 0, 1],  # two cars are detected, and one is a false negative
        [0, 0, 1, 0],  # the bus is classified as a van
        [0, 0, 0, 0],
        [1, 0, 0, 0],  # the duplicate is a false positive
    ]


def test_only_images_with_errors_are_ranked(analysis):
    assert analysis.rank_worst_images(0.5).tolist() == [1]


def test_without_detections_all_objects_are_false_negatives():
    analysis = ErrorAnalysis(create_evaluation_inputs([ImageCase(ANNOTATIONS)]), axis_aligned=False)
    assert analysis.suggest_threshold() is None
    assert analysis.compute_confusion_matrix(0.25)[:, -1].tolist() == [2, 1, 0, 0]


def test_without_objects_all_detections_are_false_positives():
    image = ImageCase(create_annotations([]), [create_box(0)])
    analysis = ErrorAnalysis(create_evaluation_inputs([image]), axis_aligned=True)
    assert analysis.compute_confusion_matrix(0.25)[-1].tolist() == [1, 0, 0, 0]
