"""The tile grid, the choice of the tile size, and the merging of detections across tiles."""

import numpy as np
import pytest
import shapely

from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy, fit_min_area_rectangles
from sgf_jax.boxes.overlap import compute_iou_matrix
from sgf_jax.inference.tiles import TILE_OVERLAP, choose_tile_side, compute_tile_grid, merge_tiles
from sgf_jax.models.detection_model import BoxPredictions
from sgf_jax.schema.loading import load_config
from sgf_jax.structures import ImageSize

TWO_TILES = compute_tile_grid(ImageSize(width=900, height=400), side_length=500)  # they share x = 400 to 500


def simulate_tile_detections(tile, boxes, rng):
    """Returns the part of each of `boxes` that is inside `tile`, with a little noise."""
    clipped_polygons = shapely.clip_by_rect(shapely.polygons(boxes_to_corners(boxes)), *tile)
    visible_polygons = clipped_polygons[shapely.area(clipped_polygons) > 4]
    if boxes.shape[1] == 4:
        detected_boxes = shapely.bounds(visible_polygons)
    else:
        closed_rings = shapely.get_coordinates(shapely.oriented_envelope(visible_polygons)).reshape(-1, 5, 2)
        detected_boxes = fit_min_area_rectangles(closed_rings[:, :4])
    box_count = len(detected_boxes)
    detected_boxes[:, :4] += rng.normal(0, 0.2, (box_count, 4))
    return BoxPredictions(detected_boxes, scores=rng.uniform(0.6, 1, box_count), labels=np.zeros(box_count, int))


def simulate_tiled_inference(boxes, size, side_length, seed=0):
    tiles = compute_tile_grid(size, side_length)
    rng = np.random.default_rng(seed)
    tile_detections = [simulate_tile_detections(tile, np.array(boxes, float), rng) for tile in tiles]
    return merge_tiles(tile_detections, tiles, multi_label=False)


def create_predictions(boxes, scores, class_ids):
    return BoxPredictions(np.array(boxes, float), np.array(scores), np.array(class_ids))


@pytest.mark.parametrize("seed", range(20))
def test_tiles_have_one_size_overlap_and_cover_the_image(seed):
    width, height, side_length = np.random.default_rng(seed).integers(32, (3000, 3000, 900)).tolist()
    tiles = compute_tile_grid(ImageSize(width, height), side_length)
    tile_sizes = {tuple(size) for size in tiles[:, 2:] - tiles[:, :2]}
    assert tile_sizes == {(min(side_length, width), min(side_length, height))}
    assert (tiles.min(), tiles[:, 2].max(), tiles[:, 3].max()) == (0, width, height)
    for axis in (0, 1):
        strides = np.diff(np.unique(tiles[:, axis]))
        assert (strides <= side_length * (1 - TILE_OVERLAP) + 1).all()


@pytest.mark.parametrize(
    ("config_name", "training_scale", "size", "expected_side"),
    [
        ("sffnet:n", 0.5, (4096, 3000), 0),  # exactly half the training scale
        ("sffnet:n", 0.5, (4097, 3000), 1280),  # a training image of 1280 pixels is evaluated at 1024
        ("sffnet:n", 0.8, (5472, 3648), 1024),  # tiles are not enlarged
        ("sffnet:n", 2.0, (5472, 3648), 512),  # unless the training images were
        ("sffnet:n,native", 1.0, (3648, 5472), 1024),
        ("sffnet:n,paper", 0.5, (9000, 9000), 0),
        ("sgfnet:n,paper", 0.5, (9000, 9000), 0),
    ],
)
def test_tile_side_follows_the_training_scale(config_name, training_scale, size, expected_side):
    config = load_config(config_name, {"train.image_size": 640, "train.source_size": 0, "eval.image_size": 1024})
    assert choose_tile_side(ImageSize(*size), config, training_scale) == expected_side


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_merging_returns_one_complete_box_per_object(seed, rotated):
    rng = np.random.default_rng(seed)
    centers = np.mgrid[40:960:46, 40:700:46].reshape(2, -1).T + rng.uniform(-4, 4, (300, 2))
    sides_and_angles = rng.uniform(low=(14, 8, -1.5), high=(34, 14, 1.5), size=(300, 3))
    boxes = np.column_stack([centers, sides_and_angles])
    if not rotated:
        boxes = corners_to_xyxy(boxes_to_corners(boxes))
    detections = simulate_tiled_inference(boxes, ImageSize(1000, 730), int(rng.integers(180, 400)), seed=seed)
    assert len(detections.scores) == len(boxes)
    ious = compute_iou_matrix(boxes_to_corners(boxes), boxes_to_corners(detections.boxes))
    assert ious.max(axis=1).min() > 0.75
    assert (np.diff(detections.scores) <= 0).all()


@pytest.mark.parametrize("box", [(100, 150, 600, 420), (350, 300, 500, 40, 0.1)])
def test_fragments_of_an_object_larger_than_a_tile_are_joined(box):
    detections = simulate_tiled_inference([box], ImageSize(700, 600), side_length=200)
    iou = compute_iou_matrix(boxes_to_corners(np.array([box], float)), boxes_to_corners(detections.boxes))
    assert iou.item() > 0.9


def test_two_crossing_boxes_in_the_tile_overlap_are_both_kept():
    boxes = [(450, 200, 100, 10, 0.7), (450, 200, 100, 10, 0.7 - np.pi / 2)]
    assert len(simulate_tiled_inference(boxes, ImageSize(900, 400), side_length=500).scores) == 2


@pytest.mark.parametrize(("multi_label", "expected_class_ids"), [(False, [1]), (True, [1, 0])])
def test_boxes_of_different_classes_are_merged_unless_multi_label(multi_label, expected_class_ids):
    box = (440, 5, 460, 15)
    tile_detections = [
        create_predictions([box], scores=[0.5], class_ids=[0]),
        create_predictions([box], scores=[0.6], class_ids=[1]),
    ]
    assert merge_tiles(tile_detections, TWO_TILES, multi_label=multi_label).labels.tolist() == expected_class_ids


@pytest.mark.parametrize(
    ("left_score", "right_score", "expected_scores"), [(0.9, 0.8, [0.9, 0.3]), (0.8, 0.9, [0.9, 0.4, 0.3])]
)
def test_weak_overlapping_box_is_kept_only_from_the_best_boxs_tile(left_score, right_score, expected_scores):
    object_box = (440, 5, 460, 15)
    overlapping_box = (440, 5, 448, 15)  # its IoU with object_box is 0.4
    isolated_box = (440, 50, 460, 60)
    tile_detections = [
        create_predictions([object_box], scores=[left_score], class_ids=[0]),
        create_predictions(
            [object_box, overlapping_box, isolated_box], scores=[right_score, 0.4, 0.3], class_ids=[0, 1, 1]
        ),
    ]
    assert merge_tiles(tile_detections, TWO_TILES, multi_label=False).scores.tolist() == expected_scores
