"""SFFNet's detection head, which is YOLOv10's, and the decoding of its outputs to boxes."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.backbones.interface import FeaturePyramid
from sgf_jax.models.blocks import Conv, ConvBNAct, FeatureMap, apply_depthwise_conv
from sgf_jax.ops.bins import compute_softmax_moments
from sgf_jax.ops.remat import maybe_remat
from sgf_jax.schema.sffnet import BINS, SFFNetConfig

# These are YOLOv10's.
_HIDDEN_LAYER_COUNT = 2
_MAX_CHANNELS_FOR_CLASSES = 100  # the class branch widens to one channel per class, up to this number
_PRIOR_IMAGE_SIDE_LENGTH = 640  # of the image that `model.expected_objects` refers to


class HeadOutput(NamedTuple):
    """A head's float32 logits, in the order of `AnchorGrid`.

    Attributes:
        box_logits: For the box's left, top, right and bottom side, a distribution over its distance from the anchor.
            Bin i stands for i strides.
        class_logits: The logit of an independent sigmoid for each class.
    """

    box_logits: Float[Array, "b anchors 4 bins"]
    class_logits: Float[Array, "b anchors classes"]

    def decode_boxes(self, grid: AnchorGrid) -> Float[Array, "b anchors 4"]:
        """Returns each anchor's box as x1, y1, x2, y2 in input pixels, from the distributions' expected values."""
        expected_bins, _ = compute_softmax_moments(self.box_logits)
        distances = expected_bins * grid.strides[:, None]
        top_left = grid.centers - distances[..., :2]
        bottom_right = grid.centers + distances[..., 2:]
        return jnp.concatenate([top_left, bottom_right], axis=-1)


class Head(nn.Module):
    """A decoupled head: a box branch and a class branch, with separate weights for each pyramid level."""

    config: SFFNetConfig
    num_classes: int

    @nn.compact
    @maybe_remat
    def __call__(self, pyramid: FeaturePyramid, *, train: bool) -> HeadOutput:
        """Returns the logits of all anchors of P3 to P5."""
        batch_size, _, _, channel_count = pyramid[3].shape
        box_width = max(4 * BINS, channel_count // 4)
        class_width = max(channel_count, min(self.num_classes, _MAX_CHANNELS_FOR_CLASSES))
        box_logits = []
        class_logits = []
        for level, x in pyramid.items():
            level_box_logits = self._predict_boxes(x, level, hidden_width=box_width, train=train)
            level_class_logits = self._predict_classes(x, level, hidden_width=class_width, train=train)
            box_logits.append(level_box_logits.reshape(batch_size, -1, 4, BINS))
            class_logits.append(level_class_logits.reshape(batch_size, -1, self.num_classes))
        return HeadOutput(
            box_logits=jnp.concatenate(box_logits, axis=1), class_logits=jnp.concatenate(class_logits, axis=1)
        )

    @nn.nowrap
    def _predict_boxes(
        self, x: FeatureMap, level: int, hidden_width: int, *, train: bool
    ) -> Float[Array, "b h w 4*bins"]:
        for index in range(_HIDDEN_LAYER_COUNT):
            x = ConvBNAct(hidden_width, kernel_size=3, name=f"p{level}_box{index}")(x, train=train)
        return Conv(4 * BINS, bias_init=self._initialize_box_bias, name=f"p{level}_box")(x.astype(jnp.float32))

    @nn.nowrap
    def _predict_classes(
        self, x: FeatureMap, level: int, hidden_width: int, *, train: bool
    ) -> Float[Array, "b h w classes"]:
        for index in range(_HIDDEN_LAYER_COUNT):
            x = apply_depthwise_conv(x, name=f"p{level}_class{index}_depthwise", train=train)
            x = ConvBNAct(hidden_width, name=f"p{level}_class{index}")(x, train=train)
        # The initial scores spread the expected objects evenly over the level's anchors and the classes.
        anchor_count = (_PRIOR_IMAGE_SIDE_LENGTH / 2**level) ** 2
        prior_probability = self.config.expected_objects / self.num_classes / anchor_count
        bias_init = nn.initializers.constant(math.log(prior_probability))
        return Conv(self.num_classes, bias_init=bias_init, name=f"p{level}_class")(x.astype(jnp.float32))

    @nn.nowrap
    def _initialize_box_bias(self, _key: Array, shape: tuple[int]) -> Float[Array, " 4*bins"]:
        if self.config.box_bias == "flat":
            return jnp.ones(shape)
        # With each bin half as likely as the previous one, the expected distance is one stride.
        return jnp.tile(-math.log(2) * jnp.arange(BINS), 4)
