"""Bilinear sampling at learned positions, as in deformable convolution."""

import jax
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from sgf_jax.ops.array_types import FeatureMap
from sgf_jax.ops.backend import get_implementation
from sgf_jax.ops.cpu import sampling as cpu

Coordinates = Float[Array, "b *points"]
Samples = Float[Array, "b *points c"]


def sample_bilinear(x: FeatureMap, rows: Coordinates, columns: Coordinates) -> Samples:
    """Returns the bilinear interpolation of `x` at each point, in the dtype of `x`.

    `rows` and `columns` are fractional pixel indices in float32. A point outside `x` takes the nearest edge's value.
    """
    implementation = get_implementation(
        "bilinear_sampling", reference=_reference_sample_bilinear, cpu=cpu.sample_bilinear
    )
    return implementation(x, rows, columns).astype(x.dtype)


def _reference_sample_bilinear(x: FeatureMap, rows: Coordinates, columns: Coordinates) -> Samples:
    sample_image = jax.vmap(_sample_channel, in_axes=(-1, None, None), out_axes=-1)
    return jax.vmap(sample_image)(x, rows, columns)


def _sample_channel(
    channel: Float[Array, "h w"], rows: Float[Array, "*points"], columns: Float[Array, "*points"]
) -> Float[Array, "*points"]:
    return map_coordinates(channel, [rows, columns], order=1, mode="nearest")
