"""Linear deformable convolution (LDConv), section III-C1 of the SFFNet paper, with three points and stride 2."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sgf_jax.models.blocks import Conv, ConvBNAct, FeatureMap, OutputFeatureMap
from sgf_jax.ops.remat import maybe_remat
from sgf_jax.ops.sampling import sample_bilinear
from sgf_jax.schema.sffnet import Variant

# The sampling points of output pixel (i, j) before any learned offset, as (dy, dx) from input pixel (2i, 2j).
BASE_POINTS = np.array([(0, 0), (0, 1), (1, 0)], np.float32)

_STRIDE = 2
_OFFSET_KERNEL_SIZE = (3, 3)


class LDConv(nn.Module):
    """Samples each output pixel's three points at learned offsets, and mixes the samples with a 1 x 1 convolution.

    Attributes:
        features: The number of output channels.
        variant: `released` starts from random offsets and amplifies samples at the border, as the authors' network
            does. `text` does neither.
    """

    features: int
    variant: Variant

    @nn.compact
    @maybe_remat
    def __call__(self, x: FeatureMap, *, train: bool) -> OutputFeatureMap:
        """Returns `features` channels at half the input's resolution."""
        _, input_height, input_width, channel_count = x.shape
        is_released = self.variant == "released"

        def initialize_bias(key: Array, shape: tuple[int]) -> Float[Array, " offsets"]:
            fan_in = math.prod(_OFFSET_KERNEL_SIZE) * channel_count
            bound = 1 / math.sqrt(fan_in)
            return jax.random.uniform(key, shape, minval=-bound, maxval=bound)

        offset_conv = Conv(
            BASE_POINTS.size,
            kernel_size=_OFFSET_KERNEL_SIZE,
            stride=_STRIDE,
            kernel_init=nn.initializers.zeros,
            bias_init=initialize_bias if is_released else nn.initializers.zeros,
            name="offsets",
        )
        offsets = offset_conv(x)
        batch_size, height, width, _ = offsets.shape
        points = offsets.astype(jnp.float32).reshape(batch_size, height, width, -1, 2) + BASE_POINTS
        rows = points[..., 0] + _STRIDE * jnp.arange(height)[:, None, None]
        columns = points[..., 1] + _STRIDE * jnp.arange(width)[:, None]
        samples = sample_bilinear(x, rows, columns)
        if is_released:
            border_gain = _compute_border_gain(rows, input_height) * _compute_border_gain(columns, input_width)
            samples *= border_gain[..., None].astype(x.dtype)
        return ConvBNAct(self.features, name="merge")(samples.reshape(batch_size, height, width, -1), train=train)


def _compute_border_gain(coordinates: Float[Array, "*n"], side_length: int) -> Float[Array, "*n"]:
    """Returns 2 where a coordinate is below 0 or at least the last index, and 1 elsewhere.

    The released network doubles those samples, and weights trained with it depend on that.
    """
    return jnp.where((coordinates < 0) | (coordinates >= side_length - 1), 2.0, 1.0)
