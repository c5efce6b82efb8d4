"""A split as an indexed sequence of records, with a summary.

A split is built in two stages. `read_split` reads and checks the annotations, which suffices for scoring.
`check_images` then decodes every image.
"""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from sgf_jax.console import track_progress, truncate_list
from sgf_jax.datasets import checks
from sgf_jax.datasets.digests import hash_annotations, hash_image
from sgf_jax.datasets.pairing import drop_unlabeled_pairs, pair_records
from sgf_jax.datasets.source import DatasetInfo, DatasetSource, SkipCounter
from sgf_jax.errors import UserError
from sgf_jax.media.alignment import Alignment, align_images
from sgf_jax.media.files import normalize_unicode
from sgf_jax.media.images import ImageArray, read_displayed_size, read_image
from sgf_jax.prefetch import prefetch_map
from sgf_jax.schema.sections import DataConfig
from sgf_jax.structures import Modality, Record


class RecordSummary(NamedTuple):
    """A record's name and counts. It is stored as a JSON array, so the order of the fields is fixed."""

    name: str
    object_count: int
    region_count: int  # of ignored regions
    digest: str = ""  # of the first modality's image file; empty until `check_images` has run


class AppliedSettings(NamedTuple):
    """The `data` config fields as they were applied to a split. It is stored as a JSON array."""

    labels: Modality
    pairing: str = ""
    infrared_folder: str = ""


class SplitSummary(msgspec.Struct, frozen=True, dict=True, rename={"info": "about"}):
    """A split's metadata. It is stored beside prepared records, so that a run is planned without reading them.

    Attributes:
        info: The data set's format, classes and modalities.
        entries: A summary of each record.
        skipped: The number of items that the reader skipped, by description.
        unreadable: An error message for each record that was left out.
        alignment: The homography between the two modalities, if their images are not aligned.
        categories: The class names by category ID, if the format's result files use such IDs.
        settings: The applied `data` fields. It is None in the records of release 0.1.0.
        annotation_digests: The result of `hash_annotations` for each entry. It is empty until `check_images` has run,
            and in the records of release 0.1.0.
    """

    info: DatasetInfo
    entries: list[RecordSummary]
    skipped: dict[str, int] = msgspec.field(default_factory=dict)
    unreadable: list[str] = msgspec.field(default_factory=list)
    alignment: Alignment | None = None
    categories: dict[int, str] = msgspec.field(default_factory=dict)
    settings: AppliedSettings | None = None
    annotation_digests: list[str] = msgspec.field(default_factory=list)

    @functools.cached_property
    def object_count(self) -> int:
        """The number of objects in all records."""
        return sum(entry.object_count for entry in self.entries)

    @property
    def ignored_region_count(self) -> int:
        """The number of ignored regions in all records."""
        return sum(entry.region_count for entry in self.entries)

    @property
    def names_digest(self) -> str:
        """A digest of the records' names. Runs store it, so its definition must not change."""
        return hashlib.sha256("".join(entry.name for entry in self.entries).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Split:
    """A sequence of records, which `load_record` loads by index."""

    name: str
    summary: SplitSummary
    load_record: Callable[[int], Record]

    @property
    def class_names(self) -> tuple[str, ...]:
        """The class names, indexed by class ID."""
        return self.summary.info.class_names

    @property
    def modalities(self) -> tuple[Modality, ...]:
        """The modalities of each record's images."""
        return self.summary.info.modalities

    def __len__(self) -> int:
        return len(self.summary.entries)

    def __getitem__(self, index: int) -> Record:
        return self.load_record(index)

    def __iter__(self) -> Iterator[Record]:
        return map(self.load_record, range(len(self)))

    def __str__(self) -> str:
        text = f"{self.name}: {len(self)} images, {self.summary.object_count} objects"
        for description, count in self.summary.skipped.items():
            text += f"; {description} skipped: {count}"
        for message in truncate_list(self.summary.unreadable, max_count=50):
            text += f"\n  Left out: {message}"
        return text

    def select(self, indices: Sequence[int]) -> "Split":
        """Returns a view of the records at `indices`."""
        digests = self.summary.annotation_digests
        summary = msgspec.structs.replace(
            self.summary,
            entries=[self.summary.entries[index] for index in indices],
            annotation_digests=[digests[index] for index in indices] if digests else [],
        )
        return Split(self.name, summary, load_record=lambda index: self.load_record(indices[index]))

    def decode_images(self, record: Record, modalities: Sequence[Modality]) -> dict[Modality, ImageArray]:
        """Returns a record's decoded images, warped into the coordinates of its annotations."""
        images = {modality: read_image(record.images[modality], modality) for modality in modalities}
        return align_images(images, self.summary.alignment, record.name)


class _CheckedRecord(NamedTuple):
    record: Record  # with its images as bytes, and its size
    image_digest: str
    annotation_digest: str


def read_split(source: DatasetSource, name: str, config: DataConfig, alignment: Alignment | None = None) -> Split:
    """Returns a split with checked annotations. Its image files need not exist.

    Args:
        source: The detected data set.
        name: A key of `source.splits`.
        config: The settings for pairing and alignment.
        alignment: A trained run's alignment, which is used instead of the file `config.alignment`.
    """
    info = source.info
    skipped = SkipCounter()
    records = [_normalize_name(record) for record in source.splits[name](skipped)]
    if not records:
        raise UserError(f"The {name} split has no images. Check that the download was extracted completely.")

    needs_pairing = info.modalities == ("rgb",) and bool(config.pairing or config.infrared_folder)
    if needs_pairing:
        records, labeled_modality = pair_records(records, config, skipped)
        info = msgspec.structs.replace(info, modalities=("rgb", "infrared"))
        settings = AppliedSettings(labeled_modality, config.pairing, config.infrared_folder)
    else:
        records = drop_unlabeled_pairs(records, skipped)
        uses_infrared_labels = "infrared" in info.modalities and config.labels != "rgb"
        settings = AppliedSettings(labels="infrared" if uses_infrared_labels else "rgb")

    unreadable = [record.error_message for record in records if record.error_message]
    records = [record for record in records if not record.error_message]
    if not records or (unreadable and not info.allows_unreadable_images):
        raise UserError(unreadable[0])

    checks.check_class_ids(records, num_classes=len(info.class_names))
    records, has_rotated_boxes = checks.drop_degenerate_boxes(records, skipped)
    for record in records:
        checks.check_annotation_counts(record)
    info = msgspec.structs.replace(
        info,
        format="yolo-obb" if info.format == "yolo" and has_rotated_boxes else info.format,
        class_names=tuple(info.class_names),  # a custom reader may give a list
        rotated=info.rotated or has_rotated_boxes,
    )
    summary = SplitSummary(
        info=info,
        entries=[_summarize_record(record) for record in records],
        skipped={description: count for description, count in skipped.items() if count > 0},
        unreadable=unreadable,
        alignment=_resolve_alignment(alignment, config, settings.labels, records[0]) if needs_pairing else None,
        categories=source.categories.get(name, {}),
        settings=settings,
    )
    return Split(name, summary, load_record=records.__getitem__)


def check_images(split: Split, title: str, on_valid_record: Callable[[Record], None] = lambda _: None) -> Split:
    """Decodes every image in parallel, and returns the split's readable records, with digests in the summary.

    Args:
        split: The split to check. An unreadable image is a `UserError`, unless the format allows such images.
        title: The verb for the progress bar, such as `Checking`.
        on_valid_record: Called in order with each readable record, with its size and with its images as bytes.
    """
    results = prefetch_map(functools.partial(_check_record, split), range(len(split)))
    readable_indices = []
    entries = []
    annotation_digests = []
    unreadable = list(split.summary.unreadable)
    for index, result in enumerate(track_progress(results, title=f"{title} {split.name}", total=len(split))):
        if isinstance(result, UserError):
            unreadable.append(str(result))
            continue
        on_valid_record(result.record)
        readable_indices.append(index)
        entries.append(split.summary.entries[index]._replace(digest=result.image_digest))
        annotation_digests.append(result.annotation_digest)
    if not entries:
        raise UserError(f"No image in the {split.name} split is readable. The first error: {unreadable[0]}")
    summary = msgspec.structs.replace(
        split.summary, entries=entries, unreadable=unreadable, annotation_digests=annotation_digests
    )
    return dataclasses.replace(split.select(readable_indices), summary=summary)


def find_cross_split_duplicates(splits: Sequence[Split]) -> list[str]:
    """Returns a sentence for each image whose bytes are in more than one of the checked `splits`."""
    names_by_digest = collections.defaultdict[str, dict[str, str]](dict)
    for split in splits:
        for entry in split.summary.entries:
            names_by_digest[entry.digest].setdefault(split.name, entry.name)
    messages = []
    for digest, names_by_split in names_by_digest.items():
        if digest and len(names_by_split) > 1:
            locations = [f"{image_name} in {split_name}" for split_name, image_name in names_by_split.items()]
            messages.append(f"{' and '.join(locations)} are identical files.")
    return messages


def _normalize_name(record: Record) -> Record:
    if record.name.isascii():
        return record
    return dataclasses.replace(record, name=normalize_unicode(record.name))


def _summarize_record(record: Record) -> RecordSummary:
    annotations = record.annotations
    return RecordSummary(
        record.name, object_count=len(annotations.class_ids), region_count=len(annotations.ignored_regions)
    )


def _resolve_alignment(
    alignment: Alignment | None, config: DataConfig, reference_modality: Modality, first_record: Record
) -> Alignment | None:
    """Returns `alignment`, or else the one in `config`. A new one is bound to the image sizes of `first_record`."""
    if alignment is None:
        if not config.alignment:
            return None
        alignment = Alignment.read(Path(config.alignment).expanduser(), reference_modality)
    alignment = msgspec.structs.replace(alignment, reference_modality=reference_modality)
    if alignment.sizes:
        return alignment
    try:
        sizes = {modality: read_displayed_size(file) for modality, file in first_record.images.items()}
    except UserError:
        return alignment  # `check_images` reports the unreadable image
    return alignment.bind_to_sizes(sizes)


def _check_record(split: Split, index: int) -> _CheckedRecord | UserError:
    """Returns the checked record, or the error if an image is unreadable and the format allows that."""
    record = split[index]
    try:
        contents = {modality: checks.read_image_bytes(file) for modality, file in record.images.items()}
        sizes = checks.verify_images(record, contents)
    except UserError as error:
        if split.summary.info.allows_unreadable_images:
            return error
        raise
    size = checks.resolve_image_size(record, sizes, split.summary.alignment)
    record = dataclasses.replace(record, images=contents, size=size)
    first_image = next(iter(contents.values()))
    return _CheckedRecord(record, image_digest=hash_image(first_image), annotation_digest=hash_annotations(record))
