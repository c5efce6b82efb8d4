"""The wide-area perception module (WPM), section III-C2 and figure 4 of the SFFNet paper."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgf_jax.models.blocks import UNIFORM_FAN_IN, Conv, ConvBNAct, FeatureMap
from sgf_jax.ops.convolution import conv2d
from sgf_jax.ops.remat import maybe_remat


def get_kernel_sizes(kernel_size: int) -> dict[str, tuple[int, int]]:
    """Returns the height and width of each of WPM's four depthwise kernels, by module name."""
    return {
        "point": (1, 1),
        "row": (1, kernel_size),
        "column": (kernel_size, 1),
        "square": (kernel_size, kernel_size),
    }


class PaddedDepthwiseKernel(nn.Module):
    """Holds the parameters of a depthwise convolution, without applying them."""

    features: int
    kernel_size: tuple[int, int]
    padded_size: int

    @nn.compact
    def __call__(self) -> tuple[Float[Array, "padded_size padded_size 1 c"], Float[Array, " c"]]:
        """Returns the kernel, centered in a square of zeros, and the bias."""
        kernel_height, kernel_width = self.kernel_size
        kernel = self.param("kernel", UNIFORM_FAN_IN, (kernel_height, kernel_width, 1, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        row_padding = (self.padded_size - kernel_height) // 2
        column_padding = (self.padded_size - kernel_width) // 2
        return jnp.pad(kernel, [(row_padding, row_padding), (column_padding, column_padding), (0, 0), (0, 0)]), bias


class WPM(nn.Module):
    """Widens the receptive field of the first quarter of the channels.

    Those channels get the sum of four depthwise convolutions, of sizes 1 x 1, 1 x k, k x 1 and k x k, where k is
    `kernel_size`. The other channels bypass them.
    """

    kernel_size: int

    @nn.compact
    @maybe_remat
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        """Returns a map of the same shape as `x`."""
        channel_count = x.shape[-1]
        branch_width = channel_count // 4
        y, bypass = jnp.split(ConvBNAct(channel_count, name="split")(x, train=train), [branch_width], axis=-1)
        activated = nn.gelu(Conv(branch_width, name="prepare")(y), approximate=False)

        # Convolution is linear in its kernel, so one convolution with the summed kernels replaces all four.
        kernels = []
        biases = []
        for name, kernel_size in get_kernel_sizes(self.kernel_size).items():
            kernel, bias = PaddedDepthwiseKernel(branch_width, kernel_size, padded_size=self.kernel_size, name=name)()
            kernels.append(kernel)
            biases.append(bias)
        context = conv2d(activated, jnp.stack(kernels).sum(axis=0)) + jnp.stack(biases).sum(axis=0).astype(y.dtype)

        y = Conv(branch_width, name="mix")(nn.relu(y + context))
        return ConvBNAct(channel_count, name="merge")(jnp.concatenate([y, bypass], axis=-1), train=train)
