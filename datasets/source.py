"""The types that a reader returns, and the functions that several readers share."""

import collections
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from sgf_jax.media.files import list_subdirectories
from sgf_jax.structures import Annotations, Modality, Record

# The number of skipped items by description. The descriptions are keys in prepared records and in `inspect --json`.
SkipCounter = collections.Counter[str]
SplitReader = Callable[[SkipCounter], Iterable[Record]]


class DatasetInfo(
    msgspec.Struct,
    frozen=True,
    rename={"class_names": "classes", "allows_unreadable_images": "has_gaps"},  # the keys in prepared records
):
    """The properties that all splits of a data set share.

    Attributes:
        format: The name of the annotation format, such as `coco`. It selects the default evaluation protocol.
        class_names: The names, indexed by class ID.
        modalities: The keys of each record's `images`.
        rotated: Whether the format always has rotated boxes. A split of another format is rotated if any box is.
        allows_unreadable_images: Whether missing and corrupt images are listed and skipped instead of being an error.
            It is for data sets whose public copies are known to have such images.
    """

    format: str
    class_names: tuple[str, ...]
    modalities: tuple[Modality, ...] = ("rgb",)
    rotated: bool = False
    allows_unreadable_images: bool = False


@dataclass(frozen=True)
class DatasetSource:
    """A data set that a reader has detected. Each split is read on demand.

    Attributes:
        info: The properties that all splits share.
        splits: For each split name, a function that yields the records and counts the items that it skips.
        notes: Warnings for the user, such as that a listed split is missing.
        categories: For each split name, the class names by category ID, if the format's result files use such IDs.
    """

    info: DatasetInfo
    splits: Mapping[str, SplitReader]
    notes: tuple[str, ...] = ()
    categories: Mapping[str, dict[int, str]] = field(default_factory=dict)


def create_unlabeled_record(image_path: Path, label_path: Path) -> Record:
    """Returns a record that reports `label_path` as missing, for formats that require a label file per image."""
    error_message = f"{label_path} is missing. An image without objects also needs a label file."
    return Record(image_path.name, {"rgb": image_path}, Annotations.from_arrays(), error_message=error_message)


def list_archive_directories(root: Path) -> list[Path]:
    """Returns the directories that may hold the content of an archive that was extracted in `root`.

    These are NAME and NAME/NAME for each subdirectory, because extraction tools may add a directory with the archive's
    name. The nested directories may not exist.
    """
    directories = []
    for subdirectory in list_subdirectories(root):
        directories += [subdirectory, subdirectory / subdirectory.name]
    return directories
