"""The `visdrone` protocol, against hand-computed values and a loop-based reference implementation."""

from typing import NamedTuple

import numpy as np
import pytest

from sgf_jax.boxes.tables import UNKNOWN_CLASS
from sgf_jax.evaluation.visdrone import score_visdrone
from sgf_jax.structures import ImageSize
from tests.samples import ImageCase, create_annotations, create_evaluation_inputs

BOX = (0, 0, 10, 10)
DISJOINT_BOX = (50, 50, 70, 70)
CLASS_COUNT = 2
IOU_THRESHOLDS = [percent / 100 for percent in range(50, 100, 5)]


def compute_metrics(images):
    return score_visdrone(create_evaluation_inputs(images)).overall


def test_one_true_positive_and_one_false_negative():
    image = ImageCase(create_annotations([BOX, DISJOINT_BOX]), [BOX])
    assert compute_metrics([image])["AP50"] == 50


def test_classes_are_weighted_by_image_count():
    detected_car = ImageCase(create_annotations([BOX]), [BOX])
    undetected_bus = ImageCase(create_annotations([BOX], [1]))
    assert compute_metrics([detected_car] * 3 + [undetected_bus])["AP"] == pytest.approx(75)


@pytest.mark.parametrize(("preceding_count", "expected_recall"), [(499, 100), (500, 0)])
def test_the_cap_of_500_detections_counts_all_classes(preceding_count, expected_recall):
    preceding_class_ids = [1, UNKNOWN_CLASS] * 249 + [1] * (preceding_count - 498)
    detected_boxes = [DISJOINT_BOX] * preceding_count + [BOX]
    metrics = compute_metrics([ImageCase(create_annotations([BOX]), detected_boxes, preceding_class_ids + [0])])
    assert metrics["AP"] == expected_recall
    assert metrics["AR100"] == 0
    assert metrics["AR500"] == expected_recall


def test_detections_in_ignored_regions_do_not_count_toward_the_cap():
    annotations = create_annotations([BOX], ignored_regions=[(40, 40, 80, 80)])
    image = ImageCase(annotations, [DISJOINT_BOX] * 500 + [BOX])
    assert compute_metrics([image])["AR1"] == 100


class Detection(NamedTuple):
    box: np.ndarray
    class_id: int
    score: float


class Outcome(NamedTuple):
    score: float
    is_true_positive: bool
    rank_in_image: int


def compute_iou(box1, box2):
    left1, top1, right1, bottom1 = box1
    left2, top2, right2, bottom2 = box2
    width = max(min(right1, right2) - max(left1, left2), 0)
    height = max(min(bottom1, bottom2) - max(top1, top2), 0)
    area1 = (right1 - left1) * (bottom1 - top1)
    area2 = (right2 - left2) * (bottom2 - top2)
    return width * height / (area1 + area2 - width * height)


def round_to_xywh(box):
    left, top, right, bottom = box
    return [max(int(np.floor(value + 0.5)), 1) for value in (left, top, right - left, bottom - top)]


def remove_masked_boxes(image, size):
    """Returns the (class ID, box) objects and the detections, by descending score, that are under half masked."""
    mask = np.zeros((size.height, size.width))
    for region in image.annotations.ignored_regions:
        x, y, width, height = round_to_xywh(region)
        mask[y - 1 : y + height, x - 1 : x + width] = 1

    def is_masked(box):
        x, y, width, height = round_to_xywh(box)
        return mask[y : y + height, x : x + width].sum() / (width * height) >= 0.5

    xyxy_boxes = image.annotations.corners[:, ::2].reshape(-1, 4)
    all_objects = zip(image.annotations.class_ids, xyxy_boxes, strict=True)
    objects = [(class_id, box) for class_id, box in all_objects if not is_masked(box)]
    all_detections = map(Detection, image.boxes, image.class_ids, image.scores)
    detections = [detection for detection in all_detections if not is_masked(detection.box)]
    return objects, sorted(detections, key=lambda detection: -detection.score)


def match_image(ground_truth_boxes, detections, class_id, iou_threshold):
    """Yields the outcome of each detection of one class. Among equal IoUs, the last ground-truth box is matched."""
    unmatched_boxes = list(ground_truth_boxes)
    for rank, detection in enumerate(detections):
        if detection.class_id != class_id:
            continue
        candidates = [(compute_iou(detection.box, box), index) for index, box in enumerate(unmatched_boxes)]
        best_iou, best_index = max(candidates, default=(0, 0))
        is_true_positive = best_iou >= iou_threshold
        if is_true_positive:
            del unmatched_boxes[best_index]
        yield Outcome(detection.score, is_true_positive, rank)


def compute_reference_metrics(images, size):
    """Returns AP and AR10 by following the toolkit's steps, one box at a time and with a per-pixel mask."""
    unmasked_images = [remove_masked_boxes(image, size) for image in images]
    ap_table = np.zeros((CLASS_COUNT, len(IOU_THRESHOLDS)))
    recall_table = np.zeros_like(ap_table)
    class_weights = np.zeros(CLASS_COUNT)
    for class_id, threshold_index in np.ndindex(ap_table.shape):
        outcomes = []
        object_counts = []
        for objects, detections in unmasked_images:
            boxes = [box for object_class_id, box in objects if object_class_id == class_id]
            object_counts.append(len(boxes))
            outcomes += match_image(boxes, detections, class_id, IOU_THRESHOLDS[threshold_index])
        outcomes.sort(key=lambda outcome: -outcome.score)

        is_true_positive = np.array([outcome.is_true_positive for outcome in outcomes])
        precisions = is_true_positive.cumsum() / np.arange(1, len(outcomes) + 1)
        envelope = [precisions[index:].max() for index in np.flatnonzero(is_true_positive)]
        top_10_match_count = sum(outcome.is_true_positive for outcome in outcomes if outcome.rank_in_image < 10)
        ap_table[class_id, threshold_index] = sum(envelope) / sum(object_counts)
        recall_table[class_id, threshold_index] = top_10_match_count / sum(object_counts)
        class_weights[class_id] = np.count_nonzero(object_counts)
    return [100 * np.average(table.mean(axis=1), weights=class_weights) for table in (ap_table, recall_table)]


def generate_boxes(rng, count, grid_step=1):
    """Returns integer boxes, some of which extend beyond a 60 x 50 image."""
    origins = rng.integers(-5, 55 / grid_step, (count, 2)) * grid_step
    return np.column_stack([origins, origins + rng.integers(12, 24, (count, 2))])


@pytest.mark.parametrize("seed", range(8))
def test_crowded_scenes_match_the_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    size = ImageSize(width=60, height=50)
    images = []
    for object_count, region_count in ((0, 1), (5, 0), (30, 2), (40, 3)):
        detection_count = 2 * object_count
        boxes = generate_boxes(rng, object_count, grid_step=4)
        detected_boxes = np.tile(boxes, (2, 1)) + rng.integers(-4, 5, (detection_count, 4)) / 2
        class_ids = rng.integers(CLASS_COUNT, size=object_count).tolist()
        annotations = create_annotations(boxes, class_ids, ignored_regions=generate_boxes(rng, region_count))
        detected_class_ids = rng.integers(CLASS_COUNT, size=detection_count).tolist()
        scores = rng.random(detection_count).round(1)
        images.append(ImageCase(annotations, detected_boxes, detected_class_ids, scores))
    metrics = score_visdrone(create_evaluation_inputs(images, size)).overall
    assert [metrics["AP"], metrics["AR10"]] == pytest.approx(compute_reference_metrics(images, size), abs=1e-9)
