"""Collectives over the devices of the enclosing `shard_map`. Outside a `shard_map`, there is one device."""

import jax
from jax import lax


def get_device_count() -> int:
    """Returns the number of devices that the batch is split over."""
    axis_names = _get_manual_axis_names()
    return lax.axis_size(axis_names) if axis_names else 1


def all_reduce_sum[Tree](values: Tree) -> Tree:
    """Returns the sum of `values` over all devices, on every device."""
    axis_names = _get_manual_axis_names()
    return lax.psum(values, axis_names) if axis_names else values


def mark_device_varying[Tree](values: Tree) -> Tree:
    """Returns replicated `values`, typed as varying between devices. The backward pass sums their gradients.

    A `custom_vjp` needs this for its replicated parameters, because its backward rule returns a gradient per device.
    """
    axis_names = _get_manual_axis_names()
    return lax.pcast(values, axis_names, to="varying") if axis_names else values


def _get_manual_axis_names() -> tuple[str, ...]:
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)
