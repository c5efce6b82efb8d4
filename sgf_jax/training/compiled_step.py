"""The training step as a function of this host's batches, compiled on its first call."""

import jax

from sgf_jax.allocator import trim_heap
from sgf_jax.distributed.mesh import shard_batch
from sgf_jax.input_pipeline.loader import Batch
from sgf_jax.ops.backend import limit_work_in_flight
from sgf_jax.schema.sections import TrainConfig
from sgf_jax.training.memory import HeapTrimmer, check_step_fits
from sgf_jax.training.schedule import StepHyperparams
from sgf_jax.training.step import StepMetrics, TrainState, TrainStep


class CompiledStep:
    """Runs a `TrainStep`. It also checks that the step fits in memory, and keeps a CPU run's heap from growing."""

    def __init__(self, train_step: TrainStep, train_config: TrainConfig) -> None:
        self.train_step = train_step
        self._train_config = train_config
        self._executable: jax.stages.Compiled | None = None

    def __call__(self, state: TrainState, batch: Batch, hyperparams: StepHyperparams) -> tuple[TrainState, StepMetrics]:
        """Returns the new state and the step's metrics. `batch` is this host's shard of the global batch."""
        sharded_batch = shard_batch(batch, self.train_step.mesh)
        if self._executable is None:
            self._executable = self.train_step.compile(state, sharded_batch, hyperparams)
            trim_heap()
            check_step_fits(self._executable, self._train_config)
            self._heap_trimmer = HeapTrimmer(self._executable)
        state, metrics = self._executable(state, sharded_batch, hyperparams)
        limit_work_in_flight(state)
        self._heap_trimmer.trim_if_needed()
        return state, metrics
