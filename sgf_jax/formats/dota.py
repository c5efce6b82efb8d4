"""DOTA's task 1 submission format: a file Task1_CLASS.txt per class, with rows of image name, score and 4 corners."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np

from sgf_jax.boxes.corners import boxes_to_corners, fix_corner_order
from sgf_jax.boxes.tables import DetectionTable
from sgf_jax.datasets.index import DatasetIndex
from sgf_jax.datasets.readers.dota import CORNER_COLUMNS
from sgf_jax.formats.interface import ImageDetections, ParsedDetections, ReservePath, WriteDetections, format_numbers
from sgf_jax.media.text_tables import TextTable

FILE_PREFIX = "Task1_"

_COORDINATE_COUNT = 8
_NUMERIC_COLUMN_COUNT = 1 + _COORDINATE_COUNT  # the score comes first


@contextlib.contextmanager
def open_writer(reserve_path: ReservePath, class_names: Sequence[str]) -> Iterator[WriteDetections]:
    """Creates a file per class, and yields a function that appends to them. File names are percent-encoded."""
    class_paths = [reserve_path(f"{FILE_PREFIX}{quote(name, safe=' ')}.txt") for name in class_names]

    def write_detections(detections: ImageDetections) -> None:
        coordinates = boxes_to_corners(detections.boxes).reshape(-1, _COORDINATE_COUNT)
        rows = np.column_stack([detections.scores, coordinates])
        for class_id in np.unique(detections.labels):
            class_rows = rows[detections.labels == class_id]
            with class_paths[class_id].open("a", encoding="utf-8") as file:
                file.writelines(f"{detections.stem} {format_numbers(row)}\n" for row in class_rows)

    for path in class_paths:
        path.touch()
    yield write_detections


def read_detections(files: Sequence[Path], dataset_index: DatasetIndex) -> Iterator[ParsedDetections]:
    """Yields the detections of each Task1_CLASS.txt file that is not empty."""
    for path in files:
        table = TextTable.read(path, is_per_image=False)
        if not table.texts:
            continue
        # Columns are counted from the end of the row, because an image's name may contain spaces.
        values = table.parse_numbers(f"score,{CORNER_COLUMNS}", column_indices=range(-_NUMERIC_COLUMN_COUNT, 0))
        table.check_thousands_dots(slice(-_COORDINATE_COUNT, None))
        image_indices = _parse_image_indices(table, dataset_index)
        class_id = dataset_index.class_index.get_class_id(unquote(path.stem.removeprefix(FILE_PREFIX)))
        corners = fix_corner_order(values[:, 1:].reshape(-1, 4, 2))
        detections = DetectionTable.from_arrays(image_indices, class_id, corners, scores=values[:, 0])
        yield ParsedDetections(detections, rotated=True)


def _parse_image_indices(table: TextTable, dataset_index: DatasetIndex) -> list[int]:
    image_indices = []
    for row, text in enumerate(table.texts):
        image_name, *numeric_cells = text.rsplit(maxsplit=_NUMERIC_COLUMN_COUNT)
        if len(numeric_cells) < _NUMERIC_COLUMN_COUNT:
            table.raise_row_error(row, f"should be the image's name, a score and {CORNER_COLUMNS}, delimited by spaces")
        image_indices.append(dataset_index.get_image_index(image_name, table.format_location(row)))
    return image_indices
