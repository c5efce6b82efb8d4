"""The semantic-guided module (SGM), equations 3 to 5."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ..blocks import create_batch_norm, create_conv
from ..ops import concatenate_channels, resize_bilinear, upsample_nearest
from ..settings import Settings
from .fpn import Pyramid


class SGM(nn.Module):
    """Sums each level's bands with learned weights, and amplifies the sum where a foreground mask is high.

    `settings` is the `network` section of export.json. If its `sgm` is false, the sum is returned without a mask.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.mask_strength = settings["mask_strength"]
        self.mask = MaskGenerator(settings["width"], settings["mask_source"]) if settings["sgm"] else None
        band_count = 2 if settings["fdm"] else 1
        channels = band_count * settings["width"]
        for level in settings["levels"]:
            self.add_module(f"p{level}", create_conv(channels, channels))

    def forward(self, pyramid: Pyramid, bands: Mapping[int, Sequence[Tensor]]) -> Pyramid:
        """Returns the fused map of each level. `bands` has FDM's two bands per level or, without FDM, one map."""
        mask = None if self.mask is None else self.mask(pyramid)
        fused_pyramid = {}
        for level, level_bands in bands.items():
            stacked_bands = concatenate_channels(*level_bands)
            weights = getattr(self, f"p{level}")(stacked_bands).sigmoid()
            weighted_bands = (weights * stacked_bands).chunk(len(level_bands), dim=1)
            fused = sum(weighted_bands[1:], start=weighted_bands[0])
            if mask is not None:
                fused = fused * (1 + self.mask_strength * resize_bilinear(mask, fused.shape[2:]))  # equations 4 and 5
            fused_pyramid[level] = fused
        return fused_pyramid


class MaskGenerator(nn.Module):
    """Predicts the foreground mask, equation 3. `source` names its input: one level such as `p5`, or `p4+p5`."""

    def __init__(self, width: int, source: str) -> None:
        super().__init__()
        self.levels = [int(name.removeprefix("p")) for name in source.split("+")]
        channels = len(self.levels) * width
        self.norm = create_batch_norm(channels)
        self.conv = create_conv(channels, out_channels=1)

    def forward(self, pyramid: Pyramid) -> Tensor:
        """Returns values in 0..1, of shape (batch, 1, height, width), at the resolution of the finest source level."""
        finest_level, *coarser_levels = self.levels
        upsampled_maps = [upsample_nearest(pyramid[level]) for level in coarser_levels]
        x = concatenate_channels(pyramid[finest_level], *upsampled_maps)
        return self.conv(self.norm(x)).sigmoid()
