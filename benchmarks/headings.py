"""Measures recall and box tightness by object heading, for a model that predicts axis-aligned boxes.

    python -m benchmarks.headings RUN DATA [--split val] [--class-name car]

A car whose axis-aligned box is at least 1.7 times as tall as it is wide is seen from above and points up or down, so
that box is also its outline. Circular crops around such cars are rotated, at the model's input scale, and the
detections are compared with the axis-aligned boxes of the rotated outlines. Predicted classes are ignored.
`area_ratio` is a matched detection's area divided by that of its ground-truth box.
"""

import argparse
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from sgf_jax import Detector
from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy
from sgf_jax.boxes.overlap import compute_iou_matrix
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.split import Split
from sgf_jax.media.images import PAD_VALUE, ImageArray

_CROP_DIAMETER = 512  # in input pixels
_CROP_RADIUS = _CROP_DIAMETER / 2
_ROTATION_DEGREES = (0, 45, 90, 135, 180)
_MIN_ASPECT_RATIO = 1.7
_MIN_OBJECTS_PER_CROP = 3
_MAX_CROP_COUNT = 60
_MATCH_IOU_THRESHOLD = 0.5


class CircularCrop(NamedTuple):
    """A square image that is padded outside its inscribed circle, so that a rotation loses no content."""

    pixels: ImageArray
    corners: Float[np.ndarray, "n 4 2"]  # the objects' outlines, relative to the center


def extract_crops(split: Split, class_name: str, long_side: int) -> list[CircularCrop]:
    """Returns at most one crop per image, centered on the vertical object that has the most others around it.

    Each image is first scaled so that its long side has `long_side` pixels.
    """
    class_id = split.class_names.index(class_name)
    crops: list[CircularCrop] = []
    for record in split:
        scale_factor = long_side / max(record.size)
        corners = scale_factor * record.annotations.corners[record.annotations.class_ids == class_id]
        widths, heights = np.ptp(corners, axis=1).T
        corners = corners[heights >= _MIN_ASPECT_RATIO * widths]
        centers = corners.mean(axis=1)
        # Element [i, j] tells whether all corners of object j are inside a crop that is centered on object i.
        corner_distances = np.linalg.norm(corners - centers[:, None, None], axis=-1)
        is_inside = corner_distances.max(axis=-1) < _CROP_RADIUS
        object_counts = is_inside.sum(axis=1)
        if object_counts.max(initial=0) < _MIN_OBJECTS_PER_CROP:
            continue
        best_index = object_counts.argmax()
        center = centers[best_index]
        image = split.decode_images(record, ["rgb"])["rgb"]
        pixels = _warp_to_circle(image, linear_map=scale_factor * np.eye(2), center=center / scale_factor)
        crops.append(CircularCrop(pixels=pixels, corners=corners[is_inside[best_index]] - center))
        if len(crops) == _MAX_CROP_COUNT:
            break
    return crops


def rotate_crops(
    crops: Sequence[CircularCrop], degrees: float
) -> Iterator[tuple[ImageArray, Float[np.ndarray, "n 4"]]]:
    """Yields each rotated crop, with the axis-aligned xyxy boxes of its objects."""
    angle = np.radians(degrees)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    for crop in crops:
        pixels = _warp_to_circle(crop.pixels, linear_map=rotation, center=np.full(2, _CROP_RADIUS))
        yield pixels, corners_to_xyxy(crop.corners @ rotation.T + _CROP_RADIUS)


def measure_recall(detector: Detector, crops: Sequence[CircularCrop], degrees: float) -> dict[str, float]:
    """Returns the object count, the recall in percent at the default score threshold, and the median area ratio."""
    object_count = 0
    area_ratios = []
    for pixels, ground_truth_boxes in rotate_crops(crops, degrees):
        detected_boxes = detector(pixels).boxes.astype(float)
        object_count += len(ground_truth_boxes)
        iou_matrix = compute_iou_matrix(boxes_to_corners(ground_truth_boxes), boxes_to_corners(detected_boxes))
        for ground_truth_box, ious in zip(ground_truth_boxes, iou_matrix, strict=True):
            if ious.max(initial=0) >= _MATCH_IOU_THRESHOLD:
                matched_box = detected_boxes[ious.argmax()]
                area_ratios.append(_compute_area(matched_box) / _compute_area(ground_truth_box))
    recall = 100 * len(area_ratios) / object_count
    return {"objects": object_count, "recall": recall, "area_ratio": float(np.median(area_ratios))}


def _compute_area(box: Float[np.ndarray, "4"]) -> float:
    left, top, right, bottom = box
    return (right - left) * (bottom - top)


def _warp_to_circle(
    pixels: ImageArray, linear_map: Float[np.ndarray, "2 2"], center: Float[np.ndarray, "2"]
) -> ImageArray:
    """Returns the circular crop around `center`, after `linear_map` has scaled or rotated the image about it."""
    # Annotations have their origin at the first pixel's corner, and OpenCV has it at that pixel's center.
    translation = _CROP_RADIUS - 0.5 - linear_map @ (center - 0.5)
    affine_matrix = np.column_stack([linear_map, translation])
    warped = cv2.warpAffine(pixels, affine_matrix, (_CROP_DIAMETER, _CROP_DIAMETER), borderValue=(PAD_VALUE,) * 3)
    dy, dx = np.mgrid[:_CROP_DIAMETER, :_CROP_DIAMETER] + 0.5 - _CROP_RADIUS
    warped[np.hypot(dy, dx) > _CROP_RADIUS] = PAD_VALUE
    return warped


def main() -> None:
    """Prints the metrics at each rotation."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--split", default="val")
    parser.add_argument("--class-name", default="car")
    args = parser.parse_args()
    long_side = Detector.load(args.run).config.eval.image_size
    crops = extract_crops(Dataset(args.data).open_split(args.split), args.class_name, long_side)
    # The crops are at the model's input scale already, so this detector must not resize them.
    detector = Detector.load(args.run, {"eval.image_size": _CROP_DIAMETER}, tile=0)
    for degrees in _ROTATION_DEGREES:
        metrics = measure_recall(detector, crops, degrees)
        print(f"{degrees:3} degrees", *(f"{name} {value:.4g}" for name, value in metrics.items()), sep="  ")


if __name__ == "__main__":
    main()
