"""The ResNets against Hugging Face Transformers' implementation, with the same weights."""

import functools
import re

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from transformers import ResNetConfig, ResNetModel

from sgf_jax.errors import UserError
from sgf_jax.models.backbones.imagenet import load_resnet_variables
from sgf_jax.models.backbones.resnet import ResNet
from sgf_jax.models.build import build_model
from tests.samples import SGFNET

REFERENCE_CONFIGS = {
    "resnet18": {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]},
    "resnet50": {"layer_type": "bottleneck", "depths": [3, 4, 6, 3], "hidden_sizes": [256, 512, 1024, 2048]},
}
IMAGES = np.random.default_rng(0).random((1, 64, 96, 3), np.float32)


def convert_to_timm_name(transformers_name):
    """Returns `layer1.0.bn2.weight` for `encoder.stages.0.layers.0.layer.1.normalization.weight`."""
    layer_prefixes = {"convolution": "conv", "normalization": "bn"}
    name = re.sub(r"encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}", transformers_name)
    name = name.replace("embedder.embedder", "layer.0")
    name = name.replace("shortcut.convolution", "downsample.0")
    name = name.replace("shortcut.normalization", "downsample.1")
    return re.sub(r"layer\.(\d)\.(\w+)", lambda match: f"{layer_prefixes[match[2]]}{int(match[1]) + 1}", name)


def build_reference_model(architecture):
    return ResNetModel(ResNetConfig(**REFERENCE_CONFIGS[architecture])).eval()


def save_random_weights(architecture, path):
    """Saves a randomly initialized reference model under timm's names, and returns the model."""
    torch.manual_seed(0)
    reference_model = build_reference_model(architecture)
    # BatchNorm starts as the identity, which would hide swapped tensors.
    batch_norm_ranges = {"weight": (0.3, 0.8), "running_var": (0.5, 1.5)}
    state_dict = reference_model.state_dict()
    for name, tensor in state_dict.items():
        if tensor.ndim == 1:
            low, high = batch_norm_ranges.get(name.split(".")[-1], (-0.2, 0.2))
            tensor.uniform_(low, high)
    safetensors.torch.save_file({convert_to_timm_name(name): tensor for name, tensor in state_dict.items()}, path)
    return reference_model


@functools.cache
def get_abstract_resnet_variables(architecture):
    return jax.eval_shape(
        functools.partial(ResNet(architecture, pretrained=True).init, train=False), jax.random.key(0), IMAGES
    )


def assert_features_match(architecture, source, reference_model):
    """Also checks that training mode leaves the pretrained BatchNorm statistics unchanged."""
    resnet = ResNet(architecture, pretrained=True)
    variables = load_resnet_variables(source, get_abstract_resnet_variables(architecture))
    features, updated_variables = jax.jit(functools.partial(resnet.apply, train=True, mutable="batch_stats"))(
        variables, IMAGES
    )
    jax.tree.map(np.testing.assert_array_equal, updated_variables["batch_stats"], variables["batch_stats"])

    normalized_images = (IMAGES - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    reference_input = torch.tensor(normalized_images).float().permute(0, 3, 1, 2)
    _stem_output, *stage_outputs = reference_model(reference_input, output_hidden_states=True).hidden_states
    for actual, expected in zip(features.values(), stage_outputs, strict=True):
        assert expected.std() > 0.02
        np.testing.assert_allclose(actual, expected.detach().permute(0, 2, 3, 1), atol=1e-4)


@pytest.mark.parametrize("architecture", REFERENCE_CONFIGS)
def test_features_match_with_random_weights(architecture, tmp_path):
    path = tmp_path / "weights.safetensors"
    reference_model = save_random_weights(architecture, path)
    assert_features_match(architecture, str(path), reference_model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "hub_name"), [("resnet18", "timm/resnet18.a1_in1k"), ("resnet50", "timm/resnet50.tv_in1k")]
)
def test_features_match_with_imagenet_weights(architecture, hub_name):
    reference_model = build_reference_model(architecture)
    timm_state_dict = safetensors.torch.load_file(huggingface_hub.hf_hub_download(hub_name, "model.safetensors"))
    state_dict = {name: timm_state_dict[convert_to_timm_name(name)] for name in reference_model.state_dict()}
    reference_model.load_state_dict(state_dict)
    assert_features_match(architecture, hub_name, reference_model)


@pytest.fixture(scope="module")
def resnet18_weights_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet18") / "weights.safetensors"
    save_random_weights("resnet18", path)
    return path


def test_training_variables_include_the_pretrained_weights(resnet18_weights_path):
    model = build_model(SGFNET.load_config(model__backbone_weights=str(resnet18_weights_path)), num_classes=5)
    actual = model.create_training_variables(seed=0)["params"]["backbone"]["unit1"]["conv"]["kernel"]
    expected = safetensors.numpy.load_file(resnet18_weights_path)["conv1.weight"].transpose(2, 3, 1, 0)
    np.testing.assert_array_equal(actual, expected)


def test_weights_of_another_architecture_are_rejected(resnet18_weights_path):
    with pytest.raises(UserError, match=r"does not match model\.backbone"):
        load_resnet_variables(str(resnet18_weights_path), get_abstract_resnet_variables("resnet50"))


def test_weights_of_a_deeper_network_are_rejected(tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.numpy.save_file({"layer1.2.bn1.bias": np.zeros(64, np.float32)}, path)
    with pytest.raises(UserError, match=r"deeper network, with the extra tensor layer1\.2\.bn1\.bias"):
        load_resnet_variables(str(path), abstract_variables={})


def test_file_in_another_format_is_rejected(tmp_path):
    path = tmp_path / "weights.safetensors"
    path.write_text("an error page")
    with pytest.raises(UserError, match="is not a safetensors file"):
        load_resnet_variables(str(path), get_abstract_resnet_variables("resnet18"))


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(UserError, match="is not a file"):
        load_resnet_variables(str(tmp_path / "missing.safetensors"), abstract_variables={})


def test_download_error_suggests_a_local_file(monkeypatch):
    def raise_connection_error(*_args):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(UserError, match=r"could not be downloaded.*backbone_weights=FILE"):
        load_resnet_variables("timm/resnet18.a1_in1k", abstract_variables={})
