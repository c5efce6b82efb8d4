"""BatchNorm with an optional SiLU, with longer inner loops and a gradient that saves only the input."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from sgf_jax.ops.array_types import ChannelVector, FeatureMap
from sgf_jax.ops.backend import insert_fusion_barrier
from sgf_jax.ops.batch_statistics import compute_batch_statistics, count_global_pixels, sum_over_global_batch

_BatchNormOutputs = tuple[FeatureMap, ChannelVector, ChannelVector]  # the output, the mean and the variance

_MAX_PACKED_CHANNELS = 64


def normalize(
    x: FeatureMap,
    mean: ChannelVector,
    variance: ChannelVector,
    scale: ChannelVector,
    bias: ChannelVector,
    activation: bool,
    epsilon: float,
) -> FeatureMap:
    """Returns `(x - mean) / sqrt(variance + epsilon) * scale + bias`, followed by SiLU if `activation` is true."""
    x_float32 = x.astype(jnp.float32)
    gain = scale * lax.rsqrt(variance + epsilon)
    packed_x, packed_mean, packed_gain, packed_bias = _pack_pixels(x_float32, mean, gain, bias)
    y = (packed_x - packed_mean) * packed_gain + packed_bias
    if activation:
        y = jax.nn.silu(y)
    return insert_fusion_barrier(y.astype(x.dtype)).reshape(x.shape)


def _pack_pixels(x: FeatureMap, *channel_vectors: ChannelVector) -> list[Array]:
    """Returns `x` with adjacent pixels packed into the channel axis, followed by `channel_vectors` tiled to match.

    The few channels of one pixel would make the inner loop too short to vectorize well.
    """
    batch_size, height, width, channel_count = x.shape
    pixels_per_pack = math.gcd(width, max(_MAX_PACKED_CHANNELS // channel_count, 1))
    if pixels_per_pack == 1:
        return [x, *channel_vectors]
    packed_x = x.reshape(batch_size, height, width // pixels_per_pack, -1)
    tiled_vectors = [insert_fusion_barrier(jnp.tile(vector, pixels_per_pack)) for vector in channel_vectors]
    return [packed_x, *tiled_vectors]


def _normalize_by_batch_statistics(
    x: FeatureMap, scale: ChannelVector, bias: ChannelVector, activation: bool, epsilon: float
) -> _BatchNormOutputs:
    mean, variance = compute_batch_statistics(x)
    return normalize(x, mean, variance, scale, bias, activation, epsilon), mean, variance


def _batch_norm_forward(
    x: FeatureMap, scale: ChannelVector, bias: ChannelVector, activation: bool, epsilon: float
) -> tuple[_BatchNormOutputs, tuple[Array, ...]]:
    """The only large residual is `x`. Automatic differentiation would save several maps of its size."""
    y, mean, variance = _normalize_by_batch_statistics(x, scale, bias, activation, epsilon)
    inverse_std = lax.rsqrt(variance + epsilon)
    return (y, mean, variance), (x, mean, inverse_std, scale, bias)


def _batch_norm_backward(
    activation: bool, _epsilon: float, residuals: tuple[Array, ...], output_gradients: _BatchNormOutputs
) -> tuple[FeatureMap, ChannelVector, ChannelVector]:
    x, mean, inverse_std, scale, bias = residuals
    gradient, _, _ = output_gradients  # the caller stops the gradients of the mean and the variance
    gradient = gradient.astype(jnp.float32)
    x_float32 = x.astype(jnp.float32)
    gain = scale * inverse_std
    if activation:
        gradient = _backpropagate_silu(gradient, x_float32, gain, offset=bias - mean * gain)
    # The mean is subtracted from the sums. Subtracting it from the map would cost another pass.
    bias_gradient, uncentered_sum = sum_over_global_batch(gradient, gradient * x_float32)
    scale_gradient = (uncentered_sum - mean * bias_gradient) * inverse_std
    # The gradient that flows through the batch statistics is an affine function of x.
    pixel_count = count_global_pixels(x)
    slope = gain * (scale_gradient * inverse_std) / pixel_count
    offset = gain * bias_gradient / pixel_count
    input_gradient = gradient * gain - x_float32 * slope + (mean * slope - offset)
    return input_gradient.astype(x.dtype), scale_gradient, bias_gradient


def _backpropagate_silu(gradient: FeatureMap, x: FeatureMap, gain: ChannelVector, offset: ChannelVector) -> FeatureMap:
    """Returns `gradient` times the derivative of SiLU at its recomputed input, `x * gain + offset`."""
    packed_x, packed_gain, packed_offset = _pack_pixels(x, gain, offset)
    y = packed_x * packed_gain + packed_offset
    sigmoid = jax.nn.sigmoid(y)
    packed_gradient = gradient.reshape(y.shape) * sigmoid * (1 + y * (1 - sigmoid))
    return insert_fusion_barrier(packed_gradient).reshape(x.shape)


batch_norm = jax.custom_vjp(_normalize_by_batch_statistics, nondiff_argnums=(3, 4))
batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)
