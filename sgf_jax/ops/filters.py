"""Window filters without parameters: the box mean, the Laplacian and max pooling."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sgf_jax.ops.array_types import FeatureMap
from sgf_jax.ops.backend import get_implementation
from sgf_jax.ops.cpu import filters as cpu


def box_mean(x: FeatureMap) -> FeatureMap:
    """Returns the mean of each 3 x 3 window, with zero padding."""
    implementation = get_implementation("box_mean", reference=_reference_box_mean, cpu=cpu.box_mean)
    return implementation(x)


def _reference_box_mean(x: FeatureMap) -> FeatureMap:
    window_sums = lax.reduce_window(
        x, 0.0, lax.add, window_dimensions=(1, 3, 3, 1), window_strides=(1, 1, 1, 1), padding="SAME"
    )
    return window_sums / 9


def laplacian(x: FeatureMap) -> FeatureMap:
    """Returns eight times each pixel minus the sum of its eight neighbors, with replicate padding."""
    window_means = box_mean(pad_replicate(x))[:, 1:-1, 1:-1]
    return 9 * (x - window_means)


def pad_replicate(x: FeatureMap) -> Float[Array, "b h+2 w+2 c"]:
    """Returns `x` with one pixel of replicate padding on every side."""
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")


def max_pool(x: FeatureMap, size: int, stride: int = 1) -> FeatureMap:
    """Returns the maximum of each centered `size` x `size` window. `size` is odd, and the padding is -infinity."""
    implementation = get_implementation("max_pool", reference=_reference_max_pool, cpu=cpu.max_pool)
    return implementation(x, size, stride)


def _reference_max_pool(x: FeatureMap, size: int, stride: int) -> FeatureMap:
    radius = size // 2
    return lax.reduce_window(
        x,
        -jnp.inf,
        lax.max,
        window_dimensions=(1, size, size, 1),
        window_strides=(1, stride, stride, 1),
        padding=((0, 0), (radius, radius), (radius, radius), (0, 0)),
    )
