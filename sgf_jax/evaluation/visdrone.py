"""The `visdrone` protocol, as the official VisDrone2018-DET toolkit computes it.

Ground-truth boxes and detections that lie at least half inside the union of the ignored regions are removed. Each image
then keeps its first 500 detections over all classes, in the order given and regardless of their scores. At each IoU
threshold from 0.5 to 0.95, these are matched greedily by descending score: matched detections are true positives, and
the others are false positives. AP is the exact area under the precision envelope. In the mean over classes, a class's
weight is the number of images that contain it.

An ignored object, which has score 0 in the annotation file, acts like a COCO crowd: the unmatched detections of its
class that it covers are not false positives. But unlike a crowd, it counts in the denominator of recall.
"""

import numpy as np
from jaxtyping import Bool, Float

from sgf_jax.boxes.corners import xyxy_to_xywh
from sgf_jax.boxes.tables import BoxTable, EvaluationInputs
from sgf_jax.evaluation.matching import IOU_THRESHOLDS, compute_group_ranks, match_detections, rank_by_class
from sgf_jax.evaluation.precision import compute_all_point_ap, compute_precision_envelope
from sgf_jax.evaluation.scores import Metrics, Scores, summarize_average_precisions
from sgf_jax.structures import ANY_CLASS

VISDRONE_MAX_DETECTIONS = 500  # per image, over all classes

_RECALL_MAX_DETECTIONS = (1, 10, 100, VISDRONE_MAX_DETECTIONS)


def score_visdrone(inputs: EvaluationInputs) -> Scores:
    """Returns the toolkit's AP, AP50, AP75, AR1, AR10, AR100 and AR500, with AP per class."""
    applies_to_all_classes = inputs.ignored_regions.class_ids == ANY_CLASS
    ignored_objects = inputs.ignored_regions[~applies_to_all_classes]
    inputs = inputs._replace(ignored_regions=inputs.ignored_regions[applies_to_all_classes])
    ignored_objects = ignored_objects[~is_in_ignored_region(ignored_objects, inputs)]
    ground_truth = inputs.ground_truth[~is_in_ignored_region(inputs.ground_truth, inputs)]
    all_detections = inputs.detections[~is_in_ignored_region(inputs.detections, inputs)]
    ranks_in_image = compute_group_ranks(all_detections.image_indices)

    object_class_ids = np.concatenate([ground_truth.class_ids, ignored_objects.class_ids])
    object_image_indices = np.concatenate([ground_truth.image_indices, ignored_objects.image_indices])
    class_ids, object_counts = np.unique(object_class_ids, return_counts=True)
    class_weights = np.array(
        [len(np.unique(object_image_indices[object_class_ids == class_id])) for class_id in class_ids]
    )

    average_recalls: Metrics = {}
    for max_detections in _RECALL_MAX_DETECTIONS:
        detections = all_detections[ranks_in_image < max_detections]
        detections = detections[np.lexsort((-detections.scores, detections.image_indices))]
        is_true_positive, is_ignored = match_detections(detections, ground_truth, crowds=ignored_objects)
        rankings = rank_by_class(detections.class_ids, detections.scores, class_ids)
        recall_table = np.zeros((len(class_ids), len(IOU_THRESHOLDS)))
        for class_index, ranking in enumerate(rankings):
            recall_table[class_index] = is_true_positive[:, ranking].sum(axis=1) / object_counts[class_index]
        # AR is the same mean over classes and thresholds as AP.
        average_recalls[f"AR{max_detections}"] = summarize_average_precisions(recall_table, class_weights)["AP"]

    # AP uses the matches of the last iteration, which kept 500 detections per image.
    ap_table = np.zeros((len(class_ids), len(IOU_THRESHOLDS)))
    for class_index, threshold_index in np.ndindex(ap_table.shape):
        ranking = rankings[class_index]
        ranking = ranking[~is_ignored[threshold_index, ranking]]
        envelope = compute_precision_envelope(is_true_positive[threshold_index, ranking])
        ap_table[class_index, threshold_index] = compute_all_point_ap(envelope, int(object_counts[class_index]))
    per_class = {
        inputs.class_names[class_id]: summarize_average_precisions(class_aps[None])
        for class_id, class_aps in zip(class_ids, ap_table, strict=True)
    }
    return Scores("visdrone", summarize_average_precisions(ap_table, class_weights) | average_recalls, per_class)


def is_in_ignored_region(boxes: BoxTable, inputs: EvaluationInputs) -> Bool[np.ndarray, " n"]:
    """Returns whether the union of its image's ignored regions covers at least half of each box.

    This reproduces the toolkit's pixel mask, including its rounding and the offset from its 1-based indexing: a region
    extends one pixel further up and left than a box with the same coordinates. `boxes` must be sorted by image.
    """
    regions = inputs.ignored_regions
    box_origins, box_sizes = _round_to_pixels(boxes)
    region_origins, region_sizes = _round_to_pixels(regions)
    image_indices = np.unique(regions.image_indices)
    box_slices = _find_image_slices(boxes, image_indices)
    region_slices = _find_image_slices(regions, image_indices)
    is_covered = np.zeros(len(boxes), bool)
    for image_index, box_rows, region_rows in zip(image_indices, box_slices, region_slices, strict=True):
        max_coordinates = [length or np.inf for length in inputs.image_sizes[image_index]]  # an unknown size is 0
        covered_areas = _compute_covered_areas(
            box_starts=box_origins[box_rows],
            box_ends=box_origins[box_rows] + box_sizes[box_rows],
            region_starts=np.minimum(region_origins[region_rows] - 1, max_coordinates),
            region_ends=np.minimum(region_origins[region_rows] + region_sizes[region_rows], max_coordinates),
        )
        is_covered[box_rows] = 2 * covered_areas >= box_sizes[box_rows].prod(axis=1)
    return is_covered


def _round_to_pixels(boxes: BoxTable) -> tuple[Float[np.ndarray, "n 2"], Float[np.ndarray, "n 2"]]:
    """Returns the top left corners and the sizes, rounded half up and to at least 1, as in the toolkit."""
    xywh_boxes = np.maximum(np.floor(xyxy_to_xywh(boxes.bounds) + 0.5), 1)
    return xywh_boxes[:, :2], xywh_boxes[:, 2:]


def _find_image_slices(boxes: BoxTable, image_indices: np.ndarray) -> list[slice]:
    """Returns each image's rows in a table that is sorted by image."""
    starts = np.searchsorted(boxes.image_indices, image_indices, side="left").tolist()
    ends = np.searchsorted(boxes.image_indices, image_indices, side="right").tolist()
    return [slice(start, end) for start, end in zip(starts, ends, strict=True)]


def _compute_covered_areas(
    box_starts: Float[np.ndarray, "n 2"],
    box_ends: Float[np.ndarray, "n 2"],
    region_starts: Float[np.ndarray, "regions 2"],
    region_ends: Float[np.ndarray, "regions 2"],
) -> Float[np.ndarray, " n"]:
    """Returns the area of each box that the union of the regions covers. All (x, y) coordinates are integers.

    The regions' edges divide the image into a grid of cells, each of which is entirely covered or entirely uncovered.
    A summed-area table over that grid is bilinear within a cell, so interpolation makes it exact at any point, and no
    per-pixel mask is needed.
    """
    x_edges, spans_x_interval = _compress_coordinates(region_starts[:, 0], region_ends[:, 0])
    y_edges, spans_y_interval = _compress_coordinates(region_starts[:, 1], region_ends[:, 1])
    # The first row and column are zero. The last ones are padding, which interpolation reads only with weight 0.
    summed_areas = np.zeros((len(x_edges) + 1, len(y_edges) + 1))
    summed_areas[1:-1, 1:-1] = spans_x_interval.T.astype(np.float32) @ spans_y_interval.astype(np.float32) > 0
    summed_areas[1:-1] *= np.diff(x_edges)[:, None]
    summed_areas[:, 1:-1] *= np.diff(y_edges)
    for axis in (0, 1):
        summed_areas.cumsum(axis, out=summed_areas)

    def interpolate_area(x: Float[np.ndarray, " n"], y: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Returns the covered area above and to the left of each point."""
        x_fraction, x_index = np.modf(np.interp(x, x_edges, np.arange(len(x_edges))))
        y_fraction, y_index = np.modf(np.interp(y, y_edges, np.arange(len(y_edges))))
        x_weights = 1 - x_fraction, x_fraction
        y_weights = 1 - y_fraction, y_fraction
        weighted_areas = [
            x_weights[dx] * y_weights[dy] * summed_areas[x_index.astype(int) + dx, y_index.astype(int) + dy]
            for dx, dy in np.ndindex(2, 2)
        ]
        return np.sum(weighted_areas, axis=0)

    left, top = box_starts.T
    right, bottom = box_ends.T
    return np.rint(
        interpolate_area(right, bottom)
        - interpolate_area(left, bottom)
        - interpolate_area(right, top)
        + interpolate_area(left, top)
    )


def _compress_coordinates(
    starts: Float[np.ndarray, " regions"], ends: Float[np.ndarray, " regions"]
) -> tuple[Float[np.ndarray, " edges"], Bool[np.ndarray, "regions edges-1"]]:
    """Returns the regions' sorted distinct edges on one axis, and which intervals between those each region spans."""
    edges = np.unique([starts, ends])
    return edges, (starts[:, None] <= edges[:-1]) & (edges[1:] <= ends[:, None])
