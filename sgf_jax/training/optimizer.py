"""The optimizer, which updates one flat vector per parameter group."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax

from sgf_jax.models.detection_model import SECOND_STAGE_PREFIX
from sgf_jax.runs.trees import Shape
from sgf_jax.training.orthogonalization import orthogonalize_kernels
from sgf_jax.training.schedule import StepHyperparams

_ORTHOGONAL_ADAM_SECOND_MOMENT_DECAY = 0.99


def build_optimizer(
    name: str, clip_norm: float, hyperparams: StepHyperparams, kernel_shapes: Sequence[Shape]
) -> optax.GradientTransformation:
    """Returns the optimizer with one step's `hyperparams`.

    Gradients are clipped by their global norm, converted to an update direction, and scaled by the learning rate.
    Biases have their own learning rate, and only kernels have weight decay. The second stage's parameter groups are
    frozen until `hyperparams.second_stage` is true. The state has the same structure in both stages, so the moments
    carry over and the training step compiles once.

    The update directions are:

    - `sgd`: Nesterov momentum, with the weight decay added to the gradient.
    - `adamw`: Adam, with decoupled weight decay.
    - `orthogonal_adam`: Adam with Nesterov momentum, whose update is then orthogonalized for each kernel that mixes
      channels, with decoupled weight decay. This is not the published Muon, which orthogonalizes the momentum of the
      raw gradient and has no second moment.

    Args:
        name: `sgd`, `adamw` or `orthogonal_adam`.
        clip_norm: The maximum global L2 norm of the gradients.
        hyperparams: The scheduled values, which may be traced.
        kernel_shapes: The shapes of the variables in the vector `kernel`, in their order.
    """
    direction = _build_update_direction(name, hyperparams, kernel_shapes)
    scale_weights = optax.scale(-hyperparams.learning_rate)
    scale_biases = optax.scale(-hyperparams.bias_learning_rate)
    # The names of the transformations that have state are keys in checkpoints.
    return optax.named_chain(
        ("freeze", _gate_second_stage(optax.identity(), hyperparams)),  # so that clipping ignores frozen parameters
        ("clip", optax.clip_by_global_norm(clip_norm)),
        ("first_stage", optax.masked(direction, _create_mask(lambda group: not group.startswith(SECOND_STAGE_PREFIX)))),
        ("second_stage", _gate_second_stage(direction, hyperparams)),
        ("learning_rate", optax.masked(scale_weights, _create_mask(lambda group: not group.endswith("bias")))),
        ("bias_learning_rate", optax.masked(scale_biases, _create_mask(lambda group: group.endswith("bias")))),
    )


def _build_update_direction(
    name: str, hyperparams: StepHyperparams, kernel_shapes: Sequence[Shape]
) -> optax.GradientTransformation:
    weight_decay = optax.add_decayed_weights(
        hyperparams.weight_decay, mask=_create_mask(lambda group: group.endswith("kernel"))
    )
    if name == "sgd":
        return optax.named_chain(
            ("weight_decay", weight_decay),
            ("moments", optax.trace(decay=hyperparams.momentum, nesterov=True)),
        )
    if name == "adamw":
        return optax.named_chain(
            ("moments", optax.scale_by_adam(b1=hyperparams.momentum)),
            ("weight_decay", weight_decay),
        )

    def orthogonalize_updates(updates: Any, _params: Any) -> dict[str, Any]:
        # Newton-Schulz normalizes its input, so this factor remains only on the updates that are not orthogonalized.
        scaled_updates = optax.tree.scale(hyperparams.adam_learning_rate_scale, updates)
        if isinstance(updates["kernel"], optax.MaskedNode):  # the second stage's groups are not orthogonalized
            return scaled_updates
        return scaled_updates | {"kernel": orthogonalize_kernels(scaled_updates["kernel"], kernel_shapes)}

    return optax.named_chain(
        (
            "moments",
            optax.scale_by_adam(b1=hyperparams.momentum, b2=_ORTHOGONAL_ADAM_SECOND_MOMENT_DECAY, nesterov=True),
        ),
        ("orthogonalize", optax.stateless(orthogonalize_updates)),
        ("weight_decay", weight_decay),
    )


def _gate_second_stage(
    transformation: optax.GradientTransformation, hyperparams: StepHyperparams
) -> optax.GradientTransformation:
    """Applies `transformation` to the second stage's groups. In the first stage, their updates are zero instead."""
    # `optax.masked` alone would pass raw gradients on as updates. The gate also leaves the inner state unchanged.
    gated = optax.conditionally_mask(transformation, lambda _step: hyperparams.second_stage)
    return optax.masked(gated, _create_mask(lambda group: group.startswith(SECOND_STAGE_PREFIX)))


def _create_mask(is_selected: Callable[[str], bool]) -> Callable[[Mapping[str, object]], dict[str, bool]]:
    """Returns an Optax mask that selects parameter groups by name."""
    return lambda vectors: {group: is_selected(group) for group in vectors}
