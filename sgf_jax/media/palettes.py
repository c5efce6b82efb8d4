"""Recovers intensity from a thermal image that was saved in false color.

Gray, iron and other warm palettes get brighter with temperature, so their luma is used as the intensity. Jet, Turbo
and Inferno are inverted exactly. In any other palette with green or cyan, luma is not monotonic in temperature, and
the image is rejected.
"""

import functools
from collections.abc import Callable

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

_INVERTIBLE_COLORMAPS = (cv2.COLORMAP_JET, cv2.COLORMAP_TURBO, cv2.COLORMAP_INFERNO)
_SAMPLE_SIZE = (64, 64)

_MIN_CHROMA = 40  # the largest channel minus the smallest, in a pixel that counts as colored
_MIN_COLORED_FRACTION = 0.25  # with fewer colored pixels, the image is gray, perhaps with a colored overlay
# The RGB distance of pixels from a known palette. JPEG compression moves pixels at edges much further than the median.
_MAX_MEDIAN_DISTANCE = 12
_MAX_90TH_PERCENTILE_DISTANCE = 48

_MIN_SATURATION = 0.6  # chroma divided by the largest channel, in a pixel that counts as saturated
_MIN_SATURATED_FRACTION = 0.5
_MIN_GREEN_OR_CYAN_FRACTION = 0.01
# A palette is a curve in RGB space, and a photo fills a volume. They differ in how many bins of a 16 x 16 x 16 color
# histogram contain most of the pixels.
_DOMINANT_PIXEL_FRACTION = 0.9
_MAX_DOMINANT_BIN_COUNT = 200
_MIN_OCCUPIED_BIN_COUNT = 4


class UnknownPaletteError(Exception):
    """A false-color palette that cannot be inverted. The caller prefixes the message with the image's name."""


def create_palette_inverter(image: Image.Image) -> Callable[[Image.Image], Image.Image] | None:
    """Returns a function that maps any crop of `image` to intensity, or None if its luma is its intensity.

    Raises:
        UnknownPaletteError: If the image has a rainbow-like palette other than the known ones.
    """
    if image.mode not in ("RGB", "RGBX", "RGBA", "P"):
        return None
    colors = np.asarray(image.resize(_SAMPLE_SIZE, Image.Resampling.NEAREST).convert("RGB")).reshape(-1, 3)
    chroma = np.ptp(colors, axis=1)
    if np.mean(chroma >= _MIN_CHROMA) < _MIN_COLORED_FRACTION:
        return None
    for colormap in _INVERTIBLE_COLORMAPS:
        if _matches_colormap(colors, colormap):
            return functools.partial(_invert_palette, colormap)
    if _is_rainbow_palette(colors, chroma):
        raise UnknownPaletteError(
            "has a false-color palette whose brightness does not follow temperature. Save it with the white-hot "
            "palette, in the camera or its thermal analysis software."
        )
    return None


def _matches_colormap(colors: UInt8[np.ndarray, "n 3"], colormap: int) -> bool:
    _, distances = _find_nearest_colors(colors, colormap)
    median, percentile_90 = np.percentile(distances, [50, 90])
    return median <= _MAX_MEDIAN_DISTANCE and percentile_90 <= _MAX_90TH_PERCENTILE_DISTANCE


def _is_rainbow_palette(colors: UInt8[np.ndarray, "n 3"], chroma: UInt8[np.ndarray, " n"]) -> bool:
    """Returns whether the colors are mostly saturated, include green or cyan, and lie on a curve in RGB space."""
    is_saturated = (chroma >= _MIN_CHROMA) & (chroma >= _MIN_SATURATION * colors.max(axis=1))
    red, green, _ = colors.astype(int).T
    is_green_or_cyan = green - red >= _MIN_CHROMA

    bin_indices = (colors >> 4).astype(int) @ (256, 16, 1)
    descending_counts = np.sort(np.bincount(bin_indices))[::-1]
    dominant_bin_count = np.searchsorted(np.cumsum(descending_counts), _DOMINANT_PIXEL_FRACTION * len(colors)) + 1
    return bool(
        is_saturated.mean() > _MIN_SATURATED_FRACTION
        and is_green_or_cyan.mean() > _MIN_GREEN_OR_CYAN_FRACTION
        and dominant_bin_count <= _MAX_DOMINANT_BIN_COUNT
        and np.count_nonzero(descending_counts) >= _MIN_OCCUPIED_BIN_COUNT
    )


def _invert_palette(colormap: int, image: Image.Image) -> Image.Image:
    red, green, blue = np.moveaxis(np.asarray(image.convert("RGB")) >> 2, -1, 0)
    return Image.fromarray(_build_inverse_table(colormap)[red, green, blue])


@functools.cache
def _build_inverse_table(colormap: int) -> UInt8[np.ndarray, "64 64 64"]:
    """Returns the nearest palette index for each color at 6 bits per channel."""
    quantized_colors = np.moveaxis(np.indices((64, 64, 64)), 0, -1).reshape(-1, 3)
    bin_centers = quantized_colors * 4 + 1.5
    palette_indices, _ = _find_nearest_colors(bin_centers, colormap)
    return palette_indices.reshape(64, 64, 64)


def _find_nearest_colors(colors: np.ndarray, colormap: int) -> tuple[UInt8[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Returns the index of each RGB color's nearest palette entry, and the Euclidean distance to that entry."""
    bgr_palette = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[None], colormap)[0]
    palette = bgr_palette[:, ::-1].astype(np.float32)
    distances, indices = cv2.batchDistance(colors.astype(np.float32), palette, cv2.CV_32F, K=1)
    return indices.ravel().astype(np.uint8), distances.ravel()
