"""A checkpoint restores each part of the training state by name, in the current format and in format 1.

The model here has two modules whose variables have equal shapes, so that no shape check or checksum would notice if
their values were swapped.
"""

import collections
import functools
import itertools

import jax
import numpy as np
import optax
import pytest
from flax import serialization

from sgf_jax.errors import UserError
from sgf_jax.runs.checkpoints import AsyncCheckpointWriter, load_resume_checkpoints, load_weights
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.runs.orbax_io import write_checkpoint
from sgf_jax.runs.trees import flatten_tree, unflatten_tree
from sgf_jax.runs.vector_index import build_vector_index
from sgf_jax.training.optimizer import build_optimizer
from sgf_jax.training.schedule import StepHyperparams
from sgf_jax.training.state_serialization import decode_state, encode_state
from sgf_jax.training.step import TrainState
from tests.samples import read_file_contents
from tests.training.training_runs import assert_trees_equal

SHAPE = (1, 2)
HYPERPARAMS = StepHyperparams(
    learning_rate=0.1, bias_learning_rate=0.1, momentum=0.9, weight_decay=0.0, accumulation=1, second_stage=True
)


def create_variables(module_names):
    """Returns variables in which every element of a module's arrays is that module's position, from 1."""
    arrays = {}
    for position, module in enumerate(module_names, start=1):
        arrays["params", module, "kernel"] = np.full(SHAPE, position, np.float32)
        arrays["batch_stats", module, "mean"] = np.full(SHAPE, position, np.float32)
    return unflatten_tree(arrays)


def create_index(module_names):
    """Returns the index of vectors that hold the modules in this order."""
    return build_vector_index(
        {
            "kernel": {("params", module, "kernel"): SHAPE for module in module_names},
            "statistics": {("batch_stats", module, "mean"): SHAPE for module in module_names},
        }
    )


def create_state(optimizer_name):
    """Returns a state for two modules, in which no two elements are equal."""
    vector = np.zeros(4, np.float32)
    counter = np.zeros((), np.int32)
    parameters = {"kernel": vector}
    optimizer = build_optimizer(optimizer_name, clip_norm=1.0, hyperparams=HYPERPARAMS, kernel_shapes=[SHAPE, SHAPE])
    zero_state = TrainState(
        variables=parameters | {"statistics": vector},
        ema_variables=parameters | {"statistics": vector},
        opt_state=optimizer.init(parameters),
        accumulated_gradients=parameters,
        accumulated_batch_count=counter,
        update_count=counter,
        skipped_step_count=counter,
    )
    values = itertools.count()
    return jax.tree.map(lambda leaf: np.fromiter(values, leaf.dtype, count=leaf.size).reshape(leaf.shape), zero_state)


def swap_modules(state):
    """Returns `state` with the two halves of each vector exchanged."""
    return jax.tree.map(lambda array: np.roll(array, 2) if array.ndim else array, state)


def save_checkpoint(directory, state, module_names, *, step=1):
    items = (create_variables(module_names), encode_state(state, create_index(module_names)))
    with AsyncCheckpointWriter(directory) as writer:
        writer.save(step, collect=lambda: items, best_metadata=None)


def save_format_1_checkpoint(directory, state, module_names):
    """Writes a state of `adamw` as release 0.1.0 did. Its vectors must be in the sorted order of `module_names`."""
    opt_state = state.opt_state
    empty_state = optax.EmptyState()

    def convert_to_positions(stage_state):
        return stage_state._replace(inner_state=tuple(stage_state.inner_state.values()))

    positional_opt_state = (
        opt_state["freeze"],
        empty_state,
        convert_to_positions(opt_state["first_stage"]),
        optax.MaskedState(convert_to_positions(opt_state["second_stage"].inner_state)),
        optax.MaskedState(empty_state),
        optax.MaskedState(empty_state),
    )
    stored_state = {
        "weights": state.variables,
        "average": state.ema_variables,
        "optimizer": serialization.to_state_dict(positional_opt_state),
        "summed_gradients": state.accumulated_gradients,
        "summed_batches": state.accumulated_batch_count,
        "updates": state.update_count,
        "skipped": state.skipped_step_count,
    }
    items = {"weights": create_variables(module_names), "state": stored_state}
    write_checkpoint(directory.path / "checkpoints/latest/1", items, metadata={"score": None})


def load_state(directory, abstract_state, module_names):
    decode = functools.partial(decode_state, abstract_state=abstract_state, index=create_index(module_names))
    latest, _ = load_resume_checkpoints(directory, create_variables(module_names), decode)
    return latest.content


@pytest.fixture
def directory(tmp_path):
    return RunDirectory(tmp_path)


@pytest.mark.parametrize(
    ("optimizer_name", "moment_names"),
    [
        ("sgd", ["trace/kernel"]),
        ("adamw", ["count", "mu/kernel", "nu/kernel"]),
        ("orthogonal_adam", ["count", "mu/kernel", "nu/kernel"]),
    ],
)
def test_stored_names_are_stable(optimizer_name, moment_names):
    """A change of these names, by us or by Optax, needs a migration."""
    expected_names = {
        "index",
        "variables/kernel",
        "variables/statistics",
        "ema_variables/kernel",
        "ema_variables/statistics",
        "accumulated_gradients/kernel",
        "accumulated_batch_count",
        "update_count",
        "skipped_step_count",
        "opt_state/freeze/step",
        "opt_state/second_stage/step",
        *(f"opt_state/first_stage/moments/{name}" for name in moment_names),
    }
    if "count" in moment_names:
        expected_names.add("opt_state/second_stage/moments/count")
    stored = encode_state(create_state(optimizer_name), create_index(["a", "b"]))
    assert {"/".join(path) for path in flatten_tree(stored)} == expected_names


@pytest.mark.parametrize("optimizer_name", ["sgd", "adamw", "orthogonal_adam"])
def test_reordered_variables_keep_their_values(directory, optimizer_name):
    state = create_state(optimizer_name)
    save_checkpoint(directory, state, ["a", "b"])
    assert_trees_equal(load_state(directory, state, ["a", "b"]), state)
    assert_trees_equal(load_state(directory, state, ["b", "a"]), swap_modules(state))


def test_reordered_optimizer_transformations_keep_their_state(directory):
    state = create_state("adamw")
    save_checkpoint(directory, state, ["a", "b"])
    reordered_state = state._replace(opt_state=collections.OrderedDict(reversed(state.opt_state.items())))
    assert_trees_equal(load_state(directory, reordered_state, ["a", "b"]), reordered_state)


@pytest.mark.parametrize("save", [save_checkpoint, save_format_1_checkpoint])
def test_renamed_module_is_refused(directory, save):
    state = create_state("adamw")
    save(directory, state, ["a", "b"])
    original_contents = read_file_contents(directory.path)
    with pytest.raises(UserError, match="params/c/kernel is missing; params/a/kernel is unexpected"):
        load_state(directory, state, ["b", "c"])
    with pytest.raises(UserError, match=r"does not match the model.*params/c/kernel is missing"):
        load_weights(directory, create_variables(["b", "c"]))
    assert read_file_contents(directory.path) == original_contents


def test_state_of_another_optimizer_is_refused(directory):
    save_checkpoint(directory, create_state("adamw"), ["a", "b"])
    with pytest.raises(UserError, match="opt_state/first_stage/moments/trace/kernel is missing"):
        load_state(directory, create_state("sgd"), ["a", "b"])


def test_format_1_unit_is_migrated_although_its_sorted_position_changes(directory):
    state = create_state("adamw")
    save_format_1_checkpoint(directory, state, ["Conv_0", "Unit_0"])
    assert_trees_equal(load_state(directory, state, ["ConvBNAct_0", "Conv_0"]), swap_modules(state))
    expected_variables = create_variables(["Conv_0", "ConvBNAct_0"])
    assert_trees_equal(load_weights(directory, expected_variables), expected_variables)


@pytest.mark.parametrize("module_names", [["Conv_0", "Unit_0"], ["ConvBNAct_0", "Conv_0"]])
def test_format_1_names_that_the_model_still_has_are_not_migrated(directory, module_names):
    """A user may pass `name="Unit_0"`, or have had a class of their own called `ConvBNAct`."""
    state = create_state("adamw")
    save_format_1_checkpoint(directory, state, module_names)
    assert_trees_equal(load_state(directory, state, module_names), state)


def test_resume_falls_back_from_format_2_to_format_1(directory):
    state = create_state("adamw")
    newer_state = state._replace(update_count=np.array(1000, np.int32))
    save_format_1_checkpoint(directory, state, ["a", "b"])
    save_checkpoint(directory, newer_state, ["a", "b"], step=2)
    assert_trees_equal(load_state(directory, state, ["a", "b"]), newer_state)
    directory.remove("checkpoints/latest/2/state")
    assert_trees_equal(load_state(directory, state, ["a", "b"]), state)
