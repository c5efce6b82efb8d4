"""2-D convolution. Kernel sizes are odd, and every side of the input is zero-padded by half the kernel size."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sgf_jax.ops.array_types import CONV_DIMENSION_NUMBERS, FeatureMap, Kernel, OutputFeatureMap
from sgf_jax.ops.backend import Operator, get_implementation
from sgf_jax.ops.cpu.depthwise import shifted_depthwise_conv2d
from sgf_jax.ops.cpu.large_kernel import spectral_depthwise_conv2d
from sgf_jax.ops.cpu.pointwise import pointwise_conv2d, weighted_group_conv2d
from sgf_jax.ops.cpu.strided import strided_conv2d
from sgf_jax.ops.cpu.winograd import dense_conv2d

_MAX_SMALL_KERNEL_TAPS = 9  # 3 x 3

_CPU_IMPLEMENTATIONS: dict[Operator, Callable[[FeatureMap, Kernel, int], OutputFeatureMap]] = {
    "pointwise_conv": pointwise_conv2d,
    "dense_conv": dense_conv2d,
    "strided_conv": strided_conv2d,
    "depthwise_conv": shifted_depthwise_conv2d,
    "large_kernel_conv": spectral_depthwise_conv2d,
}


class WeightedGroupInputs(NamedTuple):
    """The input of a grouped 1 x 1 convolution, as several feature maps of one shape with a weight per map and group.

    Group `g` receives the concatenation, over all maps `m`, of `weights[m, g]` times the `g`-th slice of the channels
    of `maps[m]`. The parts stay separate so that an implementation can apply the weights to the kernel instead.
    """

    maps: Sequence[FeatureMap]
    weights: Float[Array, "maps groups"]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the concatenated input."""
        batch_size, height, width, channel_count = self.maps[0].shape
        return batch_size, height, width, len(self.maps) * channel_count


def conv2d(x: FeatureMap | WeightedGroupInputs, kernel: Kernel, *, stride: int = 1) -> OutputFeatureMap:
    """Returns the cross-correlation of `x` with `kernel`, computed in the dtype of `x`.

    The number of groups is the channel count of `x` divided by the kernel's input channel count.
    """
    if isinstance(x, WeightedGroupInputs):
        weighted_implementation = get_implementation(
            "pointwise_conv", reference=_reference_weighted_group_conv2d, cpu=weighted_group_conv2d
        )
        return weighted_implementation(x.maps, x.weights, kernel)
    kernel = kernel.astype(x.dtype)
    operator = _classify_convolution(x, kernel, stride)
    if operator is None:
        return _reference_conv2d(x, kernel, stride)
    implementation = get_implementation(operator, reference=_reference_conv2d, cpu=_CPU_IMPLEMENTATIONS[operator])
    return implementation(x, kernel, stride)


def _classify_convolution(x: FeatureMap, kernel: Kernel, stride: int) -> Operator | None:
    """Returns the operator that covers this convolution, or None if only the reference implementation does."""
    kernel_height, kernel_width, channels_per_group, output_channel_count = kernel.shape
    kernel_size = (kernel_height, kernel_width)
    group_count = x.shape[-1] // channels_per_group
    is_depthwise = channels_per_group == 1 and group_count == output_channel_count
    if is_depthwise:
        if kernel_height * kernel_width <= _MAX_SMALL_KERNEL_TAPS:
            return "depthwise_conv"
        return "large_kernel_conv" if stride == 1 else None
    if kernel_size == (1, 1):
        return "pointwise_conv"
    if group_count == 1 and stride == 2 and kernel_size in ((3, 3), (7, 7)):
        return "strided_conv"
    if group_count == 1 and stride == 1 and kernel_size == (3, 3):
        return "dense_conv"
    return None


def _reference_conv2d(x: FeatureMap, kernel: Kernel, stride: int) -> OutputFeatureMap:
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(stride, stride),
        padding=[(length // 2, length // 2) for length in kernel.shape[:2]],
        dimension_numbers=CONV_DIMENSION_NUMBERS,
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


def _reference_weighted_group_conv2d(
    maps: Sequence[FeatureMap], weights: Float[Array, "maps groups"], kernel: Kernel
) -> OutputFeatureMap:
    pixel_shape = maps[0].shape[:-1]
    group_count = weights.shape[1]
    weighted_maps = [
        feature_map.reshape(*pixel_shape, group_count, -1) * group_weights[:, None]
        for feature_map, group_weights in zip(maps, weights, strict=True)
    ]
    return conv2d(jnp.concatenate(weighted_maps, axis=-1).reshape(*pixel_shape, -1), kernel)
