"""Multi-scale dynamic dual-domain coupling (MDDC), equations 1 to 3 and figure 3 of the SFFNet paper."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgf_jax.models.blocks import ConvBNAct, FeatureMap, apply_depthwise_conv
from sgf_jax.models.sffnet.deie import DEIE
from sgf_jax.models.sffnet.text_variant import TextDEIE
from sgf_jax.ops.resampling import LazyUpsampledMaps, average_pool_to_sizes
from sgf_jax.schema.sffnet import POOL_SIZES, BackboneConfig

# The initial weight of each pool size's branch, by `model.branch_init`.
_INITIAL_BRANCH_WEIGHTS = {"released": (1.0, 1.0, 0.0, 0.0), "zero": (0.0, 0.0, 0.0, 0.0)}


class MDDC(nn.Module):
    """Merges a local 3 x 3 convolution with four pooled branches, each upsampled and passed through DEIE.

    Each branch average-pools the whole map to one of `POOL_SIZES`, so the output depends on the input's padding.
    """

    config: BackboneConfig

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        """Returns a map of the same shape as `x`."""
        _, height, width, channel_count = x.shape
        branch_width = channel_count // len(POOL_SIZES)
        branch_maps = []
        for pool_size, pooled in zip(POOL_SIZES, average_pool_to_sizes(x, POOL_SIZES), strict=True):
            reduced = ConvBNAct(branch_width, name=f"reduce{pool_size}")(pooled, train=train)
            branch_maps.append(apply_depthwise_conv(reduced, name=f"mix{pool_size}", train=train))
        upsampled = LazyUpsampledMaps(branch_maps, height=height, width=width)

        is_released = self.config.variant == "released"
        if self.config.deie:
            deie_class = DEIE if is_released else TextDEIE
            pooled_features = deie_class(self.config.deie_parts, name="deie")(upsampled, train=train)
        else:
            pooled_features = upsampled.materialize()
        if is_released:
            pooled_features *= self.param("branch_weights", self._initialize_branch_weights, branch_width)

        local_features = ConvBNAct(channel_count, kernel_size=3, name="local")(x, train=train)
        concatenated = jnp.concatenate([local_features, pooled_features.astype(x.dtype)], axis=-1)
        return ConvBNAct(channel_count, name="merge")(concatenated, train=train)

    @nn.nowrap
    def _initialize_branch_weights(self, _key: Array, branch_width: int) -> Float[Array, " c"]:
        return jnp.array(_INITIAL_BRANCH_WEIGHTS[self.config.branch_init]).repeat(branch_width)
