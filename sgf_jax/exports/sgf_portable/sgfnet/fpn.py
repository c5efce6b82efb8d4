"""One feature pyramid network (FPN) over both modalities, equation 2."""

from collections.abc import Mapping

from torch import Tensor, nn

from ..blocks import create_conv
from ..ops import upsample_nearest

Pyramid = dict[int, Tensor]  # feature maps by level, where level k has stride 2 ** k


class FPN(nn.Module):
    """Lateral 1 x 1 convolutions, a top-down path, and a 3 x 3 convolution on each level."""

    def __init__(self, in_channels_by_level: Mapping[int, int], width: int) -> None:
        super().__init__()
        for level, in_channels in in_channels_by_level.items():
            self.add_module(f"lateral{level}", create_conv(in_channels, width))
            self.add_module(f"p{level}", create_conv(width, width, kernel_size=3))

    def forward(self, features: Pyramid) -> Pyramid:
        """Returns a map with `width` channels for each level of `features`."""
        top_down: Pyramid = {}
        for level in sorted(features, reverse=True):
            x = getattr(self, f"lateral{level}")(features[level])
            if level + 1 in top_down:
                x = x + upsample_nearest(top_down[level + 1])
            top_down[level] = x
        return {level: getattr(self, f"p{level}")(top_down[level]) for level in features}
