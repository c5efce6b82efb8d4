"""Reads UAVDT, a set of video sequences with two annotation files each.

The frames are UAV-benchmark-M/M0101/img000001.jpg. The objects are in GT/M0101_gt_whole.txt and the ignored regions in
GT/M0101_gt_ignore.txt, or else in M0101/gt/gt_whole.txt and gt_ignore.txt.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sgf_jax.boxes.corners import boxes_to_corners, xywh_to_xyxy
from sgf_jax.datasets.source import DatasetInfo, DatasetSource, SkipCounter, list_archive_directories
from sgf_jax.errors import UserError
from sgf_jax.media.files import TEXT_SUFFIXES, find_images, list_files, list_subdirectories
from sgf_jax.media.text_tables import TextTable
from sgf_jax.schema.sections import DataConfig
from sgf_jax.structures import Annotations, Record

LAYOUT = "UAV-benchmark-M and UAV-benchmark-MOTD_v1.0/GT (UAVDT)"
CLASS_NAMES = ("car", "truck", "bus")  # categories 1 to 3

# The benchmark's 20 test sequences. All others are the train split.
_TEST_SEQUENCES = frozenset(
    {
        *("M0203", "M0205", "M0208", "M0209", "M0403", "M0601", "M0602", "M0606", "M0701", "M0801"),
        *("M0802", "M1001", "M1004", "M1007", "M1009", "M1101", "M1301", "M1302", "M1303", "M1401"),
    }
)
_SEQUENCE_NAME = re.compile(r"M\d{4}")
_SEQUENCE_NAME_LENGTH = 5
_FRAME_STEM = re.compile(r"(?:img)?(\d{1,6})")
_MAX_FRAME_NUMBER = 999_999  # file names have six digits
_BOX_COLUMNS = "frame,track,left,top,width,height"
_OBJECT_COLUMNS = f"{_BOX_COLUMNS},out of view,occlusion,category"


class _FrameBoxes(NamedTuple):
    """The rows of an annotation file, which are sorted by track and not by frame."""

    frame_numbers: Float[np.ndarray, " rows"]
    boxes: Float[np.ndarray, "rows 4"]  # x1, y1, x2, y2


def detect_dataset(path: Path, config: DataConfig) -> DatasetSource | None:
    """Returns the annotated UAVDT sequences in the directory `path`, or None if there are none."""
    archive_directories = list_archive_directories(path)
    roots = [path, *(directory for directory in archive_directories if directory.name.startswith("UAV-benchmark"))]
    frame_directories = {}
    for root in roots:
        for directory in list_subdirectories(root):
            if _SEQUENCE_NAME.fullmatch(directory.name):
                frame_directories[directory.name] = directory
    label_paths = _find_label_files(roots, frame_directories)
    if not label_paths:
        return None

    notes = tuple(
        f"{directory} has no label file, and is left out."
        for sequence, directory in frame_directories.items()
        if sequence not in label_paths
    )
    label_paths_by_split: dict[str, dict[str, Path]] = {"train": {}, "test": {}}
    for sequence, label_path in sorted(label_paths.items()):
        split_name = "test" if sequence in _TEST_SEQUENCES else "train"
        label_paths_by_split[split_name][sequence] = label_path
        frame_directories.setdefault(sequence, path / "UAV-benchmark-M" / sequence)
    splits = {
        split_name: functools.partial(_read_split, split_label_paths, frame_directories)
        for split_name, split_label_paths in label_paths_by_split.items()
        if split_label_paths
    }
    return DatasetSource(
        info=DatasetInfo(format="uavdt", class_names=CLASS_NAMES, allows_unreadable_images=True),
        splits=splits,
        notes=notes,
        categories={split_name: dict(enumerate(CLASS_NAMES, start=1)) for split_name in splits},
    )


def _find_label_files(roots: Sequence[Path], frame_directories: Mapping[str, Path]) -> dict[str, Path]:
    """Returns each sequence's file of objects. One in a GT directory takes precedence over one beside the frames."""
    label_paths = {}
    for sequence, directory in frame_directories.items():
        for path in list_files(directory / "gt", ("gt_whole.txt",)):
            label_paths[sequence] = path
    for root in roots:
        for path in list_files(root / "GT", ("_gt_whole.txt",)):
            label_paths[path.name[:_SEQUENCE_NAME_LENGTH]] = path
    return label_paths


def _read_split(
    label_paths: Mapping[str, Path], frame_directories: Mapping[str, Path], _skipped: SkipCounter
) -> Iterator[Record]:
    for sequence, label_path in label_paths.items():
        yield from _read_sequence(sequence, label_path, frame_directories[sequence])


def _read_sequence(sequence: str, label_path: Path, frame_directory: Path) -> Iterator[Record]:
    """Yields a record for each frame that has an image or an object. Without any image, it yields every frame."""
    objects, class_ids = _read_objects(label_path)
    regions = _read_ignored_regions(label_path)
    image_paths = {}
    for path in find_images(frame_directory):
        if match := _FRAME_STEM.fullmatch(path.stem):
            image_paths[int(match[1])] = path
    if image_paths:
        frame_numbers = sorted({*image_paths, *objects.frame_numbers.astype(int).tolist()})
    else:
        last_frame_number = int(max(objects.frame_numbers.max(initial=0), regions.frame_numbers.max(initial=0)))
        frame_numbers = list(range(1, last_frame_number + 1))

    corners = boxes_to_corners(objects.boxes)
    object_rows = _group_rows_by_frame(objects, frame_numbers)
    region_rows = _group_rows_by_frame(regions, frame_numbers)
    for frame_number, object_indices, region_indices in zip(frame_numbers, object_rows, region_rows, strict=True):
        image_path = image_paths.get(frame_number) or frame_directory / f"img{frame_number:06}.jpg"
        annotations = Annotations.from_arrays(
            corners[object_indices], class_ids[object_indices], ignored_regions=regions.boxes[region_indices]
        )
        yield Record(f"{sequence}/{image_path.name}", {"rgb": image_path}, annotations)


def _read_objects(label_path: Path) -> tuple[_FrameBoxes, Int[np.ndarray, " rows"]]:
    """Returns a sequence's boxes and their class IDs."""
    table = TextTable.read(label_path, is_per_image=False)
    values = table.parse_numbers(_OBJECT_COLUMNS)
    objects = _parse_boxes(table, values)
    categories = values[:, -1]
    table.check_rows(np.isin(categories, (1, 2, 3)), "needs 1, 2 or 3 as its category")
    return objects, categories.astype(int) - 1


def _read_ignored_regions(label_path: Path) -> _FrameBoxes:
    """Returns the boxes in the gt_ignore file beside the gt_whole file `label_path`."""
    stem = label_path.stem.replace("whole", "ignore")
    regions_path = next((path for path in list_files(label_path.parent, TEXT_SUFFIXES) if path.stem == stem), None)
    if regions_path is None:
        raise UserError(
            f"{label_path.with_stem(stem)} is missing. A sequence without ignored regions needs an empty file."
        )
    table = TextTable.read(regions_path, is_per_image=False)
    return _parse_boxes(table, table.parse_numbers(_BOX_COLUMNS, column_indices=range(6)))


def _parse_boxes(table: TextTable, values: Float[np.ndarray, "rows columns"]) -> _FrameBoxes:
    """Checks and returns the `_BOX_COLUMNS`, with which the rows of both annotation files begin."""
    table.check_thousands_dots(slice(6))
    frame_numbers = values[:, 0]
    xywh_boxes = values[:, 2:6]
    is_valid_frame = (frame_numbers % 1 == 0) & (frame_numbers >= 1) & (frame_numbers <= _MAX_FRAME_NUMBER)
    table.check_rows(is_valid_frame, f"needs a frame number from 1 to {_MAX_FRAME_NUMBER}")
    is_valid_size = xywh_boxes[:, 2:].min(axis=1) >= 0
    table.check_rows(is_valid_size, f"has a width or height below 0. The columns must begin with {_BOX_COLUMNS}")
    return _FrameBoxes(frame_numbers, xywh_to_xyxy(xywh_boxes))


def _group_rows_by_frame(rows: _FrameBoxes, frame_numbers: Sequence[int]) -> list[Int[np.ndarray, " n"]]:
    """Returns the row indices of each frame in `frame_numbers`."""
    order = np.argsort(rows.frame_numbers, kind="stable")
    sorted_frame_numbers = rows.frame_numbers[order]
    starts = np.searchsorted(sorted_frame_numbers, frame_numbers, side="left").tolist()
    ends = np.searchsorted(sorted_frame_numbers, frame_numbers, side="right").tolist()
    return [order[start:end] for start, end in zip(starts, ends, strict=True)]
