"""DEIE and WPM as the text of the SFFNet paper describes them, which `model.variant=text` selects.

The authors' released network differs from the text. Runs stored in format 1 have the text variant.
"""

import flax.linen as nn
import jax.numpy as jnp

from sgf_jax.models.blocks import Conv, ConvBNAct, FeatureMap
from sgf_jax.models.sffnet.deie import compute_edge_strength, sharpen_spectrum
from sgf_jax.models.sffnet.wpm import get_kernel_sizes
from sgf_jax.ops.convolution import WeightedGroupInputs
from sgf_jax.ops.remat import maybe_remat
from sgf_jax.ops.resampling import LazyUpsampledMaps
from sgf_jax.schema.sffnet import DEIEConfig

# With SiLU in place of a sigmoid, the edge strength grows with the input that it multiplies. Without a cap, each DEIE
# would square the features of an outlier image, and a few in sequence overflow.
MAX_EDGE_STRENGTH = 16.0


class TextDEIE(nn.Module):
    """Concatenates the weighted terms and mixes them with a 1 x 1 convolution, where `DEIE` adds them."""

    config: DEIEConfig

    @nn.compact
    def __call__(self, upsampled: LazyUpsampledMaps, *, train: bool) -> FeatureMap:
        """Returns the enhanced maps, concatenated along the channel axis."""
        x = upsampled.materialize()
        channel_count = x.shape[-1]
        map_count = len(upsampled.maps)
        terms = [x]
        uses_edge_strength = self.config.frequency and self.config.edge_strength
        if self.config.spatial or uses_edge_strength:
            projection = ConvBNAct(channel_count, groups=map_count, name="high")
            high_pass = projection(upsampled.subtract_box_mean(), train=train)  # equation 4
        if self.config.spatial:
            terms.append(high_pass)
        if self.config.frequency:
            edge_strength = compute_edge_strength(high_pass) if uses_edge_strength else jnp.zeros_like(x)
            terms.append(sharpen_spectrum(upsampled, jnp.minimum(edge_strength, MAX_EDGE_STRENGTH)))
        weights = self.param("weights", nn.initializers.ones, (len(terms), map_count))
        # Zero-initialize the BatchNorm scale: the initial outputs are heavy-tailed noise, which slows a short run.
        merge_layer = ConvBNAct(channel_count, groups=map_count, scale_init=0.0, name="merge")
        return merge_layer(WeightedGroupInputs(terms, weights), train=train)


class TextWPM(nn.Module):
    """Concatenates the outputs of the four depthwise convolutions, where `WPM` adds them and applies a ReLU."""

    kernel_size: int

    @nn.compact
    @maybe_remat
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        """Returns a map of the same shape as `x`."""
        channel_count = x.shape[-1]
        branch_width = channel_count // 4
        y, bypass = jnp.split(ConvBNAct(channel_count, name="split")(x, train=train), [branch_width], axis=-1)
        activated = nn.gelu(Conv(branch_width, name="prepare")(y), approximate=False)
        branches = [activated]
        for name, kernel_size in get_kernel_sizes(self.kernel_size).items():
            branches.append(Conv(branch_width, kernel_size=kernel_size, groups=branch_width, name=name)(activated))
        y = Conv(branch_width, name="mix")(jnp.concatenate(branches, axis=-1))
        return ConvBNAct(channel_count, name="merge")(jnp.concatenate([y, bypass], axis=-1), train=train)
