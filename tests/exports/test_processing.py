"""Compares the portable preprocessing and postprocessing with `Detector`'s, on NumPy and on PyTorch arrays."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from sgf_jax.boxes.overlap import apply_nms
from sgf_jax.exports.directory import compute_default_onnx_size
from sgf_jax.exports.settings import build_export_settings
from sgf_jax.exports.sgf_portable.nms import rotated_nms
from sgf_jax.exports.sgf_portable.postprocessing import finish
from sgf_jax.exports.sgf_portable.preprocessing import prepare
from sgf_jax.inference.detector import Detector
from sgf_jax.media.alignment import Alignment
from sgf_jax.models.detection_model import BoxPredictions
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.schema.loading import load_config
from sgf_jax.structures import CHANNELS, ImageSize

HOMOGRAPHY = ((4, 0.2, 60), (-0.1, 4.1, 40), (1e-4, 0, 1))
DRONEVEHICLE_SIZE = ImageSize(width=840, height=712)
DRONEVEHICLE_BORDER_WIDTH = 100
GRAY_LEVEL_TOLERANCE = 1.01


@pytest.fixture(params=[np.asarray, torch.tensor], ids=["numpy", "torch"])
def convert_array(request):
    return request.param


def create_metadata(config_name, *, image_size, training_scale, **fields):
    config = load_config(config_name, {"eval.image_size": image_size})
    return RunMetadata(config, ("a", "b"), training_scale, training_images="", second_stage_from=0, **fields)


def create_smooth_image(size, modality):
    """Returns blurred noise, on which different interpolation methods nearly agree."""
    noise = np.random.default_rng(size.width).normal(size=(size.height, size.width, CHANNELS[modality]))
    sigma = size.width / 30
    noise = gaussian_filter(noise, sigma=(sigma, sigma, 0))
    return (128 + 100 * noise / np.abs(noise).max()).astype(np.uint8)


def add_white_border(image):
    interior = slice(DRONEVEHICLE_BORDER_WIDTH, -DRONEVEHICLE_BORDER_WIDTH)
    bordered_image = np.full_like(image, 255)
    bordered_image[interior, interior] = image[interior, interior]
    return bordered_image


def convert_to_pixels(inputs):
    """Returns portable inputs in `Detector`'s format: (tiles, height, width, stacked channels), in 0..255."""
    channels = np.concatenate([np.asarray(batch) for batch in inputs], axis=1)
    return np.moveaxis(channels, 1, 3) * 255


def postprocess_tile(detector, letterboxed_image, candidates, threshold):
    """Returns one tile's detections in source pixels, computed by the package's implementation."""
    max_detections = detector.config.eval.max_detections
    detections = detector.model.apply_nms(candidates, max_detections, multi_label=False, threshold=threshold)
    boxes, visible_mask = letterboxed_image.map_boxes_to_source(np.asarray(detections.boxes))
    return detections._replace(boxes=boxes).select(visible_mask)


def assert_detections_close(actual, expected, atol):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=atol)


@pytest.mark.parametrize("size", [ImageSize(500, 281), ImageSize(70, 111), ImageSize(256, 200), DRONEVEHICLE_SIZE])
@pytest.mark.parametrize("config_name", ["sffnet:n", "sffnet:n,paper", "sgfnet:n", "sgfnet:n,paper"])
def test_letterboxing_and_postprocessing_match_the_detector(config_name, size, convert_array):
    metadata = create_metadata(config_name, image_size=256, training_scale=0.1)
    settings = build_export_settings(metadata)
    detector = Detector(metadata, variables={})
    images = {modality: create_smooth_image(size, modality) for modality in detector.model.modalities}
    if size == DRONEVEHICLE_SIZE:
        images = {modality: add_white_border(image) for modality, image in images.items()}
    letterboxed_image = detector.prepare_image(images).get_letterboxed_tile()
    prepared_image = prepare(settings, **{modality: convert_array(image) for modality, image in images.items()})
    (pixels,) = convert_to_pixels(prepared_image.inputs)
    np.testing.assert_allclose(pixels, letterboxed_image.pixels, atol=GRAY_LEVEL_TOLERANCE)

    rng = np.random.default_rng(0)
    positions = rng.uniform(-20, 256, (300, 2))
    side_lengths = rng.uniform(5, 40, (300, 2))
    if settings["rotated"]:
        boxes = np.column_stack([positions, side_lengths, rng.uniform(-3, 3, 300)])
    else:
        boxes = np.column_stack([positions, positions + side_lengths])
    boxes[200:] = boxes[:100] + rng.normal(0, 0.5, boxes[:100].shape)  # near-duplicates, for NMS and box voting
    candidates = BoxPredictions(boxes, scores=np.linspace(1, 0, 300), labels=rng.integers(2, size=300))
    expected = postprocess_tile(detector, letterboxed_image, candidates, threshold=0.25)
    actual = finish(settings, prepared_image, *(convert_array(array) for array in candidates))
    assert_detections_close(actual, expected, atol=1e-4)


@pytest.mark.parametrize("reference_modality", ["rgb", "infrared"])
def test_alignment_matches_the_detector(reference_modality, convert_array):
    sizes = {"rgb": ImageSize(width=400, height=300), "infrared": ImageSize(width=64, height=48)}
    alignment = Alignment(HOMOGRAPHY, reference_modality).bind_to_sizes(sizes)
    metadata = create_metadata("sgfnet:n", image_size=64, training_scale=0.1, alignment=alignment)
    images = {modality: create_smooth_image(size, modality) for modality, size in sizes.items()}
    expected = Detector(metadata, variables={}).prepare_image(images).get_letterboxed_tile().pixels
    settings = build_export_settings(metadata)
    prepared_image = prepare(settings, convert_array(images["rgb"]), convert_array(images["infrared"]))
    (actual,) = convert_to_pixels(prepared_image.inputs)
    assert np.abs(actual - expected).mean() < 1


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ({}, "takes rgb and infrared, but got no image"),
        ({"rgb": np.zeros((8, 8, 3))}, r"rgb image has dtype float64 and shape \(8, 8, 3\)"),
        ({"infrared": np.zeros((8, 8, 3), np.uint8)}, r"must be uint8 of shape \(height, width, 1\)"),
        ({"rgb": np.zeros((8, 8, 3), np.uint8), "infrared": np.zeros((4, 8), np.uint8)}, "must be equal"),
    ],
)
def test_prepare_rejects_invalid_images(images, message):
    settings = build_export_settings(create_metadata("sgfnet:n", image_size=64, training_scale=0.1))
    with pytest.raises(ValueError, match=message):
        prepare(settings, **images)


@pytest.mark.parametrize(("iou_threshold", "cross_class_iou_threshold"), [(0.1, 0.6), (0.0, 1.0)])
def test_rotated_nms_matches_the_package(iou_threshold, cross_class_iou_threshold, convert_array):
    rng = np.random.default_rng(0)
    boxes = rng.uniform(low=(0, 0, 20, 8, -2), high=(150, 150, 50, 20, 2), size=(500, 5))
    class_ids = rng.integers(3, size=500)
    expected = apply_nms(boxes, class_ids, iou_threshold, cross_class_iou_threshold, max_detections=90)
    actual = rotated_nms(
        convert_array(boxes), convert_array(class_ids), iou_threshold, cross_class_iou_threshold, limit=90
    )
    assert actual == expected.tolist()


def create_tile_candidates(letterboxed_images, rng, *, rotated):
    """Returns the same objects for each tile, with independent noise, so that some are duplicated or truncated."""
    object_count = 80
    objects = rng.uniform(low=(0, 0, 8, 8, -1.5), high=(400, 270, 50, 30, 1.5), size=(object_count, 5))
    class_ids = rng.integers(2, size=object_count)
    tile_candidates = []
    for image in letterboxed_images:
        centers = (objects[:, :2] - image.origin) * image.scale_factor + image.padding_offset
        centers += rng.normal(0, 1, (object_count, 2))
        side_lengths = objects[:, 2:4] * image.scale_factor
        if rotated:
            boxes = np.hstack([centers, side_lengths, objects[:, 4:]])
        else:
            boxes = np.hstack([centers - side_lengths / 2, centers + side_lengths / 2])
        order = rng.permutation(object_count)
        descending_scores = np.sort(rng.random(object_count))[::-1]
        tile_candidates.append(BoxPredictions(boxes[order], descending_scores, class_ids[order]))
    return tile_candidates


@pytest.mark.parametrize("config_name", ["sffnet:n", "sgfnet:n"])
@pytest.mark.parametrize("seed", range(3))
def test_tiling_and_tile_merging_match_the_detector(config_name, seed, convert_array):
    metadata = create_metadata(config_name, image_size=96, training_scale=0.8)
    detector = Detector(metadata, variables={})
    settings = build_export_settings(metadata)
    image = create_smooth_image(ImageSize(width=400, height=270), "rgb")
    detector_image = detector.prepare_image({"rgb": image})
    prepared_image = prepare(settings, convert_array(image))
    letterboxed_images = list(detector_image.iterate_letterboxed_tiles())
    assert len(letterboxed_images) > 10
    expected_pixels = np.stack([letterboxed_image.pixels for letterboxed_image in letterboxed_images])
    np.testing.assert_allclose(convert_to_pixels(prepared_image.inputs), expected_pixels, atol=GRAY_LEVEL_TOLERANCE)

    rng = np.random.default_rng(seed)
    tile_candidates = create_tile_candidates(letterboxed_images, rng, rotated=settings["rotated"])
    tile_detections = [
        postprocess_tile(detector, letterboxed_image, candidates, threshold=0.1)
        for letterboxed_image, candidates in zip(letterboxed_images, tile_candidates, strict=True)
    ]
    expected = detector_image.merge_detections(tile_detections, multi_label=False)
    unmerged_count = sum(len(detections.scores) for detections in tile_detections)
    assert len(expected.scores) < unmerged_count - 20
    network_outputs = [convert_array(np.stack(arrays)) for arrays in zip(*tile_candidates, strict=True)]
    actual = finish(settings, prepared_image, *network_outputs, threshold=0.1)
    assert_detections_close(actual, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("training_image_size", "expected_size"),
    [
        pytest.param(ImageSize(1920, 1080), ImageSize(1280, 736), id="letterboxed"),
        pytest.param(ImageSize(8000, 6000), ImageSize(1280, 1280), id="tiled"),
        pytest.param(None, ImageSize(1280, 1280), id="format-1"),
    ],
)
def test_default_onnx_size_is_the_input_size_of_a_training_image(training_image_size, expected_size):
    metadata = create_metadata("sffnet:n", image_size=1280, training_scale=0.7, training_image_size=training_image_size)
    assert compute_default_onnx_size(metadata) == expected_size
