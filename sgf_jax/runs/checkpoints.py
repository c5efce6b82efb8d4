"""A run's checkpoints, in two series: `latest`, to resume from, and `best`, by validation AP.

Every checkpoint has the item `weights`, which holds the EMA variables that predict. Those in `latest` also have the
item `state`, which holds the training state.
"""

import contextlib
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax

from sgf_jax.allocator import trim_heap
from sgf_jax.console import get_logger
from sgf_jax.errors import UserError
from sgf_jax.models.detection_model import Variables
from sgf_jax.runs.directory import CHECKPOINT_METADATA, CHECKPOINTS_DIRECTORY, RunDirectory
from sgf_jax.runs.migration import FORMAT_VERSION, complete_checkpoint_metadata, migrate_state, migrate_variables
from sgf_jax.runs.orbax_io import read_item, read_metadata, update_metadata, write_checkpoint
from sgf_jax.runs.trees import Tree, TreeMismatchError, check_shapes_match, collect_shapes

logger = get_logger(__name__)

_OVERHEAD_BYTES = 4 << 20  # an allowance for Orbax's metadata and TensorStore's index
_RETAINED_COUNTS = {"latest": 2, "best": 1}  # the older of the two is the fallback if the newer is damaged
_UNFINISHED_CHECKPOINT_NAME = re.compile(r"\d+\.(tmp|orbax-checkpoint-tmp)")
_KNOWN_OS_ERRORS = re.compile("No space left on device|Disk quota exceeded|File too large|Permission denied")
_MAX_CAUSE_LENGTH = 200


class CorruptCheckpointError(UserError):
    """A checkpoint cannot be read, fails its checksum, or does not match the model."""


class LoadedCheckpoint[Content](NamedTuple):
    """The variables or the training state of one checkpoint."""

    step: int
    content: Content
    metadata: dict[str, Any]


class AsyncCheckpointWriter:
    """Writes checkpoints in a background thread, one save at a time. Leaving the context waits for the last save."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._pending_save: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._executor.shutdown()
        if exception_type in (None, KeyboardInterrupt):  # a failed save must not hide another error
            self.raise_pending_error()

    def raise_pending_error(self, *, wait: bool = False) -> None:
        """Raises the error of the last save if it has failed. With `wait`, first waits for that save to end."""
        pending_save = self._pending_save
        if pending_save and (wait or pending_save.done()):
            self._pending_save = None
            pending_save.result()

    def save(
        self,
        step: int,
        collect: Callable[[], tuple[Variables, Tree]],
        best_metadata: dict[str, Any] | None,
        *,
        needs_validation: bool = False,
    ) -> None:
        """Waits for the previous save, and then starts to save a checkpoint in `latest`.

        Args:
            step: The number of completed training steps.
            collect: Returns the items `weights` and `state` as NumPy arrays. It is called in the background thread.
            best_metadata: If not None, the weights are also saved in `best`, with this metadata.
            needs_validation: Whether this step's validation failed, so that a resume must repeat it.
        """
        self.raise_pending_error(wait=True)

        def write_checkpoints() -> None:
            variables, state = collect()
            # In this order, a resume never starts after a log line or a best checkpoint that was not written.
            self._directory.upload_logs()
            if best_metadata is not None:
                self._write("best", step, {"weights": variables}, best_metadata)
            self._write("latest", step, {"weights": variables, "state": state}, {"needs_validation": needs_validation})

        self._pending_save = self._executor.submit(write_checkpoints)
        self._executor.submit(trim_heap)

    def save_best(self, step: int, variables: Variables, metadata: dict[str, Any]) -> None:
        """Saves a checkpoint in `best` only, and waits for it."""
        self.raise_pending_error(wait=True)
        self._write("best", step, {"weights": variables}, metadata)

    def _write(self, series: str, step: int, items: dict[str, Tree], metadata: dict[str, Any]) -> None:
        """Writes one checkpoint. It gets its final name, and replaces older ones, only after it has been read back."""
        directory = self._directory
        name = _format_checkpoint_name(series, step)
        temporary_path = directory.path / f"{name}.tmp"
        self._remove_unfinished_checkpoints(series)
        try:
            _check_free_space(directory.path, items)
            write_checkpoint(temporary_path, items, metadata | {"format_version": FORMAT_VERSION})
            temporary_path.rename(directory.path / name)
        except Exception as error:  # Orbax and TensorStore raise many exception types
            self._remove_unfinished_checkpoints(series)
            raise UserError(
                f"Step {step} could not be saved in {directory}: {_describe_root_cause(error)}. Earlier checkpoints "
                "are intact, and the same command resumes from them."
            ) from error
        directory.upload(name)
        for obsolete_step in directory.list_steps(series)[_RETAINED_COUNTS[series] :]:
            directory.remove(_format_checkpoint_name(series, obsolete_step))

    def _remove_unfinished_checkpoints(self, series: str) -> None:
        series_name = f"{CHECKPOINTS_DIRECTORY}/{series}"
        for path in (self._directory.path / series_name).glob("*"):
            if _UNFINISHED_CHECKPOINT_NAME.match(path.name):
                self._directory.remove(f"{series_name}/{path.name}")


def update_best_metadata(directory: RunDirectory, step: int, changes: dict[str, Any]) -> None:
    """Merges `changes` into the metadata of the best checkpoint, which is that of `step`."""
    name = _format_checkpoint_name("best", step)
    update_metadata(directory.path / name, changes)
    directory.upload(f"{name}/{CHECKPOINT_METADATA}")


def load_weights(directory: RunDirectory, abstract_tree: Variables) -> Variables:
    """Returns the best checkpoint's variables, or the latest one's if the run has not been validated.

    Args:
        directory: The run, which is not modified. It may still be training.
        abstract_tree: The shapes of the model's variables.
    """
    series = "best" if directory.list_steps("best") else "latest"
    steps = directory.list_steps(series)
    if not steps:
        raise UserError(f"{directory} has no checkpoint yet. Run its `sgf train` command until one is saved.")
    try:
        return _load_variables(directory, series, steps[0], abstract_tree).content
    except CorruptCheckpointError:
        if directory.list_steps(series)[:1] == steps[:1]:
            raise
        return load_weights(directory, abstract_tree)  # a trainer replaced the checkpoint while it was being read


def load_resume_checkpoints[State](
    directory: RunDirectory, abstract_variables: Variables, decode_state: Callable[[Tree], State]
) -> tuple[LoadedCheckpoint[State] | None, LoadedCheckpoint[Variables] | None]:
    """Returns the newest valid training state and the best variables, or None for one that the run lacks.

    Corrupt checkpoints are moved to `checkpoints/damaged`.

    Args:
        directory: The run, whose lock the caller holds.
        abstract_variables: The shapes of the model's variables.
        decode_state: Converts an item `state` of the current format, or raises a `TreeMismatchError`.

    Raises:
        UserError: If every checkpoint in `latest` is corrupt. Nothing is moved in that case.
    """
    errors: dict[tuple[str, int], CorruptCheckpointError] = {}

    def load_newest_valid[Content](
        series: str, load_step: Callable[[int], LoadedCheckpoint[Content]]
    ) -> LoadedCheckpoint[Content] | None:
        for step in directory.list_steps(series):
            try:
                return load_step(step)
            except CorruptCheckpointError as error:
                errors[series, step] = error
        return None

    latest = load_newest_valid("latest", lambda step: _load_state(directory, step, abstract_variables, decode_state))
    if errors and not latest:
        newest_error = next(iter(errors.values()))
        raise UserError(f"{newest_error} No earlier checkpoint is valid. Restore the run from a copy.")
    best = load_newest_valid("best", lambda step: _load_variables(directory, "best", step, abstract_variables))
    for (series, step), error in errors.items():
        new_name = f"{CHECKPOINTS_DIRECTORY}/damaged/{series}-{step}-{time.strftime('%Y%m%dT%H%M%S')}"
        directory.move(_format_checkpoint_name(series, step), new_name)
        logger.warning(f"{error} It has been moved to {new_name}.")
    return latest, best


def _load_variables(
    directory: RunDirectory, series: str, step: int, abstract_variables: Variables
) -> LoadedCheckpoint[Variables]:
    name = _format_checkpoint_name(series, step)
    path = directory.fetch(name)
    with _translate_load_errors(f"{directory}/{name}"):
        metadata = complete_checkpoint_metadata(read_metadata(path))
        variables = read_item(path, "weights", expected_checksum=metadata["checksums"]["weights"])
        if metadata["format_version"] == 1:
            variables = migrate_variables(variables, abstract_variables)
        check_shapes_match(stored=collect_shapes(variables), expected=collect_shapes(abstract_variables))
    return LoadedCheckpoint(step, variables, metadata)


def _load_state[State](
    directory: RunDirectory, step: int, abstract_variables: Variables, decode_state: Callable[[Tree], State]
) -> LoadedCheckpoint[State]:
    name = _format_checkpoint_name("latest", step)
    path = directory.fetch(name)
    with _translate_load_errors(f"{directory}/{name}"):
        metadata = complete_checkpoint_metadata(read_metadata(path))
        state = read_item(path, "state", expected_checksum=metadata["checksums"]["state"])
        if metadata["format_version"] == 1:
            stored_variables = read_item(path, "weights", expected_checksum=None)  # only for its paths and shapes
            state = migrate_state(state, stored_variables, abstract_variables)
        return LoadedCheckpoint(step, decode_state(state), metadata)


@contextlib.contextmanager
def _translate_load_errors(location: str) -> Iterator[None]:
    try:
        yield
    except TreeMismatchError as error:
        raise CorruptCheckpointError(
            f"{location} does not match the model that run.json describes: {error}. A custom model.block must keep "
            "the module names and shapes that it was trained with."
        ) from error
    except Exception as error:  # Orbax and TensorStore raise many exception types
        raise CorruptCheckpointError(f"{location} is damaged: {_describe_root_cause(error)}.") from error


def _format_checkpoint_name(series: str, step: int) -> str:
    return f"{CHECKPOINTS_DIRECTORY}/{series}/{step}"


def _check_free_space(path: Path, items: dict[str, Tree]) -> None:
    """Raises an `OSError` if `items` do not fit. On a full disk, TensorStore prints a traceback for each write."""
    required_bytes = sum(array.nbytes for array in jax.tree.leaves(items)) + _OVERHEAD_BYTES
    usage = shutil.disk_usage(path)
    if usage.total > 0 and usage.free < required_bytes:  # some network file systems report a size of 0
        raise OSError(f"it needs {required_bytes >> 20} MB, and the disk has {usage.free >> 20} MB free")


def _describe_root_cause(error: BaseException) -> str:
    """Returns the innermost cause of `error` in one short line. TensorStore's messages include its complete spec."""
    while error.__cause__:
        error = error.__cause__
    known_error = _KNOWN_OS_ERRORS.search(str(error))
    if known_error:
        return known_error[0]
    single_line = " ".join(str(error).split())
    return single_line[:_MAX_CAUSE_LENGTH].rstrip(".")
