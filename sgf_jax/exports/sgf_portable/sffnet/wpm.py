"""The wide-area perception module (WPM), section III-C2 and figure 4."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..blocks import ConvBNAct, create_conv
from ..ops import concatenate_channels


class WPM(nn.Module):
    """Widens the receptive field of the first quarter of the channels, with four depthwise convolutions."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        wide_channels = channels // 4
        self.wide_channels = wide_channels
        self.kernel_size = kernel_size
        self.split = ConvBNAct(channels, channels)
        self.prepare = create_conv(wide_channels, wide_channels)
        self.point = create_conv(wide_channels, wide_channels, kernel_size=1, groups=wide_channels)
        self.row = create_conv(wide_channels, wide_channels, kernel_size=(1, kernel_size), groups=wide_channels)
        self.column = create_conv(wide_channels, wide_channels, kernel_size=(kernel_size, 1), groups=wide_channels)
        self.square = create_conv(wide_channels, wide_channels, kernel_size=kernel_size, groups=wide_channels)
        self.mix = create_conv(wide_channels, wide_channels)
        self.merge = ConvBNAct(channels, channels)

    @property
    def depthwise_convs(self) -> tuple[nn.Conv2d, ...]:
        """The four parallel convolutions."""
        return self.point, self.row, self.column, self.square

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with the shape of `x`."""
        y, bypass = self.split(x).split([self.wide_channels, x.shape[1] - self.wide_channels], dim=1)
        y = self.mix(self._aggregate_context(y))
        return self.merge(concatenate_channels(y, bypass))

    def _aggregate_context(self, x: Tensor) -> Tensor:
        """Returns the input of `mix`: the sum of `x` and the depthwise convolutions' outputs, after a ReLU."""
        activated = F.gelu(self.prepare(x))
        # Convolution is linear in its kernel, so one convolution with the summed kernels replaces all four.
        radius = self.kernel_size // 2
        kernel = (
            self.square.weight
            + F.pad(self.point.weight, (radius, radius, radius, radius))
            + F.pad(self.row.weight, (0, 0, radius, radius))
            + F.pad(self.column.weight, (radius, radius))
        )
        bias = torch.stack([conv.get_parameter("bias") for conv in self.depthwise_convs]).sum(dim=0)
        context = F.conv2d(activated, kernel, bias, padding=radius, groups=self.wide_channels)
        return F.relu(x + context)
