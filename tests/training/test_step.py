"""The training step: data parallelism, gradient accumulation, the EMA, skipped steps and frozen parameters."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgf_jax.datasets.dataset import Dataset
from sgf_jax.distributed.mesh import create_mesh, get_replicated_sharding, shard_batch
from sgf_jax.input_pipeline.loader import TrainLoader
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import initialize_variables
from sgf_jax.runs.trees import flatten_tree
from sgf_jax.training.flattening import build_model_index, flatten_variables, unflatten_variables
from sgf_jax.training.schedule import Schedule, StepHyperparams
from sgf_jax.training.step import TrainStep
from tests.samples import SFFNET, SGFNET
from tests.training.training_runs import assert_trees_equal

HYPERPARAMS = StepHyperparams(
    learning_rate=0.01, bias_learning_rate=0.01, momentum=0.9, weight_decay=0.05, accumulation=1, second_stage=True
)
SETUP_FIXTURES = ["sffnet_setup", "sgfnet_setup"]


def create_step_setup(tiny_config, data):
    """Returns a training step, its initial state and a batch."""
    config = tiny_config.load_config()
    split = Dataset(data).open_split("train")
    model = build_model(config, len(split.class_names))
    train_step = TrainStep.from_config(model, create_mesh(), config)
    (batch,) = TrainLoader(split, config, model, cache_bytes=0).iterate_batches(start=0, stop=1, mosaic_until=1)
    state = train_step.create_initial_state(initialize_variables(model, 0), HYPERPARAMS)
    # Some gains are initialized to zero, with which DEIE would get no gradient.
    unit_gains = jnp.ones_like(state.variables["gain"])
    state.variables["gain"] = unit_gains
    state.ema_variables["gain"] = unit_gains
    return train_step, state, batch


@pytest.fixture(scope="module")
def sffnet_setup(visdrone):
    return create_step_setup(SFFNET, visdrone)


@pytest.fixture(scope="module")
def sgfnet_setup(dronevehicle):
    return create_step_setup(SGFNET, dronevehicle)


def put_on_mesh(state, batch, mesh):
    return jax.device_put(state, get_replicated_sharding(mesh)), shard_batch(batch, mesh)


def run_step(train_step, state, batch, **hyperparam_changes):
    """Returns the new state and the metrics as NumPy arrays."""
    state, batch = put_on_mesh(state, batch, train_step.mesh)
    executable = train_step.compile(state, batch, HYPERPARAMS)
    return jax.device_get(executable(state, batch, HYPERPARAMS._replace(**hyperparam_changes)))


def compute_max_relative_error(actual, expected):
    """Returns the largest relative L2 error among the parameter groups whose `expected` vector is not zero."""
    return max(
        np.linalg.norm(actual[group] - vector) / np.linalg.norm(vector)
        for group, vector in expected.items()
        if vector.any()
    )


@pytest.mark.parametrize("setup_fixture", [pytest.param("sffnet_setup", marks=pytest.mark.slow), "sgfnet_setup"])
def test_four_devices_match_one_device_in_loss_gradients_and_statistics(setup_fixture, request):
    train_step, state, batch = request.getfixturevalue(setup_fixture)
    assert train_step.mesh.size == 4
    state = jax.device_get(state)
    # Noise moves the zero-initialized sampling offsets off the points where the loss is not differentiable. A constant
    # shift would instead deactivate all channels of a feature map together.
    noise = np.random.default_rng(0).normal(0, 1e-3, state.variables["kernel"].shape)
    state.variables["kernel"] = state.variables["kernel"] + noise.astype(np.float32)
    single_device_step = dataclasses.replace(train_step, mesh=create_mesh(jax.devices()[:1]))

    actual_state, actual_metrics = run_step(train_step, state, batch, accumulation=2)
    expected_state, expected_metrics = run_step(single_device_step, state, batch, accumulation=2)

    assert actual_metrics["loss"] == pytest.approx(expected_metrics["loss"], rel=1e-4)
    assert compute_max_relative_error(actual_state.accumulated_gradients, expected_state.accumulated_gradients) < 2e-3
    np.testing.assert_allclose(actual_state.variables["statistics"], expected_state.variables["statistics"], atol=1e-5)


def test_gradients_accumulate_until_the_optimizer_and_ema_update(sffnet_setup):
    train_step, initial_state, batch = sffnet_setup
    accumulating_state, _ = run_step(train_step, initial_state, batch, accumulation=2)
    np.testing.assert_array_equal(accumulating_state.variables["kernel"], initial_state.variables["kernel"])

    updated_state, _ = run_step(train_step, accumulating_state, batch, accumulation=2, weight_decay=0.0)

    accumulated_gradients = {group: 2 * vector for group, vector in accumulating_state.accumulated_gradients.items()}
    gradient_norm = np.linalg.norm(np.concatenate(list(accumulated_gradients.values())))
    clipped_gradient = accumulated_gradients["kernel"] * min(10 / gradient_norm, 1)
    nesterov_update = -HYPERPARAMS.learning_rate * (1 + HYPERPARAMS.momentum) * clipped_gradient
    actual_update = updated_state.variables["kernel"] - initial_state.variables["kernel"]
    np.testing.assert_allclose(actual_update, nesterov_update, atol=1e-6)
    assert updated_state.update_count == 1
    assert updated_state.accumulated_batch_count == 0
    assert not updated_state.accumulated_gradients["kernel"].any()
    ema_decay = 0.9999 * (1 - np.exp(-1 / 2000))
    for group, initial_vector in initial_state.variables.items():
        expected_ema = ema_decay * initial_vector + (1 - ema_decay) * updated_state.variables[group]
        np.testing.assert_allclose(updated_state.ema_variables[group], expected_ema, atol=1e-6)


def test_running_statistics_are_bias_corrected(sffnet_setup):
    train_step, state, batch = sffnet_setup
    schedule = Schedule(SFFNET.load_config(), image_count=8)
    running_statistics = []
    for step_index in range(2):  # without an update, both steps have the same batch statistics
        statistics_gain = schedule.get_hyperparams(step_index).statistics_gain
        state, _ = run_step(train_step, state, batch, accumulation=3, statistics_gain=statistics_gain)
        running_statistics.append(state.variables["statistics"])
    np.testing.assert_allclose(*running_statistics, atol=1e-4)


def test_infinite_gradient_changes_only_the_skipped_step_count(sffnet_setup):
    train_step, state, _ = sffnet_setup
    gradients = jax.tree.map(jnp.ones_like, state.accumulated_gradients)
    gradients["bias"] = gradients["bias"].at[3].set(jnp.inf)
    statistics = {"statistics": state.variables["statistics"] + 1}
    new_state, metrics = train_step.apply_gradients(state, gradients, statistics, {"loss": 1.0}, HYPERPARAMS)
    assert new_state.skipped_step_count == metrics["skipped_steps"] == 1
    assert_trees_equal(new_state._replace(skipped_step_count=0), state)


@pytest.mark.parametrize("setup_fixture", SETUP_FIXTURES)
def test_batch_without_objects_gives_a_finite_step(setup_fixture, request):
    train_step, state, batch = request.getfixturevalue(setup_fixture)
    empty_batch = batch._replace(targets=jax.tree.map(np.zeros_like, batch.targets))
    new_state, metrics = run_step(train_step, state, empty_batch)
    assert new_state.skipped_step_count == 0
    assert new_state.update_count == 1
    assert metrics["box"] == 0


@pytest.mark.slow
def test_mask_generator_is_frozen_until_the_second_stage(sgfnet_setup):
    train_step, state, batch = sgfnet_setup

    def extract_mask_parameters(flat_variables):
        parameters = unflatten_variables(train_step.model, flat_variables)["params"]
        return np.concatenate(jax.tree.leaves(parameters["sgm"]["mask"]), axis=None)

    state = jax.device_get(state)
    for group in ("second_stage_kernel", "second_stage_bias", "second_stage_gain"):
        nonzero_vector = state.variables[group] + np.float32(0.3)  # so that weight decay would change it
        state.variables[group] = nonzero_vector
        state.ema_variables[group] = nonzero_vector
    initial_parameters = extract_mask_parameters(state.variables)
    assert initial_parameters.all()

    for _ in range(3):
        state, _ = run_step(train_step, state, batch, second_stage=False)
    assert extract_mask_parameters(state.variables).tobytes() == initial_parameters.tobytes()
    assert extract_mask_parameters(state.ema_variables).tobytes() == initial_parameters.tobytes()

    state, _ = run_step(train_step, state, batch, second_stage=True)
    assert (extract_mask_parameters(state.variables) != initial_parameters).all()


def test_flattening_round_trips_and_agrees_with_the_index(sgfnet_setup):
    train_step, _, _ = sgfnet_setup
    model = train_step.model
    variables = jax.device_get(initialize_variables(model, 0))
    vectors = jax.device_get(jax.jit(flatten_variables, static_argnums=0)(model, variables))
    assert_trees_equal(unflatten_variables(model, vectors), variables)

    arrays = flatten_tree(variables)
    for group, entries in build_model_index(model).items():
        for entry in entries:
            array = arrays.pop(entry.path)
            segment = vectors[group][entry.offset : entry.offset + array.size]
            np.testing.assert_array_equal(segment.reshape(entry.shape), array)
    assert not arrays


@pytest.mark.parametrize("setup_fixture", SETUP_FIXTURES)
def test_all_reduce_is_the_only_collective(setup_fixture, request):
    """Any other collective would mean that the devices exchange the batch or its activations."""
    train_step, state, batch = request.getfixturevalue(setup_fixture)
    state, batch = put_on_mesh(state, batch, train_step.mesh)
    hlo_text = train_step.compile(state, batch, HYPERPARAMS).as_text()
    collectives = re.findall(r" (all-\w+|all-to-all|collective-\w+|reduce-scatter)[-\w]*\(", hlo_text)
    assert set(collectives) == {"all-reduce"}
