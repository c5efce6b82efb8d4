"""Finds and parses the data.yaml of a YOLO data set, and resolves the paths of its splits."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sgf_jax.errors import UserError
from sgf_jax.media.files import (
    IMAGE_SUFFIXES,
    SPLITS,
    list_files,
    normalize_split_name,
    relocate_into_copy,
    resolve_written_path,
    walk_files,
)
from sgf_jax.media.text_tables import read_text

_YAML_SUFFIXES = (".yaml", ".yml")
_MAX_YAML_MEGABYTES = 1
_NAMES_KEY = re.compile(r"(?:^|[\r\n])names\s*:")  # at the start of a line, after any type of line end
_NULL_VALUES = ("", "~", "null")


class YoloLayout(NamedTuple):
    """The classes of a YOLO data set, and where its images are.

    Attributes:
        class_names: The name of each class number in the label files. A name may repeat.
        split_paths: For each split name, its image directories and image list files.
        base_directories: The directories against which the paths in image list files are resolved, in order.
        has_keypoints: Whether each row has pose keypoints after its box.
        notes: A warning for each listed split that is left out.
    """

    class_names: list[str]
    split_paths: dict[str, list[Path]]
    base_directories: list[Path]
    has_keypoints: bool = False
    notes: tuple[str, ...] = ()


def find_yaml_file(path: Path) -> Path | None:
    """Returns `path` if it is a YAML file. For a directory, returns data.yaml, or else a YAML file with `names`."""
    if not path.is_dir():
        return path if path.suffix.lower() in _YAML_SUFFIXES else None
    yaml_paths = list_files(path, _YAML_SUFFIXES)
    candidates = [yaml_path for yaml_path in yaml_paths if yaml_path.stem.lower() == "data"]
    if not candidates:
        candidates = [yaml_path for yaml_path in yaml_paths if _NAMES_KEY.search(read_text(yaml_path))]
    if len(candidates) > 1:
        raise UserError(f"{path} holds both {candidates[0].name} and {candidates[1].name}. Give the path of one file.")
    return candidates[0] if candidates else None


def read_yaml_layout(yaml_path: Path) -> YoloLayout:
    """Returns the layout that a YAML file describes. A missing or empty val or test split is left out, with a note."""
    document = _load_yaml(yaml_path)
    entries_by_key = {
        key: relocate_into_copy(_get_strings(document, key, yaml_path), yaml_path)
        for key in document
        if normalize_split_name(key) in SPLITS
    }
    all_entries = [entry for entries in entries_by_key.values() for entry in entries]
    base_directories = _list_base_directories(yaml_path, _get_strings(document, "path", yaml_path), all_entries)
    if any(_is_roboflow_entry(entry, yaml_path) for entry in all_entries):
        for key, entries in entries_by_key.items():
            entries_by_key[key] = [entry.removeprefix("../") for entry in entries]

    split_paths = {}
    notes = []
    entries_by_path: dict[Path, str] = {}
    for key, entries in entries_by_key.items():
        paths_by_entry = _resolve_entries(entries, base_directories)
        for entry, path in paths_by_entry.items():
            earlier_entry = entries_by_path.setdefault(path, entry)
            if Path(earlier_entry) != Path(entry):
                raise UserError(f"{yaml_path}: {earlier_entry} and {entry} would both be {path}. Correct the paths.")
        missing_entries = [entry for entry in entries if entry not in paths_by_entry]
        if missing_entries:
            searched = " or ".join(map(str, base_directories))
            message = f"{yaml_path}: {key} names {missing_entries[0]}, which is not in {searched}, or is empty."
            if key == "train" or paths_by_entry:
                raise UserError(message)
            notes.append(f"{message} That split is left out.")  # Roboflow lists splits that it did not export
        elif paths_by_entry:
            split_paths[normalize_split_name(key)] = list(paths_by_entry.values())
    if not split_paths:
        raise UserError(" ".join(notes) or f"{yaml_path} names no train, val or test images.")
    return YoloLayout(
        class_names=_get_class_names(document, yaml_path),
        split_paths=split_paths,
        base_directories=base_directories,
        has_keypoints="kpt_shape" in document,
        notes=tuple(notes),
    )


def has_images(path: Path) -> bool:
    """Returns whether `path` is a directory with an image at any depth, or an image list file that is not empty."""
    if path.is_dir():
        return any(walk_files(path, IMAGE_SUFFIXES))
    return path.stat().st_size > 0


def _load_yaml(yaml_path: Path) -> dict[str, Any]:
    """Returns the file's top-level mapping, or an empty dict if its top level is of another type."""
    text = read_text(yaml_path, max_megabytes=_MAX_YAML_MEGABYTES)
    try:
        # BaseLoader builds only strings, lists and dicts: no code runs, and a class named `no` does not become False.
        document = yaml.load(text, Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem_mark = getattr(error, "problem_mark", None)
        location = f"{yaml_path}, line {problem_mark.line + 1}" if problem_mark else str(yaml_path)
        raise UserError(f"{location}: this is not valid YAML ({getattr(error, 'problem', 'unreadable')}).") from error
    return document if isinstance(document, dict) else {}


def _get_strings(document: Mapping[str, Any], key: str, yaml_path: Path) -> list[str]:
    """Returns the string or the list of strings at `key` as a list, without null values."""
    value = document.get(key, "")
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(element, str) for element in values):
        raise UserError(f"{yaml_path}: {key} should be a string or a list of strings.")
    return [element for element in values if element not in _NULL_VALUES]


def _get_class_names(document: Mapping[str, Any], yaml_path: Path) -> list[str]:
    names = document.get("names")
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not (names and isinstance(names, list) and all(name and isinstance(name, str) for name in names)):
        raise UserError(f"{yaml_path}: names should list the classes, or number them from 0 with no gaps.")
    return names


def _list_base_directories(yaml_path: Path, roots: Sequence[str], entries: Sequence[str]) -> list[Path]:
    """Returns the directories in which to look for the splits, in order.

    Args:
        yaml_path: The YAML file.
        roots: The values of its `path` key.
        entries: The paths that it lists for all splits.
    """
    yaml_directory = yaml_path.parent
    root_directories = [yaml_directory / root.replace("\\", "/") for root in relocate_into_copy(roots, yaml_path)]
    # In a copied data set, an absolute `path` may still lead to the original. The original may have had its YAML file
    # elsewhere, so splits beside this file also show that it is a copy.
    relative_entries = [entry for entry in entries if not Path(entry).is_absolute()]
    is_self_contained = bool(relative_entries) and all((yaml_directory / entry).exists() for entry in relative_entries)
    has_external_root = any(not root.resolve().is_relative_to(yaml_directory.resolve()) for root in root_directories)
    has_absolute_root = any(Path(root).is_absolute() for root in roots)
    if is_self_contained and has_external_root and has_absolute_root:
        return [yaml_directory]
    return [*root_directories, yaml_directory]


def _is_roboflow_entry(entry: str, yaml_path: Path) -> bool:
    """Returns whether `entry` is like Roboflow's ../train/images, which means a directory beside the YAML file."""
    return entry.startswith("../") and (yaml_path.parent / entry.removeprefix("../")).exists()


def _resolve_entries(entries: Sequence[str], base_directories: Sequence[Path]) -> dict[str, Path]:
    """Returns the path of each entry that exists and has images."""
    paths_by_entry = {}
    for entry in entries:
        path = resolve_written_path(entry, base_directories)
        if path and has_images(path):
            paths_by_entry[entry] = path
    return paths_by_entry
