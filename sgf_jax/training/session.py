"""A run while it trains: its lock, its current step, its best score and its checkpoints."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from sgf_jax.console import get_logger
from sgf_jax.datasets.manifest import DataManifest
from sgf_jax.distributed import hosts
from sgf_jax.distributed.mesh import describe_mesh, replicate
from sgf_jax.errors import UserError
from sgf_jax.models.detection_model import Variables, get_abstract_variables
from sgf_jax.runs.checkpoints import AsyncCheckpointWriter, load_resume_checkpoints, update_best_metadata
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.runs.metadata import BestCheckpoint, RunMetadata, TrainingStart
from sgf_jax.runs.trees import Tree
from sgf_jax.schema.trust import get_custom_code
from sgf_jax.training.fine_tuning import transfer_variables
from sgf_jax.training.flattening import build_model_index, unflatten_variables
from sgf_jax.training.logs import update_logged_step
from sgf_jax.training.schedule import Schedule
from sgf_jax.training.startup import check_hosts_agree
from sgf_jax.training.state_serialization import decode_state, encode_state
from sgf_jax.training.step import TrainState, TrainStep

logger = get_logger(__name__)

SCORE_METRIC = "val/AP"  # the metric that selects the best checkpoint


class _Progress(NamedTuple):
    """What the primary host reads from the run directory, and broadcasts."""

    step: int
    best: BestCheckpoint | None
    second_stage_from: int
    early_stopping_steps: int


class TrainingSession:
    """A context that locks a run directory, restores its latest checkpoint, and saves new ones.

    Only the primary host accesses the directory. All hosts must call the methods together.

    Args:
        workdir: The run directory.
        metadata: The run to start or resume.
        train_step: The step, which defines the structure of the training state.
        image_count: The number of training images.
        data: The data set's location, which run.json records.
        init: The run whose weights a new run starts from, if any.
        manifest: The list of the training and validation images.

    Attributes:
        directory: The run directory on the primary host, and None on the others.
        step: The number of completed steps, as of the last save.
        best: The best checkpoint so far.
        stored_schedule: On the primary host of a resumed run, the schedule that the run had before.
    """

    def __init__(
        self,
        workdir: str | Path,
        metadata: RunMetadata,
        train_step: TrainStep,
        *,
        image_count: int,
        data: str | Path,
        init: str | Path | None,
        manifest: DataManifest,
    ) -> None:
        self.directory = RunDirectory(workdir) if hosts.is_primary_host() else None
        self.step = 0
        self.best: BestCheckpoint | None = None
        self.schedule = Schedule(metadata.config, image_count)
        self.stored_schedule: Schedule | None = None
        self._metadata = metadata
        self._train_step = train_step
        self._model = train_step.model
        self._vector_index = build_model_index(train_step.model)
        self._image_count = image_count
        self._data = str(data)
        self._init = init
        self._manifest = manifest
        self._scoring_settings = metadata.config.collect_scoring_settings()
        self._early_stopping_steps = 0  # 0 disables early stopping
        self._last_save_time = time.monotonic()
        self._exit_stack = contextlib.ExitStack()
        self._writer: AsyncCheckpointWriter | None = None
        self._next_state: TrainState | None = None  # on the host, until `start_training` returns it
        self._stale_best_variables: Variables | None = None  # set if they were scored under other eval settings
        self._needs_validation = False

    def __enter__(self) -> Self:
        check_hosts_agree(self._metadata)
        with contextlib.ExitStack() as exit_stack:
            if self.directory:
                stored = exit_stack.enter_context(self.directory.acquire_lock(self._metadata))
                if stored:
                    self._restore_checkpoints(self.directory, stored)
                self._writer = exit_stack.enter_context(AsyncCheckpointWriter(self.directory))
            self._broadcast_progress()
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stack.__exit__(*exception_info)

    def is_finished(self) -> bool:
        """Returns whether the run has reached its last step, or meets the early stopping criterion."""
        steps_since_best = self.step - self.best.step if self.best else 0
        should_stop_early = 0 < self._early_stopping_steps <= steps_since_best
        return self.step >= self.schedule.step_count or should_stop_early

    def update_scores(self, validate: Callable[[Variables, int], dict[str, float]]) -> None:
        """Scores the best checkpoint again if the eval settings have changed, and repeats a validation that failed.

        Args:
            validate: Takes variables and their step, and returns the validation metrics.
        """
        is_best_stale, needs_validation = hosts.broadcast_json(
            (self._stale_best_variables is not None, self._needs_validation), tuple[bool, bool]
        )
        if is_best_stale and self.best:
            logger.info(
                f"Scoring the best checkpoint (AP {self.best.score:.2f}) again, with the current eval settings."
            )
            variables = _broadcast_tree(self._stale_best_variables, lambda: get_abstract_variables(self._model))
            self._stale_best_variables = None
            metrics = validate(variables, self.best.step)
            self.best = BestCheckpoint(self.best.step, score=metrics.get(SCORE_METRIC, 0.0))
            if self.directory:
                update_best_metadata(self.directory, self.best.step, self._create_best_metadata(self.best.score))
        if needs_validation:
            state = _broadcast_tree(self._next_state, self._create_abstract_state)
            variables = unflatten_variables(self._model, state.ema_variables)
            metrics = validate(variables, self.step)
            if self.directory:
                update_logged_step(self.directory, self.step, metrics)
            best_metadata = self._update_best(self.step, metrics.get(SCORE_METRIC))
            if best_metadata and self._writer:
                self._writer.save_best(self.step, variables, best_metadata)

    def start_training(self) -> TrainState:
        """Records this start in run.json, and returns the restored or initial state, replicated on all devices."""
        state = self._next_state
        self._next_state = None
        if self.directory:
            if state is None:
                hyperparams = self.schedule.get_hyperparams(0)
                state = self._train_step.create_initial_state(self._create_initial_variables(), hyperparams)
            start = TrainingStart.create(self.step, devices=describe_mesh(self._train_step.mesh), data=self._data)
            starts = (*self._metadata.starts, start)
            self._metadata = dataclasses.replace(self._metadata, starts=starts, finished=False, best=None)
            self.directory.write_metadata(self._metadata)
            self.directory.write_manifest(self._manifest)
        return replicate(_broadcast_tree(state, self._create_abstract_state), self._train_step.mesh)

    def change_length(self, step_count: int, state: TrainState) -> None:
        """Sets `train.steps`, as a resume would. The next `start_training` stores it, and returns `state`."""
        config = self._metadata.config.with_steps(step_count)
        self._metadata = dataclasses.replace(self._metadata, config=config)
        self.schedule = Schedule(config, self._image_count, second_stage_from=self.schedule.second_stage_from)
        self._next_state = jax.device_get(state)

    def is_save_overdue(self) -> bool:
        """Returns whether the last save is older than `train.checkpoint_minutes`, or raises its error if it failed."""
        if self._writer:
            self._writer.raise_pending_error()
        return time.monotonic() - self._last_save_time > 60 * self._metadata.config.train.checkpoint_minutes

    def save(self, step: int, state: TrainState, *, score: float | None, needs_validation: bool) -> None:
        """Starts to save a checkpoint in the background.

        Args:
            step: The number of completed steps.
            state: The state after those steps.
            score: The validation AP, if this step has one. The highest so far is also saved as the best checkpoint.
            needs_validation: Whether this step's validation failed, so that a resume must repeat it.
        """

        def collect_items() -> tuple[Variables, Tree]:
            host_state = jax.device_get(state)  # JAX arrays are immutable, so the copy can be in the background too
            ema_variables = unflatten_variables(self._model, host_state.ema_variables)
            return ema_variables, encode_state(host_state, self._vector_index)

        best_metadata = self._update_best(step, score)
        if self._writer:
            self._writer.save(step, collect_items, best_metadata, needs_validation=needs_validation)
        self.step = step
        self._last_save_time = time.monotonic()

    def wait_for_saves(self) -> None:
        """Blocks on all hosts until the last save has ended. The primary host raises its error if it failed."""
        if self._writer:
            self._writer.raise_pending_error(wait=True)
        hosts.wait_for_all_hosts()

    def mark_finished(self) -> None:
        """Records in run.json that the run has finished, with its best checkpoint."""
        if self.directory:
            self.directory.write_metadata(dataclasses.replace(self._metadata, finished=True, best=self.best))

    def _restore_checkpoints(self, directory: RunDirectory, stored: RunMetadata) -> None:
        latest, best = load_resume_checkpoints(
            directory,
            get_abstract_variables(self._model),
            functools.partial(decode_state, abstract_state=self._create_abstract_state(), index=self._vector_index),
        )
        had_checkpoint = stored.finished or any(start.step > 0 for start in stored.starts)
        if had_checkpoint and not latest:
            raise UserError(
                f"{directory} has no checkpoint in checkpoints/latest to resume from. Choose another --workdir, and "
                f"add --init {directory} to start from its weights."
            )
        if best:
            self.best = BestCheckpoint(best.step, score=best.metadata["score"])
            if best.metadata.get("scoring_settings") != self._scoring_settings:
                self._stale_best_variables = best.content
        if latest:
            self.step = latest.step
            self._next_state = latest.content
            self._needs_validation = latest.metadata["needs_validation"] and not stored.finished
            self.stored_schedule = Schedule(stored.config, self._image_count, stored.second_stage_from)
            self._metadata = dataclasses.replace(
                self._metadata, second_stage_from=stored.second_stage_from, starts=stored.starts
            )
            if self._init:
                logger.warning(f"--init is ignored, because {directory} has a checkpoint to resume from.")

    def _broadcast_progress(self) -> None:
        # Use the longer interval, so that a resume that validates more often does not trigger early stopping at once.
        validation_interval = self.schedule.validation_interval
        if self.stored_schedule:
            validation_interval = max(validation_interval, self.stored_schedule.validation_interval)
        local_progress = _Progress(
            step=self.step,
            best=self.best,
            second_stage_from=self._metadata.second_stage_from,
            early_stopping_steps=self._metadata.config.train.early_stopping_validations * validation_interval,
        )
        progress = hosts.broadcast_json(local_progress, _Progress)
        self.step = progress.step
        self.best = progress.best
        self.schedule = Schedule(self._metadata.config, self._image_count, progress.second_stage_from)
        self._early_stopping_steps = progress.early_stopping_steps

    def _update_best(self, step: int, score: float | None) -> dict[str, Any] | None:
        """Returns the metadata for a best checkpoint if `score` is the best so far. Of equal scores, the later wins."""
        if score is None:
            return None
        if self.best and (score < self.best.score or step <= self.best.step):
            return None
        self.best = BestCheckpoint(step, score)
        return self._create_best_metadata(score)

    def _create_best_metadata(self, score: float) -> dict[str, Any]:
        return {"score": score, "scoring_settings": self._scoring_settings}

    def _create_initial_variables(self) -> Variables:
        config = self._metadata.config
        if not self._init:
            return self._model.create_training_variables(config.seed)
        return transfer_variables(
            self._init, self._model, self._metadata.class_names, seed=config.seed, custom_code=get_custom_code(config)
        )

    def _create_abstract_state(self) -> TrainState:
        abstract_variables = get_abstract_variables(self._model)
        hyperparams = self.schedule.get_hyperparams(0)
        return jax.eval_shape(self._train_step.create_initial_state, abstract_variables, hyperparams)


def _broadcast_tree[Arrays](tree: Arrays | None, get_abstract_tree: Callable[[], Arrays]) -> Arrays:
    """Returns the primary host's `tree` on every host. The other hosts may pass None, and then need its shapes."""
    if tree is None:
        return hosts.broadcast_arrays(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), get_abstract_tree()))
    return hosts.broadcast_arrays(tree)
