"""Decodes images to 8-bit arrays, identically for training and prediction."""

import contextlib
import io
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from PIL import ExifTags, Image, ImageFile, ImageOps

from sgf_jax.errors import UserError
from sgf_jax.media.palettes import UnknownPaletteError, create_palette_inverter
from sgf_jax.structures import CHANNELS, ImageSize, Modality

ImageArray = UInt8[np.ndarray, "h w c"]

PAD_VALUE = 114  # the gray level of padding and of transparent pixels, by YOLO's convention
MAX_PIXELS = 500_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_UNSUPPORTED_FORMAT_REASON = (
    f"not one of {', '.join(_FORMATS)}; a TIFF must be interleaved RGB, or one band of up to 32 bits"
)
_FOUR_BYTE_MEMORY_MODES = {"RGB": "RGBX", "RGBA": "RGBA"}  # Pillow's memory layout for each of these modes
_PIXELS_PER_STRIP = 1 << 17
_PERCENTILE_SAMPLE_PIXELS = 1 << 22
_CLIPPED_PERCENT = 0.05  # at each end of the value range, so that a dead pixel does not determine the contrast
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)

_EXIF_NORMAL_ORIENTATION = 1
_EXIF_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # these swap width and height
_TIFF_SEPARATE_PLANES = 2  # a value of PlanarConfiguration
_GDAL_NO_DATA_TAG = 42113  # the pixel value that marks the area outside an orthophoto


def allow_large_images() -> None:
    """Raises Pillow's size limit to `MAX_PIXELS`. The limit is process-wide, so only the command line calls this."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns at this value, and raises an error at twice this value
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def read_image(file: Path | bytes, modality: Modality = "rgb") -> ImageArray:
    """Returns an image as a viewer displays it, with EXIF rotation applied: 3 channels for RGB, and 1 for infrared.

    Single-band images of over 8 bits are contrast-stretched, and false-color infrared is converted to intensity.

    Args:
        file: The path of an image file, or its encoded content.
        modality: The modality to convert the image to.
    """
    with _open_image(file) as image:
        has_normal_orientation = _read_exif_orientation(image) == _EXIF_NORMAL_ORIENTATION
        if _has_16_bit_color(image):
            return _convert_to_uint8(Image.fromarray(_decode_16_bit_color(file)), modality)
        if has_normal_orientation and image.mode in _FOUR_BYTE_MEMORY_MODES and "transparency" not in image.info:
            return _decode_in_place(image, modality)
        ImageOps.exif_transpose(image, in_place=True)
        return _convert_to_uint8(image, modality)


def convert_to_image_array(image: Any, modality: Modality = "rgb") -> ImageArray:
    """Returns what `read_image` would, for a path, an encoded file's content, a Pillow image or an array."""
    if isinstance(image, bytes):
        return read_image(image, modality)
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image), modality)
    if not isinstance(image, Image.Image):
        array = np.asarray(image)
        if array.shape[2:] == (1,):
            array = array[..., 0]
        _check_array_layout(array)
        if array.shape[2:] == (CHANNELS[modality],):
            return array.copy()  # the caller may reuse its buffer before the detections are drawn on this image
        image = Image.fromarray(array)
    try:
        return _convert_to_uint8(ImageOps.exif_transpose(image), modality)
    except UnknownPaletteError as error:
        raise UserError(f"An infrared image {error}") from error


def read_displayed_size(file: Path | bytes) -> ImageSize:
    """Returns an image's size after EXIF rotation. Reads only the file's header."""
    with _open_image(file) as image:
        return _get_displayed_size(image)


def verify_image(content: bytes, name: object, modality: Modality = "rgb") -> ImageSize:
    """Decodes `content` completely and returns its displayed size, or raises a `UserError` that starts with `name`."""
    with _open_image(content, name) as image:
        size = _get_displayed_size(image)
        if modality == "infrared":
            create_palette_inverter(image)  # raises an error for an unknown palette
        else:
            image.draft(None, (1, 1))  # a JPEG is still read to its end, but decoded at 1/8 scale
        image.load()
        return size


def _check_array_layout(array: np.ndarray) -> None:
    is_color = array.shape[2:] in ((3,), (4,)) and array.dtype == np.uint8
    is_single_band = array.ndim == 2 and array.dtype in (np.uint8, np.uint16, np.float32)
    if array.size == 0 or not (is_color or is_single_band):
        raise UserError(f"An image must be uint8 of shape (height, width, 3), but is {array.dtype} {array.shape}.")


@contextlib.contextmanager
def _open_image(file: Path | bytes, name: object = "A stored image") -> Iterator[ImageFile.ImageFile]:
    """Opens an image lazily. Errors, also those from decoding in the `with` block, become a `UserError`."""
    source = file if isinstance(file, Path) else io.BytesIO(file)
    if isinstance(file, Path):
        name = file
    try:
        with Image.open(source, formats=_FORMATS) as image:
            if _is_unsupported_tiff(image):
                raise Image.UnidentifiedImageError
            if _is_camera_raw(image):
                raise UserError(f"{name} is a camera raw file. Convert it to JPEG, PNG or TIFF.")
            yield image
    except UnknownPaletteError as error:
        raise UserError(f"{name} {error}") from error
    except FileNotFoundError as error:
        raise UserError(f"{name}: no such file.") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{name} is too large: {error} Split it into tiles.") from error
    except (OSError, SyntaxError, ValueError) as error:
        reason = _UNSUPPORTED_FORMAT_REASON if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"{name} is not a readable image ({reason}). Convert, replace or remove it.") from error


def _read_exif_orientation(image: Image.Image) -> int:
    # The base class's method, because the PNG plugin's override decodes the image to find EXIF data after the pixels.
    # Viewers ignore such data.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, _EXIF_NORMAL_ORIENTATION)


def _get_displayed_size(image: Image.Image) -> ImageSize:
    # Pillow has already applied the orientation to a TIFF's size.
    if image.format != "TIFF" and _read_exif_orientation(image) in _EXIF_TRANSPOSED_ORIENTATIONS:
        return ImageSize(width=image.height, height=image.width)
    return ImageSize(width=image.width, height=image.height)


def _get_tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    """Returns a TIFF's tags, and none for other formats."""
    return getattr(image, "tag_v2", {})


def _is_camera_raw(image: Image.Image) -> bool:
    """Detects DNG and other raw formats, which are TIFF files whose first image is a preview or the sensor's mosaic."""
    tags = _get_tiff_tags(image)
    is_reduced_resolution = bool(tags.get(ExifTags.Base.NewSubfileType, 0) & 1)
    return ExifTags.Base.DNGVersion in tags or is_reduced_resolution


def _is_unsupported_tiff(image: Image.Image) -> bool:
    """Detects TIFFs that Pillow opens but misreads: several gray bands, or planar color of over 8 bits per sample."""
    tags = _get_tiff_tags(image)
    if tags.get(ExifTags.Base.SamplesPerPixel, 1) <= 2:
        return False
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == _TIFF_SEPARATE_PLANES
    has_high_bit_depth_planes = is_planar and max(tags.get(ExifTags.Base.BitsPerSample, [8])) > 8
    return len(image.getbands()) == 1 or has_high_bit_depth_planes


def _has_16_bit_color(image: ImageFile.ImageFile) -> bool:
    # Only the decoder's raw mode shows the bit depth. For BMP, ";16" means bits per pixel and not per channel.
    return image.mode == "RGB" and image.format != "BMP" and any(";16" in str(tile.args) for tile in image.tile)


def _decode_16_bit_color(file: Path | bytes) -> ImageArray:
    """Returns a 16-bit color image scaled to 8 bits from the smallest sensor bit depth that holds its maximum.

    This uses OpenCV, because Pillow keeps only the high byte, which is nearly zero for a 12-bit camera.
    """
    content = np.fromfile(file, np.uint8) if isinstance(file, Path) else np.frombuffer(file, np.uint8)
    bgr_values = cv2.imdecode(content, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if bgr_values is None:
        raise ValueError("its 16-bit color data cannot be decoded")
    max_value = int(bgr_values.max())
    bit_depth = next(bit_depth for bit_depth in _SENSOR_BIT_DEPTHS if max_value < 2**bit_depth)
    return (bgr_values[..., ::-1] // 2 ** (bit_depth - 8)).astype(np.uint8)


def _decode_in_place(image: Image.Image, modality: Modality) -> ImageArray:
    """Decodes into the buffer that then holds the result, so that a large orthophoto is in memory only once."""
    buffer = np.empty(4 * image.width * image.height, np.uint8)
    memory_mode = _FOUR_BYTE_MEMORY_MODES[image.mode]
    image.im = Image.frombuffer(memory_mode, image.size, buffer, "raw", memory_mode, 0, 1).im
    output_shape = _convert_to_uint8(image, modality, buffer).shape
    buffer.resize(output_shape, refcheck=False)  # frees the unused end of the buffer
    return buffer


def _convert_to_uint8(
    image: Image.Image, modality: Modality, buffer: UInt8[np.ndarray, " n"] | None = None
) -> ImageArray:
    """Returns `image` with the modality's channels, converting it in horizontal strips to bound temporary memory.

    The result is a view of `buffer` if one is given. That may be the image's own memory, because each strip is read
    before it is overwritten.
    """
    width, height = image.size
    shape = (height, width, CHANNELS[modality])
    if buffer is None:
        buffer = np.empty(math.prod(shape), np.uint8)
    pixels = buffer[: math.prod(shape)].reshape(shape)
    map_values = _choose_value_mapping(image, modality)
    output_mode = "RGB" if modality == "rgb" else "L"
    strip_height = _PIXELS_PER_STRIP // width + 1
    for top in range(0, height, strip_height):
        bottom = min(top + strip_height, height)
        strip = image.crop((0, top, width, bottom))
        if map_values is not None:
            strip = map_values(strip)
        if strip.has_transparency_data:
            background = Image.new("RGBA", strip.size, (PAD_VALUE,) * 3)
            strip = Image.alpha_composite(background, strip.convert("RGBA"))
        if strip.mode == "RGBX" and modality == "rgb":
            cv2.cvtColor(np.asarray(strip), cv2.COLOR_RGBA2RGB, dst=pixels[top:bottom])
        else:
            pixels[top:bottom] = np.atleast_3d(np.asarray(strip.convert(output_mode)))
    return pixels


def _choose_value_mapping(image: Image.Image, modality: Modality) -> Callable[[Image.Image], Image.Image] | None:
    """Returns the function that maps a strip of `image` to 8-bit intensity, or None if it needs no mapping."""
    if image.mode.startswith(("I", "F")):  # a single band of 16 or 32 bits
        return _build_percentile_stretch(image)
    if modality == "infrared":
        return create_palette_inverter(image)
    return None


def _build_percentile_stretch(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """Returns a function that linearly maps a strip of `image` to 0 to 255, between percentiles of the entire image.

    A thermal camera uses only a narrow part of its 16-bit range. Pixels without a valid value become `PAD_VALUE`.
    """
    no_data_value = np.float32(_get_tiff_tags(image).get(_GDAL_NO_DATA_TAG, "nan"))

    def mask_invalid_values(region: Image.Image) -> Float[np.ndarray, "h w"]:
        values = np.asarray(region, np.float32)
        return np.where(np.isfinite(values) & (values != no_data_value), values, np.nan)

    stride = math.isqrt(image.width * image.height // _PERCENTILE_SAMPLE_PIXELS) + 1
    sample_size = (math.ceil(image.width / stride), math.ceil(image.height / stride))
    sample = mask_invalid_values(image.resize(sample_size, Image.Resampling.NEAREST))
    valid_values = sample[~np.isnan(sample)]
    low, high = np.percentile(valid_values if valid_values.size else 0, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT])
    gain = 255 / ((high - low) or 1)

    def stretch_strip(strip: Image.Image) -> Image.Image:
        values = np.nan_to_num((mask_invalid_values(strip) - low) * gain, nan=PAD_VALUE)
        return Image.fromarray(values.clip(0, 255).round().astype(np.uint8))

    return stretch_strip
