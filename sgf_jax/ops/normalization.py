"""BatchNorm with an optional SiLU, and GroupNorm. Statistics are float32, and BatchNorm's span all devices."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sgf_jax.ops.array_types import ChannelVector, FeatureMap
from sgf_jax.ops.backend import get_implementation
from sgf_jax.ops.batch_statistics import compute_batch_statistics
from sgf_jax.ops.cpu import normalization as cpu

EPSILON = 1e-3  # of the BatchNorm layers that are trained from scratch
TORCH_EPSILON = 1e-5  # PyTorch's default, for GroupNorm, LayerNorm and the ImageNet ResNets


def normalize(
    x: FeatureMap,
    mean: ChannelVector,
    variance: ChannelVector,
    scale: ChannelVector,
    bias: ChannelVector,
    activation: bool,
    epsilon: float = EPSILON,
) -> FeatureMap:
    """Returns `(x - mean) / sqrt(variance + epsilon) * scale + bias`, followed by SiLU if `activation` is true.

    It computes in float32, and returns the dtype of `x`.
    """
    implementation = get_implementation("batch_norm", reference=_reference_normalize, cpu=cpu.normalize)
    return implementation(x, mean, variance, scale, bias, activation, epsilon)


def _reference_normalize(
    x: FeatureMap,
    mean: ChannelVector,
    variance: ChannelVector,
    scale: ChannelVector,
    bias: ChannelVector,
    activation: bool,
    epsilon: float,
) -> FeatureMap:
    x_float32 = x.astype(jnp.float32)
    gain = scale * lax.rsqrt(variance + epsilon)
    y = (x_float32 - mean) * gain + bias
    if activation:
        y = jax.nn.silu(y)
    return y.astype(x.dtype)


def batch_norm(
    x: FeatureMap, scale: ChannelVector, bias: ChannelVector, *, activation: bool
) -> tuple[FeatureMap, ChannelVector, ChannelVector]:
    """Applies BatchNorm in training mode, followed by SiLU if `activation` is true.

    Returns:
        The output, and the batch's mean and biased variance. No gradient flows through the last two.
    """
    implementation = get_implementation("batch_norm", reference=_reference_batch_norm, cpu=cpu.batch_norm)
    y, mean, variance = implementation(x, scale, bias, activation, EPSILON)
    return y, lax.stop_gradient(mean), lax.stop_gradient(variance)


def _reference_batch_norm(
    x: FeatureMap, scale: ChannelVector, bias: ChannelVector, activation: bool, epsilon: float
) -> tuple[FeatureMap, ChannelVector, ChannelVector]:
    mean, variance = compute_batch_statistics(x)
    return _reference_normalize(x, mean, variance, scale, bias, activation, epsilon), mean, variance


def group_norm(x: FeatureMap, scale: ChannelVector, bias: ChannelVector, groups: int) -> FeatureMap:
    """Returns `x`, normalized over each image's pixels and each of `groups` consecutive groups of channels."""
    x_float32 = x.astype(jnp.float32)
    mean = _compute_group_means(x_float32, groups)
    mean_square = _compute_group_means(x_float32 * x_float32, groups)
    variance = jnp.maximum(mean_square - mean * mean, 0)
    return normalize(x, mean, variance, scale, bias, activation=False, epsilon=TORCH_EPSILON)


def _compute_group_means(x: FeatureMap, group_count: int) -> Float[Array, "b 1 1 c"]:
    """Returns the mean of each group, repeated for each of its channels."""
    batch_size = len(x)
    # The pixels are reduced first, because a reduction along the last axis of a whole map is slow.
    channel_means = x.mean(axis=(1, 2)).reshape(batch_size, group_count, -1)
    group_means = channel_means.mean(axis=-1, keepdims=True)
    return jnp.broadcast_to(group_means, channel_means.shape).reshape(batch_size, 1, 1, -1)
