"""Resizing and letterboxing, and the mapping of boxes back to the source image."""

import numpy as np
import pytest

from sgf_jax.boxes.corners import boxes_to_corners, fit_min_area_rectangles
from sgf_jax.input_pipeline.resizing import find_content_window, resize_images
from sgf_jax.media.images import PAD_VALUE
from sgf_jax.schema.sections import DataConfig

# An infrared image with the white border of 100 pixels that DroneVehicle's images have.
BORDERED_IMAGE = np.pad(np.full((512, 640, 1), 9, np.uint8), ((100, 100), (100, 100), (0, 0)), constant_values=255)


def resize_content(images, modalities, *, side_length, config):
    window = find_content_window(images, config)
    return resize_images(images, window, modalities, side_length, stretch=config.stretch)


def test_long_side_is_resized_and_short_side_is_padded():
    images = {"rgb": np.zeros((765, 1360, 3), np.uint8)}
    resized = resize_content(images, ["rgb"], side_length=1024, config=DataConfig())
    letterboxed = resized.letterbox(step=128)
    assert resized.pixels.shape == (576, 1024, 3)
    assert letterboxed.pixels.shape == (640, 1024, 3)
    assert letterboxed.pixels[:, 0, 0].tolist() == [PAD_VALUE] * 32 + [0] * 576 + [PAD_VALUE] * 32

    box_partly_in_padding = (0, 320, 512, 630)
    box_in_padding = (5, 2, 50, 30)
    source_boxes, visible_mask = letterboxed.map_boxes_to_source(np.array([box_partly_in_padding, box_in_padding]))
    np.testing.assert_allclose(source_boxes[0], (0, 382.5, 680, 765))
    assert visible_mask.tolist() == [True, False]


def test_border_is_cropped_and_missing_modality_is_black():
    resized = resize_content({"infrared": BORDERED_IMAGE}, ["rgb", "infrared"], side_length=640, config=DataConfig())
    np.testing.assert_array_equal(resized.pixels, np.full((512, 640, 4), (0, 0, 0, 9)))


@pytest.mark.parametrize(
    ("config", "long_side_tolerance"),
    [(DataConfig(), 1e-3), (DataConfig(crop_border=False, stretch=True), 3.5)],
    ids=["cropped", "stretched"],
)
def test_rotated_boxes_map_back_to_source_coordinates(config, long_side_tolerance):
    """A stretched rectangle is a parallelogram, whose enclosing rectangle is slightly longer."""
    expected = np.array([(300, 400, 60, 20, angle) for angle in np.linspace(-1.5, 1.5, 13)])
    resized = resize_content({"infrared": BORDERED_IMAGE}, ["infrared"], side_length=400, config=config)
    letterboxed = resized.letterbox(step=128)
    input_corners = resized.transform_source_points(boxes_to_corners(expected)) + letterboxed.padding_offset

    actual, visible_mask = letterboxed.map_boxes_to_source(fit_min_area_rectangles(input_corners))

    other_columns = [0, 1, 3, 4]
    np.testing.assert_allclose(actual[:, 2], expected[:, 2], atol=long_side_tolerance)
    np.testing.assert_allclose(actual[:, other_columns], expected[:, other_columns], atol=1e-3)
    assert visible_mask.all()
