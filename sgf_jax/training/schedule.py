"""A run's length, and its hyperparameters as functions of the step. The compiled step takes them as inputs."""

import math
from typing import NamedTuple

from sgf_jax.models.blocks import BATCH_NORM_MOMENTUM
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.fields import AUTO

_MIN_VALIDATION_INTERVAL = 250  # in steps, with train.validate_every=0
_MAX_VALIDATION_INTERVAL = 5000  # in steps, with train.validate_every=-1
_MIN_VALIDATION_COUNT = 3  # with train.validate_every=-1


class StepHyperparams(NamedTuple):
    """The hyperparameters of one training step."""

    learning_rate: float
    bias_learning_rate: float
    momentum: float
    weight_decay: float
    accumulation: int  # the number of batches whose gradients are summed for one update
    second_stage: bool  # whether the second stage's parameter groups train
    statistics_gain: float = 1.0  # a factor on the change of BatchNorm's running statistics
    adam_learning_rate_scale: float = (
        1.0  # under `orthogonal_adam`, a factor on the updates that are not orthogonalized
    )


class Schedule:
    """The step counts that follow from a config and the size of the training set.

    The learning rate is constant until the second stage has begun and `optimizer.hold_fraction` of the run has passed.
    It then decays linearly or by a half cosine, to `optimizer.final_learning_rate_fraction` of its peak. During the
    warmup, the learning rates, the momentum and the accumulation ramp linearly to their scheduled values.

    Args:
        config: A config with no automatic field left.
        image_count: The number of training images.
        second_stage_from: A resumed run's stored value, which a change of length must not move.

    Attributes:
        step_count: The length of the run.
        second_stage_from: The index of the second stage's first step.
        accumulation: The number of batches per optimizer update, after the warmup.
        mosaic_until: The index of the first step without mosaic augmentation.
        scale_ramp_steps: The number of steps over which progressive resizing reaches the full scale.
        validation_interval: The number of steps between validations.
    """

    def __init__(self, config: ExperimentConfig, image_count: int, second_stage_from: int | None = None) -> None:
        train = config.train
        optimizer = config.optimizer
        augment = config.augment
        self._optimizer_config = optimizer
        self._batch_size = train.batch_size

        self.steps_per_epoch = image_count * train.crops_per_image / train.batch_size
        self.step_count = train.steps or math.ceil(train.epochs * self.steps_per_epoch)
        if second_stage_from is None:
            second_stage_from = round(optimizer.first_stage_fraction * self.step_count)
        self.second_stage_from = second_stage_from

        warmup_steps = max(optimizer.warmup_epochs * self.steps_per_epoch, optimizer.warmup_min_steps)
        self.warmup_steps = round(min(warmup_steps, optimizer.warmup_max_fraction * self.step_count))

        requested_accumulation = round(optimizer.effective_batch_size / train.batch_size)
        max_accumulation = self.step_count // max(optimizer.min_updates, 1)
        self.accumulation = max(min(requested_accumulation, max_accumulation), 1)

        steps_without_mosaic = min(
            augment.epochs_without_mosaic * self.steps_per_epoch, augment.max_fraction_without_mosaic * self.step_count
        )
        self.mosaic_until = self.step_count - round(steps_without_mosaic)
        self.scale_ramp_steps = round(augment.scale_ramp_fraction * self.step_count)
        self.validation_interval = self._compute_validation_interval(train.validate_every)

    def is_validation_step(self, completed_steps: int) -> bool:
        """Returns whether the run validates after `completed_steps` steps."""
        return completed_steps % self.validation_interval == 0 or completed_steps == self.step_count

    def get_hyperparams(self, step_index: int) -> StepHyperparams:
        """Returns the hyperparameters of the step with this index, counted from 0."""
        config = self._optimizer_config
        learning_rate = self._compute_decayed_learning_rate(step_index)

        def apply_warmup(initial_value: float, final_value: float) -> float:
            if step_index >= self.warmup_steps:
                return final_value
            return initial_value + (final_value - initial_value) * step_index / self.warmup_steps

        is_last_step = step_index == self.step_count - 1
        return StepHyperparams(
            learning_rate=apply_warmup(0, learning_rate),
            bias_learning_rate=apply_warmup(config.warmup_bias_learning_rate, learning_rate),
            momentum=apply_warmup(config.warmup_momentum, config.momentum),
            # The configured decay is for the effective batch size. Scaling it keeps the decay per image constant.
            weight_decay=config.weight_decay * self.accumulation * self._batch_size / config.effective_batch_size,
            # The last step always updates, so that no accumulated gradient is discarded.
            accumulation=1 if is_last_step else round(apply_warmup(1, self.accumulation)),
            second_stage=step_index >= self.second_stage_from,
            # Bias correction, as in Adam. A residue of the initial variance of 1 would dominate the smallest variances.
            statistics_gain=1 / (1 - BATCH_NORM_MOMENTUM ** (step_index + 1)),
            adam_learning_rate_scale=config.adam_learning_rate_scale,
        )

    def _compute_decayed_learning_rate(self, step_index: int) -> float:
        """Returns the learning rate without the warmup."""
        config = self._optimizer_config
        decay_start = max(self.second_stage_from, round(config.hold_fraction * self.step_count))
        progress = max(step_index - decay_start, 0) / max(self.step_count - decay_start, 1)
        decayed_fraction = progress if config.schedule == "linear" else (1 - math.cos(math.pi * progress)) / 2
        return config.learning_rate * (1 - (1 - config.final_learning_rate_fraction) * decayed_fraction)

    def _compute_validation_interval(self, validate_every: int) -> int:
        if validate_every == AUTO:  # equal intervals
            validation_count = max(_MIN_VALIDATION_COUNT, math.ceil(self.step_count / _MAX_VALIDATION_INTERVAL))
            return math.ceil(self.step_count / validation_count)
        if validate_every == 0:  # an integer number of epochs
            epoch_count = math.ceil(_MIN_VALIDATION_INTERVAL / self.steps_per_epoch)
            return math.ceil(epoch_count * self.steps_per_epoch)
        return validate_every
