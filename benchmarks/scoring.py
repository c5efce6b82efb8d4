"""Times each evaluation protocol against pycocotools, on the same boxes, interleaved in one process.

Both start from boxes in memory, and pycocotools' index is built before the timing starts.
"""

import contextlib
import functools
import io
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sgf_jax.benchmark import measure_median_milliseconds
from sgf_jax.boxes.corners import xyxy_to_xywh
from sgf_jax.boxes.tables import EvaluationInputs
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.index import DatasetIndex
from sgf_jax.evaluation.protocols import PROTOCOLS, compute_detailed_scores
from sgf_jax.evaluation.scores import Scores
from sgf_jax.formats.registry import read_detections

_MIN_TIMING_SECONDS = 10


def convert_to_coco(inputs: EvaluationInputs) -> tuple[COCO, COCO]:
    """Returns the ground truth and the detections as indexed pycocotools objects."""
    ground_truth = inputs.ground_truth
    annotations = []
    for index, (left, top, width, height) in enumerate(xyxy_to_xywh(ground_truth.bounds).tolist()):
        annotation = {
            "id": index + 1,  # pycocotools uses 0 for "unmatched"
            "image_id": int(ground_truth.image_indices[index]),
            "category_id": int(ground_truth.class_ids[index]),
            "bbox": [left, top, width, height],
            "area": width * height,
            "iscrowd": 0,
        }
        annotations.append(annotation)
    coco_ground_truth = COCO()
    coco_ground_truth.dataset = {
        "info": {},
        "images": [{"id": image_index} for image_index in range(len(inputs.image_sizes))],
        "categories": [{"id": class_id} for class_id in range(len(inputs.class_names))],
        "annotations": annotations,
    }
    coco_ground_truth.createIndex()
    detections = inputs.detections
    detection_rows = np.column_stack(
        [detections.image_indices, xyxy_to_xywh(detections.bounds), detections.scores, detections.class_ids]
    )
    return coco_ground_truth, coco_ground_truth.loadRes(detection_rows)


def compute_pycocotools_ap(ground_truth: COCO, detections: COCO) -> float:
    """Returns AP over the IoU thresholds from 0.5 to 0.95, in percent."""
    evaluation = COCOeval(ground_truth, detections, iouType="bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[0]


def compare_scoring(detections_path: Path, data: str) -> dict[str, float]:
    """Prints the time to score detections on the val split of `data`, with and without breakdowns.

    Returns:
        The milliseconds of pycocotools, and of each protocol without breakdowns.
    """
    split = Dataset(data).read_annotations("val")
    dataset_index = DatasetIndex(split)
    detections = read_detections(detections_path, dataset_index).detections
    image_sizes = [dataset_index.get_image_size(index) for index in range(len(split))]

    def create_inputs() -> EvaluationInputs:
        return EvaluationInputs.from_annotations(split.class_names, dataset_index.annotations, image_sizes, detections)

    # Each timed call creates its inputs, so that it cannot reuse what an earlier call cached in them.
    def score_overall(protocol: str) -> Scores:
        return PROTOCOLS[protocol](create_inputs())

    def score_with_breakdowns(protocol: str) -> Scores:
        return compute_detailed_scores(create_inputs(), protocol)

    overall_runs = [functools.partial(score_overall, protocol) for protocol in PROTOCOLS]
    detailed_runs = [functools.partial(score_with_breakdowns, protocol) for protocol in PROTOCOLS]
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        run_peer = functools.partial(compute_pycocotools_ap, *convert_to_coco(create_inputs()))
        peer_milliseconds, *sgf_milliseconds = measure_median_milliseconds(
            run_peer, *overall_runs, *detailed_runs, seconds=_MIN_TIMING_SECONDS
        )
        peer_ap = run_peer()
    overall_milliseconds = dict(zip(PROTOCOLS, sgf_milliseconds[: len(PROTOCOLS)], strict=True))
    detailed_milliseconds = dict(zip(PROTOCOLS, sgf_milliseconds[len(PROTOCOLS) :], strict=True))

    print(f"{'pycocotools':12}{peer_milliseconds:8.0f} ms{'':38}AP {peer_ap:.4f}")
    for protocol in PROTOCOLS:
        overall_speedup = peer_milliseconds / overall_milliseconds[protocol]
        detailed_speedup = peer_milliseconds / detailed_milliseconds[protocol]
        print(
            f"{protocol:12}{overall_milliseconds[protocol]:8.0f} ms {overall_speedup:5.0f} x   "
            f"with breakdowns {detailed_milliseconds[protocol]:4.0f} ms {detailed_speedup:3.0f} x  "
            f"AP {score_overall(protocol).overall['AP']:.4f}"
        )
    return {"pycocotools": peer_milliseconds} | overall_milliseconds
