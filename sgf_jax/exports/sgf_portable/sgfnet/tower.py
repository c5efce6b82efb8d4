"""The convolution, GroupNorm and ReLU layers that AGC and the head consist of."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..blocks import create_conv
from ..ops import apply_without_autocast


class GroupNormReLU(nn.GroupNorm):
    """GroupNorm followed by ReLU."""

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with the shape of `x`."""
        return F.relu(super().forward(x))


class ConvTower(nn.Module):
    """A 3 x 3 convolution, GroupNorm in `group_count` groups, ReLU, and a 1 x 1 output convolution."""

    def __init__(self, in_channels: int, out_channels: int, *, group_count: int) -> None:
        super().__init__()
        self.conv = create_conv(in_channels, in_channels, kernel_size=3, bias=False)
        self.group_norm = GroupNormReLU(group_count, in_channels)
        self.out = create_conv(in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with `out_channels` channels, in the parameters' dtype even under autocast."""
        return apply_without_autocast(self.out, self.group_norm(self.conv(x)))
