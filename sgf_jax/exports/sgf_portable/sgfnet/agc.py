"""The adaptive geometric convolution (AGC), equation 19, and the decoding of its angle."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import sample_bilinear
from ..settings import Settings
from .tower import ConvTower, GroupNormReLU

# The offsets of a 3 x 3 kernel's taps, in row-major order.
_TAP_DY = (-1, -1, -1, 0, 0, 0, 1, 1, 1)
_TAP_DX = (-1, 0, 1, -1, 0, 1, -1, 0, 1)


class AGC(nn.Module):
    """Predicts an angle for each pixel, and applies a 3 x 3 convolution whose sampling grid is rotated by it.

    `settings` is the `network` section of export.json. If its `agc` is false, the angle is still predicted, but the
    grid stays axis-aligned.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width = settings["width"]
        self.settings = settings
        self.angle = ConvTower(width, out_channels=2, group_count=settings["groups"])
        self.conv = RotatedConv(width)
        self.group_norm = GroupNormReLU(settings["groups"], width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns features with the shape of `x`, and the angle code (sine, cosine) as (batch, 2, height, width)."""
        angle_code = self.angle(x)
        angles = None
        if self.settings["agc"]:
            angles = decode_angle(sin=angle_code[:, :1].float(), cos=angle_code[:, 1:].float(), settings=self.settings)
        return self.group_norm(self.conv(x, angles)), angle_code


class RotatedConv(nn.Conv2d):
    """A 3 x 3 convolution without bias, whose sampling grid is rotated by each pixel's angle."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, kernel_size=3, padding=1, bias=False)

    def forward(self, x: Tensor, angles: Tensor | None = None) -> Tensor:
        """Returns a map with the shape of `x`. `angles` are (batch, 1, height, width) in radians, or None for 0."""
        if angles is None:
            return super().forward(x)
        _, channel_count, height, width = x.shape
        dy = angles.new_tensor(_TAP_DY)[:, None, None]
        dx = angles.new_tensor(_TAP_DX)[:, None, None]
        sin = angles.sin()
        cos = angles.cos()
        rows = torch.arange(height, device=x.device)[:, None] + (sin * dx + cos * dy)
        columns = torch.arange(width, device=x.device) + (cos * dx - sin * dy)
        samples = sample_bilinear(x, rows, columns, padding_mode="zeros")
        # The samples have one block of channels per tap, so the kernel is applied as a 1 x 1 convolution.
        kernel = self.weight.permute(0, 2, 3, 1).reshape(channel_count, -1, 1, 1)
        return F.conv2d(samples, kernel)


def decode_angle(sin: Tensor, cos: Tensor, settings: Settings) -> Tensor:
    """Returns the angle in radians, from the sine and cosine of `settings["turns"]` times that angle.

    The gradient of atan2 is unbounded near (0, 0), so a code whose norm is below `settings["min_code_norm"]` decodes
    to an angle near 0.
    """
    is_degenerate = sin**2 + cos**2 < settings["min_code_norm"] ** 2
    return torch.atan2(sin, torch.where(is_degenerate, 1, cos)) / settings["turns"]
