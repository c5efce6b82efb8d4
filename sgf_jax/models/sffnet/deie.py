"""Dual-domain edge information extraction (DEIE), equations 4 to 14 of the SFFNet paper.

DEIE returns a learned weighted sum of three terms: its input, a spatial high-pass branch, and a frequency branch that
amplifies the input's Fourier spectrum. An edge-strength map, computed from the high-pass branch, sets the gain.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgf_jax.models.blocks import ConvBNAct, FeatureMap
from sgf_jax.ops.filters import box_mean
from sgf_jax.ops.resampling import LazyUpsampledMaps
from sgf_jax.ops.spectral import scale_spectrum
from sgf_jax.schema.sffnet import DEIEConfig

ALPHA = 0.1  # the magnitude threshold, equation 8
BETA = 1.5  # the weight of the edge strength, equation 11
GAMMA = 1.2  # the sharpening factor, equation 13


def compute_edge_strength(high_pass: FeatureMap) -> FeatureMap:
    """Returns each pixel's absolute difference from the mean of its 3 x 3 neighborhood, equation 10."""
    return jnp.abs(high_pass - box_mean(high_pass))


def sharpen_spectrum(upsampled: LazyUpsampledMaps, edge_strength: FeatureMap) -> FeatureMap:
    """Returns the frequency branch's output, equations 6 to 13.

    The equations only scale magnitudes, so the phase, whose gradient at 0 is NaN, is never computed. As in the paper,
    `edge_strength` multiplies the spectrum index by index, although it is a spatial map.
    """
    gain = (1 + BETA * edge_strength) * GAMMA
    return scale_spectrum(upsampled, gain, threshold=ALPHA)


class DEIE(nn.Module):
    """An independent DEIE for each of MDDC's upsampled maps, on that map's slice of the channels.

    It computes in float32, because in bfloat16 `x - box_mean(x)` is mostly rounding error.
    """

    config: DEIEConfig

    @nn.compact
    def __call__(self, upsampled: LazyUpsampledMaps, *, train: bool) -> FeatureMap:
        """Returns the enhanced maps, concatenated along the channel axis."""
        x = upsampled.materialize()
        channel_count = x.shape[-1]
        map_count = len(upsampled.maps)
        terms = [x]
        initial_weights = [1.0]
        uses_edge_strength = self.config.frequency and self.config.edge_strength
        if self.config.spatial or uses_edge_strength:
            projection = ConvBNAct(channel_count, groups=map_count, activation=False, name="high")
            high_pass = nn.sigmoid(projection(upsampled.subtract_box_mean(), train=train))  # equation 4
        if self.config.spatial:
            terms.append(high_pass)
            initial_weights.append(1.0)
        if self.config.frequency:
            edge_strength = compute_edge_strength(high_pass) if uses_edge_strength else jnp.zeros_like(x)
            terms.append(sharpen_spectrum(upsampled, edge_strength))
            initial_weights.append(0.0)

        def initialize_weights(_key: Array) -> Float[Array, "terms maps"]:
            return jnp.tile(jnp.array(initial_weights)[:, None], (1, map_count))

        weights = self.param("weights", initialize_weights)
        channel_weights = weights.repeat(channel_count // map_count, axis=1)
        output = channel_weights[0] * terms[0]
        for index in range(1, len(terms)):
            output += channel_weights[index] * terms[index]
        return output
