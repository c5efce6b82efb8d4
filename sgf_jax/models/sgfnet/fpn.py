"""The feature pyramid network (FPN) over both modalities' concatenated features, equation 2 of the SGFNet paper."""

import flax.linen as nn

from sgf_jax.models.backbones.interface import FeaturePyramid
from sgf_jax.models.blocks import Conv
from sgf_jax.ops.resampling import upsample_nearest


class FPN(nn.Module):
    """Lateral 1 x 1 convolutions, a top-down pathway that upsamples and adds, and a 3 x 3 convolution per level."""

    width: int

    @nn.compact
    def __call__(self, features: FeaturePyramid) -> FeaturePyramid:
        """Returns a map of `width` channels for each level of `features`."""
        top_down: FeaturePyramid = {}
        for level in sorted(features, reverse=True):
            x = Conv(self.width, name=f"lateral{level}")(features[level])
            if level + 1 in top_down:
                x += upsample_nearest(top_down[level + 1])
            top_down[level] = x
        return {level: Conv(self.width, kernel_size=(3, 3), name=f"p{level}")(top_down[level]) for level in features}
