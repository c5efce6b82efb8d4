"""Writes an SFFNet as a state dict that its authors' model loads with `strict=True`."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from sgf_jax.errors import UserError
from sgf_jax.models.detection_model import Variables
from sgf_jax.runs.authors_checkpoint import METADATA_KEY, STATE_DICT_FILE, read_authors_checkpoint
from sgf_jax.runs.authors_layout import BATCH_COUNTER, StateDict, convert_to_state_dict
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.runs.privacy import remove_private_paths
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.fields import flatten_fields

# The `model` fields that the authors' architecture fixes.
_REQUIRED_FIELDS = {
    "variant": "released",
    "one_to_one": True,
    "block": "mddc",
    "deie": True,
    "deie_parts.frequency": True,
    "deie_parts.spatial": True,
    "deie_parts.edge_strength": True,
    "neck": "sfpn",
    "ldconv": True,
    "wpm": True,
    "wpm_kernel": 31,
}


def check_authors_architecture(config: ExperimentConfig, run: str | Path) -> None:
    """Raises a `UserError` with the remedy, unless the authors' model has exactly this network's parameters."""
    if config.network != "sffnet":
        raise UserError(f"--to authors is for SFFNet, but {run} is a run of {config.network}. Use --to pytorch.")
    field_values = flatten_fields(config.model)
    mismatched_names = [name for name, required in _REQUIRED_FIELDS.items() if field_values[name] != required]
    if not mismatched_names:
        return
    actual_fields = " and ".join(_format_field(name, field_values[name]) for name in mismatched_names)
    required_flags = " ".join(f"--config.{_format_field(name, _REQUIRED_FIELDS[name])}" for name in mismatched_names)
    raise UserError(
        f"The authors' model is the complete released network with both heads, but {run} has {actual_fields}. "
        f"Use --to pytorch, or fine-tune a new run with --init {run} {required_flags} and export that."
    )


def write_state_dict(
    metadata: RunMetadata, variables: Variables, directory: Path, source_state_dict: StateDict
) -> None:
    """Writes the state dict into `directory`, and verifies that it reads back unchanged.

    Args:
        metadata: It is stored in the file's header without private paths, so that the file predicts as the run does.
        variables: The weights of a network that `check_authors_architecture` accepts.
        directory: An existing directory.
        source_state_dict: The authors' state dict that `variables` were read from, or an empty one. Its dtypes and its
            BatchNorm counters are kept, so that the round trip is bit-identical. Otherwise the weights are float32.
    """
    state_dict = convert_to_state_dict(variables)
    for name in state_dict.keys() & source_state_dict.keys():
        source_tensor = source_state_dict[name]
        tensor = source_tensor if name.endswith(BATCH_COUNTER) else state_dict[name]
        state_dict[name] = np.array(tensor, dtype=source_tensor.dtype, order="C")
    path = directory / STATE_DICT_FILE
    safetensors.numpy.save_file(state_dict, path, metadata={METADATA_KEY: remove_private_paths(metadata).encode()})
    stored_state_dict = read_authors_checkpoint(directory).state_dict
    for name, tensor in state_dict.items():
        if stored_state_dict[name].tobytes() != tensor.tobytes():
            raise UserError(f"Export verification failed: {name} in {path} does not read back as it was written.")


def _format_field(name: str, value: object) -> str:
    """Returns a `model` field as it is written on the command line, such as `model.wpm=true`."""
    return f"model.{name}={str(value).lower()}"
