"""SGFNet's anchor-free head, and the conversion between its outputs and rotated boxes.

A rotated box is the center's x and y, the long side and the short side, all in input pixels, and the angle in radians.
"""

import math
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.blocks import FeatureMap
from sgf_jax.models.sgfnet.agc import decode_angle
from sgf_jax.models.sgfnet.tower import ConvTower
from sgf_jax.schema.sgfnet import AngleCode

MAX_LOG_SIDE = 8.0  # bounds log(side length / stride), so that its exponential is finite

_CLASS_PRIOR = 0.01  # the initial score of every class, as in RetinaNet
_MIN_SIDE_LENGTH = 1e-3  # in pixels; padding boxes have sides of 0, whose logarithm is not finite


class HeadOutput(NamedTuple):
    """The float32 predictions, in the order of `AnchorGrid`.

    Attributes:
        class_logits: The logit of an independent sigmoid for each class.
        box_deltas: The center's x and y offsets from the anchor, then the logarithms of the long and the short side.
            Offsets and sides are measured in strides.
        angle_code: The sine and cosine that AGC predicts.
    """

    class_logits: Float[Array, "b anchors classes"]
    box_deltas: Float[Array, "b anchors 4"]
    angle_code: Float[Array, "b anchors 2"]

    def decode_boxes(self, grid: AnchorGrid, angle_code_type: AngleCode) -> Float[Array, "b anchors 5"]:
        """Returns each anchor's rotated box."""
        strides = grid.strides[:, None]
        centers = grid.centers + self.box_deltas[..., :2] * strides
        side_lengths = jnp.exp(jnp.clip(self.box_deltas[..., 2:], -MAX_LOG_SIDE, MAX_LOG_SIDE)) * strides
        angles = decode_angle(self.angle_code, angle_code_type)
        return jnp.concatenate([centers, side_lengths, angles[..., None]], axis=-1)


def encode_boxes(boxes: Float[Array, "b anchors 5"], grid: AnchorGrid) -> Float[Array, "b anchors 4"]:
    """Returns the `box_deltas` with which each anchor would predict the center and the sides of its box."""
    strides = grid.strides[:, None]
    center_offsets = boxes[..., :2] - grid.centers
    side_lengths = jnp.maximum(boxes[..., 2:4], _MIN_SIDE_LENGTH)
    return jnp.concatenate([center_offsets / strides, jnp.log(side_lengths / strides)], axis=-1)


class Head(nn.Module):
    """A class branch and a box branch, whose weights all pyramid levels share."""

    num_classes: int

    @nn.compact
    def __call__(self, x: FeatureMap) -> tuple[Float[Array, "b h w classes"], Float[Array, "b h w 4"]]:
        """Returns the class logits and the box deltas of one level."""
        prior_logit = math.log(_CLASS_PRIOR / (1 - _CLASS_PRIOR))
        class_logits = ConvTower(initial_bias=(prior_logit,) * self.num_classes, name="class")(x)
        box_deltas = ConvTower(initial_bias=(0.0,) * 4, name="box")(x)
        return class_logits, box_deltas
