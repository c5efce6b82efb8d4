"""The adaptive geometric convolution (AGC), equation 19 of the SGFNet paper, and the encoding of angles.

Angles are in radians, from +x toward +y. An angle t is regressed as the code (sin kt, cos kt). The paper's `single`
code has k = 1, and is discontinuous at the vertical, where -90 and +90 degrees describe the same box. The `double`
code has k = 2, and is continuous there.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgf_jax.models.blocks import UNIFORM_FAN_IN, FeatureMap
from sgf_jax.models.sgfnet.tower import ConvTower, GroupNormReLU
from sgf_jax.ops.convolution import conv2d
from sgf_jax.ops.remat import maybe_remat
from sgf_jax.ops.rotated_sampling import sample_rotated_grid
from sgf_jax.schema.sgfnet import AngleCode

ANGLE_MULTIPLIERS = {"double": 2, "single": 1}  # k, by `model.angle_code`
# The gradient of arctan2 grows without bound toward (0, 0), so a code with a smaller norm decodes to an angle near 0.
MIN_CODE_NORM = 1e-2

_ZERO_ANGLE_CODE = (0.0, 1.0)


class AGC(nn.Module):
    """Predicts an angle at each pixel, and applies a 3 x 3 convolution whose sampling grid is rotated by that angle.

    Attributes:
        angle_code_type: `double` or `single`.
        rotate_kernel: False is the ablation without AGC: the angle is still predicted, but the grid is not rotated.
    """

    angle_code_type: AngleCode
    rotate_kernel: bool

    @nn.compact
    @maybe_remat
    def __call__(self, x: FeatureMap) -> tuple[FeatureMap, Float[Array, "b h w 2"]]:
        """Returns the convolved features and the predicted angle code."""
        angle_code = ConvTower(initial_bias=_ZERO_ANGLE_CODE, kernel_init=nn.initializers.zeros, name="angle")(x)
        angles = decode_angle(angle_code, self.angle_code_type) if self.rotate_kernel else None
        y = RotatedConv(name="conv")(x, angles)
        return GroupNormReLU(name="group_norm")(y), angle_code


class RotatedConv(nn.Module):
    """A 3 x 3 convolution without bias, whose sampling grid is rotated by each pixel's angle."""

    @nn.compact
    def __call__(self, x: FeatureMap, angles: Float[Array, "b h w"] | None) -> FeatureMap:
        """Returns a map of the same shape as `x`. If `angles` is None, this is an ordinary convolution."""
        channel_count = x.shape[-1]
        kernel = self.param("kernel", UNIFORM_FAN_IN, (3, 3, channel_count, channel_count))
        if angles is None:
            return conv2d(x, kernel)
        # The nine samples of each pixel are concatenated as channels, so the kernel applies as a 1 x 1 convolution.
        samples = sample_rotated_grid(x, angles)
        return conv2d(samples, kernel.reshape(1, 1, -1, channel_count))


def encode_angle(angles: Float[Array, "*n"], angle_code_type: AngleCode) -> Float[Array, "*n 2"]:
    """Returns the code (sin kt, cos kt) of each angle t."""
    multiplier = ANGLE_MULTIPLIERS[angle_code_type]
    return jnp.stack([jnp.sin(multiplier * angles), jnp.cos(multiplier * angles)], axis=-1)


def decode_angle(angle_code: Float[Array, "*n 2"], angle_code_type: AngleCode) -> Float[Array, "*n"]:
    """Returns the angle of each code, which need not have unit norm."""
    sine, cosine = jnp.unstack(angle_code, axis=-1)
    is_degenerate = sine**2 + cosine**2 < MIN_CODE_NORM**2
    return jnp.arctan2(sine, jnp.where(is_degenerate, 1, cosine)) / ANGLE_MULTIPLIERS[angle_code_type]
