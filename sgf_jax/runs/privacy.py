"""Removes the user's paths from files that are meant to be shared, which are exports and reports."""

import dataclasses
import re

import msgspec

from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.sgfnet import SGFNetConfig

_PUBLIC_WEIGHTS_PATTERN = re.compile(r"(timm/[\w-]+\.[\w-]+)?")  # a model on the Hugging Face hub, or no weights
_DIRECTORY_NAME_PATTERN = re.compile(r"[\w -]*")  # a single name, as opposed to a path
# Replaces a private `model.backbone_weights`. A trained network depends only on whether that field is empty.
_WEIGHTS_PLACEHOLDER = "pretrained"


def remove_private_paths(metadata: RunMetadata) -> RunMetadata:
    """Returns `metadata` without the paths in its config, and without `starts`, which records the data's location.

    The alignment's homography stays, so the model's predictions are unchanged.
    """
    return dataclasses.replace(metadata, config=remove_config_paths(metadata.config), starts=())


def remove_config_paths(config: ExperimentConfig) -> ExperimentConfig:
    """Returns `config` without paths or URLs in `data.alignment`, `data.infrared_folder` or the backbone's weights."""
    data_config = msgspec.structs.replace(config.data, alignment="")
    if not _DIRECTORY_NAME_PATTERN.fullmatch(data_config.infrared_folder):
        data_config = msgspec.structs.replace(data_config, infrared_folder="")
    model_config = config.model
    if isinstance(model_config, SGFNetConfig) and not _PUBLIC_WEIGHTS_PATTERN.fullmatch(model_config.backbone_weights):
        model_config = msgspec.structs.replace(model_config, backbone_weights=_WEIGHTS_PLACEHOLDER)
    return msgspec.structs.replace(config, data=data_config, model=model_config)
