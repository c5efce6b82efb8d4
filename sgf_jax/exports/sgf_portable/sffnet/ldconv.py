"""Linear deformable convolution (LDConv), section III-C1, with three points and stride 2."""

import torch
from torch import Tensor, nn

from ..blocks import ConvBNAct, create_conv
from ..ops import sample_bilinear

_BASE_POINTS = ((0, 0), (0, 1), (1, 0))  # (dy, dx) from input pixel (2i, 2j), for output pixel (i, j)
_STRIDE = 2


class LDConv(nn.Module):
    """Samples each output pixel's three points at learned offsets, and mixes the samples with a 1 x 1 convolution."""

    def __init__(self, in_channels: int, out_channels: int, variant: str) -> None:
        super().__init__()
        self.is_released = variant == "released"
        self.offsets = create_conv(in_channels, 2 * len(_BASE_POINTS), kernel_size=3, stride=_STRIDE)
        self.merge = ConvBNAct(len(_BASE_POINTS) * in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with `out_channels` channels, at half the resolution."""
        input_height, input_width = x.shape[2:]
        offsets = self.offsets(x).float()  # its channels are dy and dx of each point in turn
        height, width = offsets.shape[2:]
        points = offsets + offsets.new_tensor(_BASE_POINTS).reshape(-1, 1, 1)
        rows = points[:, 0::2] + _STRIDE * torch.arange(height, device=x.device)[:, None]
        columns = points[:, 1::2] + _STRIDE * torch.arange(width, device=x.device)
        samples = sample_bilinear(x, rows, columns, padding_mode="border")
        if self.is_released:
            border_gain = _compute_border_gain(rows, input_height) * _compute_border_gain(columns, input_width)
            point_samples = samples.unflatten(1, (len(_BASE_POINTS), -1))
            samples = (point_samples * border_gain[:, :, None].to(samples.dtype)).flatten(1, 2)
        return self.merge(samples)


def _compute_border_gain(coordinates: Tensor, side_length: int) -> Tensor:
    """Returns 2 where a coordinate is below 0 or at least the last index, and 1 elsewhere.

    The released network doubles those samples, and weights trained with it depend on that.
    """
    is_outside = (coordinates < 0) | (coordinates >= side_length - 1)
    return 1 + is_outside.float()
