"""The semantic-guided module (SGM), equations 3 to 5 of the SGFNet paper.

On each pyramid level, SGM adds the frequency bands with learned weights per pixel and channel, and multiplies the sum
by `1 + mask_strength * mask`. The mask is predicted from the coarse, semantic features of P5 by default.
"""

from collections.abc import Mapping, Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgf_jax.models.backbones.interface import FeaturePyramid
from sgf_jax.models.blocks import BatchNorm, Conv, OutputFeatureMap
from sgf_jax.ops.resampling import resize_bilinear, upsample_nearest
from sgf_jax.schema.sgfnet import SGFNetConfig


class SGM(nn.Module):
    """Fuses each level's bands. If `config.sgm` is false, the bands are still weighted and added, but with no mask."""

    config: SGFNetConfig

    @nn.compact
    def __call__(
        self, pyramid: FeaturePyramid, bands: Mapping[int, Sequence[OutputFeatureMap]], *, train: bool
    ) -> FeaturePyramid:
        """Returns the fused map of each level.

        Args:
            pyramid: The FPN's output, from which the mask is predicted.
            bands: The maps to fuse on each level: FDM's two bands, or without FDM the FPN's map alone.
            train: Whether the mask generator's BatchNorm uses the batch's statistics.
        """
        mask = MaskGenerator(self.config.mask_source, name="mask")(pyramid, train=train) if self.config.sgm else None
        fused_pyramid = {}
        for level, level_bands in bands.items():
            concatenated = jnp.concatenate(level_bands, axis=-1)
            _, height, width, channel_count = concatenated.shape
            weights = nn.sigmoid(Conv(channel_count, name=f"p{level}")(concatenated))
            band_weights = jnp.split(weights, len(level_bands), axis=-1)
            # Equations 4 and 5.
            fused = sum(weight * band for weight, band in zip(band_weights, level_bands, strict=True))
            if mask is not None:
                gain = 1 + self.config.mask_strength * resize_bilinear(mask, height, width)
                fused = gain * fused
            fused_pyramid[level] = jnp.asarray(fused, concatenated.dtype)
        return fused_pyramid


class MaskGenerator(nn.Module):
    """Predicts the semantic mask, equation 3.

    Its kernel is zero-initialized, so that the mask is uniform while it is frozen in the first stage of training.

    Attributes:
        source: The levels to predict from: `p3`, `p4`, `p5` or `p4+p5`.
    """

    source: str

    @nn.compact
    def __call__(self, pyramid: FeaturePyramid, *, train: bool) -> Float[Array, "b h w 1"]:
        """Returns float32 values from 0 to 1, at the resolution of the finest source level."""
        if self.source == "p4+p5":
            x = jnp.concatenate([pyramid[4], upsample_nearest(pyramid[5])], axis=-1)
        else:
            level = int(self.source.removeprefix("p"))
            x = pyramid[level]
        x = BatchNorm(name="norm")(x.astype(jnp.float32), train=train)
        return nn.sigmoid(Conv(features=1, kernel_init=nn.initializers.zeros, name="conv")(x))
