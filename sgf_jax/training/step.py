"""One training step: the loss, gradient accumulation, the optimizer update and the EMA of the variables."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from sgf_jax.distributed.mesh import make_data_parallel
from sgf_jax.input_pipeline.loader import Batch
from sgf_jax.models.detection_model import DetectionModel, Scalar, Variables
from sgf_jax.ops.backend import get_compiler_options
from sgf_jax.ops.remat import use_remat
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.structures import ImageSize
from sgf_jax.training.flattening import (
    STATISTICS,
    FlatVariables,
    flatten_variables,
    list_kernel_shapes,
    unflatten_variables,
)
from sgf_jax.training.optimizer import build_optimizer
from sgf_jax.training.schedule import StepHyperparams

StepMetrics = dict[str, Scalar]


class TrainState(NamedTuple):
    """Everything that a training step changes. The field names are keys in checkpoints."""

    variables: FlatVariables
    ema_variables: FlatVariables  # the exponential moving average of `variables`, which validates and predicts
    opt_state: Any
    accumulated_gradients: FlatVariables  # the sum over the batches since the last optimizer update
    accumulated_batch_count: Int[Array, ""]
    update_count: Int[Array, ""]
    skipped_step_count: Int[Array, ""]  # of steps with a non-finite loss, gradient or statistic


@dataclass(frozen=True)
class TrainStep:
    """The training step, with its static settings. Runs whose `TrainStep` objects are equal share a compilation."""

    model: DetectionModel
    mesh: Mesh
    optimizer_name: str
    clip_norm: float
    ema_decay: float
    ema_warmup_updates: float
    remat: bool

    @classmethod
    def from_config(cls, model: DetectionModel, mesh: Mesh, config: ExperimentConfig) -> Self:
        """Returns the step that trains `model` on the devices of `mesh`."""
        return cls(
            model=model,
            mesh=mesh,
            optimizer_name=config.optimizer.name,
            clip_norm=config.optimizer.clip_norm,
            ema_decay=config.optimizer.ema_decay,
            ema_warmup_updates=config.optimizer.ema_warmup_updates,
            remat=config.train.remat,
        )

    @functools.partial(jax.jit, static_argnums=0)
    def create_initial_state(self, variables: Variables, hyperparams: StepHyperparams) -> TrainState:
        """Returns the state before the first step, whose EMA equals `variables`."""
        flat_variables = flatten_variables(self.model, variables)
        parameters = _select_parameters(flat_variables)
        zero = jnp.zeros((), int)
        return TrainState(
            variables=flat_variables,
            ema_variables=flat_variables,
            opt_state=self._build_optimizer(hyperparams).init(parameters),
            accumulated_gradients=optax.tree.zeros_like(parameters),
            accumulated_batch_count=zero,
            update_count=zero,
            skipped_step_count=zero,
        )

    @functools.partial(jax.jit, static_argnums=0)
    def run(self, state: TrainState, batch: Batch, hyperparams: StepHyperparams) -> tuple[TrainState, StepMetrics]:
        """Returns the state after one batch, which is sharded over the mesh, and the metrics to log."""
        compute_gradients = make_data_parallel(self._compute_gradients, self.mesh, per_image=False)
        gradients, (statistics, metrics) = compute_gradients(state.variables, batch)
        return self.apply_gradients(state, gradients, statistics, metrics, hyperparams)

    def compile(self, state: TrainState, batch: Batch, hyperparams: StepHyperparams) -> jax.stages.Compiled:
        """Returns `run`, compiled with the back end's options for arguments of these shapes and shardings."""
        return TrainStep.run.lower(self, state, batch, hyperparams).compile(get_compiler_options())

    def apply_gradients(
        self,
        state: TrainState,
        gradients: FlatVariables,
        statistics: FlatVariables,
        metrics: StepMetrics,
        hyperparams: StepHyperparams,
    ) -> tuple[TrainState, StepMetrics]:
        """Accumulates `gradients`, and applies the optimizer once `hyperparams.accumulation` batches are summed.

        If the loss, a gradient or a statistic is not finite, only `skipped_step_count` changes.

        Args:
            state: The state before the batch.
            gradients: The batch's gradients.
            statistics: BatchNorm's running statistics after the batch, without bias correction.
            metrics: The batch's `loss` and its terms.
            hyperparams: The values that the schedule gives for this step.

        Returns:
            The new state, and `metrics` with `gradient_norm` and `skipped_steps` added.
        """
        gradient_norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(metrics["loss"] + gradient_norm + optax.tree.sum(statistics))
        old_statistics = state.variables[STATISTICS]
        new_statistics = old_statistics + hyperparams.statistics_gain * (statistics[STATISTICS] - old_statistics)
        accumulated_state = state._replace(
            variables=state.variables | {STATISTICS: new_statistics},
            accumulated_gradients=optax.tree.add(state.accumulated_gradients, gradients),
            accumulated_batch_count=state.accumulated_batch_count + 1,
        )
        is_update_due = accumulated_state.accumulated_batch_count >= hyperparams.accumulation
        updated_state = self._apply_optimizer(accumulated_state, hyperparams)
        advanced_state = _select_state(is_update_due, if_true=updated_state, if_false=accumulated_state)
        skipped_state = state._replace(skipped_step_count=state.skipped_step_count + 1)
        new_state = _select_state(is_finite, if_true=advanced_state, if_false=skipped_state)
        return new_state, metrics | {"gradient_norm": gradient_norm, "skipped_steps": new_state.skipped_step_count}

    def _compute_gradients(
        self, flat_variables: FlatVariables, batch: Batch
    ) -> tuple[FlatVariables, tuple[FlatVariables, StepMetrics]]:
        """Returns the gradients, with the new running statistics and the metrics. It runs on each device's shard."""

        def compute_loss(parameters: FlatVariables) -> tuple[Scalar, tuple[FlatVariables, StepMetrics]]:
            variables = unflatten_variables(self.model, flat_variables | parameters)
            with use_remat(self.remat):
                outputs, mutated_variables = self.model.module.apply(
                    variables, batch.images, train=True, mutable="batch_stats"
                )
            loss, metrics = self.model.compute_loss(outputs, batch.targets, ImageSize.from_shape(batch.images.shape))
            statistics = flatten_variables(self.model, dict(mutated_variables))
            return loss, (statistics, metrics)

        # The loss is already summed over devices, so its gradient needs no separate all-reduce.
        return jax.grad(compute_loss, has_aux=True)(_select_parameters(flat_variables))

    def _build_optimizer(self, hyperparams: StepHyperparams) -> optax.GradientTransformation:
        return build_optimizer(
            self.optimizer_name,
            clip_norm=self.clip_norm,
            hyperparams=hyperparams,
            kernel_shapes=list_kernel_shapes(self.model),
        )

    def _apply_optimizer(self, state: TrainState, hyperparams: StepHyperparams) -> TrainState:
        """Returns the state after one optimizer update and one EMA update, with the accumulator reset."""
        optimizer = self._build_optimizer(hyperparams)
        parameters = _select_parameters(state.variables)
        updates, opt_state = optimizer.update(state.accumulated_gradients, state.opt_state, parameters)
        variables = state.variables | optax.tree.add(parameters, updates)
        update_count = state.update_count + 1
        # The decay ramps up from 0, so that the EMA forgets the initial weights quickly.
        ema_step_size = 1 - self.ema_decay * (1 - jnp.exp(-update_count / self.ema_warmup_updates))
        ema_variables = jax.tree.map(lambda ema, new: ema + ema_step_size * (new - ema), state.ema_variables, variables)
        return TrainState(
            variables=variables,
            ema_variables=ema_variables,
            opt_state=opt_state,
            accumulated_gradients=optax.tree.zeros_like(state.accumulated_gradients),
            accumulated_batch_count=jnp.zeros_like(state.accumulated_batch_count),
            update_count=update_count,
            skipped_step_count=state.skipped_step_count,
        )


def _select_parameters(flat_variables: FlatVariables) -> FlatVariables:
    return {group: vector for group, vector in flat_variables.items() if group != STATISTICS}


def _select_state(condition: Bool[Array, ""], *, if_true: TrainState, if_false: TrainState) -> TrainState:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)
