"""SGFNet's anchor-free head, which all pyramid levels share."""

from torch import Tensor, nn

from .tower import ConvTower


class Head(nn.Module):
    """A class tower and a box tower. The angle comes from AGC."""

    def __init__(self, width: int, num_classes: int, *, group_count: int) -> None:
        super().__init__()
        self.class_ = ConvTower(width, out_channels=num_classes, group_count=group_count)
        self.box = ConvTower(width, out_channels=4, group_count=group_count)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns class logits of shape (batch, classes, height, width) and box deltas of (batch, 4, height, width)."""
        return self.class_(x), self.box(x)
