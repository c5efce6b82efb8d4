"""Grids of sample images, for a visual check of a data set's annotations and of its cameras' alignment."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw

from sgf_jax.datasets.split import Split
from sgf_jax.media.images import ImageArray
from sgf_jax.prefetch import prefetch_map
from sgf_jax.structures import ImageSize, Record
from sgf_jax.visualization.drawing import convert_to_rgb, draw_objects
from sgf_jax.visualization.fonts import draw_text

_IMAGE_SAMPLE_COUNT = 12
_PAIR_SAMPLE_COUNT = 6
_COLUMN_COUNT = 3
_PAIR_COLUMN_COUNT = 4  # even, so that a pair's two images are in one row
_CELL_LONG_SIDE = 800  # pixels
_CAPTION_HEIGHT = 18
_CAPTION_FONT_SIZE = 14
_COLUMN_GAP = 4
_EDGE_COLOR = (255, 0, 255)  # magenta
_OPAQUE_EDGE_PERCENTILE = 98  # of the gradient magnitudes


class GridCell(NamedTuple):
    """An RGB image, and the text that is drawn above it."""

    image: ImageArray
    caption: str


def draw_label_grid(splits: Sequence[Split]) -> Image.Image:
    """Returns samples with their annotations drawn, and their ignored regions darkened.

    Both images of a pair are shown, in the coordinates of the annotated modality.
    """
    if len(splits[0].modalities) > 1:
        return _draw_samples(splits, _draw_annotations, _PAIR_SAMPLE_COUNT, column_count=_PAIR_COLUMN_COUNT)
    return _draw_samples(splits, _draw_annotations, _IMAGE_SAMPLE_COUNT, column_count=_COLUMN_COUNT)


def draw_overlay_grid(splits: Sequence[Split]) -> Image.Image:
    """Returns RGB samples with the infrared image's edges in magenta. With good alignment, the edges coincide."""
    return _draw_samples(splits, _draw_edge_overlay, _PAIR_SAMPLE_COUNT, column_count=_COLUMN_COUNT)


def draw_captioned_grid(cells: Sequence[GridCell], column_count: int) -> Image.Image:
    """Returns `cells` in row-major order on a white background. Every cell has room for the largest image."""
    cell_height = max(cell.image.shape[0] for cell in cells) + _CAPTION_HEIGHT
    cell_width = max(cell.image.shape[1] for cell in cells) + _COLUMN_GAP
    row_count = math.ceil(len(cells) / column_count)
    grid = Image.new("RGB", (cell_width * min(column_count, len(cells)), cell_height * row_count), color="white")
    drawing = ImageDraw.Draw(grid)
    for index, cell in enumerate(cells):
        row, column = divmod(index, column_count)
        left = column * cell_width
        top = row * cell_height
        grid.paste(Image.fromarray(cell.image), (left, top + _CAPTION_HEIGHT))
        draw_text(drawing, position=(left + 2, top + 1), text=cell.caption, font_size=_CAPTION_FONT_SIZE)
    return grid


def _draw_samples(
    splits: Sequence[Split],
    draw_record: Callable[[Split, Record], list[ImageArray]],
    sample_count: int,
    column_count: int,
) -> Image.Image:
    """Returns a grid of the images that `draw_record` returns for about `sample_count` records of all splits."""

    def draw_cells(sample: tuple[Split, int]) -> list[GridCell]:
        split, record_index = sample
        record = split[record_index]
        return [GridCell(image, caption=f"{split.name}: {record.name}") for image in draw_record(split, record)]

    count_per_split = max(sample_count // len(splits), 1)
    samples = [(split, index) for split in splits for index in _choose_sample_indices(split, count_per_split)]
    cells = [cell for record_cells in prefetch_map(draw_cells, samples) for cell in record_cells]
    return draw_captioned_grid(cells, column_count)


def _choose_sample_indices(split: Split, count: int) -> list[int]:
    """Returns up to `count` evenly spaced indices of the records with objects, or of all records if none has any."""
    annotated_indices = [index for index, entry in enumerate(split.summary.entries) if entry.object_count]
    candidates = annotated_indices or range(len(split))
    positions = np.unique(np.linspace(0, len(candidates) - 1, count).round().astype(int))
    return [candidates[position] for position in positions]


def _draw_annotations(split: Split, record: Record) -> list[ImageArray]:
    annotations = record.annotations
    annotated_images = []
    for image in split.decode_images(record, split.modalities).values():
        pixels, scale_factor = _resize_to_cell(image)
        for left, top, right, bottom in (annotations.ignored_regions * scale_factor).round().clip(min=0).astype(int):
            pixels[top:bottom, left:right] //= 3
        corners = annotations.corners * scale_factor
        annotated_images.append(draw_objects(convert_to_rgb(pixels), corners, annotations.class_ids, split.class_names))
    return annotated_images


def _draw_edge_overlay(split: Split, record: Record) -> list[ImageArray]:
    images = split.decode_images(record, ("rgb", "infrared"))
    rgb, _ = _resize_to_cell(images["rgb"])
    infrared, _ = _resize_to_cell(images["infrared"])
    blurred = cv2.GaussianBlur(infrared, ksize=(0, 0), sigmaX=1)
    magnitudes = np.hypot(cv2.Sobel(blurred, cv2.CV_32F, dx=1, dy=0), cv2.Sobel(blurred, cv2.CV_32F, dx=0, dy=1))
    opaque_magnitude = max(float(np.percentile(magnitudes, _OPAQUE_EDGE_PERCENTILE)), 1)
    opacity = (magnitudes / opaque_magnitude).clip(0, 1)[..., None] ** 2
    return [(rgb * (1 - opacity) + opacity * _EDGE_COLOR).astype(np.uint8)]


def _resize_to_cell(image: ImageArray) -> tuple[ImageArray, float]:
    """Returns `image` with a long side of `_CELL_LONG_SIDE`, and the scale factor."""
    size = ImageSize.from_shape(image.shape)
    scale_factor = _CELL_LONG_SIDE / max(size)
    resized_size = [max(round(length * scale_factor), 1) for length in size]
    return np.atleast_3d(cv2.resize(image, resized_size, interpolation=cv2.INTER_AREA)), scale_factor
