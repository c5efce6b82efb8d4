"""Converts a run's network to a PyTorch module."""

from collections.abc import Sequence

import numpy as np
import torch

from sgf_jax.exports.parity import ExportRunner
from sgf_jax.exports.settings import build_export_settings
from sgf_jax.exports.sgf_portable.build import build_model
from sgf_jax.exports.sgf_portable.detection_model import DetectionModel
from sgf_jax.models.detection_model import Variables
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.runs.weights import convert_to_torch_arrays


def build_torch_model(metadata: RunMetadata, variables: Variables) -> DetectionModel:
    """Returns the PyTorch network with the weights of `variables`, in eval mode.

    Loading is strict, so an array that only one of the two implementations has raises an error.
    """
    torch_model = build_model(build_export_settings(metadata))
    state_dict = {name: torch.tensor(array) for name, array in convert_to_torch_arrays(variables).items()}
    torch_model.load_state_dict(state_dict)
    return torch_model.eval()


def create_torch_runner(torch_model: DetectionModel) -> ExportRunner:
    """Returns a function that runs `torch_model` on NumPy arrays, without gradients."""

    def run_model(*inputs: np.ndarray) -> Sequence[np.ndarray]:
        with torch.no_grad():
            outputs = torch_model(*(torch.from_numpy(batch) for batch in inputs))
        return [output.numpy() for output in outputs]

    return run_model
