"""The training loop, and `train`, which sets it up from a config, a data set and a run directory."""

import contextlib
import dataclasses
import time
from collections.abc import Collection
from pathlib import Path

import jax

from sgf_jax.allocator import trim_heap
from sgf_jax.console import get_logger, truncate_list
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.split import Split
from sgf_jax.distributed import hosts
from sgf_jax.distributed.mesh import check_batch_divisible, create_global_mesh
from sgf_jax.inference.detector import Detector, NonFiniteScoresError
from sgf_jax.inference.evaluate import check_scorable, validate
from sgf_jax.input_pipeline.loader import TrainLoader
from sgf_jax.interrupts import catch_stop_signals
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import Variables
from sgf_jax.runs.directory import check_resumable, check_shared_workdir
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.fields import AUTO
from sgf_jax.schema.resume import list_retained_fields
from sgf_jax.training.autoconfig import resolve_config
from sgf_jax.training.compiled_step import CompiledStep
from sgf_jax.training.flattening import unflatten_variables
from sgf_jax.training.memory import compute_cache_bytes, translate_training_oom_errors
from sgf_jax.training.messages import describe_length_change, describe_scale_problem, describe_start
from sgf_jax.training.monitor import TrainingMonitor
from sgf_jax.training.schedule import Schedule
from sgf_jax.training.session import SCORE_METRIC, TrainingSession
from sgf_jax.training.startup import (
    adapt_to_modalities,
    build_new_run_config,
    build_resumed_config,
    check_hosts_agree,
    open_training_data,
    read_stored_metadata,
)
from sgf_jax.training.step import TrainState, TrainStep
from sgf_jax.training.time_budget import TimeBudget, measure_time_budget

logger = get_logger(__name__)

_SAVE_OVERDUE_FLAG = 1  # its index in the flags that the hosts exchange after each step


def train(
    config: ExperimentConfig,
    data: str | Path,
    workdir: str | Path,
    init: str | Path | None = None,
    *,
    overridden_fields: Collection[str] = (),
) -> None:
    """Trains on all devices of all hosts, or resumes from the latest checkpoint in `workdir`.

    Args:
        config: The requested config, which may have automatic fields.
        data: The path or URL of a data set.
        workdir: The path or URL of the run directory.
        init: A run whose weights a new run starts from.
        overridden_fields: The dotted names of the fields that the user set explicitly. A resume takes those from
            `config`, even where they have their default values.

    Raises:
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once the current step has been saved.
    """
    start_time = time.monotonic()
    mesh = create_global_mesh()
    if jax.default_backend() == "tpu" and jax.process_count() > 1:
        check_shared_workdir(workdir)

    requested = config
    stored = read_stored_metadata(workdir)
    if stored:
        config = build_resumed_config(requested, stored, workdir=workdir, overridden_fields=overridden_fields)
    else:
        config = build_new_run_config(requested, init=init, overridden_fields=overridden_fields)
    if config.train.batch_size != AUTO:
        check_batch_divisible(config.train.batch_size, mesh, flag="--config.train.batch_size")

    partition, manifest = open_training_data(Dataset(data, config.data), workdir=workdir, stored=stored, init=init)
    training_split = partition.training
    validation_split = partition.validation
    if validation_split:
        check_scorable(training_split.class_names, validation_split)
    logger.info(str(training_split))
    logger.info(str(validation_split or "There is no validation split, so the latest checkpoint will be used."))

    config = adapt_to_modalities(config, training_split)
    config, choice_messages = resolve_config(config, training_split, mesh)
    model = build_model(config, len(training_split.class_names))
    train_step = TrainStep.from_config(model, mesh, config)
    compiled_step = CompiledStep(train_step, config.train)
    loader = TrainLoader(training_split, config, model, compute_cache_bytes(config.train))
    metadata = RunMetadata(
        config,
        training_split.class_names,
        training_scale=loader.scale,
        training_images=training_split.summary.names_digest,
        second_stage_from=0,  # set below, when the length is known
        alignment=training_split.summary.alignment,
        training_image_size=loader.image_size,
    )
    if stored:
        check_resumable(stored, metadata, location=workdir)  # before any time is spent on measurements
        retained_fields = list_retained_fields(config, requested)
        if retained_fields:
            logger.info(f"The run keeps its stored config, which has {', '.join(truncate_list(retained_fields))}.")
    for message in choice_messages:
        logger.info(message)
    scale_problem = describe_scale_problem(loader.scale, loader.median_object_size)
    if scale_problem:
        logger.warning(scale_problem)

    with translate_training_oom_errors(config.train):
        budget = None
        if config.train.minutes and not config.train.steps:
            check_hosts_agree(metadata)
            budget, step_count = measure_time_budget(metadata, compiled_step, loader, partition, start_time=start_time)
            config = config.with_steps(step_count)
        image_count = len(training_split)
        second_stage_from = Schedule(config, image_count).second_stage_from
        metadata = dataclasses.replace(metadata, config=config, second_stage_from=second_stage_from)
        with TrainingSession(
            workdir, metadata, train_step, image_count=image_count, data=data, init=init, manifest=manifest
        ) as session:
            # The minutes of a resumed run include its earlier starts, so the deadline applies only to a new run.
            enforced_budget = None if stored else budget
            _TrainingLoop(session, metadata, compiled_step, loader, validation_split, enforced_budget).run()
            best = session.best
            if best:
                logger.info(f"Best validation AP: {best.score:.2f}, at step {best.step}. The run is in {workdir}")


@dataclasses.dataclass(frozen=True)
class _TrainingLoop:
    """Takes a session's remaining steps, with its validations and checkpoints. Steps are counted from 1."""

    session: TrainingSession
    metadata: RunMetadata
    compiled_step: CompiledStep
    loader: TrainLoader
    validation_split: Split | None
    budget: TimeBudget | None  # if set, the run's length is corrected to meet its deadline

    def run(self) -> None:
        """Trains until the run has finished."""
        if self.validation_split:
            self.session.update_scores(self._validate_variables)
        self._log_start()
        while not self.session.is_finished():
            self._train_with_current_schedule()
        self.session.mark_finished()

    def _log_start(self) -> None:
        session = self.session
        if session.is_finished():
            logger.info(
                f"This run has finished, at step {session.step}. To continue it, increase its length or "
                "train.early_stopping_validations."
            )
            return
        mesh = self.compiled_step.train_step.mesh
        logger.info(describe_start(self.metadata.config, mesh, session.schedule, start_step=session.step))
        if session.stored_schedule and session.stored_schedule.step_count != session.schedule.step_count:
            logger.info(describe_length_change(session.stored_schedule, session.schedule, start_step=session.step))

    def _train_with_current_schedule(self) -> None:
        """Trains until the run finishes, or until the time budget changes its length."""
        session = self.session
        train_config = self.metadata.config.train
        state = session.start_training()
        schedule = session.schedule
        batches = self.loader.iterate_batches(
            start=session.step,
            stop=schedule.step_count,
            mosaic_until=schedule.mosaic_until,
            rows=hosts.get_host_shard(train_config.batch_size),
            scale_ramp_steps=schedule.scale_ramp_steps,
        )
        flags = hosts.DistributedFlags()
        with (
            contextlib.closing(batches),
            catch_stop_signals() as stop_event,
            TrainingMonitor(session.directory, train_config, schedule, start_step=session.step) as monitor,
        ):
            for step, batch in enumerate(monitor.time_batches(batches), start=session.step + 1):
                state, metrics = self.compiled_step(state, batch, schedule.get_hyperparams(step - 1))
                monitor.record_step(step, metrics)
                should_stop, is_save_overdue = flags.exchange([stop_event.is_set(), session.is_save_overdue()])
                is_save_scheduled = schedule.is_validation_step(step) or step % train_config.checkpoint_every == 0
                if not (is_save_scheduled or should_stop or is_save_overdue):
                    continue

                self._validate_and_save(step, state, monitor)
                flags.clear(_SAVE_OVERDUE_FLAG)
                if should_stop or session.is_finished():
                    session.wait_for_saves()  # inside `catch_stop_signals`, where a repeated SIGTERM is harmless
                if session.is_finished():
                    if step < schedule.step_count:
                        validation_count = train_config.early_stopping_validations
                        logger.info(f"Stopped early: the AP has not improved in {validation_count} validations.")
                    return
                if should_stop:
                    logger.info(f"Stopping at step {step}. The same command resumes from this step.")
                    raise KeyboardInterrupt
                if self._correct_length(step, state):
                    return

    def _validate_and_save(self, step: int, state: TrainState, monitor: TrainingMonitor) -> None:
        """Validates if `step` is a validation step, and saves it. A validation error is raised after the save."""
        validation_error = None
        with monitor.pause() as metrics:
            if self.validation_split and self.session.schedule.is_validation_step(step):
                trim_heap()
                model = self.compiled_step.train_step.model
                variables = unflatten_variables(model, jax.device_get(state.ema_variables))
                try:
                    metrics.update(self._validate_variables(variables, step))
                except Exception as error:
                    validation_error = error
        self.session.save(step, state, score=metrics.get(SCORE_METRIC), needs_validation=validation_error is not None)
        if validation_error:
            self.session.wait_for_saves()
            logger.warning(f"Validation failed. Step {step} is saved, and the same command validates it and resumes.")
            raise validation_error

    def _validate_variables(self, variables: Variables, step: int) -> dict[str, float]:
        """Returns the validation metrics under their logged names, or none if the model's scores are not finite."""
        assert self.validation_split is not None
        try:
            scores = validate(Detector(self.metadata, variables), self.validation_split)
        except NonFiniteScoresError as error:  # this can happen early in training, and later steps recover
            logger.warning(f"Step {step} is not scored. {error}")
            return {}
        logger.info(f"Step {step}: {scores}")
        return {f"val/{name}": value for name, value in scores.overall.items() if value is not None}

    def _correct_length(self, step: int, state: TrainState) -> bool:
        """Changes the run's length if it would miss its deadline, and returns whether it has changed."""
        if not self.budget:
            return False
        old_step_count = self.session.schedule.step_count
        step_count = self.budget.correct_step_count(old_step_count, step=step, current_time=time.monotonic())
        step_count = hosts.broadcast_json(step_count, int)
        if step_count == old_step_count:
            return False
        logger.info(f"The training speed has changed, so the run now has {step_count} steps, to end on time.")
        self.session.wait_for_saves()
        self.session.change_length(step_count, state)
        return True
