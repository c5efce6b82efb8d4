"""The journal of an unfinished `predict`, from which the same command resumes.

It is a hidden file in the output directory, which is deleted once every input has been processed. Its first line is a
digest of the model, the settings and the inputs. Each further line is a JSON object of one of three types: a frame's
detections, the end of an input's frames, or the names of an input's finished pictures.
"""

import contextlib
import hashlib
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from sgf_jax.inference.detections import Detections
from sgf_jax.inference.detector import Detector
from sgf_jax.inference.frames import InputFrame, InputSource
from sgf_jax.inference.sources import InputFiles
from sgf_jax.structures import ImageSize

_FILE_NAME = ".sgf-predict-journal"


class _StoredDetections(msgspec.Struct, gc=False):
    boxes: list[list[float]]
    box_column_count: int  # which an empty `boxes` would not show
    scores: list[float]
    class_ids: list[int]
    low_threshold_detections: "_StoredDetections | None"


class _FrameEntry(msgspec.Struct, tag=True, gc=False):
    input_index: int
    size: ImageSize
    frame_index: int | None
    seconds: float
    is_tiled: bool
    detections: _StoredDetections


class _InputEndEntry(msgspec.Struct, tag=True, gc=False):
    input_index: int


class _PicturesEntry(msgspec.Struct, tag=True, gc=False):
    input_index: int
    file_names: list[str]


_JournalEntry = _FrameEntry | _InputEndEntry | _PicturesEntry
_decoder = msgspec.json.Decoder(_JournalEntry)


class Journal(contextlib.ExitStack):
    """Reads the journal of an interrupted run, and after `restart`, writes that of the current run.

    Args:
        directory: The output directory.
        job_digest: The result of `hash_job`. A journal with another digest is ignored.
        has_pictures: Whether the job writes pictures. An input is then complete only if all its pictures exist.

    Attributes:
        completed_indices: The indices of the inputs that the interrupted run completed.
        completed_picture_names: The file names of those inputs' pictures.
    """

    def __init__(self, directory: Path, job_digest: str, *, has_pictures: bool) -> None:
        super().__init__()
        self._path = directory / _FILE_NAME
        self._header = job_digest.encode() + b"\n"
        self._previous_file: BinaryIO | None = None
        if self._path.is_file():
            self._previous_file = self.enter_context(self._path.open("rb"))

        self.completed_indices: set[int] = set()
        picture_names_by_input: dict[int, list[str]] = {}
        for entry in self._read_previous_entries():
            if isinstance(entry, _InputEndEntry):
                self.completed_indices.add(entry.input_index)
            elif isinstance(entry, _PicturesEntry) and all((directory / name).is_file() for name in entry.file_names):
                picture_names_by_input[entry.input_index] = entry.file_names
        self.completed_picture_names: list[str] = []
        if has_pictures:
            self.completed_indices.intersection_update(picture_names_by_input)
            for input_index in self.completed_indices:
                self.completed_picture_names += picture_names_by_input[input_index]

    def restart(self) -> None:
        """Replaces the file by a new journal, which begins with the entries of the completed inputs."""
        self._path.unlink(missing_ok=True)  # the open previous file stays readable
        self._file = self.enter_context(self._path.open("xb"))
        self._file.write(self._header)
        for entry in self._read_previous_entries():
            if entry.input_index in self.completed_indices:
                self._append_entry(entry)

    def replay_frames(
        self, sources: Sequence[InputSource], class_names: tuple[str, ...]
    ) -> Iterator[tuple[InputFrame, Detections]]:
        """Yields the frames of the completed inputs with their detections. Neither has pixels."""
        for entry in self._read_previous_entries():
            if isinstance(entry, _FrameEntry) and entry.input_index in self.completed_indices:
                frame = InputFrame(
                    sources[entry.input_index],
                    size=entry.size,
                    frame_index=entry.frame_index,
                    seconds=entry.seconds,
                    is_tiled=entry.is_tiled,
                )
                yield frame, _restore_detections(entry.detections, class_names)

    def record_frame(self, frame: InputFrame, detections: Detections) -> None:
        """Appends a frame's detections."""
        entry = _FrameEntry(
            input_index=frame.source.input_index,
            size=frame.size,
            frame_index=frame.frame_index,
            seconds=frame.seconds,
            is_tiled=frame.is_tiled,
            detections=_store_detections(detections),
        )
        self._append_entry(entry)

    def record_input_end(self, input_index: int) -> None:
        """Appends that all frames of an input have been recorded."""
        self._append_entry(_InputEndEntry(input_index))

    def record_pictures(self, input_index: int, file_names: list[str]) -> None:
        """Appends that an input's pictures have been written and closed."""
        self._append_entry(_PicturesEntry(input_index, file_names))

    def delete(self) -> None:
        """Deletes the file, after which there is nothing to resume."""
        self._path.unlink()

    def _append_entry(self, entry: _JournalEntry) -> None:
        self._file.write(msgspec.json.encode(entry) + b"\n")
        self._file.flush()

    def _read_previous_entries(self) -> Iterator[_JournalEntry]:
        if self._previous_file is None:
            return
        self._previous_file.seek(0)
        if self._previous_file.readline() == self._header:
            with contextlib.suppress(msgspec.DecodeError):  # a killed process may leave a truncated last line
                yield from map(_decoder.decode, self._previous_file)


class JournalSink:
    """Records each frame in `journal`, and the end of each input whose index is not in `failed_indices`.

    A failed input gets no end entry, so that a resumed run reads it again and reports its error.
    """

    def __init__(self, journal: Journal, failed_indices: Container[int]) -> None:
        self._journal = journal
        self._failed_indices = failed_indices
        self._current_video_index: int | None = None

    def write(self, frame: InputFrame, detections: Detections) -> None:
        """Records `frame`. A video is known to have ended only when a frame of another input arrives."""
        input_index = frame.source.input_index
        if self._current_video_index is not None and self._current_video_index != input_index:
            self._end_input(self._current_video_index)
        self._journal.record_frame(frame, detections)
        if frame.is_video_frame:
            self._current_video_index = input_index
        else:
            self._end_input(input_index)

    def _end_input(self, input_index: int) -> None:
        if input_index not in self._failed_indices:
            self._journal.record_input_end(input_index)
        self._current_video_index = None


def hash_job(detector: Detector, inputs: Sequence[InputFiles], settings: object) -> str:
    """Returns a digest that changes with the model, the `repr` of `settings`, or any input's path, size or mtime."""
    # The batch size is excluded, because after running out of memory, the command is repeated with a smaller one.
    eval_config = msgspec.structs.replace(detector.config.eval, batch_size=0)
    config = msgspec.structs.replace(detector.config, eval=eval_config)
    digest = hashlib.sha256(ascii((config, detector.alignment, detector.hash_weights(), settings)).encode())
    for files in inputs:
        for path in files.values():
            file_version = None
            if path.exists():
                stat = path.stat()
                file_version = (stat.st_size, stat.st_mtime_ns)
            digest.update(ascii((str(path), file_version)).encode())
    return digest.hexdigest()


def _store_detections(detections: Detections) -> _StoredDetections:
    low_threshold = detections.low_threshold_detections
    return _StoredDetections(
        boxes=detections.boxes.tolist(),
        box_column_count=detections.boxes.shape[1],
        scores=detections.scores.tolist(),
        class_ids=detections.labels.tolist(),
        low_threshold_detections=None if low_threshold is None else _store_detections(low_threshold),
    )


def _restore_detections(stored: _StoredDetections, class_names: tuple[str, ...]) -> Detections:
    low_threshold = stored.low_threshold_detections
    return Detections(
        boxes=np.array(stored.boxes, np.float32).reshape(-1, stored.box_column_count),
        scores=np.array(stored.scores, np.float32),
        labels=np.array(stored.class_ids, int),
        classes=class_names,
        images={},
        low_threshold_detections=None if low_threshold is None else _restore_detections(low_threshold, class_names),
    )
