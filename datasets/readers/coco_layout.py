"""Locates the annotation files and the images of a COCO data set, which each exporting tool arranges differently."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sgf_jax.errors import UserError
from sgf_jax.media.files import (
    IMAGE_SUFFIXES,
    FileIndex,
    group_by_split,
    list_files,
    list_subdirectories,
    normalize_split_name,
)
from sgf_jax.media.text_tables import MAX_SPLIT_FILE_MEGABYTES, read_bytes

# The file name prefixes of COCO's tasks other than detection.
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:train(?:ing|val)?|val(?:id|idation)?|test(?:-dev|ing)?)\d*(?![a-z])", re.IGNORECASE
)
_MAX_SAMPLE_SIZE = 16  # the number of images on which each candidate location is tested


class _ImageLocation(NamedTuple):
    """A rule that maps the `file_name` values of a COCO file to paths."""

    directory: Path
    stripped_part_count: int  # the number of leading components to remove from `file_name`


def find_annotation_files(path: Path) -> dict[str, Path]:
    """Returns the COCO files by split name. `path` is one JSON file, or a directory to search."""
    if path.is_dir():
        json_paths = _list_annotation_files(path)
    elif path.suffix.lower() == ".json":
        json_paths = [path]
    else:
        return {}
    return group_by_split((_get_split_name(json_path), json_path) for json_path in json_paths)


def resolve_image_paths(json_path: Path, file_names: Sequence[str]) -> list[Path]:
    """Returns the path of each image that a COCO file lists. The files may not exist.

    Each usual image directory is combined with each number of leading components to strip from the names. The
    combination that finds the most files in a sample of the names is applied to all of them.
    """
    names = [PurePosixPath(file_name.replace("\\", "/")) for file_name in file_names]
    file_index = FileIndex(IMAGE_SUFFIXES)
    sample = names[:: len(names) // _MAX_SAMPLE_SIZE + 1]
    max_part_count = max((len(name.parts) for name in sample), default=1)
    directories = _list_image_directories(json_path)
    locations = [
        _ImageLocation(directory, stripped_part_count)
        for stripped_part_count in range(max_part_count)
        for directory in directories
    ]
    if any(name.is_absolute() for name in sample):
        # In a copied data set, unstripped absolute paths lead to the original, so they are tried last.
        locations.sort(key=lambda location: location.stripped_part_count == 0)

    def count_existing_files(location: _ImageLocation) -> int:
        return sum(_resolve_image_path(name, location, file_index).is_file() for name in sample)

    best_location = max(locations, key=count_existing_files)
    paths = [_resolve_image_path(name, best_location, file_index) for name in names]
    names_by_path: dict[Path, PurePosixPath] = {}
    for name, path in zip(names, paths, strict=True):
        earlier_name = names_by_path.setdefault(path, name)
        if earlier_name != name:
            raise UserError(
                f"{json_path}: {earlier_name} and {name} would both be {path}. Restore the images' directories."
            )
    return paths


def _list_annotation_files(root: Path) -> list[Path]:
    """Returns the COCO detection files in `root`, in its split directories, and in `annotations` in either."""
    split_directories = [directory for directory in list_subdirectories(root) if _SPLIT_NAME.fullmatch(directory.name)]
    json_paths = []
    for directory in (root, *split_directories):
        json_paths += list_files(directory / "annotations", (".json",))
        json_paths += list_files(directory, (".json",))
    return [path for path in json_paths if not path.name.startswith(_OTHER_TASK_PREFIXES) and _is_coco_file(path)]


def _is_coco_file(path: Path) -> bool:
    """Returns whether a file's name or keys suggest COCO. Invalid files count too, so that parsing reports them."""
    content = read_bytes(path, MAX_SPLIT_FILE_MEGABYTES).replace(b"\0", b"")  # UTF-16 has NUL bytes
    has_coco_keys = b'"file_name"' in content and b'"images"' in content
    return has_coco_keys or path.name.startswith(("instances_", "_annotations"))


def _get_split_name(json_path: Path) -> str:
    """Returns the split name as it is written in the file's name or in its root directory's, or else `default`."""
    if names := _SPLIT_NAME.findall(json_path.stem):
        return names[-1]
    directory_name = _get_root_directory(json_path).name
    return directory_name if _SPLIT_NAME.fullmatch(directory_name) else "default"


def _get_root_directory(json_path: Path) -> Path:
    directory = json_path.absolute().parent
    return directory.parent if directory.name == "annotations" else directory


def _list_image_directories(json_path: Path) -> list[Path]:
    """Returns the directories in which tools put the images of a COCO file, in order of preference."""
    root = _get_root_directory(json_path)
    split_name = _get_split_name(json_path)
    directory_names = [json_path.stem.removeprefix("instances_"), split_name, normalize_split_name(split_name)]
    directories = []
    for name in dict.fromkeys(directory_names):
        directories += [root / "images" / name, root / name / "images", root / name]
    return [*directories, root / "images", root / "data", root, json_path.parent]


def _resolve_image_path(name: PurePosixPath, location: _ImageLocation, file_index: FileIndex) -> Path:
    """Returns the path for `name`, or an existing file whose name differs only in case or Unicode normalization."""
    stripped_part_count = min(location.stripped_part_count, len(name.parts) - 1)
    path = location.directory.joinpath(*name.parts[stripped_part_count:])
    for existing_path in file_index.find_all(path.parent, path.stem):
        if existing_path.suffix.lower() == path.suffix.lower():
            return existing_path
    return path
