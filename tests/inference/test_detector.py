"""`Detector` on arrays, files and pairs, and its use for evaluation."""

import shutil
from dataclasses import replace

import jax
import msgspec
import numpy as np
import pytest
import supervision
from PIL import Image

from sgf_jax import Detector, UserError
from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.inference.evaluate import detect_split
from sgf_jax.models.detection_model import get_abstract_variables
from sgf_jax.runs.weights import load_model
from tests.samples import SGFNET, read_file_contents

for_both_networks = pytest.mark.parametrize("fixture_name", ["detector", "paired_detector"], ids=["sffnet", "sgfnet"])


@pytest.fixture(scope="module")
def detector(nonsaturated_run):
    return Detector.load(nonsaturated_run)


@pytest.fixture(scope="module")
def paired_detector(sgfnet_run):
    return Detector.load(sgfnet_run)


def generate_noise(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def create_constant_variables(model, value):
    return jax.tree.map(lambda leaf: np.full(leaf.shape, value, np.float32), get_abstract_variables(model))


def compute_max_box_distance(boxes, reference_boxes):
    """Returns the largest coordinate difference between one of `boxes` and its nearest reference box."""
    return np.abs(boxes[:, None] - reference_boxes).max(axis=-1).min(axis=1).max()


def assert_detections_close(actual, expected):
    """The order is not compared, because detections with nearly equal scores may be swapped."""
    assert len(actual) == len(expected) > 0
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-6)
    assert compute_max_box_distance(actual.boxes, expected.boxes) < 1e-2


@pytest.mark.slow
def test_detections_do_not_depend_on_the_other_images_in_a_list(detector):
    shapes = [(50, 80, 3), (120, 70, 3), (45, 80, 3), (200, 200, 3), (9, 9, 3)]
    images = [generate_noise(shape, seed) for seed, shape in enumerate(shapes)]
    for image, detections in zip(images, detector(images, threshold=0), strict=True):
        assert_detections_close(detections, detector(image, threshold=0))
        height, width, _ = image.shape
        assert (detections.boxes >= 0).all()
        assert (detections.boxes <= (width, height, width, height)).all()
    assert detector([]) == []


@pytest.mark.slow
def test_bfloat16_boxes_at_size_1024_are_within_a_pixel_of_float32_boxes(nonsaturated_run):
    overrides = {"eval.image_size": 1024, "eval.max_detections": 3000}  # more than there are anchors
    image = generate_noise((128, 1024, 3))
    expected = Detector.load(nonsaturated_run, overrides | {"precision": "float32"})(image, threshold=0)
    actual = Detector.load(nonsaturated_run, overrides | {"precision": "bfloat16"})(image, threshold=0)
    anchor_count = 16 * 128 + 8 * 64 + 4 * 32
    assert len(expected) == len(actual) == anchor_count
    assert 0 < compute_max_box_distance(expected.boxes, actual.boxes) < 1


def test_copied_run_gives_equal_results_for_paths_arrays_and_pillow_images(detector, nonsaturated_run, tmp_path):
    pixels = generate_noise((60, 90, 3))
    image_path = tmp_path / "a.png"
    Image.fromarray(pixels).save(image_path)
    copied_run = shutil.copytree(nonsaturated_run, tmp_path / "copy")
    copied_detector = Detector.load(copied_run)
    expected = detector(pixels, threshold=0)
    for source in (image_path, str(image_path), Image.fromarray(pixels)):
        assert_detections_close(copied_detector(source, threshold=0), expected)
    assert read_file_contents(copied_run) == read_file_contents(nonsaturated_run)
    assert (np.asarray(expected.draw()) != pixels).any()
    np.testing.assert_array_equal(copied_detector(pixels, threshold=1).draw(), pixels)


def test_detect_split_covers_five_images_on_four_devices_and_maps_classes_by_name(detector, visdrone):
    split = Dataset(visdrone).open_split("val")
    (inputs,) = detect_split(detector, split)
    object_counts = [len(record.annotations.class_ids) for record in split]
    assert np.bincount(inputs.ground_truth.image_indices).tolist() == object_counts
    for index, record in enumerate(split):
        expected = detector(record.images["rgb"], threshold=0)
        actual = inputs.detections[inputs.detections.image_indices == index]
        assert actual.scores[0] == pytest.approx(expected.scores[0], abs=1e-6)
        assert actual.class_ids[0] == expected.labels[0]

    reordered_info = msgspec.structs.replace(split.summary.info, class_names=("tank", *split.class_names[::-1]))
    reordered_summary = msgspec.structs.replace(split.summary, info=reordered_info)
    (reordered_inputs,) = detect_split(detector, replace(split, summary=reordered_summary))
    np.testing.assert_array_equal(reordered_inputs.detections.class_ids, 10 - inputs.detections.class_ids)


def test_nan_scores_raise_a_user_error(detector):
    diverged_detector = Detector(detector.metadata, create_constant_variables(detector.model, np.nan))
    with pytest.raises(UserError, match="are NaN"):
        diverged_detector(generate_noise((50, 80, 3)))


def test_pair_gives_rotated_boxes_and_a_missing_modality_is_black(paired_detector):
    rgb = generate_noise((70, 90, 3))
    infrared = generate_noise((70, 90), seed=1)
    boxes = paired_detector(rgb, infrared=infrared, threshold=0).boxes
    assert boxes.shape[1] == 5
    _, _, long_sides, short_sides, angles = boxes.T
    assert (long_sides >= short_sides).all()
    assert (np.abs(angles) <= np.float32(np.pi / 2)).all()

    rgb_detections = paired_detector(rgb, threshold=0)
    assert_detections_close(rgb_detections, paired_detector(rgb, infrared=np.zeros_like(infrared), threshold=0))
    infrared_detections = paired_detector(infrared=infrared, threshold=0)
    assert_detections_close(infrared_detections, paired_detector(np.zeros_like(rgb), infrared=infrared, threshold=0))
    assert infrared_detections.draw().size == (90, 70)


def test_inputs_that_do_not_match_the_model_raise_a_user_error(detector, paired_detector):
    rgb = generate_noise((70, 90, 3))
    metadata = replace(paired_detector.metadata, config=SGFNET.load_config(augment__modality_dropout=0))
    with pytest.raises(UserError, match=r"needs both.*modality_dropout=0"):
        Detector(metadata, create_constant_variables(paired_detector.model, 0))(rgb)
    with pytest.raises(UserError, match="rgb is 90 x 70 and infrared is 45 x 35"):
        paired_detector(rgb, infrared=generate_noise((35, 45)))
    with pytest.raises(UserError, match="two lists of the same length"):
        paired_detector([rgb, rgb], infrared=[rgb])
    with pytest.raises(UserError, match="takes rgb, but got rgb and infrared"):
        detector(rgb, infrared=rgb)


@for_both_networks
def test_large_image_is_tiled_and_each_tile_is_processed_like_an_image(fixture_name, request):
    detector = request.getfixturevalue(fixture_name)
    image = generate_noise((96, 400, 3))
    tiles = detector.prepare_image({"rgb": image}).tiles
    assert tiles[0].tolist() == [0, 0, 96, 96]  # the training scale is 2/3, and the evaluation scale is 1
    detections = detector(image, threshold=0)
    crop_boxes = detector(image[:, :96], threshold=0).boxes
    second_tile_left = tiles[1, 0]
    is_outside_overlap = boxes_to_corners(crop_boxes)[..., 0].max(axis=1) < second_tile_left
    assert is_outside_overlap.any()
    assert compute_max_box_distance(crop_boxes[is_outside_overlap], detections.boxes) < 1e-2
    assert boxes_to_corners(detections.boxes)[..., 0].max() > 330


@pytest.mark.parametrize(("tile", "expected_count"), [(None, 5), (0, 1), (250, 2)])
def test_tile_argument_determines_the_tile_count(nonsaturated_run, tile, expected_count):
    prepared_image = Detector.load(nonsaturated_run, tile=tile).prepare_image({"rgb": generate_noise((96, 400, 3))})
    assert len(prepared_image.tiles) == expected_count


@for_both_networks
def test_to_supervision_preserves_boxes_scores_and_names(fixture_name, request):
    detector = request.getfixturevalue(fixture_name)
    image = generate_noise((70, 90, 3))
    detections = detector(image, threshold=0)
    converted = detections.to_supervision()
    assert converted.confidence.tolist() == detections.scores.tolist()
    assert converted["class_name"].tolist() == detections.names
    if detector.model.rotated:
        np.testing.assert_allclose(converted.area, detections.boxes[:, 2] * detections.boxes[:, 3], rtol=1e-2)
        annotator = supervision.OrientedBoxAnnotator()
    else:
        np.testing.assert_array_equal(converted.xyxy, detections.boxes)
        annotator = supervision.BoxAnnotator()
    assert (annotator.annotate(image.copy(), converted) != image).any()
    assert len(detector(image, threshold=1).to_supervision()) == 0


def test_sgfnet_explanation_has_the_networks_scores_and_angles(paired_detector, sgfnet_run):
    rgb = generate_noise((96, 96, 3))
    infrared = generate_noise((96, 96), seed=1)
    pixels = paired_detector.prepare_image({"rgb": rgb, "infrared": infrared}).get_letterboxed_tile().pixels
    _, variables = load_model(sgfnet_run)
    explanation = jax.jit(paired_detector.model.explain)(variables, pixels[None])
    assert {"FDM high band, P3", "FDM low band, P3", "SGM mask"} < set(explanation.maps)
    assert explanation.maps["SGM mask"].shape == (3, 3)
    assert explanation.angles.shape == (12, 12)
    best_score = paired_detector(rgb, infrared=infrared, threshold=0).scores[0]
    assert explanation.scores.max() == pytest.approx(best_score, abs=1e-6)
