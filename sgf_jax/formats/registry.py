"""Selects a format's writer by the format's name, and its reader by the files that are present."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from sgf_jax.boxes.tables import DetectionTable
from sgf_jax.datasets.index import DatasetIndex
from sgf_jax.errors import UserError
from sgf_jax.formats import coco, dota, jsonl, per_image, spreadsheet
from sgf_jax.formats.interface import ParsedDetections, ReservePath, WriteDetections
from sgf_jax.media.files import TEXT_SUFFIXES, list_files, walk_files
from sgf_jax.outputs import DETECTIONS_FILE, OutputDirectory, list_results

WRITERS: dict[str, Callable[[ReservePath, Sequence[str]], contextlib.AbstractContextManager[WriteDetections]]] = {
    "visdrone": per_image.open_visdrone_writer,
    "dota": dota.open_writer,
    "coco": coco.open_writer,
    "yolo": per_image.open_yolo_writer,
    "yolo-labels": functools.partial(per_image.open_yolo_writer, with_scores=False),
    "csv": spreadsheet.open_writer,
}
SUBMISSION_FORMATS = ("visdrone", "dota")  # meant for evaluation, so they include low-score detections by default

_SINGLE_FILE_READERS = {
    ".jsonl": jsonl.read_detections,
    ".json": coco.read_detections,
    ".csv": spreadsheet.read_detections,
    ".tsv": spreadsheet.read_detections,
}


def check_format_directories(output_directory: Path, format_names: Collection[str]) -> None:
    """Raises a `UserError` if a format's subdirectory contains annotation files but no output of `sgf predict`."""
    generated_directories = {name.partition("/")[0] for name in list_results(output_directory, "predict")}
    annotation_suffixes = (*TEXT_SUFFIXES, *_SINGLE_FILE_READERS)
    for format_name in set(format_names) - generated_directories:
        path = output_directory / format_name
        if path.is_file() or any(walk_files(path, annotation_suffixes)):
            raise UserError(
                f"{path} was not written by `sgf predict`, and its files would be mixed with the results. Choose "
                "another --out."
            )


def open_writer(
    output: OutputDirectory, name: str, class_names: Sequence[str]
) -> contextlib.AbstractContextManager[WriteDetections]:
    """Returns the writer of the format `name`. It writes into its own subdirectory, which can be zipped as it is."""

    def reserve_path(file_name: str) -> Path:
        return output.reserve_path(f"{name}/{file_name}")

    return WRITERS[name](reserve_path, class_names)


def read_detections(path: Path, dataset_index: DatasetIndex) -> ParsedDetections:
    """Returns all detections in a file or directory of any supported format, as one table."""
    chunks = list(_read_chunks(path, dataset_index))
    return ParsedDetections(
        DetectionTable.concatenate(chunk.detections for chunk in chunks),
        # Files without any detection count as rotated, so that the data set alone determines the default protocol.
        rotated=not chunks or any(chunk.rotated for chunk in chunks),
        is_visdrone_file=all(chunk.is_visdrone_file for chunk in chunks),
    )


def _read_chunks(path: Path, dataset_index: DatasetIndex) -> Iterator[ParsedDetections]:
    """Detects the format of `path`, and returns the iterator of that format's reader."""
    if not path.exists():
        raise UserError(f"{path}: no such file or directory.")
    if (path / DETECTIONS_FILE).is_file():
        path /= DETECTIONS_FILE
    if path.is_file():
        directory = path.parent
        files = [path]
    else:
        directory = path
        files = [*list_files(path, tuple(_SINGLE_FILE_READERS)), *walk_files(path, TEXT_SUFFIXES)]

    suffixes = [file.suffix.lower() for file in files]
    if len(files) == 1 and suffixes[0] in _SINGLE_FILE_READERS:
        return _SINGLE_FILE_READERS[suffixes[0]](files[0], dataset_index)
    if files and all(suffix in TEXT_SUFFIXES for suffix in suffixes):
        has_dota_prefix = [file.name.startswith(dota.FILE_PREFIX) for file in files]
        if all(has_dota_prefix):
            return dota.read_detections(files, dataset_index)
        if not any(has_dota_prefix):
            return per_image.read_detections(files, directory, dataset_index)
    raise UserError(
        f"{path} should be one .jsonl, .json or .csv file, or a directory with only Task1_CLASS.txt files or only one "
        ".txt file per image."
    )
