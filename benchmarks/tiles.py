"""Compares the accuracy on separate generated scenes with that on a tiled mosaic of the same scenes.

sgf demo --workdir RUN && python -m benchmarks.tiles RUN
"""

import argparse
import itertools
from collections.abc import Sequence

import numpy as np

from sgf_jax import Detections, Detector
from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy
from sgf_jax.boxes.overlap import compute_iou_matrix
from sgf_jax.boxes.tables import DetectionTable, EvaluationInputs
from sgf_jax.datasets.scenes import CLASS_NAMES, generate_scene
from sgf_jax.evaluation.protocols import PROTOCOLS
from sgf_jax.media.images import ImageArray
from sgf_jax.schema.defaults import DEFAULT_THRESHOLD
from sgf_jax.structures import Annotations, ImageSize

_SEED = 7
_MIN_SCORE = 0.01
_MATCH_IOU = 0.25  # low, so that a fragment of an object counts as a duplicate


def compare_tiling(detector: Detector, scenes_per_side: int = 10) -> dict[str, float]:
    """Returns the AP50 of both methods, and their errors on the objects that cross a tile's edge, by description."""
    side_length = detector.config.eval.image_size
    rotated = detector.model.rotated
    scenes = [
        generate_scene(np.random.default_rng([_SEED, index]), side_length, paired=rotated)
        for index in range(scenes_per_side**2)
    ]
    rows, columns = np.divmod(np.arange(len(scenes)), scenes_per_side)
    origins = side_length * np.column_stack([columns, rows])
    images = {modality: [getattr(scene, modality) for scene in scenes] for modality in detector.model.modalities}
    mosaics = {modality: _build_mosaic(images[modality], column_count=scenes_per_side) for modality in images}
    mosaic_size = ImageSize.from_shape(mosaics["rgb"].shape)

    scene_detections = detector(images["rgb"], infrared=images.get("infrared"), threshold=_MIN_SCORE)
    mosaic_detections = detector(mosaics["rgb"], infrared=mosaics.get("infrared"), threshold=_MIN_SCORE)
    detections_by_method = {
        "separate": DetectionTable.concatenate(map(_convert_to_table, scene_detections, origins)),
        "tiled": _convert_to_table(mosaic_detections, origin=np.zeros(2, int)),
    }

    corners = np.concatenate(
        [boxes_to_corners(scene.boxes) + origin for scene, origin in zip(scenes, origins, strict=True)]
    )
    bounds = corners_to_xyxy(corners)
    class_ids = np.concatenate([scene.class_ids for scene in scenes])
    annotations = Annotations.from_arrays(corners if rotated else boxes_to_corners(bounds), class_ids)
    tiles = detector.prepare_image(mosaics).tiles
    inner_edges = np.unique(tiles)[1:-1]  # the same along x and y, because the mosaic is square
    crosses_edge = ((bounds[:, :2, None] < inner_edges) & (inner_edges < bounds[:, 2:, None])).any(axis=(1, 2))

    metrics = {"tiles": len(tiles), "objects": len(corners), "on a tile edge": float(crosses_edge.sum())}
    for method, detections in detections_by_method.items():
        # `dota` keeps all of an image's detections, whereas `coco` would keep 100 per class.
        inputs = EvaluationInputs.from_annotations(CLASS_NAMES, [annotations], [mosaic_size], detections)
        metrics[f"{method} AP50"] = PROTOCOLS["dota"](inputs).overall["AP50_all_point"] or 0
        confident_corners = detections.corners[detections.scores >= DEFAULT_THRESHOLD]
        ious = compute_iou_matrix(annotations.corners[crosses_edge], confident_corners)
        match_counts = (ious > _MATCH_IOU).sum(axis=1)
        metrics[f"{method}, of those with no box"] = int(np.count_nonzero(match_counts == 0))
        metrics[f"{method}, with several"] = int(np.count_nonzero(match_counts > 1))
    return metrics


def _build_mosaic(images: Sequence[ImageArray], column_count: int) -> ImageArray:
    return np.vstack([np.hstack(row_images) for row_images in itertools.batched(images, column_count)])


def _convert_to_table(detections: Detections, origin: np.ndarray) -> DetectionTable:
    """Returns `detections` in the mosaic's pixels, where their image's top left corner is at `origin`."""
    corners = boxes_to_corners(detections.boxes) + origin
    return DetectionTable.from_arrays(
        image_indices=0, class_ids=detections.labels, corners=corners, scores=detections.scores
    )


def main() -> None:
    """Prints the comparison for the run on the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    detector = Detector.load(parser.parse_args().run)
    for name, value in compare_tiling(detector).items():
        print(f"{name:34}{value:8.4g}")


if __name__ == "__main__":
    main()
