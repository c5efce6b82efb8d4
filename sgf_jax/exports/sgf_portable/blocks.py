"""ConvBNAct and the blocks inherited from YOLOv10. Feature maps have the shape (batch, channels, height, width)."""

from collections.abc import Callable
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from .ops import concatenate_channels, dot_product_attention

BlockFactory = Callable[[int], nn.Module]  # takes a channel count

# The values of the Flax network. PyTorch's momentum is the weight of the new batch, so Flax's 0.97 is 0.03 here.
_BATCH_NORM_EPSILON = 1e-3
_BATCH_NORM_MOMENTUM = 0.03

_SPPF_POOL_COUNT = 3
_SPPF_POOL_SIZE = 5
_ATTENTION_HEAD_CHANNELS = 64


def create_conv(
    in_channels: int,
    out_channels: int,
    *,
    kernel_size: int | tuple[int, int] = 1,
    stride: int = 1,
    groups: int = 1,
    bias: bool = True,
) -> nn.Conv2d:
    """Returns a convolution that is zero-padded by half its kernel size."""
    height, width = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
    padding = (height // 2, width // 2)
    return nn.Conv2d(in_channels, out_channels, (height, width), stride, padding, groups=groups, bias=bias)


def create_batch_norm(channels: int) -> nn.BatchNorm2d:
    """Returns a BatchNorm layer with the Flax network's epsilon and momentum."""
    return nn.BatchNorm2d(channels, eps=_BATCH_NORM_EPSILON, momentum=_BATCH_NORM_MOMENTUM)


class ConvBNAct(nn.Module):
    """A convolution without bias, BatchNorm and, if `activation` is set, SiLU.

    With `pretrained`, BatchNorm has PyTorch's default epsilon, and keeps its ImageNet statistics during training.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: int = 1,
        stride: int = 1,
        groups: int = 1,
        activation: bool = True,
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.pretrained = pretrained
        self.conv = create_conv(
            in_channels, out_channels, kernel_size=kernel_size, stride=stride, groups=groups, bias=False
        )
        self.norm: nn.Module = nn.BatchNorm2d(out_channels) if pretrained else create_batch_norm(out_channels)

    @property
    def is_fused(self) -> bool:
        """Whether `fuse` has removed the BatchNorm layer."""
        return isinstance(self.norm, nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with `out_channels` channels, downsampled by `stride`."""
        x = self.norm(self.conv(x))
        return F.silu(x) if self.activation else x

    def train(self, mode: bool = True) -> Self:
        """Sets the training mode, but leaves a pretrained BatchNorm layer in eval mode."""
        super().train(mode)
        self.norm.train(mode and not self.pretrained)
        return self

    def fuse(self) -> None:
        """Folds BatchNorm into the convolution. The module must be in eval mode."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv = nn.utils.fuse_conv_bn_eval(self.conv, self.norm)
            self.norm = nn.Identity()


def create_depthwise_conv(
    channels: int, *, kernel_size: int = 3, stride: int = 1, activation: bool = True
) -> ConvBNAct:
    """Returns a `ConvBNAct` with one group per channel."""
    return ConvBNAct(channels, channels, kernel_size=kernel_size, stride=stride, groups=channels, activation=activation)


class Bottleneck(nn.Module):
    """Two 3 x 3 convolutions, with an optional residual connection."""

    def __init__(self, channels: int, *, residual: bool = False) -> None:
        super().__init__()
        self.residual = residual
        self.first = ConvBNAct(channels, channels, kernel_size=3)
        self.second = ConvBNAct(channels, channels, kernel_size=3)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with the shape of `x`."""
        y = self.second(self.first(x))
        return x + y if self.residual else y


class CIB(nn.Module):
    """The compact inverted block: depthwise convolutions mix pixels, and 1 x 1 convolutions mix channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = 2 * channels
        self.first = create_depthwise_conv(channels)
        self.expand = ConvBNAct(channels, hidden_channels)
        self.wide = create_depthwise_conv(hidden_channels, kernel_size=7, activation=False)
        self.foldable = create_depthwise_conv(hidden_channels, activation=False)
        self.reduce = ConvBNAct(hidden_channels, channels)
        self.last = create_depthwise_conv(channels)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with the shape of `x`."""
        y = self.expand(self.first(x))
        y = F.silu(self.wide(y) + self.foldable(y))
        return x + self.last(self.reduce(y))


class C2f(nn.Module):
    """Runs a sequence of inner blocks on half the channels, and merges the outputs of all of them."""

    def __init__(self, in_channels: int, out_channels: int, *, repeats: int, inner: BlockFactory = Bottleneck) -> None:
        super().__init__()
        self.repeats = repeats
        self.split = ConvBNAct(in_channels, out_channels)
        for index in range(repeats):
            self.add_module(f"inner{index}", inner(out_channels // 2))
        self.merge = ConvBNAct(out_channels + repeats * out_channels // 2, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with `out_channels` channels."""
        x = self.split(x)
        branches = [x]
        y = x[:, x.shape[1] // 2 :]
        for index in range(self.repeats):
            y = getattr(self, f"inner{index}")(y)
            branches.append(y)
        return self.merge(concatenate_channels(*branches))


class SCDown(nn.Module):
    """Spatial-channel decoupled downsampling: a 1 x 1 convolution, then a depthwise one with stride 2."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.widen = ConvBNAct(in_channels, out_channels)
        self.shrink = create_depthwise_conv(out_channels, stride=2, activation=False)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with `out_channels` channels, at half the resolution."""
        return self.shrink(self.widen(x))


class SPPF(nn.Module):
    """Spatial pyramid pooling, computed as a sequence of max-pooling layers."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = ConvBNAct(channels, channels // 2)
        self.merge = ConvBNAct(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with the shape of `x`."""
        y = self.reduce(x)
        branches = [y]
        for _ in range(_SPPF_POOL_COUNT):
            y = F.max_pool2d(y, kernel_size=_SPPF_POOL_SIZE, stride=1, padding=_SPPF_POOL_SIZE // 2)
            branches.append(y)
        return self.merge(concatenate_channels(*branches))


class Attention(nn.Module):
    """Multi-head self-attention over all pixels, with a depthwise convolution as the positional encoding."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        # Queries and keys are half as wide as values, so each head needs an even number of channels.
        max_head_count = max(channels // _ATTENTION_HEAD_CHANNELS, 1)
        self.head_count = max(count for count in range(1, max_head_count + 1) if channels % (2 * count) == 0)
        self.qkv = ConvBNAct(channels, 2 * channels, activation=False)
        self.project = ConvBNAct(channels, channels, activation=False)
        self.position = create_depthwise_conv(channels, activation=False)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with the shape of `x`."""
        key_channels = x.shape[1] // self.head_count // 2
        projected = self.qkv(x).flatten(2).unflatten(1, (self.head_count, -1))
        query, key, value = projected.split([key_channels, key_channels, 2 * key_channels], dim=2)
        attended = dot_product_attention(query, key, value).reshape(x.shape)
        return self.project(attended + self.position(value.reshape(x.shape)))


class PSA(nn.Module):
    """Partial self-attention: a Transformer layer on half the channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.split = ConvBNAct(channels, channels)
        self.attention = Attention(channels // 2)
        self.merge = ConvBNAct(channels, channels)
        self.expand = ConvBNAct(channels // 2, channels)
        self.reduce = ConvBNAct(channels, channels // 2, activation=False)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with the shape of `x`."""
        bypass, y = self.split(x).chunk(2, dim=1)
        y = y + self.attention(y)
        y = y + self.reduce(self.expand(y))
        return self.merge(concatenate_channels(bypass, y))
