"""Geometric and photometric augmentation."""

import colorsys

import numpy as np
import pytest
from msgspec.structs import replace

from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy
from sgf_jax.input_pipeline.augment import Example, augment_example
from sgf_jax.input_pipeline.targets import create_padded_targets
from sgf_jax.media.images import PAD_VALUE
from sgf_jax.schema.loading import load_config
from sgf_jax.structures import ImageSize

STRONG_AUGMENTATION = replace(load_config("sgfnet:r18,quick").augment, modality_dropout=0)
NO_AUGMENTATION = replace(STRONG_AUGMENTATION, **dict.fromkeys(STRONG_AUGMENTATION.__struct_fields__, 0))


def create_example(pixels, boxes=((1, 2, 9, 8),)):
    return Example(
        pixels=pixels,
        corners=boxes_to_corners(np.array(boxes, float)),
        class_ids=np.zeros(len(boxes), int),
        region_corners=np.zeros((0, 4, 2)),
    )


def augment_pixels(pixels, config, seed):
    """Returns the augmented pixels of a single image, at its own size."""
    example = create_example(pixels)
    return augment_example([example], example.size, config, np.random.default_rng(seed)).pixels


def compute_intensity_centroid(channel):
    """Returns (x, y), where the center of the first pixel is (0.5, 0.5)."""
    weights = channel.astype(float)
    rows, columns = np.indices(channel.shape)
    return np.array([np.average(columns, weights=weights), np.average(rows, weights=weights)]) + 0.5


@pytest.mark.parametrize("source_count", [1, 4])
def test_marker_stays_at_its_box_center_in_both_modalities(source_count):
    pixels = np.zeros((90, 120, 4), np.uint8)
    pixels[39:42, 69:72] = 255  # a single pixel could fall between the samples at half size
    sources = [create_example(pixels, boxes=[(70.5, 40.5, 12, 6, 0.3)])] * source_count
    output_size = ImageSize(width=128, height=96)
    visible_marker_count = 0
    for seed in range(40):
        augmented = augment_example(sources, output_size, STRONG_AUGMENTATION, np.random.default_rng(seed))
        for center in augmented.corners.mean(axis=1):
            left, top = center.astype(int) - 4
            if min(left, top) < 0 or left + 9 > output_size.width or top + 9 > output_size.height:
                continue
            visible_marker_count += 1
            patch = augmented.pixels[top : top + 9, left : left + 9]
            for channel_index in (0, 3):  # red and infrared
                centroid = compute_intensity_centroid(patch[..., channel_index])
                np.testing.assert_allclose(centroid, center - (left, top), atol=0.3)
    assert visible_marker_count > 15


def test_without_augmentation_the_image_is_centered_in_padding():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
    source = create_example(pixels, boxes=[(1, 2, 9, 8)])
    augmented = augment_example([source], ImageSize(width=64, height=64), NO_AUGMENTATION, np.random.default_rng(0))
    expected_pixels = np.pad(pixels, ((16, 16), (0, 0), (0, 0)), constant_values=PAD_VALUE)
    np.testing.assert_array_equal(augmented.pixels, expected_pixels)
    targets = create_padded_targets(augmented, object_slots=2, region_slots=1, rotated=False)
    assert targets.boxes.tolist() == [[1, 18, 9, 24], [0, 0, 0, 0]]


def test_color_jitter_does_not_change_the_infrared_channel():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 4), np.uint8)
    config = replace(NO_AUGMENTATION, hue=0.1, saturation=0.7, value=0.4)
    augmented_pixels = augment_pixels(pixels, config, seed=0)
    assert (augmented_pixels[..., :3] != pixels[..., :3]).mean() > 0.5
    np.testing.assert_array_equal(augmented_pixels[..., 3], pixels[..., 3])


def test_hue_shift_wraps_around_at_360_degrees():
    pixels = np.full((32, 32, 3), (200, 50, 65), np.uint8)  # its hue is 354 degrees
    config = replace(NO_AUGMENTATION, hue=0.1)
    hues = []
    for seed in range(20):
        color = augment_pixels(pixels, config, seed)[9, 9]
        hue_fraction, _, _ = colorsys.rgb_to_hsv(*(color / 255))
        hues.append((360 * hue_fraction - 180) % 360 + 180)  # in degrees, unwrapped to [180, 540)
    assert 354 - 38 < min(hues) < 340
    assert 370 < max(hues) < 354 + 38


def test_modality_dropout_zeroes_exactly_one_modality():
    pixels = np.full((32, 32, 4), 200, np.uint8)
    config = replace(NO_AUGMENTATION, modality_dropout=1)
    colors = {tuple(augment_pixels(pixels, config, seed)[9, 9]) for seed in range(9)}
    assert colors == {(200, 200, 200, 0), (0, 0, 0, 200)}


@pytest.mark.parametrize("anchor_box", [(0, 0, 10, 8), (140, 90, 160, 110), (290, 100, 300, 200)])
def test_object_crop_contains_its_object_and_no_padding(anchor_box):
    source = create_example(np.zeros((200, 300, 3), np.uint8), boxes=[(50, 50, 60, 60), anchor_box])
    config = replace(NO_AUGMENTATION, scale=0.25, translate=0.3, flip=0.5)
    crop_size = ImageSize(width=96, height=64)
    crops = [
        augment_example([source], crop_size, config, np.random.default_rng(seed), anchor_object_index=1)
        for seed in range(30)
    ]
    object_centers = np.array([crop.corners[1].mean(axis=0) for crop in crops])
    assert ((object_centers > 0) & (object_centers < crop_size)).all()
    assert np.ptp(object_centers, axis=0).max() > 30
    assert not any(crop.pixels.any() for crop in crops)  # the source is black, and padding is not


def test_any_heading_rotates_its_fraction_of_crops_together_with_their_labels():
    pixels = np.zeros((128, 128, 3), np.uint8)
    pixels[58:70, 40:88] = 255
    source = create_example(pixels, boxes=[(40, 58, 88, 70)])
    config = replace(load_config("sffnet:n").augment, any_heading=0.5, value=0, translate=0.05)
    crop_size = ImageSize(width=96, height=96)
    headings = []
    for seed in range(200):
        augmented = augment_example([source], crop_size, config, np.random.default_rng(seed), anchor_object_index=0)
        rows, columns = np.nonzero(augmented.pixels[..., 0] > 190)
        expected_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(corners_to_xyxy(augmented.corners)[0], expected_box, atol=2)
        dx, dy = augmented.corners[0, 1] - augmented.corners[0, 0]
        headings.append(np.degrees(np.arctan2(dy, dx)) % 180)
    rotated_headings = [heading for heading in headings if heading % 180 != 0]
    assert 80 < len(rotated_headings) < 120
    bin_counts, _ = np.histogram(rotated_headings, bins=4, range=(0, 180))
    assert bin_counts.min() > 12
