"""The geometry of a 3 x 3 sampling grid that is rotated by a different angle at each pixel."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Angles = Float[Array, "b h w"]  # in radians, from +x toward +y
GridSamples = Float[Array, "b h w 9*c"]
Offset = tuple[int, int]  # dy, dx

GRID_OFFSETS: list[Offset] = list(itertools.product((-1, 0, 1), (-1, 0, 1)))  # in row-major order


def rotate_offsets(
    offsets: Sequence[Offset], angles: Angles
) -> tuple[Float[Array, "b h w offsets"], Float[Array, "b h w offsets"]]:
    """Returns dy and dx of `offsets` after a rotation by each pixel's angle."""
    dy, dx = np.array(offsets, np.float32).T
    cos = jnp.cos(angles)[..., None]
    sin = jnp.sin(angles)[..., None]
    return sin * dx + cos * dy, cos * dx - sin * dy
