"""Initializes a model from another run's weights, for `sgf train --init`."""

import collections
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Int

from sgf_jax.console import get_logger, truncate_list
from sgf_jax.datasets.index import ClassIndex
from sgf_jax.distributed import hosts
from sgf_jax.errors import UserError
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import DetectionModel, Variables, initialize_variables
from sgf_jax.runs.trees import KeyPath
from sgf_jax.runs.weights import load_model, read_model_metadata
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.loading import apply_overrides
from sgf_jax.schema.sffnet import SFFNetConfig
from sgf_jax.schema.trust import get_custom_code

logger = get_logger(__name__)


def inherit_architecture(
    config: ExperimentConfig, run: str | Path, overridden_fields: Collection[str]
) -> ExperimentConfig:
    """Returns `config` with the text variant and the one-to-one head if `run` has them, so that no weight is unused.

    A field in `overridden_fields` is not changed. All hosts must call this function together.
    """
    changes: dict[str, Any] = {}
    if hosts.is_primary_host():
        source_config = read_model_metadata(run).config.model
        is_same_network = type(source_config) is type(config.model)
        if is_same_network and source_config.variant == "text":
            changes["model.variant"] = "text"
        if is_same_network and isinstance(source_config, SFFNetConfig) and source_config.one_to_one:
            changes["model.one_to_one"] = True
    changes = {name: value for name, value in changes.items() if name not in overridden_fields}
    return apply_overrides(config, hosts.broadcast_json(changes, dict[str, Any]))


def transfer_variables(
    run: str | Path, model: DetectionModel, class_names: Sequence[str], seed: int, custom_code: Mapping[str, str]
) -> Variables:
    """Returns variables for `model`, copied from `run` where they match, and otherwise initialized from `seed`.

    An array is copied if `run` has one with the same path and shape. In the classification layers, the output channel
    of each class is copied if `run` has a class of the same name.

    Args:
        run: A run, an export or a checkpoint of the SFFNet authors.
        model: The model to initialize.
        class_names: The classes of `model`.
        seed: The seed of the variables that are not copied.
        custom_code: The fields of the new config that name a user's module, which `run` may then import too.

    Raises:
        UserError: If `run` is of another network, or matches less than half of the parameters.
    """
    source_code = get_custom_code(read_model_metadata(run).config)
    trusted_code = dict(source_code.items() & custom_code.items())
    source_metadata, source_variables = load_model(run, overrides=trusted_code)
    source_model = build_model(source_metadata.config, len(source_metadata.class_names))
    if type(source_model) is not type(model):
        raise UserError(
            f"--init {run} is a run of {source_metadata.config.network}. Give a --config of the same network."
        )

    source_class_index = ClassIndex(source_metadata.class_names)
    source_class_ids = np.array([source_class_index.get_class_id(name) for name in class_names])
    source_arrays = flatten_dict(source_variables)
    initial_variables = jax.device_get(initialize_variables(model, seed))
    arrays = {path: np.array(array) for path, array in flatten_dict(initial_variables).items()}  # writable copies
    copied_count = 0
    initialized_counts = collections.Counter[str]()  # of parameters, by second-level module such as `backbone/c3`
    for path, array in arrays.items():
        element_count = _copy_array(
            path, source_arrays, arrays, source_class_ids, is_class_output=model.is_class_output(path[1:])
        )
        collection, *module_path = path
        if collection == "params":
            copied_count += element_count
            initialized_counts["/".join(module_path[:2])] += array.size - element_count

    parameter_count = copied_count + initialized_counts.total()
    if copied_count < initialized_counts.total():
        raise UserError(
            f"--init {run} matches only {copied_count:,} of the {parameter_count:,} parameters. "
            "Give a --config of the same scale."
        )
    matched_classes = [name for name, class_id in zip(class_names, source_class_ids, strict=True) if class_id >= 0]
    initialized_modules = [f"{module} ({count:,})" for module, count in initialized_counts.items() if count]
    logger.info(
        f"Copied {copied_count:,} of {parameter_count:,} parameters from {run}. "
        f"Matched classes: {', '.join(truncate_list(matched_classes)) or 'none'}. "
        f"Newly initialized: {', '.join(truncate_list(initialized_modules)) or 'none'}."
    )
    return unflatten_dict(arrays)


def _copy_array(
    path: KeyPath,
    source_arrays: Mapping[KeyPath, np.ndarray],
    target_arrays: Mapping[KeyPath, np.ndarray],
    source_class_ids: Int[np.ndarray, " classes"],
    *,
    is_class_output: bool,
) -> int:
    """Copies the matching part of the array at `path` in place, and returns the number of copied elements.

    Args:
        path: The array's key in both mappings.
        source_arrays: The variables of the run.
        target_arrays: The variables of the new model.
        source_class_ids: For each class of the new model, its ID in the run, or a negative value if it has none.
        is_class_output: Whether the array's last axis runs over the classes.
    """
    if path not in source_arrays:
        return 0
    source = source_arrays[path]
    target = target_arrays[path]
    if not is_class_output:
        if source.shape != target.shape:
            return 0
        target[...] = source
        return target.size

    # A class's kernel and bias are only meaningful on the input features that they were trained with.
    kernel_path = (*path[:-1], "kernel")
    if source_arrays[kernel_path].shape[:-1] != target_arrays[kernel_path].shape[:-1]:
        return 0
    is_matched = source_class_ids >= 0
    matched_channels = source[..., source_class_ids[is_matched]]
    target[..., is_matched] = matched_channels
    return matched_channels.size
