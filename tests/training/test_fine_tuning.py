"""Initializing a model from another run's weights."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from sgf_jax.cli.main import run
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import get_abstract_variables
from sgf_jax.training import fine_tuning
from tests.samples import SFFNET, SGFNET
from tests.training.training_runs import assert_trees_equal, load_run_variables

INITIAL_VALUE = 7


def create_constant_variables(model, _seed):
    return jax.tree.map(lambda leaf: np.full(leaf.shape, INITIAL_VALUE, np.float32), get_abstract_variables(model))


@pytest.mark.parametrize(
    ("tiny_config", "run_fixture", "class_layer", "source_car_id"),
    [(SFFNET, "sffnet_run", "one_to_one/p4_class", 3), (SGFNET, "sgfnet_run", "head/class/out", 0)],
)
def test_weights_are_copied_and_class_outputs_are_matched_by_name(
    tiny_config, run_fixture, class_layer, source_car_id, request, monkeypatch, capsys
):
    source_run = request.getfixturevalue(run_fixture)
    model = build_model(tiny_config.load_config(), num_classes=2)
    monkeypatch.setattr(fine_tuning, "initialize_variables", create_constant_variables)

    variables = fine_tuning.transfer_variables(source_run, model, ["boat", "Car"], seed=0, custom_code={})

    source_variables = load_run_variables(source_run)
    for collection in ("params", "batch_stats"):
        assert_trees_equal(variables[collection]["backbone"], source_variables[collection]["backbone"])
    parameters = flatten_dict(variables["params"], sep="/")
    source_parameters = flatten_dict(source_variables["params"], sep="/")
    for path in (f"{class_layer}/kernel", f"{class_layer}/bias"):
        boat_channel, car_channel = np.moveaxis(parameters[path], -1, 0)
        np.testing.assert_array_equal(car_channel, source_parameters[path][..., source_car_id])
        assert (boat_channel == INITIAL_VALUE).all()
    assert "Matched classes: Car. Newly initialized: " in capsys.readouterr().err


@pytest.mark.slow
def test_run_starts_from_init_and_refuses_another_network(
    nonsaturated_run, sgfnet_run, visdrone, tmp_path, run_failing_cli
):
    def load_stem_kernel(workdir):
        return load_run_variables(workdir)["params"]["backbone"]["stem"]["conv"]["kernel"]

    argv = ["train", *SFFNET.flags, f"--data={visdrone}", f"--workdir={tmp_path}", "--config.seed=5"]
    assert "is a run of sgfnet" in run_failing_cli(*argv, "--init", sgfnet_run)
    negligible_training_flags = ["--config.train.steps=1", "--config.optimizer.learning_rate=1e-12"]
    assert run([*argv, f"--init={nonsaturated_run}", *negligible_training_flags]) == 0
    np.testing.assert_allclose(load_stem_kernel(tmp_path), load_stem_kernel(nonsaturated_run), atol=1e-7)
