"""The checks of annotations and images that apply to the records of every format."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from sgf_jax.boxes.corners import compute_signed_areas, is_rotated
from sgf_jax.datasets.digests import MAX_IMAGE_GIGABYTES
from sgf_jax.datasets.source import SkipCounter
from sgf_jax.errors import UserError
from sgf_jax.media.alignment import Alignment, check_sizes
from sgf_jax.media.images import read_displayed_size, verify_image
from sgf_jax.media.text_tables import MAX_OBJECTS, create_object_limit_error
from sgf_jax.structures import UNKNOWN_SIZE, ImageSize, Modality, Record

MAX_IGNORED_REGIONS = 2000  # per image

_MIN_BOX_AREA = 1e-9  # in square pixels; a smaller area is rounding error


def check_annotation_counts(record: Record) -> None:
    """Raises a `UserError` if the record has more objects or ignored regions than one image may have."""
    if len(record.annotations.class_ids) > MAX_OBJECTS:
        raise create_object_limit_error(record.name)
    region_count = len(record.annotations.ignored_regions)
    if region_count > MAX_IGNORED_REGIONS:
        raise UserError(
            f"{record.name} has {region_count:,} ignored regions, but the limit is {MAX_IGNORED_REGIONS:,} per image."
        )


def check_class_ids(records: Sequence[Record], num_classes: int) -> None:
    """Raises a `UserError` unless every record has one class ID per box, from 0 to `num_classes` - 1."""
    for record in records:
        box_count = len(record.annotations.corners)
        class_id_count = len(record.annotations.class_ids)
        if box_count != class_id_count:
            raise UserError(f"The reader gave {record.name} {box_count} boxes, but {class_id_count} class IDs.")
    class_ids = np.concatenate([record.annotations.class_ids for record in records])
    invalid_ids = class_ids[(class_ids < 0) | (class_ids >= num_classes)]
    if len(invalid_ids):
        invalid_record = next(record for record in records if invalid_ids[0] in record.annotations.class_ids)
        raise UserError(
            f"The reader gave {invalid_record.name} the class ID {invalid_ids[0]}, but class_names has IDs from 0 to "
            f"{num_classes - 1}."
        )


def drop_degenerate_boxes(records: Sequence[Record], skipped: SkipCounter) -> tuple[list[Record], bool]:
    """Returns the records without their zero-area boxes, and whether any remaining box is rotated."""
    # One pass over the whole split is much faster than one per record.
    corners = np.concatenate([record.annotations.corners for record in records])
    has_area = np.abs(compute_signed_areas(corners)) > _MIN_BOX_AREA
    skipped["boxes with no area"] += int((~has_area).sum())
    end_offsets = np.cumsum([len(record.annotations.class_ids) for record in records])
    affected_indices = np.unique(np.searchsorted(end_offsets, np.flatnonzero(~has_area), side="right"))
    filtered_records = list(records)
    for index in affected_indices:
        annotations = records[index].annotations
        end = end_offsets[index]
        keep_mask = has_area[end - len(annotations.class_ids) : end]
        filtered_records[index] = dataclasses.replace(records[index], annotations=annotations.select(keep_mask))
    has_rotated_boxes = bool((is_rotated(corners) & has_area).any())
    return filtered_records, has_rotated_boxes


def read_image_bytes(file: Path | bytes) -> bytes:
    """Returns the content of an image file, or raises a `UserError` if it is not an image or is too large."""
    if isinstance(file, bytes):
        return file
    read_displayed_size(file)  # rejects too many pixels, or an unknown format, from the header alone
    if file.stat().st_size > MAX_IMAGE_GIGABYTES * 1e9:
        raise UserError(f"{file} is larger than the limit of {MAX_IMAGE_GIGABYTES} GB. Cut it into tiles.")
    return file.read_bytes()


def verify_images(record: Record, contents: Mapping[Modality, bytes]) -> dict[Modality, ImageSize]:
    """Decodes the `contents` of a record's image files and returns their sizes, or raises a `UserError`."""
    return {
        modality: verify_image(content, _describe_image(record, modality), modality)
        for modality, content in contents.items()
    }


def resolve_image_size(record: Record, sizes: Mapping[Modality, ImageSize], alignment: Alignment | None) -> ImageSize:
    """Returns the size of the image that the annotations refer to.

    Raises:
        UserError: If the decoded `sizes` contradict each other, `alignment`, or the size that the annotations state.
    """
    first_modality = next(iter(record.images))
    image_name = _describe_image(record, first_modality)
    check_sizes(sizes, alignment, image_name)
    size = sizes[alignment.reference_modality if alignment else first_modality]
    if record.size in (UNKNOWN_SIZE, size):
        return size
    width, height = size
    annotated_width, annotated_height = record.size
    is_transposed = (annotated_width, annotated_height) == (height, width)
    cause = "ignored its EXIF orientation" if is_transposed else "used a resized copy"
    raise UserError(
        f"{image_name} is {width} x {height} as displayed, but its annotations are for {annotated_width} x "
        f"{annotated_height}. The annotation tool probably {cause}. Use the images that were annotated."
    )


def _describe_image(record: Record, modality: Modality) -> str:
    """Returns the image's path for messages, or the record's name if the image is in memory."""
    file = record.images[modality]
    return str(file) if isinstance(file, Path) else record.name
