"""Builds the PyTorch network that export.json describes, and loads its weights."""

import json
from pathlib import Path

from safetensors.torch import load_file

from .detection_model import WEIGHTS_FILE, DetectionModel
from .settings import SETTINGS_FILE, Settings
from .sffnet.network import SFFNet
from .sgfnet.network import SGFNet

# It has the keys of `sgf_jax.schema.networks.NETWORKS`, which an export cannot import.
NETWORK_CLASSES: dict[str, type[DetectionModel]] = {"sffnet": SFFNet, "sgfnet": SGFNet}


def build_model(settings: Settings) -> DetectionModel:
    """Returns the network that `settings` describe, with untrained weights."""
    network_class = NETWORK_CLASSES[settings["config"]["network"]]
    return network_class(settings)


def load(folder: str | Path) -> DetectionModel:
    """Returns the network that is stored in the directory `folder`, in eval mode and on the CPU."""
    directory = Path(folder)
    model = build_model(json.loads((directory / SETTINGS_FILE).read_bytes()))
    model.load_state_dict(load_file(directory / WEIGHTS_FILE))
    return model.eval()
