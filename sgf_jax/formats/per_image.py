"""The two formats with one text file per image: VisDrone submissions, and YOLO labels with a score column."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy, xywh_to_xyxy, xyxy_to_xywh
from sgf_jax.boxes.tables import UNKNOWN_CLASS, DetectionTable
from sgf_jax.datasets.index import DatasetIndex
from sgf_jax.datasets.readers import visdrone, yolo
from sgf_jax.formats.interface import (
    ImageDetections,
    ParsedDetections,
    ReservePath,
    WriteDetections,
    format_numbers,
    has_rotated_layout,
)
from sgf_jax.media.text_tables import TextTable

_VISDRONE_COLUMN_COUNT = 8
_YOLO_AXIS_ALIGNED_COLUMN_COUNT = 6
_YOLO_ROTATED_COLUMN_COUNT = 10
_COLUMNS_DESCRIPTION = (
    f"{visdrone.COLUMNS} (VisDrone), or a class, cx, cy, width and height or four corners, and a score (YOLO)"
)


def open_visdrone_writer(
    reserve_path: ReservePath, class_names: Sequence[str]
) -> contextlib.AbstractContextManager[WriteDetections]:
    """Returns a writer of VisDrone submissions, in which a rotated box becomes its enclosing axis-aligned box.

    If VisDrone has all of `class_names`, its category IDs are used. Otherwise, the categories number `class_names` from
    1, and a class list file is written.
    """
    has_visdrone_classes = set(class_names) <= set(visdrone.CLASS_NAMES)
    category_names = visdrone.CLASS_NAMES if has_visdrone_classes else class_names
    category_ids = [category_names.index(name) + 1 for name in class_names]

    def format_lines(detections: ImageDetections) -> Iterator[str]:
        xywh_boxes = xyxy_to_xywh(corners_to_xyxy(boxes_to_corners(detections.boxes)))
        rows = np.column_stack([xywh_boxes, detections.scores])
        for row, class_id in zip(rows, detections.labels, strict=True):
            # A submission has -1 for truncation and occlusion.
            yield f"{format_numbers(row, separator=',')},{category_ids[class_id]},-1,-1\n"

    return _open_writer(reserve_path, format_lines, listed_class_names=() if has_visdrone_classes else class_names)


def open_yolo_writer(
    reserve_path: ReservePath, class_names: Sequence[str], *, with_scores: bool = True
) -> contextlib.AbstractContextManager[WriteDetections]:
    """Returns a writer of YOLO label files, whose coordinates are fractions of the image size.

    A row has the class ID, then cx, cy, width and height or a rotated box's four corners, then optionally the score.
    """

    def format_lines(detections: ImageDetections) -> Iterator[str]:
        corners = boxes_to_corners(detections.boxes.astype(np.float64)) / detections.size
        if has_rotated_layout(detections.boxes):
            rows = corners.reshape(-1, 8)
        else:
            centers = corners.mean(axis=1)
            side_lengths = corners[:, 2] - corners[:, 0]
            rows = np.column_stack([centers, side_lengths])
        if with_scores:
            rows = np.column_stack([rows, detections.scores])
        for class_id, row in zip(detections.labels, rows, strict=True):
            yield f"{class_id} {format_numbers(row)}\n"

    return _open_writer(reserve_path, format_lines, listed_class_names=class_names)


@contextlib.contextmanager
def _open_writer(
    reserve_path: ReservePath,
    format_lines: Callable[[ImageDetections], Iterable[str]],
    listed_class_names: Sequence[str],
) -> Iterator[WriteDetections]:
    """Writes the class list file unless it would be empty, and yields a function that writes one image's file."""

    def write_detections(detections: ImageDetections) -> None:
        file_name = f"{detections.stem}.txt"
        if Path(file_name).name.lower() == yolo.CLASS_LIST_FILE:  # an image named classes.jpg keeps its suffix
            file_name = f"{detections.name}.txt"
        reserve_path(file_name).write_text("".join(format_lines(detections)), encoding="utf-8")

    if listed_class_names:
        class_list = "".join(f"{name}\n" for name in listed_class_names)
        reserve_path(yolo.CLASS_LIST_FILE).write_text(class_list, encoding="utf-8")
    yield write_detections


def read_detections(files: Sequence[Path], directory: Path, dataset_index: DatasetIndex) -> Iterator[ParsedDetections]:
    """Yields the detections of each file that is not empty. A file's column count determines its format.

    Args:
        files: One text file per image, named after the image.
        directory: Where to look for a class list file. Without one, the data set's classes are assumed.
        dataset_index: The split that the detections belong to.
    """
    class_list_path = directory / yolo.CLASS_LIST_FILE
    listed_class_names = yolo.read_class_list(class_list_path) if class_list_path.is_file() else None
    visdrone_class_names = listed_class_names or _get_default_visdrone_class_names(dataset_index)
    yolo_class_names = listed_class_names or dataset_index.split.class_names
    for path in files:
        if path == class_list_path:
            continue
        image_index = dataset_index.get_image_index(str(path.absolute().with_suffix("")), path)
        blocks = TextTable.read(path).group_by_column_count(_COLUMNS_DESCRIPTION)
        for block_index, (table, values) in enumerate(blocks):
            if block_index > 0:
                table.raise_row_error(0, "has a different number of columns than the previous row")
            if values.shape[1] == _VISDRONE_COLUMN_COUNT:
                yield _parse_visdrone_rows(table, values, image_index, visdrone_class_names, dataset_index)
            else:
                yield _parse_yolo_rows(table, values, image_index, yolo_class_names, dataset_index)


def _get_default_visdrone_class_names(dataset_index: DatasetIndex) -> Sequence[str]:
    """Returns the names of categories 1, 2 and so on, for VisDrone submissions that have no class list file."""
    class_names = dataset_index.split.class_names
    # UAVDT's classes are a subset of VisDrone's, but it has its own category IDs.
    if dataset_index.info.format != "uavdt" and set(class_names) <= set(visdrone.CLASS_NAMES):
        return visdrone.CLASS_NAMES
    return class_names


def _parse_visdrone_rows(
    table: TextTable,
    values: Float[np.ndarray, "rows 8"],
    image_index: int,
    class_names: Sequence[str],
    dataset_index: DatasetIndex,
) -> ParsedDetections:
    xywh_boxes = values[:, :4]
    scores = values[:, 4]
    category_ids = values[:, 5]
    class_count = len(class_names)
    table.check_thousands_dots(slice(4))
    # Category 0 (ignored region) and the one after the last class ("others") are valid but never scored. They stay in
    # the table because they count toward the toolkit's limit of 500 detections per image.
    table.check_rows(np.isin(category_ids, range(class_count + 2)), f"needs a category from 1 to {class_count}")
    table.check_rows(
        xywh_boxes[:, 2:].min(axis=1) >= 0, f"has a width or height below 0. The columns must be {visdrone.COLUMNS}"
    )
    get_class_id = dataset_index.class_index.get_class_id
    class_ids = [
        get_class_id(class_names[category_id - 1]) if 1 <= category_id <= class_count else UNKNOWN_CLASS
        for category_id in map(int, category_ids)
    ]
    corners = boxes_to_corners(xywh_to_xyxy(xywh_boxes))
    detections = DetectionTable.from_arrays(image_index, class_ids, corners, scores)
    return ParsedDetections(detections, rotated=False, is_visdrone_file=True)


def _parse_yolo_rows(
    table: TextTable,
    values: Float[np.ndarray, "rows columns"],
    image_index: int,
    class_names: Sequence[str],
    dataset_index: DatasetIndex,
) -> ParsedDetections:
    column_count = values.shape[1]
    if column_count not in (_YOLO_AXIS_ALIGNED_COLUMN_COUNT, _YOLO_ROTATED_COLUMN_COUNT):
        table.raise_row_error(0, f"should be {_COLUMNS_DESCRIPTION}")
    scores = values[:, -1]
    table.check_rows((scores >= 0) & (scores <= 1), "should end in a score from 0 to 1")
    name_indices = yolo.parse_class_ids(table, values[:, 0], len(class_names))
    class_ids = [dataset_index.class_index.get_class_id(class_names[index]) for index in name_indices]
    corners = yolo.parse_corners(table, values[:, 1:-1]) * dataset_index.get_image_size(image_index)
    detections = DetectionTable.from_arrays(image_index, class_ids, corners, scores)
    return ParsedDetections(detections, rotated=column_count == _YOLO_ROTATED_COLUMN_COUNT)
