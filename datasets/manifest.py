"""data_manifest.json: the images and annotations that a run trained and validated on, identified by content."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec

from sgf_jax.console import truncate_list
from sgf_jax.datasets.digests import hash_annotations
from sgf_jax.datasets.split import Split
from sgf_jax.errors import UserError
from sgf_jax.prefetch import prefetch_map

MANIFEST_FILE = "data_manifest.json"


class ImageIdentity(NamedTuple):
    """A record's name and digests. It is stored as a JSON array, so the order of the fields is fixed."""

    name: str
    image_digest: str  # of the first modality's file
    annotation_digest: str  # of the annotations, and of any second modality's file


@dataclasses.dataclass(frozen=True)
class DataManifest:
    """The content of data_manifest.json. The field names are its keys.

    Attributes:
        train: The training images.
        val: The validation images.
        duplicates: The images that were left out of training, because identical files are in `val`.
        is_held_out: Whether `val` was held out from the data's train split.
        inherited_digests: The digests of the images that the `--init` run and its predecessors trained on.
    """

    train: list[ImageIdentity]
    val: list[ImageIdentity]
    duplicates: list[ImageIdentity]
    is_held_out: bool
    inherited_digests: list[str]

    @classmethod
    def parse(cls, content: bytes, location: str) -> Self:
        """Returns the decoded `content`, or raises a `UserError` that names the file's `location`."""
        try:
            return msgspec.json.decode(content, type=cls)
        except msgspec.DecodeError as error:
            raise UserError(f"{location} is damaged ({error}). Restore it from a backup.") from error

    def encode(self) -> str:
        """Returns the manifest as one line of JSON."""
        return msgspec.json.encode(self).decode() + "\n"

    def collect_trained_digests(self) -> set[str]:
        """Returns the digests of all images that the weights were trained on, in this run or an earlier one."""
        return {image.image_digest for image in self.train} | set(self.inherited_digests)

    def remove_names(self) -> Self:
        """Returns the manifest for an export, in which file names would be private information."""
        return dataclasses.replace(
            self,
            train=[image._replace(name="") for image in self.train],
            val=[image._replace(name="") for image in self.val],
            duplicates=[],
        )


def identify_images(split: Split | None) -> list[ImageIdentity]:
    """Returns the identity of each record in a prepared split, or an empty list for None."""
    if split is None:
        return []
    # The records of release 0.1.0 store no annotation digests.
    annotation_digests = split.summary.annotation_digests or prefetch_map(hash_annotations, split)
    return [
        ImageIdentity(entry.name, entry.digest, annotation_digest)
        for entry, annotation_digest in zip(split.summary.entries, annotation_digests, strict=True)
    ]


def describe_changes(stored: Sequence[ImageIdentity], current: Sequence[ImageIdentity], split_name: str) -> list[str]:
    """Returns a phrase for each type of difference between two versions of a split, with up to three image names."""
    stored_counts = collections.Counter(stored)
    current_counts = collections.Counter(current)
    unmatched_stored_images = {image.name: image for image in stored_counts - current_counts}
    names_by_change = collections.defaultdict[str, list[str]](list)
    for image in current_counts - stored_counts:
        stored_image = unmatched_stored_images.pop(image.name, None)
        if stored_image is None:
            names_by_change["added images"].append(image.name)
        elif stored_image.image_digest != image.image_digest:
            names_by_change["changed image files"].append(image.name)
        else:
            names_by_change["changed labels or paired images"].append(image.name)
    if unmatched_stored_images:
        names_by_change["removed images"] = list(unmatched_stored_images)
    return [
        f"{split_name} has {change} ({', '.join(truncate_list(names, max_count=3))})"
        for change, names in names_by_change.items()
    ]
