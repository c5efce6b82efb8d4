"""Writes splits as one TFDS data set of ArrayRecord files, and opens it again. TensorFlow is not needed."""

import contextlib
import functools
import io
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import msgspec
import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter

from sgf_jax.datasets.comparison import has_same_records, has_same_summaries
from sgf_jax.datasets.records_metadata import RECORDS_MARKER, RECORDS_VERSION, RecordsMetadata, StoredSplit
from sgf_jax.datasets.split import Split, check_images
from sgf_jax.errors import UserError
from sgf_jax.structures import Annotations, ImageSize, Modality, Record

# The stored keys of the fields of `Annotations`, in order.
_ANNOTATION_KEYS = ("corners", "classes", "difficult", "areas", "ignored_regions", "region_classes")
_MODALITY_ORDER: tuple[Modality, ...] = ("rgb", "infrared")
# Training reads single records in random order, and image files are compressed already.
_WRITER_OPTIONS = "group_size:1,uncompressed"


def write_records(splits: Sequence[Split], directory: Path, fingerprint: str = "") -> None:
    """Writes `splits` as prepared records, which appear in `directory` only when they are complete.

    Existing records of the same data are left as they are. Of two concurrent calls, the second waits for the first.

    Args:
        splits: The splits to write. Their images are checked.
        directory: The output directory.
        fingerprint: A digest of the source data. Existing records with this fingerprint are accepted without being
            read, and others are compared by content.

    Raises:
        UserError: If `directory` holds other files, or records of other data.
    """
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory.with_name(f".{directory.name}.sgf-lock")):
        if directory.is_dir():
            # An empty directory may be a mount point or the working directory, so it is filled and not replaced.
            temporary_directory = directory / ".sgf-partial"
            is_occupied = any(path != temporary_directory for path in directory.iterdir())
        else:
            temporary_directory = directory.with_name(f".{directory.name}.sgf-partial")
            is_occupied = directory.is_file()
        if is_occupied:
            if not _has_records_of(splits, directory, fingerprint):
                raise UserError(
                    f"{directory} holds other files, or records of other data. Remove it, or choose another --out."
                )
            return
        shutil.rmtree(temporary_directory, ignore_errors=True)  # a killed process may have left it
        temporary_directory.mkdir()
        try:
            _write_files(splits, temporary_directory, fingerprint)
            _move_records(temporary_directory, directory)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)


def open_records(directory: Path) -> dict[str, Split]:
    """Returns the prepared splits in `directory` by name, or raises a `UserError` if a file is incomplete."""
    metadata = RecordsMetadata.read(directory)
    for stored_split in metadata.splits.values():
        path = _get_shard_path(directory, stored_split.tfds_name)
        if not path.is_file() or path.stat().st_size != stored_split.file_bytes:
            raise UserError(f"{path} is missing or truncated. Copy or prepare the records again.")
    builder = tfds.builder_from_directory(directory)
    splits = {}
    for name, stored_split in metadata.splits.items():
        examples = builder.as_data_source(stored_split.tfds_name)
        splits[name] = Split(name, stored_split.summary, functools.partial(_load_record, directory, examples))
    return splits


def _has_records_of(splits: Sequence[Split], directory: Path, fingerprint: str) -> bool:
    """Returns whether `directory` holds complete records of `splits`."""
    if not (directory / RECORDS_MARKER).is_file():
        return False
    metadata = RecordsMetadata.read(directory)
    if metadata.fingerprint == fingerprint:
        return True
    return has_same_summaries(splits, metadata) and has_same_records(splits, open_records(directory))


def _move_records(temporary_directory: Path, directory: Path) -> None:
    """Renames the temporary directory. If `directory` exists, moves the files into it instead, the marker last."""
    if not directory.is_dir():
        temporary_directory.rename(directory)
        return
    for path in sorted(temporary_directory.iterdir(), key=lambda path: path.name == RECORDS_MARKER):
        path.rename(directory / path.name)


def _write_files(splits: Sequence[Split], directory: Path, fingerprint: str) -> None:
    """Writes the shards and the metadata directly. A TFDS generator builder would copy each image twice on one core."""
    features = _create_features(splits[0].modalities)
    stored_splits = {}
    split_infos = []
    for index, split in enumerate(splits):
        # TFDS allows only word characters in a split's name.
        is_valid_name = split.name.isascii() and split.name.isalnum()
        tfds_name = split.name if is_valid_name else f"split{index}"
        path = _get_shard_path(directory, tfds_name)
        written_split = _write_shard(split, path, features)
        file_bytes = path.stat().st_size
        stored_splits[split.name] = StoredSplit(written_split.summary, tfds_name, file_bytes)
        split_infos.append(tfds.core.SplitInfo(tfds_name, shard_lengths=[len(written_split)], num_bytes=file_bytes))
    metadata = RecordsMetadata(RECORDS_VERSION, fingerprint, stored_splits)
    with contextlib.redirect_stdout(io.StringIO()):  # TFDS prints to standard output, which is reserved for results
        tfds.folder_dataset.write_metadata(
            data_dir=directory,
            features=features,
            split_infos=split_infos,
            version=RECORDS_VERSION,
            check_data=False,
            metadata=tfds.core.MetadataDict(msgspec.to_builtins(metadata)),
        )


def _write_shard(split: Split, path: Path, features: tfds.features.FeaturesDict) -> Split:
    """Writes the readable records of `split` to an ArrayRecord file, and returns them as a checked split."""
    with contextlib.closing(ArrayRecordWriter(str(path), _WRITER_OPTIONS)) as writer:

        def write_record(record: Record) -> None:
            writer.write(features.serialize_example(_convert_to_example(record)))

        written_split = check_images(split, title="Preparing", on_valid_record=write_record)
    with path.open("rb") as file:
        os.fsync(file)
    return written_split


def _get_shard_path(directory: Path, tfds_name: str) -> Path:
    return directory / f"detection_records-{tfds_name}.array_record-00000-of-00001"


def _create_features(modalities: Sequence[Modality]) -> tfds.features.FeaturesDict:
    annotation_features = {}
    for key, empty_array in zip(_ANNOTATION_KEYS, Annotations.from_arrays(), strict=True):
        # Arrays are encoded as bytes, because the default encoding would round them to float32.
        annotation_features[key] = tfds.features.Tensor(
            shape=(None, *empty_array.shape[1:]), dtype=empty_array.dtype, encoding="bytes"
        )
    return tfds.features.FeaturesDict(
        {
            "name": tfds.features.Text(),
            "id": tfds.features.Text(),
            # Image files are stored byte for byte, in their original format.
            "images": {modality: tfds.features.Tensor(shape=(), dtype=np.str_) for modality in modalities},
            "width": np.int32,
            "height": np.int32,
            "labels": annotation_features,
        }
    )


def _convert_to_example(record: Record) -> dict[str, Any]:
    width, height = record.size
    return {
        "name": record.name,
        "id": record.id,
        "width": width,
        "height": height,
        "images": dict(record.images),
        "labels": dict(zip(_ANNOTATION_KEYS, record.annotations, strict=True)),
    }


def _load_record(directory: Path, examples: Any, index: int) -> Record:
    """Returns the record at `index` of the TFDS data source `examples`."""
    try:
        example = examples[index]
    except (RuntimeError, OSError) as error:
        raise UserError(
            f"The records in {directory} are damaged or missing ({error}). Remove them, and prepare them again."
        ) from error
    images = example["images"]
    return Record(
        name=example["name"].decode(),
        images={modality: images[modality] for modality in _MODALITY_ORDER if modality in images},
        annotations=Annotations(*(example["labels"][key] for key in _ANNOTATION_KEYS)),
        size=ImageSize(width=int(example["width"]), height=int(example["height"])),
        id=example["id"].decode(),
    )
