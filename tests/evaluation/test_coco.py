"""The `coco` and `uavdt` protocols, against hand-computed values and pycocotools."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sgf_jax.boxes.corners import xywh_to_xyxy
from sgf_jax.evaluation.coco import score_coco, score_uavdt
from tests.samples import ImageCase, create_annotations, create_evaluation_inputs

BOX = (0, 0, 10, 10)
DISJOINT_BOX = (50, 50, 70, 70)


def test_one_true_positive_and_one_false_negative():
    image = ImageCase(create_annotations([BOX, DISJOINT_BOX]), [BOX])
    scores = score_coco(create_evaluation_inputs([image]))
    assert scores.overall["AP50"] == pytest.approx(50.495, abs=1e-3)  # 51 of the 101 recall levels
    assert scores.overall["APl"] is None
    assert list(scores.per_class) == ["car"]


def test_classes_have_equal_weight():
    detected_car = ImageCase(create_annotations([BOX]), [BOX])
    undetected_bus = ImageCase(create_annotations([BOX], [1]))
    inputs = create_evaluation_inputs([detected_car] * 3 + [undetected_bus])
    assert score_coco(inputs).overall["AP"] == pytest.approx(50)


def run_pycocotools(annotations, result_rows, image_count):
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(image_count)],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": annotations,
    }
    ground_truth.createIndex()
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(np.array(result_rows)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return 100 * evaluator.stats


@pytest.mark.parametrize("seed", range(3))
def test_all_twelve_metrics_match_pycocotools(seed):
    rng = np.random.default_rng(seed)
    images = []
    coco_annotations = []
    result_rows = []
    for image_id, object_count in enumerate([0, 3, 40, 120]):
        origins = rng.uniform(0, 500, (object_count, 2))
        sizes = rng.lognormal(3.5, 0.9, (object_count, 2))
        xywh_boxes = np.column_stack([origins, sizes])
        class_ids = rng.integers(2, size=object_count)
        detection_count = 3 * object_count
        detected_boxes = np.tile(xywh_boxes, (3, 1)) * rng.normal(1, 0.02, (detection_count, 4))
        detected_class_ids = rng.permutation(np.tile(class_ids, 3))
        scores = rng.random(detection_count).round(2)

        annotations = create_annotations(xywh_to_xyxy(xywh_boxes), class_ids.tolist())
        images.append(ImageCase(annotations, xywh_to_xyxy(detected_boxes), detected_class_ids.tolist(), scores))
        for box, class_id in zip(xywh_boxes.tolist(), class_ids, strict=True):
            ids = {"id": len(coco_annotations) + 1, "image_id": image_id, "category_id": class_id}
            coco_annotations.append({**ids, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
        image_ids = np.full(detection_count, image_id)
        result_rows += np.column_stack([image_ids, detected_boxes, scores, detected_class_ids]).tolist()

    actual = list(score_coco(create_evaluation_inputs(images)).overall.values())
    expected = run_pycocotools(coco_annotations, result_rows, image_count=len(images))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("false_positive_box", "expected_ap"),
    [((41, 41, 59, 59), 100), ((40, 41, 59, 59), 50), ((50, 45, 70, 55), 50)],
    ids=["strictly inside", "touches the edge", "spans two regions"],
)
def test_uavdt_removes_only_detections_strictly_inside_one_region(false_positive_box, expected_ap):
    annotations = create_annotations([BOX], ignored_regions=[(40, 40, 60, 60), (55, 40, 80, 60)])
    inputs = create_evaluation_inputs([ImageCase(annotations, [false_positive_box, BOX])])
    assert score_uavdt(inputs).overall["AP"] == pytest.approx(expected_ap)
    assert score_coco(inputs).overall["AP"] == pytest.approx(50)
