"""Data parallelism: a device mesh with one axis, over which the batch is sharded."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sgf_jax.errors import UserError

_BATCH_AXIS = "batch"
_REPLICATED = PartitionSpec()
_BATCH_SHARDED = PartitionSpec(_BATCH_AXIS)


def create_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """Returns a mesh of `devices`, which are this host's devices by default."""
    return Mesh(devices or jax.local_devices(), (_BATCH_AXIS,))


def create_global_mesh() -> Mesh:
    """Returns a mesh of all hosts' devices, sorted by host, so that each host's shard of a batch is contiguous."""
    return create_mesh(sorted(jax.devices(), key=lambda device: device.process_index))


def describe_mesh(mesh: Mesh) -> str:
    """Returns the number and the type of the devices, such as "4 x cpu"."""
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind}"


def check_batch_divisible(batch_size: int, mesh: Mesh, flag: str) -> None:
    """Raises a `UserError` unless the device count divides `batch_size`. The message suggests a value for `flag`."""
    if batch_size % mesh.size != 0:
        next_multiple = math.ceil(batch_size / mesh.size) * mesh.size
        raise UserError(
            f"A batch of {batch_size} cannot be split over {mesh.size} devices. Use {flag}={next_multiple}."
        )


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that puts a full copy of an array on every device."""
    return NamedSharding(mesh, _REPLICATED)


def replicate[Tree](tree: Tree, mesh: Mesh) -> Tree:
    """Returns `tree` with a full copy on every device. All hosts must pass the same values."""
    return _transfer_to_devices(tree, get_replicated_sharding(mesh))


def shard_batch[Tree](batch: Tree, mesh: Mesh) -> Tree:
    """Returns the global batch, sharded along its first axis. Each host passes its local shard as `batch`."""
    return _transfer_to_devices(batch, NamedSharding(mesh, _BATCH_SHARDED))


def _transfer_to_devices[Tree](tree: Tree, sharding: NamedSharding) -> Tree:
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, np.asarray(leaf)), tree)


def make_data_parallel[Tree](
    function: Callable[[Any, Any], Tree], mesh: Mesh, *, per_image: bool
) -> Callable[[Any, Any], Tree]:
    """Returns a function that runs `function(replicated_values, batch)` on each device's shard of `batch`.

    It uses `shard_map`, because a sharded `jit` alone would gather the global batch at every FFT, `top_k` and grouped
    convolution.

    Args:
        function: The computation of one device.
        mesh: The devices.
        per_image: Whether the outputs have a batch axis. If not, they must be equal on all devices.
    """
    output_spec = _BATCH_SHARDED if per_image else _REPLICATED
    return jax.shard_map(function, mesh=mesh, in_specs=(_REPLICATED, _BATCH_SHARDED), out_specs=output_spec)
