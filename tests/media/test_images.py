"""Image decoding: color modes, EXIF orientation, high bit depths and invalid input."""

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from sgf_jax.errors import UserError
from sgf_jax.media.images import PAD_VALUE, convert_to_image_array, read_displayed_size, read_image, verify_image

# Orange, with a blue block in the top left corner that reveals the orientation.
IMAGE = np.full((40, 100, 3), (204, 51, 0), np.uint8)
IMAGE[:16, :32] = 0, 102, 255
LUMA_WEIGHTS = [[0.299], [0.587], [0.114]]
EXIF_ROTATE_CLOCKWISE = 6
GDAL_NO_DATA_TAG = 42113


def verify_file(path):
    return verify_image(path.read_bytes(), path)


@pytest.mark.parametrize(
    ("mode", "file_name"),
    [("RGB", "é 1.JPG"), ("CMYK", "a.jpg"), ("P", "a.png"), ("RGBA", "a.png"), ("L", "a.png")],
)
def test_color_modes_are_converted_to_rgb(tmp_path, mode, file_name):
    path = tmp_path / file_name
    Image.fromarray(IMAGE).convert(mode).save(path, quality=100, subsampling=0)
    expected = np.repeat(IMAGE @ LUMA_WEIGHTS, 3, axis=-1) if mode == "L" else IMAGE
    np.testing.assert_allclose(read_image(path), expected, atol=3)
    for size in (read_displayed_size(path), verify_file(path)):
        assert (size.width, size.height) == (100, 40)


@pytest.mark.parametrize("file_name", ["a.jpg", "a.png", "a.tif"])
def test_exif_orientation_is_applied(tmp_path, file_name):
    path = tmp_path / file_name
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_CLOCKWISE
    Image.fromarray(IMAGE).save(path, exif=exif)
    for size in (read_displayed_size(path), verify_file(path)):
        assert (size.width, size.height) == (40, 100)
    expected = np.rot90(IMAGE, k=-1).astype(int)
    assert np.abs(read_image(path) - expected).mean() < 4


def test_transparent_pixels_become_the_pad_value():
    assert (convert_to_image_array(np.zeros((2, 2, 4), np.uint8)) == PAD_VALUE).all()


def test_contrast_stretch_of_a_thermal_tiff_ignores_a_dead_pixel(tmp_path):
    path = tmp_path / "a.tif"
    sensor_values = np.linspace(7000, 7400, 100 * 100).reshape(100, 100).astype(np.uint16)
    sensor_values[0, 0] = 0
    Image.fromarray(sensor_values).save(path)
    pixels = read_image(path, "infrared")
    np.testing.assert_allclose(pixels[..., 0], np.linspace(0, 255, 100 * 100).reshape(100, 100), atol=1.5)
    # Training passes the encoded content, and Python callers pass arrays.
    for source in (path.read_bytes(), sensor_values):
        np.testing.assert_array_equal(convert_to_image_array(source, "infrared"), pixels)


@pytest.mark.parametrize("read_file", [read_image, verify_file])
@pytest.mark.parametrize("remaining_fraction", [0, 0.02, 0.7])
def test_a_truncated_file_raises_an_error_with_its_name(tmp_path, read_file, remaining_fraction):
    path = tmp_path / "truncated.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * remaining_fraction)])
    with pytest.raises(UserError, match=r"truncated\.jpg is not a readable image"):
        read_file(path)


@pytest.mark.parametrize(
    "array",
    [np.zeros((3, 8, 8), np.uint8), np.zeros((8, 8, 3)), np.zeros((0, 8, 3), np.uint8)],
    ids=["channels first", "float64", "empty"],
)
def test_an_array_with_an_unsupported_layout_is_rejected(array):
    with pytest.raises(UserError, match=r"uint8 of shape \(height, width, 3\)"):
        convert_to_image_array(array)


@pytest.mark.parametrize("modality", ["rgb", "infrared"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("file_name", ["a.png", "a.bmp", "a.tif", "lzw.tif", "a.webp"])
def test_in_place_conversion_of_several_strips_is_exact(tmp_path, file_name, mode, modality):
    path = tmp_path / file_name
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (701, 433, 3), np.uint8))
    image.convert(mode).save(path, lossless=True, compression="tiff_lzw" if "lzw" in file_name else None)
    expected = image.convert("RGB" if modality == "rgb" else "L")
    np.testing.assert_array_equal(read_image(path, modality), np.atleast_3d(expected))


@pytest.mark.parametrize("no_data_value", ["-10000", "nan", "-3.4028234663852886e+38"])
def test_contrast_stretch_of_a_thermal_orthophoto_ignores_no_data_pixels(tmp_path, no_data_value):
    path = tmp_path / "orthophoto.tif"
    temperatures = np.tile(np.linspace(10, 30, 100, dtype=np.float32), (100, 1))
    temperatures[:40] = float(no_data_value)
    Image.fromarray(temperatures).save(path, tiffinfo={GDAL_NO_DATA_TAG: no_data_value})
    pixels = read_image(path, "infrared")[..., 0]
    assert (pixels[:40] == PAD_VALUE).all()
    np.testing.assert_allclose(pixels[50], np.linspace(0, 255, 100), atol=1)


@pytest.mark.parametrize("file_name", ["a.tif", "a.png"])
@pytest.mark.parametrize("gain", [16, 257], ids=["12-bit sensor", "16-bit sensor"])
def test_16_bit_color_is_scaled_by_the_sensor_bit_depth(tmp_path, file_name, gain):
    path = tmp_path / file_name
    cv2.imwrite(str(path), IMAGE[..., ::-1].astype(np.uint16) * gain)
    np.testing.assert_array_equal(read_image(path), IMAGE)
