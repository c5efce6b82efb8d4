"""The frequency-aware disentanglement module (FDM), equations 6 to 8."""

import math
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..blocks import create_batch_norm, create_conv
from ..ops import average_pool_to_size, disable_autocast, dot_product_attention, filter_separably, resize_bilinear
from ..settings import Settings
from .fpn import Pyramid

_MEAN_TAPS = (1 / 3, 1 / 3, 1 / 3)
_SOBEL_SMOOTHING_TAPS = (1, 2, 1)
_SOBEL_DERIVATIVE_TAPS = (-1, 0, 1)
_TOKEN_GRID_LEVEL = 5


class FrequencyBands(NamedTuple):
    """The high-frequency and the low-frequency part of one feature map."""

    high: Tensor
    low: Tensor


class FDM(nn.Module):
    """Splits each pyramid level into two frequency bands. `settings` is the `network` section of export.json."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        for level in settings["levels"]:
            self.add_module(f"p{level}", LevelFDM(settings))

    def forward(self, pyramid: Pyramid) -> dict[int, FrequencyBands]:
        """Returns the bands of each level."""
        # Attention over every pixel of P2 would cost more than the rest of the network, so all levels use P5's grid.
        token_rows, token_columns = pyramid[_TOKEN_GRID_LEVEL].shape[2:]
        return {level: getattr(self, f"p{level}")(x, token_rows, token_columns) for level, x in pyramid.items()}


class LevelFDM(nn.Module):
    """The FDM of one level. A convolution refines the high band, and a Transformer adds context to the low band."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width = settings["width"]
        self.filter_type = settings["filters"]
        self.sigma = settings["sigma"]
        self.dog_ratio = settings["dog_ratio"]  # between the two standard deviations of the difference of Gaussians
        if self.filter_type == "learned":
            self.high = nn.Conv2d(width, width, kernel_size=3, padding=1, groups=width, padding_mode="replicate")
            self.low = nn.Conv2d(width, width, kernel_size=3, padding=1, groups=width, padding_mode="replicate")
        self.edge_norm = create_batch_norm(width)
        self.refine = create_conv(width, width, kernel_size=3, bias=False)
        self.context = TransformerEncoder(width, settings["attention"])

    def forward(self, x: Tensor, token_rows: int, token_columns: int) -> FrequencyBands:
        """Returns two bands with the shape of `x`. Attention runs on a grid of `token_rows` by `token_columns`."""
        with disable_autocast(x):
            high_pass, low_pass = self._apply_filters(x.to(self.refine.weight.dtype))
        high = self.refine(F.relu(self.edge_norm(high_pass)))  # equation 6
        tokens = average_pool_to_size(low_pass, height=token_rows, width=token_columns)
        low = low_pass + resize_bilinear(self.context(tokens), x.shape[2:])  # equation 8
        return FrequencyBands(high=high - high.mean(dim=(2, 3), keepdim=True), low=low.to(high.dtype))

    def _apply_filters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `x` after the high-pass and after the low-pass filter, for one of the pairs of Table 14."""
        if self.filter_type == "sobel":
            gradient_x = filter_separably(x, _SOBEL_SMOOTHING_TAPS, _SOBEL_DERIVATIVE_TAPS)
            gradient_y = filter_separably(x, _SOBEL_DERIVATIVE_TAPS, _SOBEL_SMOOTHING_TAPS)
            return gradient_x.abs() + gradient_y.abs(), filter_separably(x, _MEAN_TAPS, _MEAN_TAPS)
        if self.filter_type == "learned":
            return self.high(x), self.low(x)
        blurred = apply_gaussian_blur(x, self.sigma)
        if self.filter_type == "dog":
            return apply_gaussian_blur(x, self.sigma / self.dog_ratio) - blurred, blurred
        laplacian = 9 * (x - filter_separably(x, _MEAN_TAPS, _MEAN_TAPS))  # 8 times the center minus its 8 neighbors
        return laplacian, blurred


class TransformerEncoder(nn.Module):
    """A pre-norm Transformer encoder without positional encoding, which returns its output minus its input.

    `settings` has the number of `layers` and `heads`, and the `width`, where 0 means `channels`.
    """

    def __init__(self, channels: int, settings: Settings) -> None:
        super().__init__()
        width = settings["width"] or channels
        self.layer_count = settings["layers"]
        self.enter = nn.Identity() if width == channels else create_conv(channels, width)
        self.leave = nn.Identity() if width == channels else create_conv(width, channels)
        for index in range(self.layer_count):
            self.add_module(f"layer{index}", _EncoderLayer(width, head_count=settings["heads"]))

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the update to `tokens`, which have the shape (batch, channels, rows, columns)."""
        embedded = self.enter(tokens)
        x = embedded
        for index in range(self.layer_count):
            x = getattr(self, f"layer{index}")(x)
        return self.leave(x - embedded)


class _EncoderLayer(nn.Module):
    """Self-attention and an MLP, each with LayerNorm before it and a residual connection around it."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.qkv = create_conv(width, 3 * width)
        self.project = create_conv(width, width)
        self.expand = create_conv(width, 2 * width)
        self.reduce = create_conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        projections = self.qkv(_normalize_channels(self.attention_norm, x)).flatten(2).chunk(3, dim=1)
        query, key, value = (projection.unflatten(1, (self.head_count, -1)) for projection in projections)
        x = x + self.project(dot_product_attention(query, key, value).reshape(x.shape))
        hidden = F.gelu(self.expand(_normalize_channels(self.mlp_norm, x)))
        return x + self.reduce(hidden)


def _normalize_channels(layer_norm: nn.LayerNorm, x: Tensor) -> Tensor:
    """Applies `layer_norm`, which acts on the last axis, to the channel axis."""
    return layer_norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def apply_gaussian_blur(x: Tensor, sigma: float) -> Tensor:
    """Returns `x` blurred by a Gaussian of standard deviation `sigma` pixels, truncated at 3 sigma."""
    radius = math.ceil(3 * sigma)
    weights = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
    weight_sum = sum(weights)
    taps = [weight / weight_sum for weight in weights]
    return filter_separably(x, taps, taps)
