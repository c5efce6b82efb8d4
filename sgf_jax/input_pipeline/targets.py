"""Converts the labels of an augmented example to training targets of a fixed shape."""

import numpy as np
from jaxtyping import Bool, Float, Shaped

from sgf_jax.boxes.corners import Corners, RotatedBoxes, boxes_to_corners, corners_to_xyxy, fit_min_area_rectangles
from sgf_jax.input_pipeline.augment import Example
from sgf_jax.models.detection_model import Targets
from sgf_jax.structures import ImageSize

# A box is a target only if it exceeds these limits after the augmentation.
_MIN_SIDE_LENGTH = 2  # in pixels
_MIN_VISIBLE_AREA_FRACTION = 0.1

# 1 would give the box around the rotated label, and 2 the box around the label's inscribed ellipse.
_SUPERELLIPSE_NORM_ORDER = 1.5


def estimate_tight_corners(corners: Corners) -> Corners:
    """Returns the corners of tight axis-aligned boxes, for axis-aligned labels that an augmentation has rotated.

    An object rarely reaches its box's corners, so the box around the rotated corners would be up to 41% too wide. The
    object is modeled as a superellipse inscribed in its label instead. A box that is still axis-aligned is unchanged.
    """
    half_edges = np.abs(np.diff(corners[:, :3], axis=1)) / 2
    half_sizes = np.linalg.norm(half_edges, ord=_SUPERELLIPSE_NORM_ORDER, axis=1)
    centers = corners.mean(axis=1)
    return boxes_to_corners(np.hstack([centers - half_sizes, centers + half_sizes]))


def create_padded_targets(example: Example, object_slots: int, region_slots: int, *, rotated: bool) -> Targets:
    """Returns one image's targets, without a batch axis. Objects that are too small or not visible are dropped.

    Args:
        example: The augmented image and its labels.
        object_slots: The number of objects after zero padding.
        region_slots: The number of ignored regions after zero padding.
        rotated: Whether the targets are rotated boxes. Otherwise, they are axis-aligned and clipped to the image.
    """
    if rotated:
        boxes, keep_mask = _create_rotated_boxes(example.corners, example.size)
    else:
        boxes, keep_mask = _create_axis_aligned_boxes(example.corners, example.size)
    return Targets(
        boxes=_pad_rows(boxes[keep_mask].astype(np.float32), object_slots),
        labels=_pad_rows(example.class_ids[keep_mask].astype(np.int32), object_slots),
        valid=np.arange(object_slots) < keep_mask.sum(),
        ignored_regions=_pad_rows(corners_to_xyxy(example.region_corners).astype(np.float32), region_slots),
    )


def _create_rotated_boxes(corners: Corners, image_size: ImageSize) -> tuple[RotatedBoxes, Bool[np.ndarray, " n"]]:
    """Returns the unclipped boxes, and a mask of those that are large enough and have their center in the image."""
    boxes = fit_min_area_rectangles(corners)
    centers = boxes[:, :2]
    short_sides = boxes[:, 3]
    is_center_inside = ((centers >= 0) & (centers <= image_size)).all(axis=1)
    return boxes, is_center_inside & (short_sides > _MIN_SIDE_LENGTH)


def _create_axis_aligned_boxes(
    corners: Corners, image_size: ImageSize
) -> tuple[Float[np.ndarray, "n 4"], Bool[np.ndarray, " n"]]:
    """Returns the boxes clipped to the image, and a mask of those of which enough remains."""
    width, height = image_size
    unclipped_boxes = corners_to_xyxy(corners)
    boxes = unclipped_boxes.clip(0, (width, height, width, height))
    unclipped_areas = (unclipped_boxes[:, 2:] - unclipped_boxes[:, :2]).prod(axis=1)
    sizes = boxes[:, 2:] - boxes[:, :2]
    is_large_enough = sizes.min(axis=1) > _MIN_SIDE_LENGTH
    is_visible_enough = sizes.prod(axis=1) > _MIN_VISIBLE_AREA_FRACTION * unclipped_areas
    return boxes, is_large_enough & is_visible_enough


def _pad_rows(array: Shaped[np.ndarray, "n *rest"], row_count: int) -> Shaped[np.ndarray, "row_count *rest"]:
    padding = np.zeros((row_count - len(array), *array.shape[1:]), array.dtype)
    return np.concatenate([array, padding])
