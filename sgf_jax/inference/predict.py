"""`sgf predict` as a streaming pipeline: reader, detector, sinks.

Decoding, inference and drawing each run ahead in their own thread pool, with a bounded queue, while the main loop
handles the frames in order. A further stage is a generator that consumes and yields (frame, detections) pairs.
"""

import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from sgf_jax.console import ProgressBar, get_logger
from sgf_jax.errors import UserError
from sgf_jax.formats.registry import SUBMISSION_FORMATS, check_format_directories
from sgf_jax.inference.detector import Detector, check_threshold
from sgf_jax.inference.journal import Journal, hash_job
from sgf_jax.inference.reader import FrameReader
from sgf_jax.inference.sinks import open_sinks
from sgf_jax.inference.sources import InputFiles
from sgf_jax.inference.summary import PredictionSummary
from sgf_jax.interrupts import catch_stop_signals
from sgf_jax.outputs import OutputDirectory
from sgf_jax.schema.defaults import DEFAULT_THRESHOLD, SUBMISSION_THRESHOLD

logger = get_logger(__name__)


def predict(
    detector: Detector,
    inputs: Sequence[InputFiles],
    output_directory: Path,
    threshold: float | None,
    formats: Sequence[str],
    *,
    pictures: bool = True,
    explain: bool,
) -> PredictionSummary:
    """Detects objects in `inputs`, writes the results as they are produced, and returns their counts.

    Args:
        detector: The trained model.
        inputs: The result of `find_inputs`.
        output_directory: Receives detections.jsonl, a subdirectory per format, and the pictures.
        threshold: The minimum score in every output. If it is None, submission formats have a lower default than the
            other outputs.
        formats: The names of the formats to write in addition to detections.jsonl.
        pictures: Whether to write the images and videos with their boxes drawn.
        explain: Whether to write heat maps of the network's features.

    Raises:
        UserError: If an input cannot be read. It is raised after all other inputs have been processed.
        KeyboardInterrupt: After SIGINT or SIGTERM, once all files are closed. The same call then resumes.
    """
    low_threshold = None
    if threshold is None:
        threshold = DEFAULT_THRESHOLD
        if any(format_name in SUBMISSION_FORMATS for format_name in formats):
            low_threshold = SUBMISSION_THRESHOLD
    check_threshold(threshold)
    modalities = tuple(inputs[0])
    detector.check_modalities(modalities)
    check_format_directories(output_directory, formats)
    missing_modalities = tuple(modality for modality in detector.model.modalities if modality not in modalities)
    summary = PredictionSummary(output_directory, modalities, missing_modalities)
    job_digest = hash_job(
        detector, inputs, settings=(threshold, low_threshold, sorted(set(formats)), pictures, explain)
    )

    with (
        catch_stop_signals() as stop_requested,
        OutputDirectory(output_directory, command="predict") as output,
        Journal(output_directory, job_digest, has_pictures=pictures or explain) as journal,
    ):
        if journal.completed_indices:
            completed_count = len(journal.completed_indices)
            logger.info("An interrupted run finished %d of the %d files, which are kept.", completed_count, len(inputs))
        reader = FrameReader(inputs, detector, skipped_indices=journal.completed_indices)
        progress = ProgressBar("Predicting", total=reader.count_frames(), unit="images")
        on_progress = functools.partial(_advance_or_stop, progress, stop_requested, output_directory)
        stream = detector.detect_stream(reader, threshold, low_threshold=low_threshold, on_progress=on_progress)

        with (
            progress,
            open_sinks(
                output, journal, reader, detector, summary, formats=formats, pictures=pictures, explain=explain
            ) as sinks,
        ):
            for frame, detections in stream:
                for sink in sinks:
                    sink.write(frame, detections)
                del frame, detections  # or a large image would stay in memory while the next one is processed

    if reader.failures:
        raise UserError(_describe_failures(reader.failures, summary, input_count=len(inputs)))
    return summary


def _advance_or_stop(
    progress: ProgressBar, stop_requested: threading.Event, output_directory: Path, image_fraction: float
) -> None:
    """Advances `progress`, and raises `KeyboardInterrupt` after a stop signal.

    It is called after each tile and not only after each frame, because one large image may take minutes.
    """
    progress.advance(image_fraction)
    if stop_requested.is_set():
        logger.info("Stopping. The results in %s are partial, and the same command finishes them.", output_directory)
        raise KeyboardInterrupt


def _describe_failures(failures: Mapping[int, UserError], summary: PredictionSummary, input_count: int) -> str:
    lines = [str(failures[input_index]) for input_index in sorted(failures)]
    if summary.images:
        lines.append(f"{len(failures)} of {input_count} files failed. {summary}")
    return "\n".join(lines)
