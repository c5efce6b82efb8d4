"""Builds the model that a config describes."""

import pkgutil

from sgf_jax.models.detection_model import DetectionModel
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.networks import NETWORKS


def build_model(config: ExperimentConfig, num_classes: int) -> DetectionModel:
    """Returns the model of `config.network`, which holds no weights."""
    builder = pkgutil.resolve_name(NETWORKS[config.network].builder)
    return builder(config, num_classes)
