"""Converts `train.minutes` to a number of steps, by timing real steps and a part of a validation.

The timed steps are discarded, so the run is the same as one that was given that number as `train.steps`. The number is
corrected only if the machine's speed changes enough to miss the time limit.
"""

import bisect
import contextlib
import dataclasses
import itertools
import math
import time

import jax

from sgf_jax.allocator import trim_heap
from sgf_jax.console import get_logger
from sgf_jax.datasets.partition import Partition
from sgf_jax.datasets.split import Split
from sgf_jax.distributed import hosts
from sgf_jax.distributed.mesh import replicate
from sgf_jax.inference.detector import Detector, NonFiniteScoresError
from sgf_jax.inference.evaluate import validate
from sgf_jax.input_pipeline.loader import TrainLoader
from sgf_jax.models.detection_model import DetectionModel, initialize_variables
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.training.compiled_step import CompiledStep
from sgf_jax.training.schedule import Schedule

logger = get_logger(__name__)

MIN_STEPS = 10

_MAX_STEPS = 10**9
_MEASUREMENT_FRACTION = 0.01  # of the time limit, spent on timed steps
_MAX_MEASUREMENT_SECONDS = 60
_WARMUP_STEPS = 2  # they compile the step, and allocate its scratch memory
_PROBE_STEPS = 3  # they estimate how many steps fit in the measurement
_TIMED_IMAGES_PER_HOST = 8  # of the validation split
_TOLERANCE_FRACTION = 0.04  # of the time limit, by which the run may end early or late without a correction
_MIN_TOLERANCE_SECONDS = 20


@dataclasses.dataclass(frozen=True)
class TimeBudget:
    """A run's time limit and its measured costs. Times are values of `time.monotonic`."""

    config: ExperimentConfig
    image_count: int  # of the training split
    step_seconds: float
    validation_seconds: float
    first_step_time: float
    deadline: float

    def compute_step_count(self, seconds: float) -> int:
        """Returns the largest number of steps that fits in `seconds` together with its validations."""
        candidates = range(MIN_STEPS, _MAX_STEPS)
        fitting_count = bisect.bisect(
            candidates, seconds, key=lambda step_count: self._estimate_seconds(step_count, step=step_count)
        )
        return candidates[max(fitting_count - 1, 0)]

    def correct_step_count(self, step_count: int, *, step: int, current_time: float) -> int:
        """Returns `step_count` if the run is on time at `step`, and otherwise the count that meets the deadline."""
        estimated_elapsed_seconds = self._estimate_seconds(step_count, step=step)
        estimated_remaining_seconds = self._estimate_seconds(step_count, step=step_count) - estimated_elapsed_seconds
        slowdown = (current_time - self.first_step_time) / estimated_elapsed_seconds
        end_time = current_time + slowdown * estimated_remaining_seconds
        tolerance_seconds = max(_TOLERANCE_FRACTION * 60 * self.config.train.minutes, _MIN_TOLERANCE_SECONDS)
        if abs(end_time - self.deadline) <= tolerance_seconds:
            return step_count
        corrected_count = self.compute_step_count(estimated_elapsed_seconds + (self.deadline - current_time) / slowdown)
        min_count = min(step + MIN_STEPS, step_count)  # even a late run needs steps to end its schedule
        return max(corrected_count, min_count)

    def _estimate_seconds(self, step_count: int, *, step: int) -> float:
        """Returns the time that a run of `step_count` steps takes to reach `step`, at the measured speed."""
        interval = Schedule(self.config.with_steps(step_count), self.image_count).validation_interval
        validation_count = math.ceil(step / interval) if step == step_count else step // interval
        return step * self.step_seconds + validation_count * self.validation_seconds


def measure_time_budget(
    metadata: RunMetadata, compiled_step: CompiledStep, loader: TrainLoader, partition: Partition, *, start_time: float
) -> tuple[TimeBudget, int]:
    """Returns the budget, and the number of steps that ends the run `train.minutes` after `start_time`.

    `start_time` is a value of `time.monotonic`. All hosts must call this function together.
    """
    config = metadata.config
    image_count = len(partition.training)
    logger.info(f"Compiling and timing the step, to fit the run into {config.train.minutes:g} minutes.")
    validation_seconds = 0.0
    if partition.validation:
        validation_seconds = _measure_validation_seconds(metadata, compiled_step.train_step.model, partition.validation)
    step_seconds = _measure_step_seconds(config, compiled_step, loader, image_count)
    budget = TimeBudget(
        config,
        image_count=image_count,
        step_seconds=step_seconds,
        validation_seconds=validation_seconds,
        first_step_time=time.monotonic(),
        deadline=start_time + 60 * config.train.minutes,
    )
    step_count = hosts.broadcast_json(budget.compute_step_count(budget.deadline - budget.first_step_time), int)
    message = (
        f"Length: {step_count} steps, at {step_seconds:.3g} s per step and {validation_seconds:.0f} s per validation."
    )
    if step_count == MIN_STEPS:
        message += " Compilation has used up train.minutes, so this is the minimum."
    logger.info(message)
    return budget, step_count


def _measure_step_seconds(
    config: ExperimentConfig, compiled_step: CompiledStep, loader: TrainLoader, image_count: int
) -> float:
    """Returns the mean seconds per step, including the wait for data."""
    train_step = compiled_step.train_step
    hyperparams = Schedule(config.with_steps(_MAX_STEPS), image_count).get_hyperparams(0)
    state = train_step.create_initial_state(initialize_variables(train_step.model, config.seed), hyperparams)
    state = replicate(jax.device_get(state), train_step.mesh)
    loader.fill_cache()  # or the timed steps would wait for decoding, which later steps do not
    batches = loader.iterate_batches(
        start=0, stop=_MAX_STEPS, mosaic_until=_MAX_STEPS, rows=hosts.get_host_shard(config.train.batch_size)
    )

    def time_steps(step_count: int) -> float:
        nonlocal state
        start_time = time.monotonic()
        for batch in itertools.islice(batches, step_count):
            state, _ = compiled_step(state, batch, hyperparams)
        jax.block_until_ready(state)
        return (time.monotonic() - start_time) / step_count

    with contextlib.closing(batches):
        time_steps(_WARMUP_STEPS)
        measurement_seconds = min(_MEASUREMENT_FRACTION * 60 * config.train.minutes, _MAX_MEASUREMENT_SECONDS)
        step_count = max(round(measurement_seconds / time_steps(_PROBE_STEPS)), _PROBE_STEPS)
        return time_steps(hosts.broadcast_json(step_count, int))  # all hosts must take the same number of steps


def _measure_validation_seconds(metadata: RunMetadata, model: DetectionModel, split: Split) -> float:
    """Returns the seconds per validation, extrapolated from evenly spaced images of `split`."""
    sample_size = min(_TIMED_IMAGES_PER_HOST * jax.process_count(), len(split))
    sample = split.select([index * len(split) // sample_size for index in range(sample_size)])
    detector = Detector(metadata, jax.device_get(initialize_variables(model, metadata.config.seed)))

    def time_validation() -> float:
        start_time = time.monotonic()
        with contextlib.suppress(NonFiniteScoresError):
            validate(detector, sample)
        return time.monotonic() - start_time

    time_validation()  # compiles the detector
    seconds = time_validation() * len(split) / sample_size
    trim_heap()
    return seconds
