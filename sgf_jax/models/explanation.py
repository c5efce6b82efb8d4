"""Captures a module's intermediate outputs and reduces them to heat maps, for `DetectionModel.explain`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.detection_model import Variables

SCORE_MAP_LEVEL = 3  # the finest pyramid level that every network has


def capture_intermediates(
    module: nn.Module, variables: Variables, image: UInt8[Array, "1 h w c"]
) -> tuple[Any, dict[str, Any]]:
    """Returns the module's outputs in inference mode, and the intermediates that `get_module_output` reads."""
    outputs, state = module.apply(variables, image, capture_intermediates=True, mutable="intermediates")
    return outputs, state["intermediates"]


def get_module_output(intermediates: dict[str, Any], *path: str, call_index: int = 0) -> Any:
    """Returns the output of the submodule at `path`. `call_index` chooses among the calls of a shared submodule."""
    for name in path:
        intermediates = intermediates[name]
    return intermediates["__call__"][call_index]


def compute_mean_magnitude(x: Float[Array, "1 h w c"]) -> Float[Array, "h w"]:
    """Returns the mean absolute value over the channels of one image's feature map."""
    return jnp.abs(x[0].astype(jnp.float32)).mean(axis=-1)


def compute_score_map(class_logits: Float[Array, "1 anchors classes"], grid: AnchorGrid) -> Float[Array, "h w"]:
    """Returns the highest score over all classes and pyramid levels, at the resolution of `SCORE_MAP_LEVEL`."""
    anchor_scores = jax.nn.sigmoid(class_logits[0].max(axis=-1))
    output_shape = grid.get_level_shape(stride=2**SCORE_MAP_LEVEL)
    level_maps = []
    for stride in grid.level_strides:
        level_scores = anchor_scores[np.flatnonzero(grid.strides == stride)].reshape(grid.get_level_shape(stride))
        level_maps.append(jax.image.resize(level_scores, output_shape, method="nearest"))
    return jnp.stack(level_maps).max(axis=0)
