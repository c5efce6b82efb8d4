"""The sinks of `predict`. Each receives every frame with its detections, in order, and produces one output.

To add an output, write a class with `Sink`'s method, and open it in `_open_result_sinks`. When an interrupted run is
resumed, it then first receives the frames of the completed inputs, without their pixels.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TextIO

import numpy as np

from sgf_jax.formats.interface import ImageDetections, WriteDetections
from sgf_jax.formats.jsonl import encode_detections
from sgf_jax.formats.registry import SUBMISSION_FORMATS, open_writer
from sgf_jax.inference.detections import Detections
from sgf_jax.inference.detector import Detector
from sgf_jax.inference.frames import InputFrame
from sgf_jax.inference.journal import Journal, JournalSink
from sgf_jax.inference.pictures import PictureSink
from sgf_jax.inference.reader import FrameReader
from sgf_jax.inference.summary import PredictionSummary, SummarySink
from sgf_jax.outputs import DETECTIONS_FILE, PARTIAL_MARKER, OutputDirectory

_PARTIAL_TEXT = "These results lack some of the inputs. The same `sgf predict` command finishes them.\n"
_LINE_BUFFERING = 1  # the `buffering` argument of `open` that flushes each line


class Sink(Protocol):
    """A consumer of the stream of detections."""

    def write(self, frame: InputFrame, detections: Detections) -> None:
        """Consumes one frame's detections."""


class JsonLinesSink:
    """Writes a line of detections.jsonl per frame."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, frame: InputFrame, detections: Detections) -> None:
        """Writes the line of `frame`."""
        entry: dict[str, object] = {"image": str(frame.source.path)}
        if frame.is_video_frame:
            entry |= {"frame": frame.frame_index, "seconds": round(frame.seconds, 6)}
        entry |= encode_detections(
            frame.size,
            modalities=tuple(frame.source.files),
            class_names=detections.names,
            scores=detections.scores.astype(np.float32),
            boxes=detections.boxes,
        )
        self._file.write(json.dumps(entry) + "\n")


class FormatSink:
    """Passes each frame to the writer of one `--format`.

    Args:
        write_detections: The format's open writer.
        is_submission: Whether the format is meant for scoring, and so gets the low-threshold detections if they exist.
    """

    def __init__(self, write_detections: WriteDetections, *, is_submission: bool) -> None:
        self._write_detections = write_detections
        self._is_submission = is_submission

    def write(self, frame: InputFrame, detections: Detections) -> None:
        """Writes the detections of `frame`. A video's frame is named like `flight.mp4/000012`."""
        if self._is_submission and detections.low_threshold_detections is not None:
            detections = detections.low_threshold_detections
        name = frame.source.name
        stem = frame.source.stem
        if frame.is_video_frame:
            name = f"{name}/{frame.frame_index:06}"
            stem = name
        image_detections = ImageDetections(
            name=name,
            stem=stem,
            size=frame.size,
            boxes=detections.boxes,
            scores=detections.scores.astype(np.float32),
            labels=detections.labels,
        )
        self._write_detections(image_detections)


class _LazySinks:
    """An iterable of sinks that are opened when it is first iterated, or by `open`."""

    def __init__(self, open_all: Callable[[], Sequence[Sink]]) -> None:
        self.open = functools.cache(open_all)

    def __iter__(self) -> Iterator[Sink]:
        return iter(self.open())


@contextlib.contextmanager
def open_sinks(
    output: OutputDirectory,
    journal: Journal,
    reader: FrameReader,
    detector: Detector,
    summary: PredictionSummary,
    *,
    formats: Sequence[str],
    pictures: bool,
    explain: bool,
) -> Iterator[Iterable[Sink]]:
    """Yields the sinks of one `predict` command, and closes them at the end.

    Opening them moves the directory's earlier results aside. That is deferred until they are first iterated, so a
    command that produces no result leaves the earlier ones in place. A resumed run opens them at once, and rewrites the
    result files from `journal`. The partial marker and the journal are deleted only if the `with` block ends normally.

    Args:
        output: The directory to write into.
        journal: The journal of that directory.
        reader: The source of the frames.
        detector: The model that processes them.
        summary: Receives the counts.
        formats: The names of the formats to write in addition to detections.jsonl.
        pictures: Whether to write the images and videos with their boxes drawn.
        explain: Whether to write heat maps.
    """

    @contextlib.contextmanager
    def open_all_sinks() -> Iterator[list[Sink]]:
        output.archive_results(keep=journal.completed_picture_names)
        partial_marker = output.reserve_path(PARTIAL_MARKER)
        partial_marker.write_text(_PARTIAL_TEXT, encoding="utf-8")
        with contextlib.ExitStack() as open_files:
            sinks = _open_result_sinks(open_files, output, formats, detector.classes)
            sinks.append(SummarySink(summary, max_detections=detector.config.eval.max_detections))
            journal.restart()
            for frame, detections in journal.replay_frames(reader.sources, detector.classes):
                for sink in sinks:
                    sink.write(frame, detections)

            # These two get no replayed frames, because their output for those frames has been kept.
            sinks.append(JournalSink(journal, failed_indices=reader.failures))
            if pictures or explain:
                picture_sink = PictureSink(
                    output,
                    draw_boxes=pictures,
                    draw_explanation=detector.draw_explanation if explain else None,
                    on_input_written=journal.record_pictures,
                )
                sinks.append(open_files.enter_context(picture_sink))
            yield sinks
        journal.delete()
        partial_marker.unlink()

    with contextlib.ExitStack() as stack:
        lazy_sinks = _LazySinks(lambda: stack.enter_context(open_all_sinks()))
        if journal.completed_indices:
            lazy_sinks.open()
        yield lazy_sinks


def _open_result_sinks(
    open_files: contextlib.ExitStack, output: OutputDirectory, formats: Sequence[str], class_names: Sequence[str]
) -> list[Sink]:
    """Returns the sinks of detections.jsonl and of `formats`, whose files `open_files` closes."""
    jsonl_file = output.reserve_path(DETECTIONS_FILE).open("x", buffering=_LINE_BUFFERING, encoding="utf-8")
    sinks: list[Sink] = [JsonLinesSink(open_files.enter_context(jsonl_file))]
    for format_name in sorted(set(formats)):
        write_detections = open_files.enter_context(open_writer(output, format_name, class_names))
        sinks.append(FormatSink(write_detections, is_submission=format_name in SUBMISSION_FORMATS))
    return sinks
