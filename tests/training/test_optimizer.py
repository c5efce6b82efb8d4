"""The optimizers, against PyTorch's and against a singular value decomposition."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from sgf_jax.training.optimizer import build_optimizer
from sgf_jax.training.schedule import StepHyperparams

GROUPS = ("kernel", "bias", "gain", "second_stage_kernel", "second_stage_bias")
HYPERPARAMS = StepHyperparams(
    learning_rate=0.01, bias_learning_rate=0.03, momentum=0.9, weight_decay=0.05, accumulation=1, second_stage=False
)
CLIP_NORM = 4.0
SECOND_STAGE_FROM = 3


def create_random_vectors(rng):
    return {group: rng.standard_normal(6, np.float32) for group in GROUPS}


def build_torch_optimizer(name, torch_parameters):
    parameter_groups = []
    for group, parameter in torch_parameters.items():
        learning_rate = HYPERPARAMS.bias_learning_rate if "bias" in group else HYPERPARAMS.learning_rate
        weight_decay = HYPERPARAMS.weight_decay if "kernel" in group else 0.0
        parameter_groups.append({"params": [parameter], "lr": learning_rate, "weight_decay": weight_decay})
    if name == "adamw":
        return torch.optim.AdamW(parameter_groups)
    return torch.optim.SGD(parameter_groups, momentum=HYPERPARAMS.momentum, nesterov=True)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_both_stages_match_pytorch(name):
    """PyTorch freezes a parameter whose gradient is None: it gets no clipping, weight decay or moment update."""

    def build_stage_optimizer(*, second_stage):
        hyperparams = HYPERPARAMS._replace(second_stage=jnp.array(second_stage))
        return build_optimizer(name, CLIP_NORM, hyperparams, kernel_shapes=[(1, 1, 2, 3)])

    rng = np.random.default_rng(0)
    initial_parameters = create_random_vectors(rng)
    parameters = dict(initial_parameters)
    opt_state = build_stage_optimizer(second_stage=False).init(parameters)
    torch_parameters = {group: torch.tensor(vector, requires_grad=True) for group, vector in parameters.items()}
    torch_optimizer = build_torch_optimizer(name, torch_parameters)

    for step in range(6):
        is_second_stage = step >= SECOND_STAGE_FROM
        frozen_groups = [] if is_second_stage else ["second_stage_kernel", "second_stage_bias"]
        gradients = create_random_vectors(rng)
        optimizer = build_stage_optimizer(second_stage=is_second_stage)
        updates, opt_state = optimizer.update(gradients, opt_state, parameters)
        parameters = optax.apply_updates(parameters, updates)

        for group, parameter in torch_parameters.items():
            parameter.grad = None if group in frozen_groups else torch.tensor(gradients[group])
        torch.nn.utils.clip_grad_norm_(torch_parameters.values(), CLIP_NORM)
        torch_optimizer.step()

        for group in GROUPS:
            np.testing.assert_allclose(parameters[group], torch_parameters[group].detach(), atol=2e-6)
            is_unchanged = (parameters[group] == initial_parameters[group]).all()
            assert is_unchanged == (group in frozen_groups)


def test_orthogonal_adam_orthogonalizes_the_adam_update_except_for_biases_and_depthwise_kernels():
    shapes = [(3, 3, 4, 8), (3, 3, 1, 8), (1, 1, 6, 20), (1, 1, 36, 8), (1, 1, 8, 12), (1, 1, 12, 8)]
    rng = np.random.default_rng(0)
    kernel_gradients = [rng.standard_normal(shape, np.float32) for shape in shapes]
    gradients = {"kernel": np.concatenate(kernel_gradients, axis=None), "bias": rng.standard_normal(6, np.float32)}
    hyperparams = StepHyperparams(
        learning_rate=1.0,
        bias_learning_rate=1.0,
        momentum=0.0,
        weight_decay=0.0,
        accumulation=1,
        second_stage=True,
        adam_learning_rate_scale=4.0,
    )
    optimizer = build_optimizer("orthogonal_adam", clip_norm=1e9, hyperparams=hyperparams, kernel_shapes=shapes)

    updates, _ = optimizer.update(gradients, optimizer.init(gradients), gradients)

    # Without momentum, Adam's first update is the sign of the gradient.
    np.testing.assert_allclose(updates["bias"], -4 * np.sign(gradients["bias"]), atol=4e-4)
    split_offsets = np.cumsum([gradient.size for gradient in kernel_gradients])[:-1]
    for gradient, flat_direction in zip(kernel_gradients, np.split(-updates["kernel"], split_offsets), strict=True):
        _, _, input_channels, output_channels = gradient.shape
        adam_direction = np.sign(gradient).reshape(-1, output_channels)
        direction = flat_direction.reshape(-1, output_channels)
        if input_channels == 1:
            np.testing.assert_allclose(direction, 4 * adam_direction, atol=4e-4)
            continue
        # In the singular basis of Adam's update, the result must be diagonal, with values near 1.
        left_vectors, _, right_vectors = np.linalg.svd(adam_direction, full_matrices=False)
        projected = left_vectors.T @ direction @ right_vectors.T / (0.2 * max(direction.shape) ** 0.5)
        singular_values = projected.diagonal()
        np.testing.assert_allclose(projected, np.diag(singular_values), atol=1e-3)
        assert 0.68 < singular_values.min() < singular_values.max() < 1.21
