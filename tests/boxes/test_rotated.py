"""Rotated-box geometry, IoU and NMS, with Shapely as the reference."""

import jax.numpy as jnp
import numpy as np
import pytest
import shapely

from sgf_jax.boxes import rotated
from sgf_jax.boxes.corners import (
    boxes_to_corners,
    compute_signed_areas,
    corners_to_xyxy,
    fit_min_area_rectangles,
    fix_corner_order,
)
from sgf_jax.boxes.overlap import apply_nms, compute_iou_matrix, compute_polygon_iou

LARGE_BOX = (0, 0, 180.6422271729, 136.3633728027, 0.9559648633)
NMS_OPTIONS = {"iou_threshold": 0.1, "cross_class_iou_threshold": 1, "max_detections": 10}


def compute_shapely_iou(corners1, corners2):
    polygons1 = shapely.make_valid(shapely.polygons(corners1))
    polygons2 = shapely.make_valid(shapely.polygons(corners2))
    intersection_areas = shapely.area(shapely.intersection(polygons1, polygons2, grid_size=1e-9))
    union_areas = shapely.area(polygons1) + shapely.area(polygons2) - intersection_areas
    return intersection_areas / np.maximum(union_areas, 1e-30)


def generate_rotated_boxes(rng, count, max_center=60):
    short_sides, long_sides = np.sort(rng.uniform(2, 60, (count, 2))).T
    centers = rng.uniform(0, max_center, (count, 2))
    angles = rng.uniform(-1.57, 1.57, count)
    return np.column_stack([centers, long_sides, short_sides, angles])


@pytest.mark.parametrize(
    ("box1", "box2", "expected"),
    [
        (LARGE_BOX, LARGE_BOX, 1),
        ((135.07, 406.72, 7.9445e-7, 1971.1, 1.7708), (151.008, 436.2173, 302.0159, 313.7347, 3.1184), 0),
        ((0, 0, 40, 20, 0), (15, 0, 40, 20, 0), 0.4545),
        ((0, 0, 10, 10, 0), (0, 0, 10, 10, np.pi / 4), 0.7071),
        ((0, 0, 100, 10, 0), (0, 0, 100, 10, np.pi / 2), 0.0526),
        ((5, 5, 0, 0, 0), (5, 5, 0, 0, 0), 0),
    ],
    ids=["identical", "degenerate", "shifted", "rotated square", "perpendicular", "empty"],
)
def test_polygon_iou_matches_known_values(box1, box2, expected):
    corners1 = boxes_to_corners(np.float32([box1]))
    corners2 = boxes_to_corners(np.float32([box2]))
    assert compute_polygon_iou(corners1, corners2)[0] == pytest.approx(expected, abs=1e-4)
    assert compute_polygon_iou(corners2, corners1)[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("geometry", ["random", "shared edges", "slivers", "nearly equal", "quadrilaterals"])
def test_polygon_iou_matches_shapely(geometry):
    rng = np.random.default_rng(0)
    pair_count = 3000
    boxes1 = generate_rotated_boxes(rng, pair_count)
    boxes2 = generate_rotated_boxes(rng, pair_count)
    if geometry == "shared edges":  # quantization also gives identical boxes and empty ones
        quantization_steps = np.array([10, 10, 20, 20, np.pi / 4])
        boxes1 = np.round(boxes1 / quantization_steps) * quantization_steps
        boxes2 = np.round(boxes2 / quantization_steps) * quantization_steps
    elif geometry == "slivers":
        boxes1[:, 3] *= 10 ** rng.uniform(-9, 0, pair_count)
    elif geometry == "nearly equal":
        boxes2 = boxes1 + rng.normal(0, 1, boxes1.shape) * 10 ** rng.uniform(-12, -2, (pair_count, 1))
    corners1 = boxes_to_corners(boxes1)
    corners2 = boxes_to_corners(boxes2)
    if geometry == "quadrilaterals":  # some are concave
        corners2 = fix_corner_order(corners2 + rng.normal(0, 8, corners2.shape))

    iou = compute_polygon_iou(corners1, corners2)

    np.testing.assert_allclose(iou, compute_shapely_iou(corners1, corners2), atol=1e-4)
    assert (iou > 0).sum() > 500
    assert 0 <= iou.min() <= iou.max() <= 1
    np.testing.assert_allclose(compute_iou_matrix(corners1[:50], corners2[:50]).diagonal(), iou[:50], atol=1e-9)


@pytest.mark.parametrize("is_axis_aligned", [False, True])
@pytest.mark.parametrize("cross_class_iou_threshold", [1.0, 0.6])
@pytest.mark.parametrize("seed", range(3))
def test_nms_matches_brute_force(seed, cross_class_iou_threshold, is_axis_aligned):
    rng = np.random.default_rng(seed)
    iou_threshold = 0.1
    duplicates = np.repeat(generate_rotated_boxes(rng, 100, max_center=250), 3, axis=0)
    boxes = rng.permutation(duplicates + rng.normal(0, 1, duplicates.shape) * [2, 2, 0, 0, 0.1])
    class_ids = rng.integers(3, size=len(boxes))
    if is_axis_aligned:
        boxes = corners_to_xyxy(boxes_to_corners(boxes))
    corners = boxes_to_corners(boxes)
    expected = [0]
    for index in range(1, len(boxes)):
        thresholds = np.where(class_ids[expected] == class_ids[index], iou_threshold, cross_class_iou_threshold)
        if (compute_shapely_iou(corners[expected], corners[[index]]) <= thresholds).all():
            expected.append(index)

    for max_detections in (1000, 7):
        keep_indices = apply_nms(boxes, class_ids, iou_threshold, cross_class_iou_threshold, max_detections)
        assert keep_indices.tolist() == expected[:max_detections]


def test_nms_keeps_perpendicular_boxes_with_the_same_center():
    boxes = np.array([(0, 0, 100, 10, 0), (0, 0, 100, 10, np.pi / 2)])
    assert apply_nms(boxes, np.zeros(2, int), **NMS_OPTIONS).tolist() == [0, 1]


def test_nms_accepts_no_boxes():
    assert apply_nms(np.zeros((0, 5)), np.zeros(0, int), **NMS_OPTIONS).tolist() == []


def test_fitted_rectangle_is_the_same_for_all_eight_corner_orders():
    axis_aligned_boxes = [(9, 9, 30, 10, -np.pi / 2), (9, 9, 30, 10, 0)]
    boxes = np.concatenate([generate_rotated_boxes(np.random.default_rng(0), 200), axis_aligned_boxes])
    corners = boxes_to_corners(boxes)
    fitted_boxes = []
    for shift in range(4):
        shifted_corners = np.roll(corners, shift, axis=1)
        fitted_boxes.append(fit_min_area_rectangles(shifted_corners))
        fitted_boxes.append(fit_min_area_rectangles(shifted_corners[:, ::-1]))
    np.testing.assert_allclose(fitted_boxes[0], boxes, atol=1e-3)
    np.testing.assert_array_equal(fitted_boxes, [fitted_boxes[0]] * 8)


def test_rectangle_fitted_to_a_quadrilateral_has_the_minimum_area():
    rng = np.random.default_rng(0)
    corners = boxes_to_corners(generate_rotated_boxes(rng, 200)) + rng.normal(0, 2, (200, 4, 2))
    expected_areas = shapely.area(shapely.oriented_envelope(shapely.multipoints(corners)))
    actual_areas = fit_min_area_rectangles(corners)[:, 2:4].prod(axis=1)
    np.testing.assert_allclose(actual_areas, expected_areas, rtol=1e-3)


def test_self_intersecting_corners_are_reordered():
    corners = np.array([[(0, 0), (4, 0), (0, 2), (4, 2)]])
    (signed_area,) = compute_signed_areas(fix_corner_order(corners))
    assert abs(signed_area) == 8


def test_jax_geometry_matches_the_corners():
    rng = np.random.default_rng(0)
    boxes = generate_rotated_boxes(rng, 500)
    points = rng.uniform(0, 60, (500, 2))
    corners = boxes_to_corners(boxes)
    expected_mask = shapely.contains_xy(shapely.polygons(corners), points)
    np.testing.assert_array_equal(rotated.contains_points(boxes, points), expected_mask)
    np.testing.assert_allclose(rotated.compute_bounds(boxes), corners_to_xyxy(corners), atol=1e-4)


def test_probiou_matches_its_closed_form():
    angle = 0.7
    box = jnp.array([0, 0, 12, 5, angle])
    shifted_box = box.at[:2].set(6 * jnp.array([jnp.cos(angle), jnp.sin(angle)]))
    # The two Gaussians are equal and 6 pixels apart, along the axis on which their variance is 12**2 / 12.
    bhattacharyya_coefficient = np.exp(-(6**2) / (8 * 12))
    expected = 1 - np.sqrt(1 - bhattacharyya_coefficient)
    assert rotated.compute_probiou(box, shifted_box) == pytest.approx(expected, abs=1e-5)
    assert rotated.compute_probiou(box, box) == pytest.approx(1, abs=1e-3)
