"""Compares a data set with existing prepared records by content.

A different fingerprint does not prove that the data differs. Fingerprints include file timestamps, and release 0.1.0
computed them in another way.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from sgf_jax.datasets.digests import hash_image
from sgf_jax.datasets.records_metadata import RecordsMetadata
from sgf_jax.datasets.split import Split, SplitSummary, check_images
from sgf_jax.prefetch import prefetch_map
from sgf_jax.structures import Record

_ANNOTATION_TOLERANCE = 1e-9  # hosts may differ in the last bit of a rotated box's corner


def has_same_summaries(splits: Sequence[Split], metadata: RecordsMetadata) -> bool:
    """Returns whether stored records have the names, classes, settings and sizes of `splits`. No image is read."""
    if {split.name for split in splits} != set(metadata.splits):
        return False
    return all(_is_same_summary(split.summary, metadata.splits[split.name].summary) for split in splits)


def has_same_records(splits: Sequence[Split], stored_splits: Mapping[str, Split]) -> bool:
    """Returns whether preparing `splits` would give the records in `stored_splits`. Every image is read."""
    return all(_is_same_split(split, stored_splits[split.name]) for split in splits)


def _is_same_summary(source: SplitSummary, stored: SplitSummary) -> bool:
    return (
        source.info == stored.info
        and source.skipped == stored.skipped
        and source.alignment == stored.alignment
        and source.categories == stored.categories
        # Release 0.1.0 stored no settings.
        and stored.settings in (None, source.settings)
        # Preparation moves the records with unreadable images from `entries` to `unreadable`.
        and len(source.entries) + len(source.unreadable) == len(stored.entries) + len(stored.unreadable)
    )


def _is_same_split(source: Split, stored: Split) -> bool:
    readable = check_images(source, title="Comparing")
    if readable.summary.entries != stored.summary.entries:
        return False
    return all(prefetch_map(lambda index: _is_same_record(readable[index], stored[index]), range(len(stored))))


def _is_same_record(source: Record, stored: Record) -> bool:
    if source.id != stored.id:
        return False
    for source_array, stored_array in zip(source.annotations, stored.annotations, strict=True):
        if not np.allclose(source_array, stored_array, rtol=0, atol=_ANNOTATION_TOLERANCE):
            return False
    return all(hash_image(file) == hash_image(stored.images[modality]) for modality, file in source.images.items())
