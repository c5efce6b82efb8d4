"""PyTorch operators without parameters. Feature maps have the shape (batch, channels, height, width)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def disable_autocast(x: Tensor) -> torch.autocast:
    """Returns a context without autocast on the device of `x`.

    Differences of adjacent pixels, sampling positions and box outputs lose too much precision in 16 bits.
    """
    return torch.autocast(x.device.type, enabled=False)


def apply_without_autocast(module: nn.Module, x: Tensor) -> Tensor:
    """Returns `module(x)`, computed in the dtype of the module's parameters."""
    with disable_autocast(x):
        return module(x.to(next(module.parameters()).dtype))


def concatenate_channels(*feature_maps: Tensor) -> Tensor:
    """Returns the feature maps concatenated along the channel axis."""
    return torch.cat(feature_maps, dim=1)


def upsample_nearest(x: Tensor) -> Tensor:
    """Returns `x` at twice its height and width."""
    return F.interpolate(x, scale_factor=2.0)


def resize_bilinear(x: Tensor, size: Sequence[int]) -> Tensor:
    """Returns `x` at `size`, which is (height, width)."""
    return F.interpolate(x, size, mode="bilinear")


def average_pool_to_size(x: Tensor, height: int, width: int) -> Tensor:
    """Returns the adaptive average pooling of `x`. ONNX has no such operator, so there it is two matrix products."""
    if not torch.onnx.is_in_onnx_export():
        return F.adaptive_avg_pool2d(x, (height, width))
    row_weights = _build_pooling_matrix(input_length=x.shape[2], output_length=height)
    column_weights = _build_pooling_matrix(input_length=x.shape[3], output_length=width)
    return row_weights @ (x @ column_weights.T)


def _build_pooling_matrix(input_length: int, output_length: int) -> Tensor:
    """Returns a matrix of shape (output_length, input_length), in which each row averages one pooling window."""
    rows = []
    for index in range(output_length):
        start = index * input_length // output_length
        stop = math.ceil((index + 1) * input_length / output_length)
        rows.append([1 / (stop - start) if start <= pixel < stop else 0.0 for pixel in range(input_length)])
    return torch.tensor(rows)


def box_mean(x: Tensor) -> Tensor:
    """Returns the mean of each 3 x 3 neighborhood, with zero padding."""
    channel_count = x.shape[1]
    kernel = x.new_full((channel_count, 1, 3, 3), 1 / 9)
    return F.conv2d(x, kernel, padding=1, groups=channel_count)


def filter_separably(x: Tensor, vertical_taps: Sequence[float], horizontal_taps: Sequence[float]) -> Tensor:
    """Returns each channel correlated with the outer product of the taps, with replicate padding."""
    channel_count = x.shape[1]
    radius_x = len(horizontal_taps) // 2
    radius_y = len(vertical_taps) // 2
    x = F.pad(x, (radius_x, radius_x, radius_y, radius_y), mode="replicate")
    column_kernel = [[tap] for tap in vertical_taps]
    row_kernel = [list(horizontal_taps)]
    for kernel in (column_kernel, row_kernel):
        x = F.conv2d(x, x.new_tensor([[kernel]] * channel_count), groups=channel_count)
    return x


def sample_bilinear(x: Tensor, rows: Tensor, columns: Tensor, *, padding_mode: str) -> Tensor:
    """Returns `x` at fractional pixel indices, with the shape (batch, points * channels, height, width).

    Args:
        x: The feature map to sample.
        rows: Row indices of shape (batch, points, height, width).
        columns: Column indices of the same shape.
        padding_mode: The value outside the map, `zeros` or `border`.
    """
    batch_size, point_count, height, width = rows.shape
    input_height, input_width = x.shape[2:]
    normalized_x = (2 * columns + 1) / input_width - 1
    normalized_y = (2 * rows + 1) / input_height - 1
    grid = torch.stack([normalized_x, normalized_y], dim=-1).flatten(1, 2)
    samples = F.grid_sample(x.float(), grid, padding_mode=padding_mode, align_corners=False).to(x.dtype)
    return samples.unflatten(2, (point_count, height)).transpose(1, 2).reshape(batch_size, -1, height, width)


def dot_product_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Returns scaled dot-product attention. The inputs and the result are (batch, heads, channels, tokens)."""
    query = query.transpose(2, 3)
    key = key.transpose(2, 3)
    value = value.transpose(2, 3)
    if torch.onnx.is_in_onnx_export():
        logits = (query * query.shape[3] ** -0.5) @ key.transpose(2, 3)
        output = logits.softmax(dim=-1) @ value
    else:
        output = F.scaled_dot_product_attention(query.contiguous(), key.contiguous(), value.contiguous())
    return output.transpose(2, 3)
