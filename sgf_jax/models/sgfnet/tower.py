"""The prediction branch that AGC and the head share, and its normalization layer."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from sgf_jax.models.blocks import Conv, FeatureMap, Initializer, OutputFeatureMap
from sgf_jax.ops.normalization import group_norm
from sgf_jax.ops.remat import maybe_remat
from sgf_jax.schema.sgfnet import CHANNELS_PER_GROUP


class GroupNormReLU(nn.Module):
    """GroupNorm over groups of `CHANNELS_PER_GROUP` channels, followed by ReLU."""

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        """Returns a map of the same shape as `x`."""
        channel_count = x.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (channel_count,))
        bias = self.param("bias", nn.initializers.zeros, (channel_count,))
        return nn.relu(group_norm(x, scale, bias, groups=channel_count // CHANNELS_PER_GROUP))


class ConvTower(nn.Module):
    """A 3 x 3 convolution with GroupNorm and ReLU, followed by a 1 x 1 output convolution in float32.

    Attributes:
        initial_bias: The output convolution's initial bias, whose length is the number of output channels.
        kernel_init: The output convolution's initializer. With a small kernel, the outputs start near `initial_bias`.
    """

    initial_bias: tuple[float, ...]
    kernel_init: Initializer = nn.initializers.normal(stddev=0.01)

    @nn.compact
    @maybe_remat
    def __call__(self, x: FeatureMap) -> OutputFeatureMap:
        """Returns the float32 predictions, at the input's resolution."""
        x = Conv(x.shape[-1], kernel_size=(3, 3), bias_init=None, name="conv")(x)
        x = GroupNormReLU(name="group_norm")(x)
        bias_init = nn.initializers.constant(np.array(self.initial_bias))
        output_conv = Conv(len(self.initial_bias), kernel_init=self.kernel_init, bias_init=bias_init, name="out")
        return output_conv(x.astype(jnp.float32))
