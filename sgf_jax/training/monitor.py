"""Monitors a run's steps: the progress bar, the logged metrics, and the check for divergence."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from sgf_jax.console import ProgressBar
from sgf_jax.errors import UserError
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.schema.sections import TrainConfig
from sgf_jax.training.logs import MetricsWriter
from sgf_jax.training.schedule import Schedule
from sgf_jax.training.step import StepMetrics

_MAX_CONSECUTIVE_SKIPPED_STEPS = 20


class _StepRecord(NamedTuple):
    step: int
    metrics: StepMetrics
    seconds: float  # since the previous step
    data_wait_seconds: float  # the part of `seconds` that was spent waiting for the batch


class TrainingMonitor(contextlib.ExitStack):
    """A context that shows progress and logs metrics. Steps are counted from 1.

    Each step's metrics are read one step late, so that the device never waits for the host.

    Args:
        directory: The run, or None on a host that writes no logs.
        config: The config's `train` section.
        schedule: The run's schedule.
        start_step: The number of steps that were completed earlier.
    """

    def __init__(
        self, directory: RunDirectory | None, config: TrainConfig, schedule: Schedule, start_step: int
    ) -> None:
        super().__init__()
        self._config = config
        self._schedule = schedule
        self._writer: MetricsWriter | None = None
        if directory:
            self._writer = self.enter_context(contextlib.closing(MetricsWriter(directory, start_step)))
        self._progress_bar = self.enter_context(
            ProgressBar("Training", total=schedule.step_count, unit="steps", completed=start_step)
        )
        self._pending_record: _StepRecord | None = None  # its metrics are still on the device
        self._unlogged_records: list[_StepRecord] = []
        self._timer_start = time.perf_counter()
        self._data_wait_seconds = 0.0
        self._consecutive_skipped_steps = 0

    def time_batches[Item](self, batches: Iterable[Item]) -> Iterator[Item]:
        """Yields `batches`, and measures the time spent waiting for each."""
        request_time = time.perf_counter()
        for batch in batches:
            self._data_wait_seconds = time.perf_counter() - request_time
            yield batch
            request_time = time.perf_counter()

    def record_step(self, step: int, metrics: StepMetrics) -> None:
        """Queues the metrics of `step`, and processes those of the previous step.

        Raises:
            UserError: If too many consecutive steps were not finite.
        """
        previous_record = self._pending_record
        if previous_record:
            self._process_record(previous_record)
            if previous_record.step % self._config.log_every == 0:
                self._write_log_line(extra_metrics={})
        self._pending_record = _StepRecord(
            step, metrics, seconds=self._restart_timer(), data_wait_seconds=self._data_wait_seconds
        )

    @contextlib.contextmanager
    def pause(self) -> Iterator[dict[str, float]]:
        """Waits for the last recorded step, and excludes the time in this context from the throughput.

        Yields:
            A dictionary for additional metrics, which are logged in that step's line.
        """
        record = self._pending_record
        assert record is not None
        jax.block_until_ready(record.metrics)
        self._process_record(record._replace(seconds=record.seconds + self._restart_timer()))
        self._pending_record = None
        extra_metrics: dict[str, float] = {}
        try:
            yield extra_metrics
        finally:
            self._restart_timer()
            if self._schedule.is_validation_step(record.step) or record.step % self._config.log_every == 0:
                self._write_log_line(extra_metrics)

    def _restart_timer(self) -> float:
        """Returns the seconds since the previous call."""
        previous_start = self._timer_start
        self._timer_start = time.perf_counter()
        return self._timer_start - previous_start

    def _process_record(self, record: _StepRecord) -> None:
        """Copies a step's metrics to the host, advances the progress bar, and checks for divergence."""
        metrics = jax.device_get(record.metrics)
        self._unlogged_records.append(record._replace(metrics=metrics))
        self._progress_bar.advance(note=f"loss {metrics['loss']:.3f}")
        if _are_all_finite(metrics):
            self._consecutive_skipped_steps = 0
        else:
            self._consecutive_skipped_steps += 1
        if self._consecutive_skipped_steps >= _MAX_CONSECUTIVE_SKIPPED_STEPS:
            raise UserError(
                f"Training diverged at step {record.step}: the last {_MAX_CONSECUTIVE_SKIPPED_STEPS} steps were not "
                "finite. Saved checkpoints are intact. Start a new run with a lower --config.optimizer.learning_rate."
            )

    def _write_log_line(self, extra_metrics: Mapping[str, float]) -> None:
        """Logs the mean of each metric over the finite steps since the previous line, or None if there was none."""
        records = self._unlogged_records
        self._unlogged_records = []
        last_record = records[-1]
        finite_metrics = [record.metrics for record in records if _are_all_finite(record.metrics)]
        line: dict[str, float | None] = {}
        for name in last_record.metrics:
            values = [float(metrics[name]) for metrics in finite_metrics]
            line[name] = float(np.mean(values)) if values else None
        total_seconds = sum(record.seconds for record in records)
        line |= {
            "skipped_steps": int(last_record.metrics["skipped_steps"]),
            "epoch": last_record.step / self._schedule.steps_per_epoch,
            "rate": self._schedule.get_hyperparams(last_record.step - 1).learning_rate,
            "images_per_second": len(records) * self._config.batch_size / total_seconds,
            "data_wait_share": sum(record.data_wait_seconds for record in records) / total_seconds,
            **extra_metrics,
        }
        if self._writer:
            self._writer.write(last_record.step, line)


def _are_all_finite(metrics: StepMetrics) -> bool:
    return all(math.isfinite(value) for value in metrics.values())
