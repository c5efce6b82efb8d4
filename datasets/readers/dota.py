"""Reads DOTA, as {split}/images with {split}/labelTxt, or as images/{split} with labelTxt/{split}."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sgf_jax.boxes.corners import Corners, fix_corner_order
from sgf_jax.datasets.source import DatasetInfo, DatasetSource, SkipCounter, SplitReader, create_unlabeled_record
from sgf_jax.errors import UserError
from sgf_jax.media.files import (
    TEXT_SUFFIXES,
    find_images,
    group_by_split,
    list_subdirectories,
    normalize_split_name,
    normalize_unicode,
    walk_files,
)
from sgf_jax.media.text_tables import TextTable
from sgf_jax.schema.sections import DataConfig
from sgf_jax.structures import Annotations, Record

LAYOUT = "train/images and train/labelTxt (DOTA)"
CORNER_COLUMNS = "x1,y1,x2,y2,x3,y3,x4,y4"

_HEADER_ROW = re.compile(r"[A-Za-z ]+:")  # `imagesource:` and `gsd:`
_OBJECT_ROW = re.compile(r"(?:\S+\s+){8}(?P<class_name>.+?)(?:\s+(?P<difficult>[012])(?:[.,]0*)?)?")
_NUMBER_OR_BOOLEAN = re.compile(r"[-\d.,]+|true|false", re.IGNORECASE)
_ROW_FORMAT_ERROR = "should be eight coordinates, a class name and an optional difficult flag, separated by spaces"


class _LabelFile(NamedTuple):
    """The objects in one image's label file."""

    corners: Corners
    class_names: list[str]
    difficult: list[bool]


class _SplitDirectories(NamedTuple):
    name: str  # not yet normalized
    image_directory: Path
    label_directory: Path


def detect_dataset(path: Path, config: DataConfig) -> DatasetSource | None:
    """Returns the DOTA splits in the directory `path`, or None if there are none.

    DOTA has no class list, so all label files are read here, and the classes are the sorted names that occur.
    """
    candidates = _find_split_directories(path)
    label_directories = group_by_split((split.name, split.label_directory) for split in candidates)
    if not label_directories:
        return None
    image_directories = {split.label_directory: split.image_directory for split in candidates}
    label_files = {name: _read_label_files(directory) for name, directory in label_directories.items()}
    used_names: set[str] = set()
    for split_files in label_files.values():
        for label_file in split_files.values():
            used_names.update(label_file.class_names)
    class_names = tuple(sorted(used_names))
    splits: dict[str, SplitReader] = {
        name: functools.partial(_read_split, image_directories[directory], directory, label_files[name], class_names)
        for name, directory in label_directories.items()
    }
    return DatasetSource(DatasetInfo(format="dota", class_names=class_names, rotated=True), splits)


def _find_split_directories(root: Path) -> list[_SplitDirectories]:
    label_root = _find_label_directory(root)
    if label_root is None:
        # {split}/images and {split}/labelTxt
        return [
            _SplitDirectories(directory.name, directory / "images", label_directory)
            for directory in list_subdirectories(root)
            if (label_directory := _find_label_directory(directory))
        ]
    # images/{split} and labelTxt/{split}
    splits = [
        _SplitDirectories(directory.name, root / "images" / directory.name, directory)
        for directory in list_subdirectories(label_root)
        if (root / "images" / directory.name).is_dir()
    ]
    if splits:
        return splits
    # The root is a single split.
    root_name = normalize_split_name(root.resolve().name)
    split_name = root_name if root_name in ("val", "test") else "train"
    return [_SplitDirectories(split_name, root / "images", label_root)]


def _find_label_directory(parent: Path) -> Path | None:
    """Returns labelTxt, or else the one directory with a name like labelTxt-v1.0 or MMRotate's annfiles."""
    candidates = [
        directory
        for directory in list_subdirectories(parent)
        if directory.name.lower().startswith(("labeltxt", "annfiles"))
    ]
    if parent / "labelTxt" in candidates:
        return parent / "labelTxt"
    if len(candidates) > 1:
        raise UserError(
            f"{candidates[0]} and {candidates[1].name} are both label directories. Rename the one to use to labelTxt."
        )
    return candidates[0] if candidates else None


def _read_label_files(directory: Path) -> dict[str, _LabelFile]:
    """Returns the label files below `directory` by stem.

    A repeated stem is an error, because the download has axis-aligned copies of the labels beside the rotated ones.
    """
    paths: dict[str, Path] = {}
    for path in walk_files(directory, TEXT_SUFFIXES):
        stem = normalize_unicode(path.stem)
        if stem in paths:
            raise UserError(f"{paths[stem]} and {path} label the same image. Move one of them out of {directory}.")
        paths[stem] = path
    return {stem: _read_label_file(path) for stem, path in paths.items()}


def _read_label_file(path: Path) -> _LabelFile:
    table = TextTable.read(path)
    table = table.select([row for row, text in enumerate(table.texts) if not _HEADER_ROW.match(text)])
    corners = table.parse_numbers(CORNER_COLUMNS, column_indices=range(8)).reshape(-1, 4, 2)
    table.check_thousands_dots(slice(8))
    class_names = []
    difficult = []
    for row, text in enumerate(table.texts):
        match = _OBJECT_ROW.fullmatch(text)
        if match is None:
            table.raise_row_error(row, _ROW_FORMAT_ERROR)
        name_parts = match["class_name"].split()
        # A class name may contain spaces, but a number or a boolean at either end is an unexpected column.
        if len(name_parts) > 1 and any(map(_NUMBER_OR_BOOLEAN.fullmatch, (name_parts[0], name_parts[-1]))):
            table.raise_row_error(row, _ROW_FORMAT_ERROR)
        class_names.append(normalize_unicode(" ".join(name_parts)))
        difficult.append(match["difficult"] in ("1", "2"))
    return _LabelFile(fix_corner_order(corners), class_names, difficult)


def _read_split(
    image_directory: Path,
    label_directory: Path,
    label_files: Mapping[str, _LabelFile],
    class_names: Sequence[str],
    skipped: SkipCounter,
) -> Iterator[Record]:
    # Without any image, the labels can still be used for scoring.
    image_paths = find_images(image_directory) or [image_directory / f"{stem}.png" for stem in label_files]
    class_ids_by_name = {name: class_id for class_id, name in enumerate(class_names)}
    for image_path in image_paths:
        label_file = label_files.get(normalize_unicode(image_path.stem))
        if label_file is None:
            yield create_unlabeled_record(image_path, label_directory / f"{image_path.stem}.txt")
            continue
        class_ids = [class_ids_by_name[name] for name in label_file.class_names]
        annotations = Annotations.from_arrays(label_file.corners, class_ids, difficult=label_file.difficult)
        yield Record(image_path.name, {"rgb": image_path}, annotations)
    image_stems = {normalize_unicode(image_path.stem) for image_path in image_paths}
    skipped["label files with no image"] += len(set(label_files) - image_stems)
