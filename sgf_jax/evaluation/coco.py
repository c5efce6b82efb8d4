"""The `coco` protocol, and its variants `coco-uncapped` and `uavdt`.

`coco` gives pycocotools' twelve metrics. Each image keeps its 100 highest-scoring detections per class. At each IoU
threshold from 0.5 to 0.95, they are matched greedily to the ground truth: matched detections are true positives, and
the others are false positives, unless a crowd annotation of their class covers them. AP is the mean interpolated
precision over 101 recall levels, all thresholds, and the classes that have ground truth. A rotated box counts as its
enclosing axis-aligned box. Ignored regions that are not COCO crowd annotations have no effect.

`coco-uncapped` has no limit on detections. `uavdt` first removes the detections inside ignored regions.
"""

import dataclasses

import hotcoco
import numpy as np
from jaxtyping import Float

from sgf_jax.boxes.corners import xyxy_to_xywh
from sgf_jax.boxes.tables import UNKNOWN_CLASS, BoxTable, EvaluationInputs
from sgf_jax.evaluation.matching import (
    IOU_THRESHOLDS,
    compute_group_ranks,
    iterate_overlapping_pairs,
    match_detections,
    rank_by_class,
)
from sgf_jax.evaluation.precision import compute_precision_envelope, compute_sampled_ap
from sgf_jax.evaluation.scores import Metrics, Scores, summarize_average_precisions
from sgf_jax.structures import ANY_CLASS

COCO_MAX_DETECTIONS = 100  # per image and class
MAX_AREA_BY_SIZE = {"small": 32**2, "medium": 96**2, "large": np.inf}  # in square pixels

_RECALL_LEVELS = np.linspace(0, 1, 101)
# The last two axes of pycocotools' precision and recall arrays.
_SIZE_AXIS = ("all", *MAX_AREA_BY_SIZE)
_MAX_DETECTIONS_AXIS = (1, 10, COCO_MAX_DETECTIONS)
# Each average recall's position on those axes.
_RECALL_METRICS = {
    "AR1": ("all", 1),
    "AR10": ("all", 10),
    "AR100": ("all", COCO_MAX_DETECTIONS),
    "ARs": ("small", COCO_MAX_DETECTIONS),
    "ARm": ("medium", COCO_MAX_DETECTIONS),
    "ARl": ("large", COCO_MAX_DETECTIONS),
}
_AP_NAME_BY_SIZE = {"small": "APs", "medium": "APm", "large": "APl"}


def score_coco(inputs: EvaluationInputs) -> Scores:
    """Returns pycocotools' twelve metrics, with AP per class and per size. They are computed by hotcoco."""
    precision, recall = _run_hotcoco(inputs)
    ap_tables = precision[..., _MAX_DETECTIONS_AXIS.index(COCO_MAX_DETECTIONS)].mean(axis=1).T
    ap_table_by_size = dict(zip(_SIZE_AXIS, ap_tables, strict=True))  # each by class and threshold

    overall = _summarize_classes(ap_table_by_size["all"])
    per_size = {}
    for size_name, metric_name in _AP_NAME_BY_SIZE.items():
        size_metrics = _summarize_classes(ap_table_by_size[size_name])
        overall[metric_name] = size_metrics["AP"]
        if size_metrics["AP"] is not None:
            per_size[size_name] = size_metrics
    for metric_name, (size_name, max_detections) in _RECALL_METRICS.items():
        recall_table = recall[..., _SIZE_AXIS.index(size_name), _MAX_DETECTIONS_AXIS.index(max_detections)].T
        overall[metric_name] = _summarize_classes(recall_table)["AP"]  # the mean over classes and thresholds

    per_class = {}
    for class_name, class_aps in zip(inputs.class_names, ap_table_by_size["all"], strict=True):
        class_metrics = _summarize_classes(class_aps[None])
        if class_metrics["AP"] is not None:
            per_class[class_name] = class_metrics
    return Scores("coco", overall, per_class, per_size)


def score_coco_uncapped(inputs: EvaluationInputs) -> Scores:
    """Returns pycocotools' AP, AP50 and AP75 with no limit on detections. Memory is linear in the number of boxes."""
    detections = inputs.detections
    is_true_positive, is_ignored = match_detections(detections, inputs.ground_truth, _select_crowds(inputs))
    class_ids, ground_truth_counts = np.unique(inputs.ground_truth.class_ids, return_counts=True)
    rankings = rank_by_class(detections.class_ids, detections.scores, class_ids)
    ap_table = np.zeros((len(class_ids), len(IOU_THRESHOLDS)))
    for class_index, threshold_index in np.ndindex(ap_table.shape):
        ranking = rankings[class_index]
        ranking = ranking[~is_ignored[threshold_index, ranking]]
        envelope = compute_precision_envelope(is_true_positive[threshold_index, ranking])
        ground_truth_count = int(ground_truth_counts[class_index])
        ap_table[class_index, threshold_index] = compute_sampled_ap(envelope, ground_truth_count, _RECALL_LEVELS)
    per_class = {
        inputs.class_names[class_id]: _summarize_classes(class_aps[None])
        for class_id, class_aps in zip(class_ids, ap_table, strict=True)
    }
    return Scores("coco-uncapped", _summarize_classes(ap_table), per_class)


def score_uavdt(inputs: EvaluationInputs) -> Scores:
    """Returns the COCO metrics without detections strictly inside a single ignored region, as in UAVDT's toolkit."""
    detections = inputs.detections
    regions = inputs.ignored_regions
    keep_mask = np.ones(len(detections), bool)
    for detection_indices, region_indices, _ in iterate_overlapping_pairs(detections, regions, by_class=False):
        offsets = detections.bounds[detection_indices] - regions.bounds[region_indices]
        inward_margins = offsets * (1, 1, -1, -1)  # left, top, right, bottom
        is_inside = (inward_margins > 0).all(axis=1)
        keep_mask[detection_indices[is_inside]] = False
    scores = score_coco(inputs._replace(detections=detections[keep_mask]))
    return dataclasses.replace(scores, protocol="uavdt")


def _select_crowds(inputs: EvaluationInputs) -> BoxTable:
    """Returns the ignored regions that have a class, which is how COCO's crowd annotations are represented."""
    return inputs.ignored_regions[inputs.ignored_regions.class_ids != ANY_CLASS]


def _run_hotcoco(
    inputs: EvaluationInputs,
) -> tuple[
    Float[np.ndarray, "thresholds recall_levels classes sizes max_detections"],
    Float[np.ndarray, "thresholds classes sizes max_detections"],
]:
    """Returns pycocotools' precision and recall arrays, which hold -1 for a class and size with no ground truth."""
    detections = inputs.detections[inputs.detections.class_ids != UNKNOWN_CLASS]
    # hotcoco applies this limit too, but only after computing the IoU of all detections with all ground truth.
    image_class_ids = detections.image_indices * len(inputs.class_names) + detections.class_ids
    detections = detections[compute_group_ranks(image_class_ids) < COCO_MAX_DETECTIONS]
    result_rows = np.column_stack(
        [detections.image_indices, xyxy_to_xywh(detections.bounds), detections.scores, detections.class_ids]
    )
    dataset = _build_coco_dataset(inputs)
    evaluator = hotcoco.COCOeval(dataset, dataset.load_res(result_rows), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    results = evaluator.eval or {}
    return np.asarray(results["precision"]), np.asarray(results["recall"])


def _build_coco_dataset(inputs: EvaluationInputs) -> hotcoco.COCO:
    """Returns the ground truth followed by the crowds. An object with no stated area gets its box's area."""
    ground_truth = inputs.ground_truth
    crowds = _select_crowds(inputs)
    xywh_boxes = xyxy_to_xywh(np.concatenate([ground_truth.bounds, crowds.bounds]))
    stated_areas = np.pad(ground_truth.areas, (0, len(crowds)))
    return hotcoco.COCO.from_arrays(
        images=[{"id": index, "width": 0, "height": 0} for index in range(len(inputs.image_sizes))],
        categories=[{"id": class_id, "name": name} for class_id, name in enumerate(inputs.class_names)],
        image_ids=np.concatenate([ground_truth.image_indices, crowds.image_indices]),
        category_ids=np.concatenate([ground_truth.class_ids, crowds.class_ids]).astype(np.int64),
        boxes=xywh_boxes,
        area=np.where(stated_areas > 0, stated_areas, xywh_boxes[:, 2] * xywh_boxes[:, 3]),
        iscrowd=np.arange(len(xywh_boxes)) >= len(ground_truth),
    )


def _summarize_classes(table: Float[np.ndarray, "classes thresholds"]) -> Metrics:
    """Returns the means over the classes that have ground truth. The other classes' rows hold -1."""
    has_ground_truth = table[:, 0] >= 0
    return summarize_average_precisions(table[has_ground_truth])
