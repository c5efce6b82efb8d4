"""ResNet-18 and ResNet-50, with the stride on a bottleneck's 3 x 3 convolution, as in torchvision and timm."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..blocks import ConvBNAct
from ..settings import Settings

_STEM_CHANNELS = 64
_BOTTLENECK_EXPANSION = 4


class ResNet(nn.Module):
    """A ResNet without its classifier. `settings` is SGFNet's `network` section of export.json.

    Attributes:
        out_channels: The channel counts of C2 to C5.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        pretrained = settings["pretrained"]
        self.depths = settings["depths"]
        self.pixel_mean = settings["mean"]
        self.pixel_std = settings["deviation"]
        self.unit1 = ConvBNAct(3, _STEM_CHANNELS, kernel_size=7, stride=2, activation=False, pretrained=pretrained)
        self.out_channels = []
        channels = _STEM_CHANNELS
        for stage, depth in enumerate(self.depths, start=1):
            width = _STEM_CHANNELS * 2 ** (stage - 1)
            for index in range(depth):
                stride = 2 if stage > 1 and index == 0 else 1
                conv_shapes = _list_conv_shapes(settings["backbone"], width=width, stride=stride)
                block = _ResidualBlock(channels, conv_shapes, stride=stride, pretrained=pretrained)
                self.add_module(f"layer{stage}_{index}", block)
                channels = conv_shapes[-1].out_channels
            self.out_channels.append(channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Returns C2 to C5, at strides 4 to 32, for RGB images in 0..1."""
        mean = images.new_tensor(self.pixel_mean)[:, None, None]
        std = images.new_tensor(self.pixel_std)[:, None, None]
        x = F.relu(self.unit1((images - mean) / std))
        x = F.max_pool2d(x, kernel_size=3, stride=2, padding=1)
        features = []
        for stage, depth in enumerate(self.depths, start=1):
            for index in range(depth):
                x = getattr(self, f"layer{stage}_{index}")(x)
            features.append(x)
        return features


class _ConvShape(NamedTuple):
    out_channels: int
    kernel_size: int
    stride: int = 1


def _list_conv_shapes(architecture: str, *, width: int, stride: int) -> list[_ConvShape]:
    """Returns the convolutions of a basic block for ResNet-18, and otherwise those of a bottleneck block."""
    if architecture == "resnet18":
        return [_ConvShape(width, kernel_size=3, stride=stride), _ConvShape(width, kernel_size=3)]
    return [
        _ConvShape(width, kernel_size=1),
        _ConvShape(width, kernel_size=3, stride=stride),
        _ConvShape(_BOTTLENECK_EXPANSION * width, kernel_size=1),
    ]


class _ResidualBlock(nn.Module):
    """Convolutions with ReLU between them, added to a shortcut that is projected if the shape changes."""

    def __init__(self, in_channels: int, conv_shapes: Sequence[_ConvShape], *, stride: int, pretrained: bool) -> None:
        super().__init__()
        self.conv_count = len(conv_shapes)
        channels = in_channels
        for index, shape in enumerate(conv_shapes, start=1):
            conv = ConvBNAct(
                channels,
                shape.out_channels,
                kernel_size=shape.kernel_size,
                stride=shape.stride,
                activation=False,
                pretrained=pretrained,
            )
            self.add_module(f"unit{index}", conv)
            channels = shape.out_channels
        self.downsample: nn.Module = nn.Identity()
        if stride > 1 or in_channels != channels:
            self.downsample = ConvBNAct(in_channels, channels, stride=stride, activation=False, pretrained=pretrained)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for index in range(1, self.conv_count + 1):
            if index > 1:
                y = F.relu(y)
            y = getattr(self, f"unit{index}")(y)
        return F.relu(self.downsample(x) + y)
