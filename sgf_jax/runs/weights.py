"""Loads a trained model from a run directory, a PyTorch export or a checkpoint of the SFFNet authors."""

import dataclasses
import keyword
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.flax
from flax.traverse_util import flatten_dict, unflatten_dict

from sgf_jax.console import truncate_list
from sgf_jax.errors import UserError
from sgf_jax.media.alignment import Alignment
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import Variables, get_abstract_variables
from sgf_jax.runs.authors_checkpoint import (
    infer_run_metadata,
    is_authors_checkpoint,
    read_authors_checkpoint,
    remove_wrapper_prefixes,
)
from sgf_jax.runs.authors_layout import BATCH_COUNTER, TORCH_KERNEL_AXES, convert_from_state_dict
from sgf_jax.runs.checkpoints import load_weights
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.schema.loading import apply_prediction_overrides
from sgf_jax.schema.trust import check_code_trusted

EXPORT_SETTINGS_FILE = "export.json"
EXPORT_WEIGHTS_FILE = "weights.safetensors"

_TORCH_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_FLAX_KERNEL_AXES = (2, 3, 1, 0)  # transposes a kernel from PyTorch's OIHW to Flax's HWIO
_MAX_LISTED_MISMATCHES = 4


def load_model(location: str | Path, overrides: Mapping[str, Any] | None = None) -> tuple[RunMetadata, Variables]:
    """Returns a trained model's metadata and variables.

    Args:
        location: The path or URL of a run directory, a PyTorch export or a checkpoint of the SFFNet authors.
        overrides: Config fields that may change after training, by dotted name, such as `eval.image_size`.
    """
    overrides = overrides or {}
    if is_authors_checkpoint(location):
        checkpoint = read_authors_checkpoint(location)
        metadata = _apply_overrides(infer_run_metadata(checkpoint), overrides)
        abstract_variables = _build_abstract_variables(metadata)
        return metadata, convert_from_state_dict(checkpoint.state_dict, abstract_variables, source=str(location))
    directory = RunDirectory(location)
    metadata = _apply_overrides(read_model_metadata(location), overrides)
    check_code_trusted(metadata.config, "model.block", requested=overrides, run=directory)
    abstract_variables = _build_abstract_variables(metadata)
    if directory.exists():
        return metadata, load_weights(directory, abstract_variables)
    return metadata, _read_export_weights(directory.fetch(EXPORT_WEIGHTS_FILE), abstract_variables)


def read_model_metadata(location: str | Path) -> RunMetadata:
    """Returns the metadata of a location that `load_model` accepts, without building its network."""
    if is_authors_checkpoint(location):
        return infer_run_metadata(read_authors_checkpoint(location))
    directory = RunDirectory(location)
    if directory.exists() or not directory.exists(EXPORT_SETTINGS_FILE):
        return directory.read_metadata()  # it raises the error for a location that is neither a run nor an export
    if not directory.exists(EXPORT_WEIGHTS_FILE):
        raise UserError(
            f"{directory} has {EXPORT_SETTINGS_FILE} but no {EXPORT_WEIGHTS_FILE}. An ONNX export cannot be loaded; "
            "use the run directory or a PyTorch export."
        )
    content = directory.fetch(EXPORT_SETTINGS_FILE).read_bytes()
    return RunMetadata.parse(content, f"{directory}/{EXPORT_SETTINGS_FILE}", allow_extra_keys=True)


def convert_to_torch_arrays(variables: Variables) -> dict[str, np.ndarray]:
    """Returns `variables` with the names and the axis order of a PyTorch export's state dict."""
    arrays = {}
    for path, array in flatten_dict(variables).items():
        if path[-1] == "kernel":
            array = np.transpose(array, TORCH_KERNEL_AXES)
        arrays[_convert_to_torch_name(path)] = np.ascontiguousarray(array)
    return arrays


def _build_abstract_variables(metadata: RunMetadata) -> Variables:
    return get_abstract_variables(build_model(metadata.config, num_classes=len(metadata.class_names)))


def _apply_overrides(metadata: RunMetadata, overrides: Mapping[str, Any]) -> RunMetadata:
    """Returns `metadata` with the overridden config and, if `data.alignment` is overridden, that file's alignment."""
    config = apply_prediction_overrides(metadata.config, overrides)
    if "data.alignment" not in overrides:
        return dataclasses.replace(metadata, config=config)
    alignment = None
    if config.data.alignment:
        reference_modality = metadata.alignment.reference_modality if metadata.alignment else "rgb"
        alignment = Alignment.read(Path(config.data.alignment).expanduser(), reference_modality)
    return dataclasses.replace(metadata, config=config, alignment=alignment)


def _convert_to_torch_name(path: tuple[str, ...]) -> str:
    """Returns the state dict key of the Flax variable at `path`, which starts with the collection's name."""
    _, *module_names, leaf_name = path
    # torch.export generates Python code from module names, so a keyword such as `class` gets an underscore.
    module_names = [f"{name}_" if keyword.iskeyword(name) else name for name in module_names]
    return ".".join([*module_names, _TORCH_LEAF_NAMES.get(leaf_name, leaf_name)])


def _read_export_weights(path: Path, abstract_variables: Variables) -> Variables:
    """Returns the weights file of a PyTorch export as float32 variables with the shapes of `abstract_variables`."""
    try:
        state_dict = safetensors.flax.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is corrupt ({error}). Restore it from a copy.") from error
    # A state dict that the user saved can also have wrapper prefixes and BatchNorm's counters.
    unused_tensors = {
        remove_wrapper_prefixes(name): tensor
        for name, tensor in state_dict.items()
        if not name.endswith(f".{BATCH_COUNTER}")
    }
    arrays = {}
    mismatches = []
    for variable_path, abstract_array in flatten_dict(abstract_variables).items():
        name = _convert_to_torch_name(variable_path)
        if name not in unused_tensors:
            mismatches.append(f"{name} is missing")
            continue
        array = np.asarray(unused_tensors.pop(name), np.float32)
        is_kernel = variable_path[-1] == "kernel"
        expected_shape = abstract_array.shape
        if is_kernel:
            expected_shape = tuple(expected_shape[axis] for axis in TORCH_KERNEL_AXES)
        if array.shape != expected_shape:
            mismatches.append(f"{name} has shape {array.shape}, expected {expected_shape}")
            continue
        arrays[variable_path] = np.ascontiguousarray(array.transpose(_FLAX_KERNEL_AXES)) if is_kernel else array
    mismatches += [f"{name} is unexpected" for name in unused_tensors]
    if mismatches:
        details = "; ".join(truncate_list(mismatches, max_count=_MAX_LISTED_MISMATCHES))
        raise UserError(
            f"{path} does not match the network in {EXPORT_SETTINGS_FILE}: {details}. "
            "Save the complete network before fusing its BatchNorm layers."
        )
    return unflatten_dict(arrays)
