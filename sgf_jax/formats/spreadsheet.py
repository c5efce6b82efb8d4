"""CSV with a header and one row per detection."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.boxes.tables import DetectionTable
from sgf_jax.datasets.index import DatasetIndex
from sgf_jax.errors import UserError
from sgf_jax.formats.interface import (
    ImageDetections,
    ParsedDetections,
    ReservePath,
    WriteDetections,
    format_numbers,
    has_rotated_layout,
    is_valid_box,
)
from sgf_jax.media.text_tables import MAX_SPLIT_FILE_MEGABYTES, TextTable, read_text

_TEXT_COLUMNS = ("image", "label")
_AXIS_ALIGNED_COLUMNS = (*_TEXT_COLUMNS, "score", "x1", "y1", "x2", "y2")
_ROTATED_COLUMNS = (*_TEXT_COLUMNS, "score", "cx", "cy", "long_side", "short_side", "radians")
_DELIMITERS = ",;\t"
# A spreadsheet evaluates a cell that starts with one of these as a formula (CSV injection), or drops its apostrophe.
_SPECIAL_FIRST_CHARACTER = re.compile(r"[=+\-@\s']")


@contextlib.contextmanager
def open_writer(reserve_path: ReservePath, class_names: Sequence[str]) -> Iterator[WriteDetections]:
    """Yields a function that appends rows to detections.csv. The first call also writes the header."""

    def write_detections(detections: ImageDetections) -> None:
        if file.tell() == 0:
            csv_writer.writerow(_ROTATED_COLUMNS if has_rotated_layout(detections.boxes) else _AXIS_ALIGNED_COLUMNS)
        image_cell = _escape_cell(detections.name)
        rows = np.column_stack([detections.scores, detections.boxes])
        for row, class_id in zip(rows, detections.labels, strict=True):
            csv_writer.writerow([image_cell, _escape_cell(class_names[class_id]), *format_numbers(row).split()])

    # Excel decodes a CSV file as UTF-8 only if it starts with a byte order mark.
    with reserve_path("detections.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv_writer = csv.writer(file)
        yield write_detections


def _escape_cell(text: str) -> str:
    """Prefixes an apostrophe where a spreadsheet would not otherwise treat `text` as literal text."""
    return f"'{text}" if _SPECIAL_FIRST_CHARACTER.match(text) else text


def _unescape_cell(cell: str) -> str:
    is_escaped = cell.startswith("'") and _SPECIAL_FIRST_CHARACTER.match(cell, pos=1)
    return cell[1:] if is_escaped else cell


def read_cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the stripped cells of each non-blank row of a CSV file.

    The delimiter is whichever of comma, semicolon and tab is most frequent in the first non-blank row.
    """
    text = read_text(path, MAX_SPLIT_FILE_MEGABYTES)
    first_row_match = re.search(r"[^\s,;][^\r\n]*", text)
    first_row = first_row_match[0] if first_row_match else ""
    delimiter = max(_DELIMITERS, key=first_row.count)
    has_escapes = "'" in text  # most files have none, which saves a function call per cell
    csv_reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in csv_reader:
            cells = [cell.strip() for cell in row]
            if has_escapes:
                cells = [_unescape_cell(cell) for cell in cells]
            if any(cells):
                yield csv_reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {csv_reader.line_num}: this is not valid CSV ({error}).") from error


def read_detections(path: Path, dataset_index: DatasetIndex) -> Iterator[ParsedDetections]:
    """Yields a CSV file's detections as one table. Columns may be in any order, and unknown columns are ignored."""
    rows = read_cells(path)
    header_line_number, header_cells = next(rows, (1, []))
    header = [cell.lower().replace(" ", "_") for cell in header_cells]
    column_names = _choose_columns(header, location=f"{path}, line {header_line_number}")
    column_indices = [header.index(name) for name in column_names]
    min_cell_count = max(column_indices) + 1

    image_indices = []
    class_ids = []
    numeric_texts = []
    line_numbers = []
    for line_number, cells in rows:
        location = f"{path}, line {line_number}"
        has_extra_values = any(cells[len(header) :])
        if len(cells) < min_cell_count or has_extra_values:
            raise UserError(f"{location}: the row has {len(cells)} cells, but the header has {len(header)}.")
        image_name, class_name, *numeric_cells = (cells[index] for index in column_indices)
        image_indices.append(dataset_index.get_image_index(image_name, location))
        class_ids.append(dataset_index.class_index.get_class_id(class_name))
        numeric_texts.append(";".join(numeric_cells))  # with semicolons, TextTable accepts decimal commas
        line_numbers.append(line_number)

    table = TextTable(path, numeric_texts, line_numbers)
    table.check_thousands_dots(slice(1, 5))  # the four columns in pixels
    values = table.parse_numbers(",".join(column_names[len(_TEXT_COLUMNS) :]))
    scores = values[:, 0]
    boxes = values[:, 1:]
    table.check_rows(is_valid_box(boxes), "has a side length below 0")
    detections = DetectionTable.from_arrays(image_indices, class_ids, boxes_to_corners(boxes), scores)
    yield ParsedDetections(detections, rotated=has_rotated_layout(boxes))


def _choose_columns(header: Sequence[str], location: str) -> tuple[str, ...]:
    """Returns the column names of the box type whose columns are all in `header`."""
    for column_names in (_AXIS_ALIGNED_COLUMNS, _ROTATED_COLUMNS):
        if set(column_names) <= set(header):
            return column_names
    raise UserError(
        f"{location}: the header should name the columns {','.join(_AXIS_ALIGNED_COLUMNS)}, or "
        f"{','.join(_ROTATED_COLUMNS)}."
    )
