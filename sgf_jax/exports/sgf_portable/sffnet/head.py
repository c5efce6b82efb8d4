"""SFFNet's detection head, which is that of YOLOv10."""

import torch
from torch import Tensor, nn

from ..blocks import ConvBNAct, create_conv, create_depthwise_conv
from ..ops import apply_without_autocast

_FIRST_LEVEL = 3
_HIDDEN_LAYER_COUNT = 2
_MAX_CLASSES_FOR_WIDTH = 100  # more classes do not widen the class branch further


class Head(nn.Module):
    """A box branch and a class branch for each pyramid level.

    Args:
        level_channels: The channel counts of P3 to P5.
        num_classes: The number of classes.
        bin_count: The number of bins in the distribution of each distance from an anchor to a side of its box.
    """

    def __init__(self, level_channels: list[int], num_classes: int, bin_count: int) -> None:
        super().__init__()
        self.bin_count = bin_count
        box_channels = max(4 * bin_count, level_channels[0] // 4)
        class_channels = max(level_channels[0], min(num_classes, _MAX_CLASSES_FOR_WIDTH))
        for level, channels in enumerate(level_channels, start=_FIRST_LEVEL):
            for index in range(_HIDDEN_LAYER_COUNT):
                box_in_channels = channels if index == 0 else box_channels
                class_in_channels = channels if index == 0 else class_channels
                self.add_module(f"p{level}_box{index}", ConvBNAct(box_in_channels, box_channels, kernel_size=3))
                self.add_module(f"p{level}_class{index}_depthwise", create_depthwise_conv(class_in_channels))
                self.add_module(f"p{level}_class{index}", ConvBNAct(class_in_channels, class_channels))
            self.add_module(f"p{level}_box", create_conv(box_channels, 4 * bin_count))
            self.add_module(f"p{level}_class", create_conv(class_channels, num_classes))

    def forward(self, pyramid: list[Tensor]) -> dict[str, Tensor]:
        """Returns `box_logits` of shape (batch, anchors, 4, bins) and `class_logits` of (batch, anchors, classes)."""
        box_logits = []
        class_logits = []
        for level, x in enumerate(pyramid, start=_FIRST_LEVEL):
            box_features = x
            class_features = x
            for index in range(_HIDDEN_LAYER_COUNT):
                box_features = getattr(self, f"p{level}_box{index}")(box_features)
                class_features = getattr(self, f"p{level}_class{index}_depthwise")(class_features)
                class_features = getattr(self, f"p{level}_class{index}")(class_features)
            box_logits.append(apply_without_autocast(getattr(self, f"p{level}_box"), box_features).flatten(2))
            class_logits.append(apply_without_autocast(getattr(self, f"p{level}_class"), class_features).flatten(2))
        return {
            "box_logits": torch.cat(box_logits, dim=2).transpose(1, 2).unflatten(2, (4, self.bin_count)),
            "class_logits": torch.cat(class_logits, dim=2).transpose(1, 2),
        }
