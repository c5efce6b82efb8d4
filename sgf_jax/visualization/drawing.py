"""Draws boxes on an image. Colors and a legend identify the classes, and no caption covers another object."""

import colorsys
import functools
from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float, Int
from PIL import Image, ImageDraw

from sgf_jax.boxes.corners import Corners, compute_signed_areas, corners_to_xyxy
from sgf_jax.boxes.overlap import find_overlapping_pairs
from sgf_jax.media.images import ImageArray
from sgf_jax.structures import ImageSize
from sgf_jax.visualization.fonts import draw_text, measure_text

_HUE_STEP = 0.618034  # the inverse of the golden ratio, which keeps successive hues far apart
_SUBPIXEL_BITS = 4  # of OpenCV's fixed-point coordinates
_SIDE_TO_THICKNESS_RATIO = 16  # an outline is at least this many times thinner than its object, or 1 pixel thick
_MIN_CAPTIONED_SIDE = 2.5  # in text line heights
_MAX_CAPTIONS = 200
_CAPTION_OPACITY = 0.75
_CAPTION_PADDING = 3  # pixels to the left and to the right of the text


def convert_to_rgb(pixels: ImageArray) -> ImageArray:
    """Returns a copy of a one-channel or three-channel image, with three channels."""
    height, width, _ = pixels.shape
    return np.broadcast_to(pixels, (height, width, 3)).copy()


def draw_objects(
    image: ImageArray,
    corners: Corners,
    class_ids: Int[np.ndarray, " n"],
    class_names: Sequence[str],
    scores: Float[np.ndarray, " n"] | None = None,
    *,
    fixed_legend: bool = False,
) -> ImageArray:
    """Draws outlines and a legend on `image` in place, and returns it.

    Args:
        image: An RGB image.
        corners: Each object's four corners, in pixels.
        class_ids: Each object's index into `class_names`.
        class_names: The names of all classes.
        scores: If given, each large object with free space above it gets a caption with its class and score.
        fixed_legend: Whether the legend stays in the top left corner, as a video needs. Otherwise, it goes into the
            corner where it covers the fewest objects.
    """
    long_side = max(image.shape[:2])
    # The text's height and the outlines' thickness grow with the image, within limits.
    line_height = min(max(long_side // 70, 12), 40)
    max_thickness = min(1 + long_side // 1200, 4)
    bounds = corners_to_xyxy(corners)
    side_lengths = np.abs(compute_signed_areas(corners)) ** 0.5

    if len(class_ids) > 0:
        avoided_bounds = np.zeros((0, 4)) if fixed_legend else bounds
        _draw_legend(image, class_ids, class_names, avoided_bounds, line_height)
    thicknesses = (side_lengths // _SIDE_TO_THICKNESS_RATIO).clip(1, max_thickness).astype(int)
    _draw_outlines(image, corners, class_ids, thicknesses)
    if scores is None:
        return image

    occupied_bounds = bounds
    for index in np.flatnonzero(side_lengths >= _MIN_CAPTIONED_SIDE * line_height)[:_MAX_CAPTIONS]:
        class_id = int(class_ids[index])
        caption = _render_caption(f"{class_names[class_id]} {scores[index]:.2f}", class_id, line_height)
        left, bottom = np.floor(bounds[index, :2]).astype(int).tolist()
        top = bottom - line_height
        caption_bounds = np.array([[left, top, left + caption.shape[1], bottom]])
        _, covered_indices = find_overlapping_pairs(caption_bounds, occupied_bounds)
        if left >= 0 and top >= 0 and len(covered_indices) == 0:
            _blend_caption(image, caption, left=left, top=top)
            occupied_bounds = np.concatenate([occupied_bounds, caption_bounds])
    return image


def get_class_color(class_id: int) -> tuple[int, ...]:
    """Returns a class's color as 8-bit RGB."""
    hue = class_id * _HUE_STEP % 1
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(h=hue, s=0.7, v=1))


def _draw_outlines(
    image: ImageArray, corners: Corners, class_ids: Int[np.ndarray, " n"], thicknesses: Int[np.ndarray, " n"]
) -> None:
    """Draws the polygons, with one OpenCV call for each combination of class and thickness."""
    # OpenCV's integer coordinates are pixel centers, whereas those of `corners` are pixel edges.
    points = np.round((corners - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
    for class_id, thickness in np.unique(np.column_stack([class_ids, thicknesses]), axis=0).tolist():
        polygons = list(points[(class_ids == class_id) & (thicknesses == thickness)])
        color = get_class_color(class_id)
        cv2.polylines(image, polygons, isClosed=True, color=color, thickness=thickness, shift=_SUBPIXEL_BITS)


def _draw_legend(
    image: ImageArray,
    class_ids: Int[np.ndarray, " n"],
    class_names: Sequence[str],
    avoided_bounds: Float[np.ndarray, "boxes 4"],
    line_height: int,
) -> None:
    """Draws a row per class with its count, in the first corner that overlaps the fewest of `avoided_bounds`."""
    present_class_ids, counts = np.unique(class_ids, return_counts=True)
    captions = [
        _render_caption(f"{count} {class_names[class_id]}", class_id, line_height)
        for class_id, count in zip(present_class_ids.tolist(), counts.tolist(), strict=True)
    ]
    legend_width = max(caption.shape[1] for caption in captions)
    legend_size = np.array([legend_width, len(captions) * line_height])
    max_left, max_top = (np.array(ImageSize.from_shape(image.shape)) - legend_size).clip(min=0)
    origins = np.array([(0, 0), (max_left, 0), (0, max_top), (max_left, max_top)])
    origin_indices, _ = find_overlapping_pairs(np.hstack([origins, origins + legend_size]), avoided_bounds)
    overlap_counts = np.bincount(origin_indices, minlength=len(origins))
    legend_left, legend_top = origins[overlap_counts.argmin()].tolist()
    is_right_aligned = legend_left > 0
    for row, caption in enumerate(captions):
        left = legend_left + legend_width - caption.shape[1] if is_right_aligned else 0
        _blend_caption(image, caption, left=left, top=legend_top + row * line_height)


def _blend_caption(image: ImageArray, caption: ImageArray, *, left: int, top: int) -> None:
    """Overlays `caption` translucently, so that objects stay visible. It is cropped at the image's edges."""
    window = image[top : top + caption.shape[0], left : left + caption.shape[1]]
    visible_caption = caption[: window.shape[0], : window.shape[1]]
    window[:] = (1 - _CAPTION_OPACITY) * window + _CAPTION_OPACITY * visible_caption


@functools.lru_cache(maxsize=2048)
def _render_caption(text: str, class_id: int, line_height: int) -> ImageArray:
    """Returns `text` as one line, on a background of the class's color."""
    text = " ".join(text.split())  # a class name may contain line breaks
    font_size = line_height - 2
    width = round(measure_text(text, font_size)) + 2 * _CAPTION_PADDING
    caption = Image.new("RGB", (width, line_height), color=get_class_color(class_id))
    draw_text(ImageDraw.Draw(caption), position=(_CAPTION_PADDING, 0), text=text, font_size=font_size)
    return np.asarray(caption)
