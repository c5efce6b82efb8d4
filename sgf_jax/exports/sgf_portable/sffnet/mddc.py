"""Multi-scale dynamic dual-domain coupling (MDDC), equations 1 to 3 and figure 3."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..blocks import ConvBNAct, create_depthwise_conv
from ..ops import apply_without_autocast, average_pool_to_size, concatenate_channels
from ..settings import Settings
from .deie import DEIE
from .text_variant import TextDEIE


class MDDC(nn.Module):
    """Merges a local 3 x 3 convolution with four pooled branches, each upsampled and passed through DEIE.

    `settings` is the backbone's section of export.json.
    """

    def __init__(self, channels: int, settings: Settings) -> None:
        super().__init__()
        self.pool_sizes = settings["pool_sizes"]
        branch_count = len(self.pool_sizes)
        branch_channels = channels // branch_count
        pooled_channels = branch_count * branch_channels
        for size in self.pool_sizes:
            self.add_module(f"reduce{size}", ConvBNAct(channels, branch_channels))
            self.add_module(f"mix{size}", create_depthwise_conv(branch_channels))
        is_released = settings["variant"] == "released"
        deie_class = DEIE if is_released else TextDEIE
        self.deie = deie_class(pooled_channels, branch_count, settings["deie"]) if settings["deie"] else None
        self.branch_weights = nn.Parameter(torch.ones(pooled_channels)) if is_released else None
        self.local = ConvBNAct(channels, channels, kernel_size=3)
        self.merge = ConvBNAct(channels + pooled_channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with the shape of `x`."""
        upsampled_maps = []
        for size in self.pool_sizes:
            y = average_pool_to_size(x, height=size, width=size)
            y = getattr(self, f"reduce{size}")(y)
            y = getattr(self, f"mix{size}")(y)
            upsampled_maps.append(F.interpolate(y.float(), x.shape[2:], mode="bilinear", align_corners=True))
        branches = concatenate_channels(*upsampled_maps)
        if self.deie is not None:
            branches = apply_without_autocast(self.deie, branches)
        if self.branch_weights is not None:
            branches = branches * self.branch_weights[:, None, None]
        return self.merge(concatenate_channels(self.local(x), branches.to(x.dtype)))
