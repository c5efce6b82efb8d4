"""`sgf report`: scores each run, and writes one HTML page about all of them."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sgf_jax.console import get_logger
from sgf_jax.errors import UserError
from sgf_jax.evaluation.error_analysis import ErrorAnalysis
from sgf_jax.evaluation.protocols import compute_detailed_scores
from sgf_jax.inference.detector import Detector
from sgf_jax.inference.evaluate import choose_protocol, detect_split, list_shared_modalities, open_split_for_run
from sgf_jax.reports.page import GENERATOR_TAG, RunEvaluation, RunReport, render_page
from sgf_jax.runs.authors_checkpoint import is_authors_checkpoint
from sgf_jax.runs.directory import RunDirectory, write_text_atomically
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.runs.privacy import remove_config_paths
from sgf_jax.runs.weights import EXPORT_SETTINGS_FILE
from sgf_jax.schema.fields import flatten_fields
from sgf_jax.storage import is_url, remove_credentials

logger = get_logger(__name__)

_DEFAULT_FILE_NAME = "report.html"
_HEADER_BYTE_COUNT = 1000  # a report's generator tag is within this many bytes of its start


def write_report(
    runs: Sequence[str],
    data: str | Path | None,
    output_path: Path | None,
    split: str,
    protocol: str | None,
    tile: int | None,
    overrides: Mapping[str, Any] | None,
) -> Path:
    """Writes the report, and returns its path.

    Args:
        runs: The locations of runs, PyTorch exports or checkpoints of the SFFNet authors.
        data: The data set to score on. By default, each run is scored on its training data, if that is found.
        output_path: A file or a directory. The default is a single local run's directory, or else the working one.
        split: The split's name.
        protocol: The scoring protocol. By default, it follows from the data.
        tile: As in `Detector.load`.
        overrides: Config values by dotted field name.
    """
    if not runs:
        raise UserError("Give at least one run.")
    directory_by_run = {run: RunDirectory(run) for run in runs}
    for run, directory in directory_by_run.items():
        if not (directory.exists(EXPORT_SETTINGS_FILE) or is_authors_checkpoint(run)):
            directory.read_metadata()  # reports an invalid location before any run is scored
    output_path = _choose_output_path(output_path, directory_by_run)

    run_reports = []
    for run, directory in directory_by_run.items():
        detector = Detector.load(run, overrides, tile=tile) if _has_weights(directory) else None
        metadata = detector.metadata if detector else directory.read_metadata()
        data_location = data or _find_training_data(metadata, directory)
        evaluation = None
        unscored_reason = ""
        if detector is None:
            unscored_reason = "It has no checkpoint yet."
        elif data_location is None:
            unscored_reason = "Its data was not found. Give --data."
        else:
            evaluation = _evaluate_run(run, detector, data_location, split, protocol, overridden_fields=overrides or ())
        if unscored_reason:
            logger.warning("%s is not scored. %s", run, unscored_reason)
        run_report = RunReport(
            name=remove_credentials(run),
            config_fields=flatten_fields(remove_config_paths(metadata.config)),
            log_entries=directory.read_metrics(),
            evaluation=evaluation,
            unscored_reason=unscored_reason,
        )
        run_reports.append(run_report)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    write_text_atomically(output_path, render_page(run_reports))
    return output_path


def _choose_output_path(requested_path: Path | None, directory_by_run: Mapping[str, RunDirectory]) -> Path:
    """Returns the report's file, after checking that it would replace nothing but an earlier report."""
    if requested_path is None:
        run, *other_runs = directory_by_run
        is_single_local_run = not other_runs and not is_url(run) and directory_by_run[run].path.is_dir()
        parent = Path(run).expanduser() if is_single_local_run else Path()
        path = parent / _DEFAULT_FILE_NAME
    else:
        path = requested_path
    if path.is_dir() or not path.suffix:
        path /= _DEFAULT_FILE_NAME
    if path.exists() and GENERATOR_TAG.encode() not in path.read_bytes()[:_HEADER_BYTE_COUNT]:
        raise UserError(f"{path} was not written by `sgf report`, and would be replaced. Choose another --out.")
    return path


def _has_weights(directory: RunDirectory) -> bool:
    is_training_run = directory.exists()  # an export or an authors' checkpoint always has weights
    return not is_training_run or bool(directory.list_steps("best") or directory.list_steps("latest"))


def _find_training_data(metadata: RunMetadata, directory: RunDirectory) -> str | Path | None:
    """Returns the location of the data that the run was last trained on, or None if it is not found.

    The run does not store the working directory of its `train` command. So a relative path is tried from each directory
    above the run, and then from the current working directory.
    """
    location = metadata.starts[-1].data if metadata.starts else ""
    if not location:
        return None
    if is_url(location):
        return location
    candidates = (base / Path(location).expanduser() for base in (*directory.path.parents, Path.cwd()))
    return next((path for path in candidates if path.exists()), None)


def _evaluate_run(
    run: str,
    detector: Detector,
    data: str | Path,
    split_name: str,
    protocol: str | None,
    overridden_fields: Collection[str],
) -> RunEvaluation:
    """Returns the scores of `eval`, which are multi-label, and the errors of `predict`, which is single-label."""
    split, trained_images = open_split_for_run(run, detector, data, split_name, overridden_fields)
    multi_label_inputs, single_label_inputs = detect_split(detector, split, multi_label_modes=(True, False))
    protocol = protocol or choose_protocol(detector, split, multi_label_inputs)
    scores = dataclasses.replace(
        compute_detailed_scores(multi_label_inputs, protocol),
        modalities=list_shared_modalities(detector, split),
        trained_images=trained_images,
    )
    return RunEvaluation(
        dataset_name=Path(remove_credentials(data)).absolute().name,
        split=split,
        scores=scores,
        error_analysis=ErrorAnalysis(single_label_inputs, axis_aligned=protocol != "dota"),
    )
