"""detections.jsonl, which `sgf predict` always writes. It has one JSON object per line and image."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from jaxtyping import Float

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.boxes.tables import DetectionTable
from sgf_jax.datasets.index import DatasetIndex
from sgf_jax.formats.interface import ParsedDetections, has_rotated_layout, is_valid_box
from sgf_jax.media.text_tables import TextTable
from sgf_jax.outputs import DETECTIONS_FILE
from sgf_jax.structures import ImageSize, Modality


class _Detection(msgspec.Struct, gc=False):
    label: str  # the class name
    score: float
    box: tuple[float, float, float, float] | None = None  # x1, y1, x2, y2
    rbox: tuple[float, float, float, float, float] | None = None  # cx, cy, long side, short side, radians


class _ImageEntry(msgspec.Struct, gc=False):
    """The keys of a line that scoring needs."""

    image: str
    detections: list[_Detection]


def encode_detections(
    size: ImageSize,
    modalities: Sequence[Modality],
    class_names: Sequence[str],
    scores: Float[np.ndarray, " n"],
    boxes: Float[np.ndarray, "n box"],
) -> dict[str, Any]:
    """Returns an image's JSON object, without the keys that identify the image.

    Args:
        size: The image's size.
        modalities: The modalities that the model received.
        class_names: The class name of each detection.
        scores: The score of each detection.
        boxes: Axis-aligned boxes, which are stored as `box`, or rotated boxes, which are stored as `rbox`.
    """
    box_key = "rbox" if has_rotated_layout(boxes) else "box"
    detections = [
        {"label": class_name, "score": score, box_key: box}
        for class_name, score, box in zip(class_names, scores.tolist(), boxes.tolist(), strict=True)
    ]
    width, height = size
    return {"width": width, "height": height, "modalities": list(modalities), "detections": detections}


def read_detections(path: Path, dataset_index: DatasetIndex) -> Iterator[ParsedDetections]:
    """Yields the detections of each line that has any. An image may appear on only one line."""
    table = TextTable.read(path, is_per_image=False)
    decoder = msgspec.json.Decoder(_ImageEntry)
    row_by_image_index: dict[int, int] = {}
    for row, text in enumerate(table.texts):
        try:
            entry = decoder.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            table.raise_row_error(row, f"is not a valid line of {DETECTIONS_FILE}: {error}")
        image_index = dataset_index.get_image_index(entry.image, table.format_location(row))
        first_row = row_by_image_index.setdefault(image_index, row)
        if first_row != row:
            table.raise_row_error(row, f"is for the same image as line {table.line_numbers[first_row]}")
        if not entry.detections:
            continue
        boxes = _collect_boxes(entry, table, row)
        class_ids = [dataset_index.class_index.get_class_id(detection.label) for detection in entry.detections]
        scores = [detection.score for detection in entry.detections]
        detections = DetectionTable.from_arrays(image_index, class_ids, boxes_to_corners(boxes), scores)
        yield ParsedDetections(detections, rotated=has_rotated_layout(boxes))


def _collect_boxes(entry: _ImageEntry, table: TextTable, row: int) -> Float[np.ndarray, "n box"]:
    """Returns the validated boxes of `entry`, which was decoded from this row of `table`."""
    box_tuples = [detection.rbox or detection.box or () for detection in entry.detections]
    box_lengths = {len(box) for box in box_tuples}
    if box_lengths not in ({4}, {5}):
        table.raise_row_error(row, "needs either a box in every detection or an rbox in every detection")
    boxes = np.array(box_tuples)
    if not is_valid_box(boxes).all():
        table.raise_row_error(row, "has a box that is not x1, y1, x2, y2, or an rbox with a side length below 0")
    return boxes
