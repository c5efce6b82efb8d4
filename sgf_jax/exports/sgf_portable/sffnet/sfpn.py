"""The synergistic feature pyramid network (SFPN), figure 2, and the YOLOv10 neck that it replaces.

Both take the `network` section of export.json, and have the channel counts of P3 to P5 as `out_channels`.
"""

from torch import Tensor, nn

from ..blocks import CIB, C2f, ConvBNAct, SCDown
from ..ops import concatenate_channels, upsample_nearest
from ..settings import Settings
from .ldconv import LDConv
from .text_variant import TextWPM
from .wpm import WPM


class SFPN(nn.Module):
    """A top-down and a bottom-up path at C3's width, in which P3 also receives C2 through LDConv, and passes WPM.

    In the layers' names, `l` is a lateral projection, `t` the top-down path and `p` the output, each before its level.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        _, c2_channels, width, c4_channels, c5_channels = settings["channels"]
        repeats = settings["repeats"][0]
        p3_in_channels = 3 * width if settings["ldconv"] else 2 * width
        wpm_class = WPM if settings["variant"] == "released" else TextWPM
        self.out_channels = [width, width, width]
        self.l3 = ConvBNAct(width, width)
        self.l4 = ConvBNAct(c4_channels, width)
        self.l5 = ConvBNAct(c5_channels, width)
        self.t4 = C2f(2 * width, width, repeats=repeats)
        self.t3 = C2f(2 * width, width, repeats=repeats)
        self.ldconv = LDConv(c2_channels, width, settings["variant"]) if settings["ldconv"] else None
        self.wpm = wpm_class(p3_in_channels, settings["wpm_kernel"]) if settings["wpm"] else nn.Identity()
        self.down4 = ConvBNAct(width, width, kernel_size=3, stride=2)
        self.down5 = ConvBNAct(width, width, kernel_size=3, stride=2)
        self.p3 = C2f(p3_in_channels, width, repeats=repeats)
        self.p4 = C2f(3 * width, width, repeats=repeats)
        self.p5 = C2f(2 * width, width, repeats=repeats)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """Returns P3 to P5 from C2 to C5."""
        c2, c3, c4, c5 = features
        lateral3 = self.l3(c3)
        lateral4 = self.l4(c4)
        lateral5 = self.l5(c5)
        top_down4 = self.t4(concatenate_channels(upsample_nearest(lateral5), lateral4))
        top_down3 = self.t3(concatenate_channels(upsample_nearest(top_down4), lateral3))
        p3_inputs = [lateral3, top_down3]
        if self.ldconv is not None:
            p3_inputs = [self.ldconv(c2), *p3_inputs]
        p3 = self.p3(self.wpm(concatenate_channels(*p3_inputs)))
        p4 = self.p4(concatenate_channels(self.down4(p3), lateral4, top_down4))
        p5 = self.p5(concatenate_channels(self.down5(p4), lateral5))
        return [p3, p4, p5]


class YOLOv10Neck(nn.Module):
    """A path aggregation network: a top-down and a bottom-up path at the backbone's widths."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        _, _, c3_channels, c4_channels, c5_channels = settings["channels"]
        repeats = settings["repeats"][0]
        self.out_channels = [c3_channels, c4_channels, c5_channels]
        self.n4 = C2f(c5_channels + c4_channels, c4_channels, repeats=repeats)
        self.p3 = C2f(c4_channels + c3_channels, c3_channels, repeats=repeats)
        self.p4 = C2f(c3_channels + c4_channels, c4_channels, repeats=repeats)
        self.down4 = ConvBNAct(c3_channels, c3_channels, kernel_size=3, stride=2)
        self.down5 = SCDown(c4_channels, c4_channels)
        self.p5 = C2f(c4_channels + c5_channels, c5_channels, repeats=repeats, inner=CIB)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """Returns P3 to P5 from C2 to C5."""
        _, c3, c4, c5 = features
        top_down4 = self.n4(concatenate_channels(upsample_nearest(c5), c4))
        p3 = self.p3(concatenate_channels(upsample_nearest(top_down4), c3))
        p4 = self.p4(concatenate_channels(self.down4(p3), top_down4))
        p5 = self.p5(concatenate_channels(self.down5(p4), c5))
        return [p3, p4, p5]
