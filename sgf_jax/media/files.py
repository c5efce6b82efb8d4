"""Finds and names a data set's files, with the same result whichever operating system saved them."""

import collections
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from sgf_jax.console import get_logger, truncate_list
from sgf_jax.errors import UserError
from sgf_jax.outputs import list_generated_files

logger = get_logger(__name__)

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".wmv")
# Image, camera raw and video formats that are not decoded. Such files are reported, so that none is silently skipped.
UNSUPPORTED_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".avif", ".jxl", ".jp2", ".gif", ".jfif", ".mpo", ".ppm", ".pgm", ".ecw", ".sid"),
    *(".dng", ".arw", ".cr2", ".cr3", ".nef", ".orf", ".raf", ".rw2", ".iiq", ".3fr", ".raw"),
    *(".mpeg", ".flv", ".3gp", ".mxf", ".h264", ".h265", ".insv", ".seq", ".csq"),
)
TEXT_SUFFIXES = (".txt",)
SPLITS = ("train", "val", "test")

_VISUALIZATION_SUFFIXES = (".jpg", ".png", ".mp4")  # of the images and videos that this package's commands write
_HIDDEN_PREFIXES = (".", "__MACOSX")  # includes the `._NAME` metadata files that macOS writes beside each file
_SPLIT_NAME = re.compile(r"(train|val|test)(?:ing|id|idation)?[-_]?\d*")


def normalize_unicode(name: str) -> str:
    """Returns `name` in Unicode's composed form (NFC), with bytes that are not valid UTF-8 as backslash escapes.

    macOS stores an accent as a separate code point after its letter, and other systems store one code point.
    """
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def list_subdirectories(directory: Path) -> list[Path]:
    """Returns the subdirectories that are not hidden, sorted by name, or none if `directory` does not exist."""
    return [directory / entry.name for entry in _list_visible_entries(directory) if entry.is_dir()]


def list_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Returns the files in `directory` whose lowercase name ends with one of `suffixes`, sorted by name.

    Hidden files and visualizations that a command wrote are excluded. Broken symlinks are included, so that reading
    them reports the missing file.
    """
    entries = [entry for entry in _list_visible_entries(directory) if entry.name.lower().endswith(suffixes)]
    if any(entry.name.endswith(_VISUALIZATION_SUFFIXES) for entry in entries):
        generated_names = {name for name in list_generated_files(directory) if name.endswith(_VISUALIZATION_SUFFIXES)}
        entries = [entry for entry in entries if entry.name not in generated_names]
    return [directory / entry.name for entry in entries if entry.is_file() or not Path(entry).exists()]


def walk_files(directory: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Yields `list_files` of `directory` and of all its descendants. Follows symlinks, unless they form a cycle."""

    def walk_directory(current_directory: Path, resolved_ancestors: frozenset[Path]) -> Iterator[Path]:
        resolved_directory = current_directory.resolve()
        if resolved_directory in resolved_ancestors:
            return
        yield from list_files(current_directory, suffixes)
        for subdirectory in list_subdirectories(current_directory):
            yield from walk_directory(subdirectory, resolved_ancestors | {resolved_directory})

    return walk_directory(directory, frozenset())


def _list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(_HIDDEN_PREFIXES)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(entries, key=lambda entry: entry.name)


class FileIndex:
    """Looks up files by directory and stem, among the files with one of `suffixes`. Lists each directory only once."""

    def __init__(self, suffixes: tuple[str, ...]) -> None:
        self._suffixes = suffixes
        self._listings: dict[Path, dict[str, list[Path]]] = {}  # by directory, then by case-folded stem
        self._matched_paths: set[Path] = set()

    def find_all(self, directory: Path, stem: str) -> list[Path]:
        """Returns the files in `directory` with this stem. Case is ignored, unless several files would then match."""
        if directory not in self._listings:
            self._listings[directory] = collections.defaultdict(list)
            for path in list_files(directory, self._suffixes):
                self._listings[directory][normalize_unicode(path.stem).casefold()].append(path)
        stem = normalize_unicode(stem)
        candidates = self._listings[directory].get(stem.casefold(), [])
        if len(candidates) <= 1:
            return candidates
        return [path for path in candidates if normalize_unicode(path.stem) == stem]

    def find(self, directory: Path, stem: str) -> Path | None:
        """Returns the only file in `directory` with this stem, or None. Raises a `UserError` if there are several."""
        matches = self.find_all(directory, stem)
        if len(matches) > 1:
            raise UserError(f"{matches[0]} and {matches[1].name} differ only in their suffix. Remove one of them.")
        self._matched_paths.update(matches)
        return matches[0] if matches else None

    def list_unmatched(self) -> list[Path]:
        """Returns the files in the directories searched so far that `find` has never returned."""
        unmatched_paths: list[Path] = []
        for paths_by_stem in self._listings.values():
            for paths in paths_by_stem.values():
                unmatched_paths.extend(path for path in paths if path not in self._matched_paths)
        return unmatched_paths


def find_images(directory: Path) -> list[Path]:
    """Returns the images under `directory`, and logs a warning for files in unsupported formats.

    Raises:
        UserError: If two images differ only in their suffix. Label files and paired images are looked up by stem.
    """
    paths_by_stem: dict[str, Path] = {}
    unsupported_names = []
    for path in walk_files(directory, IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES):
        if path.name.lower().endswith(UNSUPPORTED_SUFFIXES):
            unsupported_names.append(path.name)
            continue
        stem = remove_image_suffix(str(path))
        if stem in paths_by_stem:
            raise UserError(f"{paths_by_stem[stem]} and {path.name} would share one label file. Remove one of them.")
        paths_by_stem[stem] = path
    if unsupported_names:
        logger.warning(
            "Skipped files of unsupported formats in %s: %s. Convert them to JPEG, PNG or TIFF.",
            directory,
            ", ".join(truncate_list(unsupported_names)),
        )
    return list(paths_by_stem.values())


def find_images_directory(directory: Path) -> Path | None:
    """Returns the innermost directory named `images` in this path. Labels and paired images are in its siblings."""
    return next((path for path in (directory, *directory.parents) if path.name.lower() == "images"), None)


def is_video(path: Path) -> bool:
    """Returns whether `path` has the suffix of a supported video format."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def remove_image_suffix(name: str) -> str:
    """Returns `name` without its suffix if that is an image suffix. Any other dot is part of the stem."""
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def compute_relative_names(paths: Iterable[Path]) -> list[str]:
    """Returns each path relative to the deepest directory that contains them all, with forward slashes."""
    absolute_paths = [os.path.abspath(path) for path in paths]  # noqa: PTH100, since resolving would follow symlinks
    if not absolute_paths:
        return []
    directories = {path.rpartition(os.sep)[0] + os.sep for path in absolute_paths}
    prefix = os.path.commonpath(list(directories)).rstrip(os.sep) + os.sep
    return [normalize_unicode(path[len(prefix) :].replace(os.sep, "/")) for path in absolute_paths]


def normalize_split_name(name: str) -> str:
    """Returns `train`, `val` or `test` for variants such as `Validation` and `val2017`, and other names unchanged."""
    if name == "default":  # CVAT's name for an export with no splits
        return "train"
    match = _SPLIT_NAME.fullmatch(name.lower())
    return match[1] if match else name


def group_by_split(named_paths: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """Returns the paths by normalized split name, given pairs of a split name and a path.

    Raises:
        UserError: If two different paths have the same normalized split name.
    """
    paths_by_split: dict[str, Path] = {}
    for name, path in named_paths:
        split_name = normalize_split_name(name)
        existing_path = paths_by_split.setdefault(split_name, path)
        if existing_path != path:
            raise UserError(f"{existing_path} and {path} are both the {split_name} split. Specify one of them.")
    return paths_by_split


def relocate_into_copy(paths: Sequence[str], file: Path) -> list[str]:
    """Returns `paths`, which were read from `file`, rebased onto `file`'s data set if they point into its original.

    Copying a data set does not update the absolute paths in its files, which would otherwise load the original's
    images. The data set counts as a copy if a counterpart of `file` exists in an ancestor of the first absolute path,
    and contains that same path.
    """
    absolute_path = next((path for path in paths if Path(path).is_absolute()), None)
    if absolute_path is None:
        return list(paths)
    file = file.absolute()
    copy_roots = file.parents[:2]  # an image list may be in a subdirectory of its data set
    original_roots = Path(absolute_path), *Path(absolute_path).parents
    for copy_root, original_root in itertools.product(copy_roots, original_roots):
        original_file = original_root / file.relative_to(copy_root)
        if not original_file.is_file() or original_file.samefile(file):
            continue
        if os.fsencode(absolute_path) in original_file.read_bytes():
            return [_rebase_path(path, old_root=original_root, new_root=copy_root) for path in paths]
    return list(paths)


def _rebase_path(path: str, old_root: Path, new_root: Path) -> str:
    if not Path(path).is_relative_to(old_root):
        return path
    return str(new_root / Path(path).relative_to(old_root))


def resolve_written_path(path_text: str, base_directories: Sequence[Path]) -> Path | None:
    """Returns the existing path that a path in a data set's file refers to, or None.

    The file may have been written on another machine, so leading components are dropped until the rest exists in one
    of the base directories. Two components always remain, or one if the path is absolute and ends in a split name.

    Args:
        path_text: The path as it appears in the file, with forward slashes or backslashes.
        base_directories: The directories to which it may be relative, in order of preference.
    """
    path = Path(path_text.strip().replace("\\", "/"))
    min_part_count = 1 if path.is_absolute() and normalize_split_name(path.name) in SPLITS else 2
    shortened_paths = [Path(*path.parts[start:]) for start in range(1, len(path.parts) - min_part_count + 1)]
    for candidate, base_directory in itertools.product([path, *shortened_paths], base_directories):
        if (base_directory / candidate).exists():
            return base_directory / candidate
    return None
