"""The frequency-aware disentanglement module (FDM), equations 6 to 9 of the SGFNet paper.

FDM splits each pyramid level into two bands. The high band is a high-pass filter's output, refined by a convolution.
The low band is a low-pass filter's output, plus global context from a Transformer encoder.
"""

import math
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sgf_jax.models.backbones.interface import FeaturePyramid
from sgf_jax.models.blocks import BatchNorm, Conv, FeatureMap
from sgf_jax.ops.attention import dot_product_attention
from sgf_jax.ops.filters import laplacian, pad_replicate
from sgf_jax.ops.normalization import TORCH_EPSILON
from sgf_jax.ops.remat import maybe_remat
from sgf_jax.ops.resampling import average_pool_to_size, filter_separably, resize_bilinear
from sgf_jax.schema.sgfnet import AttentionConfig, SGFNetConfig

# The ratio of the two standard deviations in a difference of Gaussians (DoG), at which it approximates a Laplacian.
DOG_RATIO = 1.6

_GAUSSIAN_RADIUS_IN_SIGMAS = 3  # which gives 11 taps at the paper's sigma of 1.5
_SOBEL_SMOOTHING_TAPS = (1, 2, 1)
_SOBEL_DERIVATIVE_TAPS = (-1, 0, 1)
_MEAN_TAPS = (1 / 3, 1 / 3, 1 / 3)
_MLP_RATIO = 2
_COSINE_EPSILON = 1e-12  # keeps the cosine similarity of an all-zero map finite


class FrequencyBands(NamedTuple):
    """The high-frequency and low-frequency components of a feature map, both of its shape."""

    high: FeatureMap
    low: FeatureMap


class FDM(nn.Module):
    """Applies a `LevelFDM` with separate weights to each pyramid level."""

    config: SGFNetConfig

    @nn.compact
    def __call__(self, pyramid: FeaturePyramid, *, train: bool) -> dict[int, FrequencyBands]:
        """Returns the bands by level."""
        # All levels attend at P5's resolution. On all pixels of P2, attention would cost more than the other layers.
        _, token_rows, token_columns, _ = pyramid[5].shape
        return {
            level: LevelFDM(self.config, token_rows=token_rows, token_columns=token_columns, name=f"p{level}")(
                x, train=train
            )
            for level, x in pyramid.items()
        }


class LevelFDM(nn.Module):
    """FDM on one level. The low band is average-pooled to `token_rows` x `token_columns` tokens for the encoder."""

    config: SGFNetConfig
    token_rows: int
    token_columns: int

    @nn.compact
    @maybe_remat
    def __call__(self, x: FeatureMap, *, train: bool) -> FrequencyBands:
        """Returns the two bands in the dtype of `x`. The high band has zero mean in each image and channel."""
        _, height, width, channel_count = x.shape
        # In bfloat16, the differences of neighboring pixels would be mostly rounding error.
        filtered = self._apply_filters(x.astype(jnp.float32))

        edges = nn.relu(BatchNorm(name="edge_norm")(filtered.high, train=train)).astype(x.dtype)
        high = Conv(channel_count, kernel_size=(3, 3), bias_init=None, name="refine")(edges)  # equation 6
        high = high.astype(jnp.float32)
        high -= high.mean(axis=(1, 2), keepdims=True)

        tokens = average_pool_to_size(filtered.low, self.token_rows, self.token_columns).astype(x.dtype)
        context = TransformerEncoder(self.config.attention, name="context")(tokens)
        low = filtered.low + resize_bilinear(context, height, width)  # equation 8
        return FrequencyBands(high=high.astype(x.dtype), low=low.astype(x.dtype))

    @nn.nowrap
    def _apply_filters(self, x: FeatureMap) -> FrequencyBands:
        """Returns the outputs of the pair of filters that `model.filters` selects from the paper's Table 14."""
        if self.config.filters == "sobel":
            horizontal_gradient = filter_separably(x, _SOBEL_SMOOTHING_TAPS, _SOBEL_DERIVATIVE_TAPS)
            vertical_gradient = filter_separably(x, _SOBEL_DERIVATIVE_TAPS, _SOBEL_SMOOTHING_TAPS)
            return FrequencyBands(
                high=jnp.abs(horizontal_gradient) + jnp.abs(vertical_gradient),
                low=filter_separably(x, _MEAN_TAPS, _MEAN_TAPS),
            )
        if self.config.filters == "learned":
            return FrequencyBands(high=_apply_learned_filter(x, name="high"), low=_apply_learned_filter(x, name="low"))
        blurred = apply_gaussian_blur(x, self.config.sigma)
        if self.config.filters == "dog":
            return FrequencyBands(high=apply_gaussian_blur(x, self.config.sigma / DOG_RATIO) - blurred, low=blurred)
        return FrequencyBands(high=laplacian(x), low=blurred)


class TransformerEncoder(nn.Module):
    """A pre-norm Transformer encoder without positional encoding, in which each pixel is a token."""

    config: AttentionConfig

    @nn.compact
    def __call__(self, tokens: FeatureMap) -> FeatureMap:
        """Returns the encoder's residual, which is its output minus its input, in the shape of `tokens`."""
        channel_count = tokens.shape[-1]
        encoder_width = self.config.width or channel_count
        needs_projection = encoder_width != channel_count
        if needs_projection:
            tokens = Conv(encoder_width, name="enter")(tokens)
        x = tokens
        for index in range(self.config.layers):
            x = _EncoderLayer(head_count=self.config.heads, name=f"layer{index}")(x)
        residual = x - tokens
        return Conv(channel_count, name="leave")(residual) if needs_projection else residual


class _EncoderLayer(nn.Module):
    """Residual self-attention, then a residual MLP. Its linear layers are 1 x 1 convolutions."""

    head_count: int

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        batch_size, height, width, channel_count = x.shape
        normalized = nn.LayerNorm(epsilon=TORCH_EPSILON, dtype=x.dtype, name="attention_norm")(x)
        qkv = Conv(3 * channel_count, name="qkv")(normalized)
        query, key, value = jnp.unstack(qkv.reshape(batch_size, height * width, 3, self.head_count, -1), axis=2)
        attended = dot_product_attention(query, key, value).reshape(x.shape)
        x += Conv(channel_count, name="project")(attended)

        normalized = nn.LayerNorm(epsilon=TORCH_EPSILON, dtype=x.dtype, name="mlp_norm")(x)
        hidden = nn.gelu(Conv(_MLP_RATIO * channel_count, name="expand")(normalized), approximate=False)
        return x + Conv(channel_count, name="reduce")(hidden)


def apply_gaussian_blur(x: FeatureMap, sigma: float) -> FeatureMap:
    """Returns `x` blurred with a standard deviation of `sigma` pixels. Edge pixels are repeated outside the map."""
    radius = math.ceil(_GAUSSIAN_RADIUS_IN_SIGMAS * sigma)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    taps = (weights / weights.sum()).tolist()
    return filter_separably(x, taps, taps)


def compute_orthogonality(features1: FeatureMap, features2: FeatureMap) -> Float[Array, " b"]:
    """Returns Phi of equation 9 for each image: 1 minus the absolute cosine similarity of the two flattened maps."""
    features1 = features1.astype(jnp.float32)
    features2 = features2.astype(jnp.float32)
    map_axes = (1, 2, 3)
    mean_product = (features1 * features2).mean(map_axes)
    inverse_rms1 = lax.rsqrt((features1**2).mean(map_axes) + _COSINE_EPSILON)
    inverse_rms2 = lax.rsqrt((features2**2).mean(map_axes) + _COSINE_EPSILON)
    return 1 - jnp.abs(mean_product) * inverse_rms1 * inverse_rms2


def _apply_learned_filter(x: FeatureMap, *, name: str) -> FeatureMap:
    """Returns a depthwise 3 x 3 convolution of `x` that repeats the edge pixels, as the fixed filters do."""
    channel_count = x.shape[-1]
    conv = Conv(channel_count, kernel_size=(3, 3), groups=channel_count, name=name)
    return conv(pad_replicate(x))[:, 1:-1, 1:-1]
