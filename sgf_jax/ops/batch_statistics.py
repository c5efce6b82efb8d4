"""Per-channel statistics of a batch that is split over devices, as in synchronized BatchNorm."""

import jax.numpy as jnp

from sgf_jax.ops.array_types import ChannelVector, FeatureMap
from sgf_jax.ops.collectives import all_reduce_sum, get_device_count


def compute_batch_statistics(x: FeatureMap) -> tuple[ChannelVector, ChannelVector]:
    """Returns the float32 mean and the biased variance of each channel, over the pixels of all devices."""
    x = x.astype(jnp.float32)
    sums, square_sums = sum_over_global_batch(x, x * x)
    pixel_count = count_global_pixels(x)
    mean = sums / pixel_count
    mean_square = square_sums / pixel_count
    return mean, jnp.maximum(mean_square - mean * mean, 0)


def sum_over_global_batch(*feature_maps: FeatureMap) -> tuple[ChannelVector, ...]:
    """Returns the per-channel sums of each feature map over the pixels of all devices, with one all-reduce."""
    return all_reduce_sum(tuple(feature_map.sum(axis=(0, 1, 2)) for feature_map in feature_maps))


def count_global_pixels(x: FeatureMap) -> float:
    """Returns the number of pixels in the batches of all devices, as a float, because it can overflow an int32."""
    return float(x.size // x.shape[-1] * get_device_count())
