"""The programs lower for accelerators, and rematerialization changes only the memory use."""

import dataclasses

import jax
import numpy as np
import pytest

from sgf_jax.benchmark import compile_program, create_random_batch
from sgf_jax.distributed.mesh import create_mesh, get_replicated_sharding, shard_batch
from sgf_jax.inference.detector import build_detection_program
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import get_abstract_variables
from sgf_jax.ops.backend import use_implementation
from sgf_jax.schema.loading import load_config
from sgf_jax.training.step import TrainStep
from tests.samples import SFFNET, SGFNET
from tests.training.test_step import HYPERPARAMS, compute_max_relative_error, create_step_setup, run_step

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("preset", ["sffnet:n", "sgfnet:r50"])
def test_training_and_inference_lower_for_cuda_and_tpu(preset):
    config = load_config(preset, {"precision": "bfloat16"})
    mesh = create_mesh()
    model = build_model(config, num_classes=10)
    train_step = TrainStep.from_config(model, mesh, config)
    variables = get_abstract_variables(model)
    batch = shard_batch(create_random_batch(model, batch_size=8, size=640), mesh)
    state = jax.eval_shape(train_step.create_initial_state, variables, HYPERPARAMS)
    state = jax.tree.map(lambda leaf: leaf.update(sharding=get_replicated_sharding(mesh)), state)
    cpu_detection_program = build_detection_program(model, mesh, 300, (False, True))
    detection_program = jax.jit(cpu_detection_program.__wrapped__)  # without the CPU's compiler options
    with use_implementation("plain"):  # the implementation that accelerators run
        for platform in ("cuda", "tpu"):
            training = jax.export.export(TrainStep.run, platforms=[platform])(train_step, state, batch, HYPERPARAMS)
            inference = jax.export.export(detection_program, platforms=[platform])(variables, batch.images)
            for exported in (training, inference):
                assert exported.platforms == (platform,)
                assert exported.nr_devices == 4
                assert "bf16" in exported.mlir_module()


@pytest.mark.parametrize(
    ("tiny_config", "data_fixture"), [(SFFNET, "visdrone"), (SGFNET, "dronevehicle")], ids=["sffnet", "sgfnet"]
)
def test_remat_gives_the_same_gradients_and_statistics(tiny_config, data_fixture, request):
    # At the usual size, BatchNorm on feature maps of 2 x 2 amplifies rounding errors.
    larger_config = tiny_config._replace(overrides=tiny_config.overrides | {"train.image_size": 160})
    train_step, state, batch = create_step_setup(larger_config, request.getfixturevalue(data_fixture))
    remat_step = dataclasses.replace(train_step, remat=True)
    assert "remat" in str(jax.make_jaxpr(remat_step.run)(state, batch, HYPERPARAMS))
    expected, _ = run_step(train_step, state, batch, accumulation=2)
    actual, _ = run_step(remat_step, state, batch, accumulation=2)
    assert compute_max_relative_error(actual.accumulated_gradients, expected.accumulated_gradients) < 1e-4
    np.testing.assert_allclose(actual.variables["statistics"], expected.variables["statistics"], atol=1e-6)


def test_remat_reduces_scratch_memory():
    def measure_scratch_bytes(*, remat):
        config = load_config("sgfnet:r18", {"train.remat": remat})
        return compile_program(config, mode="train", mesh=create_mesh(), batch_size=8, size=320).scratch_bytes

    assert measure_scratch_bytes(remat=True) < 0.7 * measure_scratch_bytes(remat=False)
