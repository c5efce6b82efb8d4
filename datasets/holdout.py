"""Chooses a validation set from a training split, for data that has no val split.

Neighboring video frames, slices of one photo and augmented copies are near-duplicates. A split by image would leak them
into validation and inflate the score, so this is a group-wise split, like scikit-learn's `GroupShuffleSplit`, with the
groups inferred from file names:

1. Each name is reduced to its source photo, by removing slice coordinates and Roboflow's hash.
2. Images are grouped by sequence, which is the directory or the first part of the name.
3. The groups are sorted in natural order. Adjacent groups are merged into blocks of at least a quarter of the target
   size, so that few held-out frames have a neighbor in the training set.
4. The blocks are visited in a seeded random order, and each is held out if that brings the size closer to the target.
   Blocks without objects, or with over 35% of the images, are never held out.
5. If that yields less than half of the target size, or leaves no object to train on, steps 3 and 4 are repeated with
   finer groups: name prefixes of one part, two parts and so on, down to single photos.

For example, with 400 frames DJI_0000 to DJI_0399 and a fraction of 0.1, the only sequence, DJI, is too large.
Grouping by two parts gives 40 blocks of 10 consecutive frames, and 4 of them are held out.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sgf_jax.datasets.split import RecordSummary
from sgf_jax.media.files import remove_image_suffix

_MIN_IMAGE_COUNT = 10  # a smaller split is used for training only
_TARGET_BLOCK_COUNT = 4  # in the validation set
_MAX_BLOCK_FRACTION = 0.35  # of all images
_SEQUENCE_GROUPING = "entire sequences"
_BLOCK_GROUPING = "blocks of neighboring frames"

# The suffixes that slicing tools append to a photo's name.
_SLICE_SUFFIX = re.compile(
    r"""(
        __[\d.]+__\d+___\d+                             # DOTA_devkit and MMRotate: P0001__1__512___0
      | [_-](tile|slice|patch|crop|chip)([_-]?\d+)+     # a word with indices: field_tile_3_4
      | [_-](x|y|r|row)\d+[_-]?(x|y|c|col)\d+           # a row and a column: IMG-x512-y0
    )$""",
    re.IGNORECASE | re.VERBOSE,
)
_SAHI_SLICE_NAME = re.compile(r"(.+)_(\d+)_(\d+)_(\d+)_(\d+)")  # the photo, then left, top, right and bottom
_MIN_SLICE_SIDE_LENGTH = 32  # four numbers that span fewer pixels are not taken for a slice's bounds
_ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|tiff?|webp))?\.rf\..*", re.IGNORECASE)


class Holdout(NamedTuple):
    """The images that are held out for validation."""

    indices: list[int]  # ascending
    grouping: str  # a description of the groups, for messages


def choose_holdout(
    entries: Sequence[RecordSummary], fraction: float, seed: int, excluded_digests: Collection[str] = ()
) -> Holdout | None:
    """Returns the images to validate on, or None if no grouping gives a usable validation set.

    Args:
        entries: The training split's records. Their order does not affect which names are held out.
        fraction: The target size of the validation set, as a fraction of `entries`.
        seed: The seed of the blocks' order.
        excluded_digests: The digests of images that a model has trained on. Their groups are not held out.
    """
    for grouping, group_keys in _iterate_groupings([entry.name for entry in entries]):
        excluded_keys = {
            key for key, entry in zip(group_keys, entries, strict=True) if entry.digest in excluded_digests
        }
        candidate_indices = [index for index, key in enumerate(group_keys) if key not in excluded_keys]
        candidate_indices.sort(key=lambda index: (_get_natural_sort_key(group_keys[index]), group_keys[index]))
        indices = _sample_blocks(entries, candidate_indices, group_keys, fraction, seed)
        if indices:
            return Holdout(indices, grouping)
    return None


def choose_format_1_holdout(entries: Sequence[RecordSummary], fraction: float, seed: int) -> Holdout | None:
    """Returns the images that release 0.1.0 held out.

    Its runs, of format 1, store only a digest of the training images' names, so their split must be recomputed.
    """
    sorted_indices = sorted(range(len(entries)), key=lambda index: _get_natural_sort_key(entries[index].name))
    names = [entry.name.partition(".rf.")[0] for entry in entries]
    groupings = {_SEQUENCE_GROUPING: [_get_sequence_name(name) for name in names], _BLOCK_GROUPING: names}
    for grouping, group_keys in groupings.items():
        indices = _sample_blocks(entries, sorted_indices, group_keys, fraction, seed)
        if indices:
            return Holdout(indices, grouping)
    return None


def _iterate_groupings(names: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields the description of each grouping and its group key for each name, from coarse to fine."""
    photo_names = [_get_source_photo_name(name) for name in names]
    yield _SEQUENCE_GROUPING, [_get_sequence_name(photo_name) for photo_name in photo_names]
    name_parts = [re.split("[_-]", photo_name) for photo_name in photo_names]
    max_part_count = max(map(len, name_parts), default=0)
    for part_count in range(1, max_part_count + 1):
        yield _BLOCK_GROUPING, ["_".join(parts[:part_count]) for parts in name_parts]


def _sample_blocks(
    entries: Sequence[RecordSummary],
    sorted_indices: Sequence[int],
    group_keys: Sequence[str],
    fraction: float,
    seed: int,
) -> list[int]:
    """Returns the held-out indices, or an empty list if this grouping gives no usable validation set."""
    if not fraction or len(entries) < _MIN_IMAGE_COUNT:
        return []
    target_size = fraction * len(entries)
    blocks = _merge_groups(sorted_indices, group_keys, min_block_size=target_size / _TARGET_BLOCK_COUNT)
    held_out: set[int] = set()
    for block_index in np.random.default_rng(seed).permutation(len(blocks)):
        block = blocks[block_index]
        is_too_large = len(block) > _MAX_BLOCK_FRACTION * len(entries)
        if is_too_large or not any(entries[index].object_count for index in block):
            continue
        is_closer_to_target = abs(len(held_out) + len(block) - target_size) < abs(len(held_out) - target_size)
        if not held_out or is_closer_to_target:
            held_out.update(block)
    has_training_objects = any(entry.object_count for index, entry in enumerate(entries) if index not in held_out)
    if len(held_out) < target_size / 2 or not has_training_objects:
        return []
    return sorted(held_out)


def _merge_groups(sorted_indices: Sequence[int], group_keys: Sequence[str], min_block_size: float) -> list[list[int]]:
    """Returns blocks of adjacent groups. Every block but the last has at least `min_block_size` indices."""
    blocks: list[list[int]] = []
    for _, group in itertools.groupby(sorted_indices, key=group_keys.__getitem__):
        if blocks and len(blocks[-1]) < min_block_size:
            blocks[-1].extend(group)
        else:
            blocks.append(list(group))
    return blocks


def _get_sequence_name(name: str) -> str:
    """Returns M0101 for M0101/img000001.jpg, 0000001 for 0000001_02999_d_0000005.jpg, or else an empty string."""
    directory = name.rpartition("/")[0]
    if directory:
        return directory
    match = re.match(r"([^_-]+)[_-].*\d", name)
    return match[1] if match else ""


def _get_source_photo_name(name: str) -> str:
    """Returns the name without its file suffix, its slice coordinates, and the hash of a Roboflow copy."""
    stem = _ROBOFLOW_SUFFIX.sub("", remove_image_suffix(name))
    if match := _SAHI_SLICE_NAME.fullmatch(stem):
        photo_name, *bounds = match.groups()
        left, top, right, bottom = map(int, bounds)
        if min(right - left, bottom - top) >= _MIN_SLICE_SIDE_LENGTH:
            return photo_name
    return _SLICE_SUFFIX.sub("", stem)


def _get_natural_sort_key(name: str) -> list[str | int]:
    """Returns a key that sorts frame2 before frame10."""
    parts = re.split(r"(\d+)", name)  # the digit runs are at the odd indices
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
