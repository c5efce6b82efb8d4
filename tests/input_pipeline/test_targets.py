"""Training targets: tight axis-aligned boxes after a rotation, and the filtering of boxes at the image's border."""

import numpy as np
import pytest

from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy
from sgf_jax.boxes.overlap import compute_xyxy_iou
from sgf_jax.input_pipeline.augment import Example
from sgf_jax.input_pipeline.targets import create_padded_targets, estimate_tight_corners


def rotate_corners(corners, angles):
    """Rotates each box around the origin by its own angle."""
    cos = np.cos(angles)[:, None]
    sin = np.sin(angles)[:, None]
    x, y = np.moveaxis(corners, -1, 0)
    return np.stack([cos * x - sin * y, sin * x + cos * y], axis=-1)


def create_targets(boxes, *, rotated):
    """Returns the targets of `boxes` in an image of 64 x 64 pixels."""
    example = Example(
        pixels=np.zeros((64, 64, 3), np.uint8),
        corners=boxes_to_corners(np.array(boxes, float)),
        class_ids=np.zeros(len(boxes), int),
        region_corners=np.zeros((0, 4, 2)),
    )
    return create_padded_targets(example, object_slots=len(boxes), region_slots=1, rotated=rotated)


@pytest.mark.parametrize("angle_degrees", [0, 90, 180, 270])
def test_tight_box_is_exact_at_multiples_of_90_degrees(angle_degrees):
    corners = rotate_corners(boxes_to_corners(np.array([[3.0, 5, 13, 35]])), np.radians([angle_degrees]))
    np.testing.assert_allclose(corners_to_xyxy(estimate_tight_corners(corners)), corners_to_xyxy(corners), atol=1e-9)


def test_tight_boxes_fit_rotated_cars_better_than_enclosing_boxes():
    rng = np.random.default_rng(0)
    car_count = 2000
    centers = np.zeros((car_count, 2))
    side_lengths = np.full((car_count, 2), (44, 20))
    headings = rng.uniform(0, np.pi, car_count)
    car_corners = boxes_to_corners(np.column_stack([centers, side_lengths, headings]))
    label_corners = boxes_to_corners(corners_to_xyxy(car_corners))
    augmentation_angles = rng.uniform(-np.pi, np.pi, car_count)
    expected_boxes = corners_to_xyxy(rotate_corners(car_corners, augmentation_angles))

    rotated_label_corners = rotate_corners(label_corners, augmentation_angles)
    xyxy_boxes = corners_to_xyxy(rotated_label_corners)
    tight_boxes = corners_to_xyxy(estimate_tight_corners(rotated_label_corners))

    def compute_mean_area_ratio(boxes):
        # Each box is centered at the origin, so x2 * y2 is a quarter of its area.
        return np.mean(boxes[:, 2:].prod(axis=1) / expected_boxes[:, 2:].prod(axis=1))

    assert compute_mean_area_ratio(xyxy_boxes) > 1.6
    assert compute_mean_area_ratio(tight_boxes) == pytest.approx(1, abs=0.25)
    enclosing_iou = compute_xyxy_iou(xyxy_boxes, expected_boxes).mean()
    tight_iou = compute_xyxy_iou(tight_boxes, expected_boxes).mean()
    assert tight_iou > enclosing_iou + 0.1


def test_rotated_box_is_kept_unclipped_if_its_center_is_inside_the_image():
    box_with_center_inside = (60, 30, 80, 20, np.radians(20))
    box_with_center_outside = (70, 30, 80, 20, 0)
    targets = create_targets([box_with_center_inside, box_with_center_outside], rotated=True)
    assert targets.valid.tolist() == [True, False]
    np.testing.assert_allclose(targets.boxes[0], box_with_center_inside, atol=1e-4)


def test_axis_aligned_box_needs_a_tenth_of_its_area_and_sides_over_two_pixels():
    box_12_percent_visible = (58, 0, 108, 9)
    box_8_percent_visible = (60, 0, 110, 9)
    box_2_pixels_wide = (5, 5, 7, 30)
    targets = create_targets([box_12_percent_visible, box_8_percent_visible, box_2_pixels_wide], rotated=False)
    assert targets.boxes[targets.valid].tolist() == [[58, 0, 64, 9]]
