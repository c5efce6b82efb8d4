"""Compares the PyTorch modules with their Flax counterparts, with random weights."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from sgf_jax.exports.parity import measure_parity_with_jax
from sgf_jax.exports.settings import build_export_settings
from sgf_jax.exports.sgf_portable import build as portable_build
from sgf_jax.exports.sgf_portable.spectral import scale_spectrum, scale_spectrum_by_matmul
from sgf_jax.exports.to_onnx import create_onnx_runner, write_onnx
from sgf_jax.exports.torch_model import build_torch_model, create_torch_runner
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import get_abstract_variables
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.runs.weights import convert_to_torch_arrays
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.networks import NETWORKS
from sgf_jax.structures import ImageSize

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

CLASS_NAMES = ("a", "b", "c")
INPUT_SIZE = ImageSize(width=96, height=64)
TINY_SFFNET = {"model.depth": 0.1, "model.width": 0.125, "model.one_to_one": True, "eval.nms_iou_threshold": 0.0}
TINY_SGFNET = {"model.width": 16, "model.attention.layers": 1}
# Config switches that do not interact share a case.
SFFNET_SWITCHES = [
    {"model.deie_parts.frequency": False, "model.ldconv": False, "model.wpm_kernel": 7},
    {"model.deie_parts.spatial": False, "model.wpm": False},
    {"model.deie_parts.edge_strength": False, "model.neck": "yolov10"},
    {"model.deie_parts.edge_strength": False, "model.deie_parts.spatial": False},
    {"model.deie": False, "eval.nms_iou_threshold": 0.6},
    {"model.one_to_one": False, "eval.nms_iou_threshold": 0.6},
    {"model.variant": "text"},
    {"model.variant": "text", "model.deie_parts.spatial": False},
]
SGFNET_SWITCHES = [
    {"model.filters": "dog", "model.mask_source": "p3", "model.modalities": "infrared"},
    {"model.filters": "learned", "model.mask_source": "p4", "model.attention.width": 24},
    {"model.fdm": False, "model.agc": False, "model.modalities": "rgb"},
    {"model.sgm": False, "model.attention.layers": 3, "model.attention.heads": 2},
    {"model.sgm": False, "model.fdm": False, "model.backbone_weights": ""},
]
ARCHITECTURES = [
    *(("sffnet:n", TINY_SFFNET | switches) for switches in SFFNET_SWITCHES),
    ("sffnet:s,yolov10", {}),
    *(("sgfnet:r18", TINY_SGFNET | switches) for switches in SGFNET_SWITCHES),
    ("sgfnet:r50,paper", TINY_SGFNET | {"model.filters": "sobel", "model.mask_source": "p4+p5"}),
    ("sgfnet:n", {}),
    ("sgfnet:n", {"model.variant": "text"}),
]


def create_metadata(config):
    return RunMetadata(config, CLASS_NAMES, training_scale=1.0, training_images="", second_stage_from=0)


def build_random_models(config_name, overrides):
    """Returns the JAX model, random variables for it, and the PyTorch model with the same weights."""
    config = load_config(config_name, overrides)
    jax_model = build_model(config, num_classes=len(CLASS_NAMES))
    rng = np.random.default_rng(0)

    def create_random_array(path, abstract_array):
        noise = rng.standard_normal(abstract_array.shape, np.float32)
        name = path[-1].key
        if name == "kernel":
            fan_in = math.prod(abstract_array.shape[:3])
            return noise / np.float32(np.sqrt(fan_in))
        if name in ("scale", "var", "weights"):
            return np.exp(noise / 5)  # positive, and near 1
        return noise / 5

    variables = jax.tree.map_with_path(create_random_array, get_abstract_variables(jax_model))
    return jax_model, variables, build_torch_model(create_metadata(config), variables)


@pytest.mark.parametrize("network", NETWORKS)
def test_pytorch_class_is_selected_by_the_network_name(network):
    config = load_config(f"{network}:n")
    settings = build_export_settings(create_metadata(config))
    settings["rotated"] = not settings["rotated"]  # the box type does not identify a network
    torch_model = portable_build.build_model(settings)
    flax_module = build_model(config, num_classes=len(CLASS_NAMES)).module
    assert type(torch_model).__name__ == type(flax_module).__name__


@pytest.mark.slow
@pytest.mark.parametrize(("config_name", "overrides"), ARCHITECTURES)
def test_pytorch_and_onnx_detections_match_jax(config_name, overrides, tmp_path):
    jax_model, variables, torch_model = build_random_models(config_name, overrides)
    onnx_path = tmp_path / "model.onnx"
    write_onnx(torch_model, INPUT_SIZE, onnx_path)
    for run_export in (create_torch_runner(torch_model), create_onnx_runner(onnx_path)):
        parity_error = measure_parity_with_jax(run_export, jax_model, variables, max_detections=1000, size=INPUT_SIZE)
        assert parity_error.score < 1e-4
        assert 0 < parity_error.pixels < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("config_name", ["sffnet:s", "sffnet:m", "sffnet:b", "sffnet:l", "sffnet:x", "sgfnet:r50"])
def test_parameter_count_matches_jax(config_name):
    _, variables, torch_model = build_random_models(config_name, overrides={})
    expected_count = sum(array.size for array in jax.tree.leaves(variables["params"]))
    assert sum(parameter.numel() for parameter in torch_model.parameters()) == expected_count


@pytest.mark.slow
@pytest.mark.parametrize(("config_name", "overrides"), [("sffnet:n", TINY_SFFNET), ("sgfnet:r18", TINY_SGFNET)])
def test_training_mode_gradients_match_jax(config_name, overrides):
    jax_model, variables, torch_model = build_random_models(config_name, overrides)
    images = np.random.default_rng(1).integers(0, 256, (3, 96, 128, jax_model.input_channels), np.uint8)

    def compute_jax_loss(params):
        outputs, _ = jax_model.module.apply(variables | {"params": params}, images, train=True, mutable="batch_stats")
        head_outputs = outputs.head if jax_model.rotated else outputs
        return sum(jnp.sin(output).mean() for output in jax.tree.leaves(head_outputs))

    jax_gradients = convert_to_torch_arrays({"params": jax.jit(jax.grad(compute_jax_loss))(variables["params"])})
    inputs = torch.from_numpy(images / np.float32(255)).permute(0, 3, 1, 2).split(3, dim=1)
    torch_loss = sum(output.sin().mean() for output in torch_model.train().raw(*inputs).values())
    torch_loss.backward()

    parameters = dict(torch_model.named_parameters())
    actual = np.concatenate([parameter.grad for parameter in parameters.values()], axis=None)
    expected = np.concatenate([jax_gradients[name] for name in parameters], axis=None)
    relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert relative_error < 2e-3


@pytest.mark.parametrize("implementation", [scale_spectrum, scale_spectrum_by_matmul])
@pytest.mark.parametrize("shape", [(12, 20), (7, 5), (2, 3)])
def test_spectrum_scaling_matches_the_full_fft(shape, implementation):
    x, gain = torch.randn(2, 1, 3, *shape, generator=torch.Generator().manual_seed(0))
    threshold = 3.0
    spectrum = torch.fft.fft2(x)
    expected = torch.fft.ifft2(spectrum * (spectrum.abs() >= threshold) * gain).real
    torch.testing.assert_close(implementation(x, gain, threshold), expected, atol=1e-5, rtol=0)


def test_spectrum_scaling_by_matmul_does_not_overflow_float16():
    x = 10 + torch.randn(1, 1, 256, 256, generator=torch.Generator().manual_seed(0))
    gain = torch.full_like(x, 30)
    expected = scale_spectrum(x, gain, threshold=0.1)
    actual = scale_spectrum_by_matmul(x.half(), gain.half(), threshold=0.1)
    torch.testing.assert_close(actual.float(), expected, atol=0, rtol=0.01)
