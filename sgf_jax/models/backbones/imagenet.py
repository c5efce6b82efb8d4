"""Loads a ResNet's ImageNet weights from a safetensors file with torchvision's and timm's tensor names."""

from pathlib import Path

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from sgf_jax.errors import UserError
from sgf_jax.models.detection_model import Variables

_WEIGHTS_FLAG = "--config.model.backbone_weights"
_WEIGHT_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_HUB_FILE_NAME = "model.safetensors"
_TORCH_TENSOR_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def load_resnet_variables(source: str, abstract_variables: Variables) -> Variables:
    """Returns float32 variables for `ResNet`. The file's classifier is ignored.

    Args:
        source: The path of a safetensors file, or a model on the Hugging Face Hub, such as `timm/resnet18.a1_in1k`.
        abstract_variables: The ResNet's own variables, with shapes in place of arrays.

    Raises:
        UserError: If the file cannot be downloaded or read, or holds another architecture.
    """
    state_dict = _read_state_dict(_resolve_weights_path(source))
    arrays = {}
    for variable_path, abstract_array in flatten_dict(abstract_variables).items():
        torch_name = _get_torch_name(variable_path)
        if torch_name not in state_dict:
            raise _create_mismatch_error(source, f"it has no tensor {torch_name}")
        array = state_dict.pop(torch_name)
        if array.ndim == 4:
            array = array.transpose(2, 3, 1, 0)  # OIHW to HWIO
        if array.shape != abstract_array.shape:
            problem = f"{torch_name} gives the shape {array.shape}, but {abstract_array.shape} is expected"
            raise _create_mismatch_error(source, problem)
        arrays[variable_path] = array.astype(np.float32)

    for torch_name in state_dict:
        if torch_name.startswith("layer") and not torch_name.endswith("num_batches_tracked"):
            raise _create_mismatch_error(source, f"it holds a deeper network, with the extra tensor {torch_name}")
    return unflatten_dict(arrays)


def _resolve_weights_path(source: str) -> Path:
    """Returns the local file that `source` names, after downloading it if `source` is a model on the Hub."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    is_local_path = path.suffix in _WEIGHT_FILE_SUFFIXES or path.exists() or path.is_absolute()
    if is_local_path:
        raise UserError(
            f"{_WEIGHTS_FLAG}: {source} is not a file. Give a .safetensors file or a Hugging Face model's name."
        )
    from huggingface_hub import hf_hub_download  # slow to import, and needed once per run

    try:
        return Path(hf_hub_download(source, _HUB_FILE_NAME))
    except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
        raise UserError(
            f"The ImageNet weights {source} could not be downloaded ({type(error).__name__}). Download "
            f"https://huggingface.co/{source}/resolve/main/{_HUB_FILE_NAME} on a machine with network access and pass "
            f"{_WEIGHTS_FLAG}=FILE, or use scale n, which needs no download."
        ) from error


def _read_state_dict(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(
            f"{_WEIGHTS_FLAG}: {path} is not a safetensors file of float32 or float16 tensors ({error})."
        ) from error


def _get_torch_name(variable_path: tuple[str, ...]) -> str:
    """Returns a variable's name in the state dict: `layer1.0.bn2.weight` for `params/layer1_0/unit2/norm/scale`."""
    _collection, *block_names, conv_bn_name, layer_name, variable_name = variable_path  # the stem is in no block
    is_conv = layer_name == "conv"
    if conv_bn_name == "downsample":
        torch_layer_name = "downsample.0" if is_conv else "downsample.1"
    else:
        torch_layer_name = conv_bn_name.replace("unit", "conv" if is_conv else "bn")
    torch_block_names = [name.replace("_", ".") for name in block_names]
    return ".".join([*torch_block_names, torch_layer_name, _TORCH_TENSOR_NAMES[variable_name]])


def _create_mismatch_error(source: str, problem: str) -> UserError:
    return UserError(
        f"{_WEIGHTS_FLAG}: {source} does not match model.backbone: {problem}. "
        "Give weights of the architecture that model.backbone names."
    )
