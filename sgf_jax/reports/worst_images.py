"""Selects the images with the most false positives and false negatives, with the polygons that the report overlays."""

import functools
from typing import Literal, NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int

from sgf_jax.boxes.corners import Corners, boxes_to_corners
from sgf_jax.boxes.overlap import find_overlapping_pairs
from sgf_jax.boxes.tables import DetectionTable, GroundTruthTable
from sgf_jax.datasets.split import Split
from sgf_jax.evaluation.error_analysis import ErrorAnalysis
from sgf_jax.media.images import ImageArray
from sgf_jax.prefetch import prefetch_map
from sgf_jax.reports.charts import encode_data_url
from sgf_jax.structures import ImageSize

Outcome = Literal["true-positive", "false-positive", "false-negative", "ignored"]  # the CSS classes in page.html

_IMAGE_COUNT = 6
_MAX_SIDE = 2048  # pixels; a larger image is cropped to the window with the most errors
_MAX_WINDOW_CANDIDATES = 200
_JPEG_QUALITY = 80


class Polygon(NamedTuple):
    """An SVG polygon over an image."""

    points: str  # the SVG attribute, in pixels of the crop
    outcome: Outcome
    tooltip: str


class WorstImage(NamedTuple):
    """One image of the report. Its counts are of the complete image, even if it is cropped."""

    name: str
    false_negative_count: int
    false_positive_count: int
    is_cropped: bool
    size: ImageSize  # of the crop
    data_urls: list[str]  # a JPEG per modality
    polygons: list[Polygon]


class _Outcomes(NamedTuple):
    true_positives: DetectionTable
    false_positives: DetectionTable
    false_negatives: GroundTruthTable


def find_worst_images(split: Split, error_analysis: ErrorAnalysis, threshold: float) -> list[WorstImage]:
    """Returns the images with the most errors among the detections that score at least `threshold`, worst first."""
    is_true_positive, is_false_positive, is_false_negative = error_analysis.classify_outcomes(threshold)
    outcomes = _Outcomes(
        true_positives=error_analysis.detections[is_true_positive],
        false_positives=error_analysis.detections[is_false_positive],
        false_negatives=error_analysis.ground_truth[is_false_negative],
    )
    image_indices = error_analysis.rank_worst_images(threshold)[:_IMAGE_COUNT].tolist()
    return list(prefetch_map(functools.partial(_describe_image, split, outcomes), image_indices))


def _describe_image(split: Split, outcomes: _Outcomes, image_index: int) -> WorstImage:
    true_positives = outcomes.true_positives[outcomes.true_positives.image_indices == image_index]
    false_positives = outcomes.false_positives[outcomes.false_positives.image_indices == image_index]
    false_negatives = outcomes.false_negatives[outcomes.false_negatives.image_indices == image_index]
    record = split[image_index]
    images = list(split.decode_images(record, split.modalities).values())
    image_size = ImageSize.from_shape(images[0].shape)
    crop_size = ImageSize(width=min(image_size.width, _MAX_SIDE), height=min(image_size.height, _MAX_SIDE))
    error_corners = np.concatenate([false_negatives.corners, false_positives.corners])
    origin = _find_densest_window(error_corners, image_size, window_size=crop_size)
    polygons = []

    def add_polygon(corners: Float[np.ndarray, "4 2"], outcome: Outcome, tooltip: str) -> None:
        crop_corners = corners - origin
        overlaps_crop = (crop_corners.max(axis=0) > 0).all() and (crop_corners.min(axis=0) < crop_size).all()
        if overlaps_crop:
            polygons.append(Polygon(" ".join(f"{x:.1f},{y:.1f}" for x, y in crop_corners), outcome, tooltip))

    def add_detections(detections: DetectionTable, outcome: Outcome, prefix: str = "") -> None:
        for corners, class_id, score in zip(detections.corners, detections.class_ids, detections.scores, strict=True):
            add_polygon(corners, outcome, tooltip=f"{prefix}{split.class_names[class_id]} {score:.2f}")

    for corners in boxes_to_corners(record.annotations.ignored_regions):
        add_polygon(corners, "ignored", tooltip="ignored region")
    for corners, class_id in zip(false_negatives.corners, false_negatives.class_ids, strict=True):
        add_polygon(corners, "false-negative", tooltip=f"false negative: {split.class_names[class_id]}")
    add_detections(true_positives, "true-positive")
    add_detections(false_positives, "false-positive", prefix="false positive: ")

    left, top = origin
    crops = [image[top : top + crop_size.height, left : left + crop_size.width] for image in images]
    return WorstImage(
        name=record.name,
        false_negative_count=len(false_negatives),
        false_positive_count=len(false_positives),
        is_cropped=crop_size != image_size,
        size=crop_size,
        data_urls=[_encode_jpeg_url(crop) for crop in crops],
        polygons=polygons,
    )


def _find_densest_window(corners: Corners, image_size: ImageSize, window_size: ImageSize) -> Int[np.ndarray, "2"]:
    """Returns the top left corner of the window that contains the most boxes, among those centered on a box."""
    centers = corners.mean(axis=1)
    candidate_centers = centers[:: len(centers) // _MAX_WINDOW_CANDIDATES + 1]
    max_origin = np.subtract(image_size, window_size)
    origins = (candidate_centers - np.array(window_size) / 2).clip(0, max_origin).astype(int)
    windows = np.hstack([origins, origins + window_size])
    window_indices, _ = find_overlapping_pairs(windows, np.hstack([centers, centers]))
    return origins[np.bincount(window_indices, minlength=1).argmax()]


def _encode_jpeg_url(image: ImageArray) -> str:
    bgr_image = image[..., ::-1]
    _, jpeg_data = cv2.imencode(".jpg", bgr_image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return encode_data_url("image/jpeg", jpeg_data.tobytes())
