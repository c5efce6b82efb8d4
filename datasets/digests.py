"""Digests that identify images, annotations and splits.

Digests are stored in runs, in prepared records and in the cache. So they are computed from bytes and from JSON with the
stored keys, and never from a `repr` or a Python name.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from sgf_jax.console import track_progress
from sgf_jax.prefetch import prefetch_map
from sgf_jax.structures import Record

if TYPE_CHECKING:
    from sgf_jax.datasets.split import Split

MAX_IMAGE_GIGABYTES = 1.9  # a serialized record is limited to 2 GB
DIGEST_LENGTH = 16  # in hexadecimal digits

# Annotations are quantized to 1/1024 pixel, because hosts may differ in the last bit of a rotated box's corner.
_QUANTIZATION_STEPS_PER_PIXEL = 1024


def hash_values(*values: object) -> str:
    """Returns a digest of the JSON form of `values`, which may contain msgspec structs."""
    # Unlike msgspec's encoder, the standard one accepts the surrogates in a path that is not UTF-8.
    encoded = json.dumps(msgspec.to_builtins(values), sort_keys=True).encode()
    return hashlib.sha256(encoded).hexdigest()[:DIGEST_LENGTH]


def hash_image(file: Path | bytes) -> str:
    """Returns a digest of the file's bytes, or an empty string if the file is unreadable or too large to store."""
    if isinstance(file, bytes):
        return hashlib.sha1(file, usedforsecurity=False).hexdigest()[:DIGEST_LENGTH]
    try:
        if not file.is_file() or file.stat().st_size > MAX_IMAGE_GIGABYTES * 1e9:
            return ""
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, lambda: hashlib.sha1(usedforsecurity=False))
    except OSError:
        return ""
    return digest.hexdigest()[:DIGEST_LENGTH]


def hash_annotations(record: Record) -> str:
    """Returns a digest of what a record adds to its first image: the annotations, and any second modality's image."""
    digest = hashlib.sha256()
    for array in record.annotations:
        quantized = np.rint(np.asarray(array, float) * _QUANTIZATION_STEPS_PER_PIXEL).astype("<i8")
        digest.update(quantized.tobytes() + b";")
    for file in list(record.images.values())[1:]:
        digest.update(hash_image(file).encode())
    return digest.hexdigest()[:DIGEST_LENGTH]


def hash_split_content(split: "Split") -> str:
    """Returns a digest of the annotations and of every image's bytes. It is independent of paths and timestamps."""

    def hash_record_content(index: int) -> str:
        record = split[index]
        return _hash_record(record, image_keys=[hash_image(file) for file in record.images.values()])

    record_digests = prefetch_map(hash_record_content, range(len(split)))
    record_digests = track_progress(record_digests, title=f"Reading {split.name}", total=len(split))
    return hash_values(split.name, split.summary, list(record_digests))


def hash_split_stats(splits: Sequence["Split"]) -> str:
    """Returns a digest of the annotations and of each image file's size and timestamps. No image file is read."""
    split_digests = []
    for split in splits:
        record_digests = []
        for record in split:
            image_keys = [_get_change_key(file) for file in record.images.values()]
            record_digests.append(_hash_record(record, image_keys))
        split_digests.append(hash_values(split.name, split.summary, record_digests))
    return hash_values(split_digests)


def _hash_record(record: Record, image_keys: Sequence[str]) -> str:
    """Returns a digest of a record's size, ID and exact annotations, and of a key that identifies each image."""
    width, height = record.size
    digest = hashlib.sha256(json.dumps([int(width), int(height), record.id, image_keys]).encode())
    for array in record.annotations:
        digest.update(array.tobytes() + b";")
    return digest.hexdigest()[:DIGEST_LENGTH]


def _get_change_key(file: Path | bytes) -> str:
    """Returns a string that changes with the image: a file's size and timestamps, or a digest of in-memory bytes."""
    if isinstance(file, bytes):
        return hash_image(file)
    try:
        status = file.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
