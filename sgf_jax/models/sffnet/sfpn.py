"""The synergistic feature pyramid network (SFPN), figure 2 of the SFFNet paper, and the YOLOv10 neck that it replaces.

Both fuse the backbone's levels top-down and then bottom-up. In the names of maps, the digit is the pyramid level.
"""

import flax.linen as nn
import jax.numpy as jnp

from sgf_jax.models.backbones.interface import FeaturePyramid
from sgf_jax.models.blocks import CIB, C2f, ConvBNAct, FeatureMap, OutputFeatureMap, SCDown
from sgf_jax.models.sffnet.ldconv import LDConv
from sgf_jax.models.sffnet.text_variant import TextWPM
from sgf_jax.models.sffnet.wpm import WPM
from sgf_jax.ops.resampling import upsample_nearest
from sgf_jax.schema.sffnet import SFFNetConfig

_NOMINAL_REPEATS = 3  # the inner blocks of each C2f at `model.depth=1`


class SFPN(nn.Module):
    """A neck with C3's width on all levels, which adds detail from C2 to P3 with LDConv, and context with WPM."""

    config: SFFNetConfig

    @nn.compact
    def __call__(self, features: FeaturePyramid, *, train: bool) -> FeaturePyramid:
        """Takes C2 to C5 and returns P3 to P5."""
        config = self.config
        width = config.get_channel_count(level=3)
        block_count = config.scale_repeats(_NOMINAL_REPEATS)

        lateral3 = ConvBNAct(width, name="l3")(features[3], train=train)
        lateral4 = ConvBNAct(width, name="l4")(features[4], train=train)
        lateral5 = ConvBNAct(width, name="l5")(features[5], train=train)
        top_down4 = C2f(width, block_count, name="t4")(
            _concatenate_channels(upsample_nearest(lateral5), lateral4), train=train
        )
        top_down3 = C2f(width, block_count, name="t3")(
            _concatenate_channels(upsample_nearest(top_down4), lateral3), train=train
        )

        if config.ldconv:
            downsampled2 = LDConv(width, variant=config.variant, name="ldconv")(features[2], train=train)
            p3_input = _concatenate_channels(downsampled2, lateral3, top_down3)
        else:
            p3_input = _concatenate_channels(lateral3, top_down3)
        if config.wpm:
            wpm_class = WPM if config.variant == "released" else TextWPM
            p3_input = wpm_class(kernel_size=config.wpm_kernel, name="wpm")(p3_input, train=train)
        p3 = C2f(width, block_count, name="p3")(p3_input, train=train)

        downsampled3 = ConvBNAct(width, kernel_size=3, stride=2, name="down4")(p3, train=train)
        p4 = C2f(width, block_count, name="p4")(_concatenate_channels(downsampled3, lateral4, top_down4), train=train)
        downsampled4 = ConvBNAct(width, kernel_size=3, stride=2, name="down5")(p4, train=train)
        p5 = C2f(width, block_count, name="p5")(_concatenate_channels(downsampled4, lateral5), train=train)
        return {3: p3, 4: p4, 5: p5}


class YOLOv10Neck(nn.Module):
    """The baseline's path aggregation network, in which each level keeps the backbone's width."""

    config: SFFNetConfig

    @nn.compact
    def __call__(self, features: FeaturePyramid, *, train: bool) -> FeaturePyramid:
        """Takes C2 to C5, of which it does not use C2, and returns P3 to P5."""
        widths = {level: self.config.get_channel_count(level) for level in features}
        block_count = self.config.scale_repeats(_NOMINAL_REPEATS)

        upsampled5 = upsample_nearest(features[5])
        top_down4 = C2f(widths[4], block_count, name="n4")(_concatenate_channels(upsampled5, features[4]), train=train)
        upsampled4 = upsample_nearest(top_down4)
        p3 = C2f(widths[3], block_count, name="p3")(_concatenate_channels(upsampled4, features[3]), train=train)

        downsampled3 = ConvBNAct(widths[3], kernel_size=3, stride=2, name="down4")(p3, train=train)
        p4 = C2f(widths[4], block_count, name="p4")(_concatenate_channels(downsampled3, top_down4), train=train)
        downsampled4 = SCDown(widths[4], name="down5")(p4, train=train)
        p5 = C2f(widths[5], block_count, create_block=CIB, name="p5")(
            _concatenate_channels(downsampled4, features[5]), train=train
        )
        return {3: p3, 4: p4, 5: p5}


def _concatenate_channels(*feature_maps: FeatureMap) -> OutputFeatureMap:
    return jnp.concatenate(feature_maps, axis=-1)
