"""SFFNet's backbone: that of YOLOv10, with MDDC as the inner block."""

import functools
import itertools

from torch import Tensor, nn

from ..blocks import CIB, PSA, SPPF, BlockFactory, Bottleneck, C2f, ConvBNAct, SCDown
from ..settings import Settings
from .mddc import MDDC

_LEVELS = (2, 3, 4, 5)  # level k has stride 2 ** k


class Backbone(nn.Module):
    """A stem and four stages, each of which halves the resolution and applies a `C2f`.

    `settings` is the backbone's section of export.json: `network` for SFFNet, and `network.sffnet` for SGFNet.

    Attributes:
        out_channels: The channel counts of C2 to C5.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        stem_channels, *self.out_channels = settings["channels"]
        self.stem = ConvBNAct(3, stem_channels, kernel_size=3, stride=2)
        stages = zip(_LEVELS, itertools.pairwise(settings["channels"]), settings["repeats"], strict=True)
        for level, (in_channels, channels), repeats in stages:
            if level <= 3:
                self.add_module(f"down{level}", ConvBNAct(in_channels, channels, kernel_size=3, stride=2))
            else:
                self.add_module(f"down{level}", SCDown(in_channels, channels))
            inner = _choose_inner_block(settings, level)
            self.add_module(f"c{level}", C2f(channels, channels, repeats=repeats, inner=inner))
        self.sppf = SPPF(self.out_channels[-1])
        self.psa = PSA(self.out_channels[-1])

    def forward(self, images: Tensor) -> list[Tensor]:
        """Returns C2 to C5, at strides 4 to 32, for RGB images in 0..1."""
        x = self.stem(images)
        features = []
        for level in _LEVELS:
            x = getattr(self, f"down{level}")(x)
            x = getattr(self, f"c{level}")(x)
            features.append(x)
        features[-1] = self.psa(self.sppf(x))
        return features


def _choose_inner_block(settings: Settings, level: int) -> BlockFactory:
    """Returns MDDC's constructor or, where `block` is `plain`, that of YOLOv10's block for this level."""
    if settings["block"] == "mddc":
        return functools.partial(MDDC, settings=settings)
    if level == 5 and settings["compact_c5"]:
        return CIB
    return functools.partial(Bottleneck, residual=True)
