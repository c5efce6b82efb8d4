"""The types that all formats' writers take and all formats' readers return."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sgf_jax.boxes.tables import DetectionTable
from sgf_jax.media.text_tables import MAX_NUMBER
from sgf_jax.structures import ImageSize


class ImageDetections(NamedTuple):
    """One image's detections, sorted by descending score.

    Attributes:
        name: The image's path relative to the common directory of all input images, with forward slashes.
        stem: `name` without its suffix, or with it if another image would otherwise have the same stem.
        size: The image's size.
        boxes: In pixels, as x1, y1, x2, y2, or for rotated boxes as cx, cy, long side, short side, radians.
        scores: The confidence scores.
        labels: The class IDs, as indices into the class names that the writer was opened with.
    """

    name: str
    stem: str
    size: ImageSize
    boxes: Float[np.ndarray, "n box"]
    scores: Float[np.ndarray, " n"]
    labels: Int[np.ndarray, " n"]


class ParsedDetections(NamedTuple):
    """Detections that were read from files, with the data set's image indices and class IDs.

    Attributes:
        detections: The detections, in the files' order.
        rotated: Whether the files have rotated boxes.
        is_visdrone_file: Whether they are in VisDrone's format, whose toolkit caps detections by row order.
    """

    detections: DetectionTable
    rotated: bool
    is_visdrone_file: bool = False


WriteDetections = Callable[[ImageDetections], None]
ReservePath = Callable[[str], Path]  # maps a file name to an unused path in the format's output directory


def has_rotated_layout(boxes: Float[np.ndarray, "n box"]) -> bool:
    """Returns whether `boxes` has the five columns of rotated boxes, and not the four of axis-aligned ones."""
    return boxes.shape[1] == 5


def is_valid_box(boxes: Float[np.ndarray, "n box"]) -> Bool[np.ndarray, " n"]:
    """Returns whether each box has non-negative side lengths, and finite values of a magnitude below `MAX_NUMBER`."""
    side_lengths = boxes[:, 2:4] if has_rotated_layout(boxes) else boxes[:, 2:4] - boxes[:, :2]
    return (side_lengths.min(axis=1) >= 0) & (np.abs(boxes).max(axis=1) < MAX_NUMBER)


def format_numbers(numbers: Float[np.ndarray, " n"], separator: str = " ") -> str:
    """Returns `numbers` joined by `separator`, with the seven significant digits of float32."""
    return separator.join(f"{value:.7g}" for value in numbers.tolist())
