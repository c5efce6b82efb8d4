"""Resolves the image names and class names in detection files to a split's indices."""

import collections
import filecmp
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from sgf_jax.boxes.tables import UNKNOWN_CLASS
from sgf_jax.datasets.readers.dronevehicle import normalize_class_name
from sgf_jax.datasets.split import Split
from sgf_jax.errors import UserError
from sgf_jax.media.files import normalize_unicode, remove_image_suffix
from sgf_jax.media.images import read_displayed_size
from sgf_jax.structures import UNKNOWN_SIZE, Annotations, ImageSize

_DirectoryParts = tuple[str, ...]  # the case-folded components of a relative directory


class ClassIndex:
    """Maps class names to class IDs. Without an exact match, names are normalized: `Freight_car` is `freight car`.

    Attributes:
        unknown_names: The names that were looked up and not found.
    """

    def __init__(self, class_names: Sequence[str]) -> None:
        self._ids_by_name = {name: class_id for class_id, name in enumerate(class_names)}
        self._ids_by_normalized_name = {
            normalize_class_name(name): class_id for name, class_id in self._ids_by_name.items()
        }
        self.unknown_names: set[str] = set()

    def get_class_id(self, name: str) -> int:
        """Returns the ID of the class `name`, or `UNKNOWN_CLASS`."""
        if name not in self._ids_by_name:
            normalized_name = normalize_class_name(normalize_unicode(name))
            class_id = self._ids_by_normalized_name.get(normalized_name, UNKNOWN_CLASS)
            self._ids_by_name[name] = class_id
            if class_id == UNKNOWN_CLASS:
                self.unknown_names.add(name)
        return self._ids_by_name[name]


class DatasetIndex:
    """Holds a split's annotations in memory, and looks up its images by name or ID.

    Attributes:
        split: The indexed split.
        info: The data set's format and classes.
        class_index: The lookup of class names.
        annotations: Each image's annotations.
        files: Each image's paths, one per modality. The lists are empty for prepared records.
        ids: The image indices by COCO image ID. It is empty for other formats.
    """

    def __init__(self, split: Split) -> None:
        self.split = split
        self.info = split.summary.info
        self.class_index = ClassIndex(split.class_names)
        self.annotations: list[Annotations] = []
        self.files: list[list[Path]] = []
        self.ids: dict[str, int] = {}
        self._sizes: list[ImageSize] = []
        self._indices_by_stem = collections.defaultdict[str, dict[_DirectoryParts, list[int]]](dict)
        self._resolved_indices: dict[str, int] = {}
        for index, record in enumerate(split):
            self.annotations.append(record.annotations)
            self.files.append([file for file in record.images.values() if isinstance(file, Path)])
            self._sizes.append(record.size)
            if record.id:
                self.ids[record.id] = index
            *directories, stem = split_image_name(record.name)
            self._indices_by_stem[stem].setdefault(tuple(directories), []).append(index)
            if directories:
                # Format converters flatten M0101/img000001 to M0101_img000001.
                flattened_stem = "_".join([*directories, stem])
                self._indices_by_stem[flattened_stem].setdefault((), []).append(index)

    @property
    def known_sizes(self) -> Sequence[ImageSize]:
        """Each image's size, or `UNKNOWN_SIZE` if the annotations do not state it and it has not been read."""
        return self._sizes

    def get_image_index(self, name: str, location: object) -> int:
        """Returns the index of the one image that `name` matches, or raises a `UserError` that cites `location`."""
        if name not in self._resolved_indices:
            indices = self.find_image_indices(name)
            if not indices:
                raise UserError(
                    f"{location}: the {self.split.name} split has no image {name!r}. Check --data and --split."
                )
            if len(indices) > 1:
                examples = " or ".join(self.split.summary.entries[index].name for index in indices[:2])
                raise UserError(f"{location}: {name!r} may be {examples}. Include the image's directory and suffix.")
            self._resolved_indices[name] = indices[0]
        return self._resolved_indices[name]

    def find_image_indices(self, name: str) -> list[int]:
        """Returns the indices of the images that match `name` best.

        The stem must match, ignoring case. `name` may have more directories than the image's name in the split, fewer,
        or none. Among equal matches, those with the exact file name are preferred.
        """
        *directories, stem = split_image_name(name)
        indices_by_directory = self._indices_by_stem.get(stem, {})
        matches = []
        for directory in _match_directories(tuple(directories), indices_by_directory):
            for index in indices_by_directory[directory]:
                if not _is_different_file(Path(name), self.files[index]):
                    matches.append(index)
        file_name = normalize_unicode(name).rpartition("/")[2]
        entries = self.split.summary.entries
        exact_matches = [index for index in matches if normalize_unicode(entries[index].name).endswith(file_name)]
        return exact_matches or matches

    def get_image_size(self, index: int) -> ImageSize:
        """Returns an image's size. If the annotations do not state it, it is read from the file's header."""
        if self._sizes[index] == UNKNOWN_SIZE:
            alignment = self.split.summary.alignment
            modality = alignment.reference_modality if alignment else "rgb"
            self._sizes[index] = read_displayed_size(self.split[index].images[modality])
        return self._sizes[index]


def split_image_name(name: str) -> list[str]:
    """Returns the case-folded directories and stem of an image name, which may have either path separator."""
    return re.split(r"[/\\]", normalize_unicode(remove_image_suffix(name)).casefold())


def _match_directories(query: _DirectoryParts, candidates: Collection[_DirectoryParts]) -> list[_DirectoryParts]:
    """Returns the `candidates` that match the directory `query` best.

    Of the candidates whose components all occur in `query`, one is returned: a suffix of `query` if possible, and the
    longest. If there is no such candidate, all that end with `query` are returned.
    """
    contained = [candidate for candidate in candidates if set(candidate) <= set(query)]
    if contained:
        return [max(contained, key=lambda candidate: (query[-len(candidate) :] == candidate, len(candidate)))]
    return [candidate for candidate in candidates if not query or candidate[-len(query) :] == query]


def _is_different_file(query: Path, image_paths: Sequence[Path]) -> bool:
    """Returns whether `query` is an existing file near `image_paths` that has other content.

    File names repeat between flights and splits, so train/0001.jpg must not match val/0001.jpg. The trailing components
    of `query` are resolved against the corresponding ancestors of the image.
    """
    part_count = len(query.parts)
    if not image_paths or part_count < 2 or any(path.parts[-part_count:] == query.parts for path in image_paths):
        return False
    file_name = query.name if query.suffix else image_paths[0].name
    ancestors = image_paths[0].absolute().parents[1:]
    for depth, ancestor in zip(range(1, part_count), ancestors, strict=False):
        candidate = ancestor.joinpath(*query.parts[-depth - 1 : -1], file_name)
        if not candidate.is_file() or candidate in image_paths:
            continue
        is_copy = any(path.is_file() and filecmp.cmp(candidate, path) for path in image_paths)
        if not is_copy:
            return True
    return False
