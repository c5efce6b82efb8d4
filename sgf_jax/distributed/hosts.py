"""Multi-host runs on `jax.distributed`: initialization and collectives. With one process, nothing is communicated.

A host is one JAX process. Only the primary host, process 0, reads and writes the run directory, so the hosts need no
shared file system. All hosts must call the same collectives in the same order.
"""

import functools
import hashlib
import ipaddress
import itertools
import re
import socket
from collections.abc import Callable, Sequence
from typing import Any

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from sgf_jax.console import get_logger
from sgf_jax.distributed.mesh import create_global_mesh, get_replicated_sharding, shard_batch
from sgf_jax.errors import UserError
from sgf_jax.ops.backend import limit_work_in_flight

logger = get_logger(__name__)

_HEARTBEAT_TIMEOUT_SECONDS = 60  # the run fails if a host sends no heartbeat for this long
_BARRIER_TIMEOUT_SECONDS = 3600  # long enough for the primary host to upload a checkpoint
_LOCALHOST_OR_IP_ADDRESS = re.compile(r"localhost|[\d.]+|\[.*\]")

_barrier_ids = itertools.count()


def initialize_cluster(
    coordinator: str, process_count: int, process_index: int, local_devices: Sequence[int] | None
) -> None:
    """Connects this process to the other hosts, without cluster detection.

    Args:
        coordinator: The HOST:PORT at which process 0 listens.
        process_count: The number of hosts.
        process_index: This host's index, from 0.
        local_devices: The IDs of the GPUs that this process uses, or None for all.
    """
    bind_address = _choose_bind_address(coordinator, process_count) if process_index == 0 else coordinator
    _initialize_distributed(
        coordinator_address=coordinator,
        coordinator_bind_address=bind_address,
        num_processes=process_count,
        process_id=process_index,
        local_device_ids=local_devices,
        cluster_detection_method="deactivate",
    )


def initialize_detected_cluster(local_devices: Sequence[int] | None) -> None:
    """Connects this process to the other hosts of its Slurm job, TPU pod or other cluster that JAX can detect."""
    try:
        _initialize_distributed(local_device_ids=local_devices)
    except ValueError as error:
        raise UserError(f"--detect-cluster found no Slurm job, TPU pod or other cluster ({error})") from error


def _choose_bind_address(coordinator: str, process_count: int) -> str:
    """Returns `coordinator`, or the wildcard address if this machine resolves that host name to a loopback address.

    Debian maps the machine's own name to 127.0.1.1, which other machines cannot reach. The address to which they
    resolve the name is then unknown on this machine.
    """
    host, _, port = coordinator.rpartition(":")
    if process_count == 1 or _LOCALHOST_OR_IP_ADDRESS.fullmatch(host):
        return coordinator
    try:
        address = socket.gethostbyname(host)
    except OSError:  # the name has only an IPv6 address, or it is invalid, which JAX reports
        return coordinator
    if not ipaddress.ip_address(address).is_loopback:
        return coordinator
    logger.warning(
        "%s resolves to the loopback address %s on this machine, so the coordinator listens on all addresses. "
        "To restrict it to one, pass an IP address in --coordinator.",
        host,
        address,
    )
    return f"0.0.0.0:{port}"


def _initialize_distributed(**jax_options: Any) -> None:
    jax.config.update("jax_enable_preemption_service", val=False)  # its handler would intercept SIGTERM
    jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS, **jax_options)
    if jax.default_backend() != "cpu":
        # Only the primary host writes the cache. On a hit, it would skip the autotuning that the other hosts wait for.
        jax.config.update("jax_enable_compilation_cache", val=False)
    # Each collective runs once now. Gloo's timeout for a collective's first rendezvous is 30 seconds, and hosts drift
    # further apart than that while they prepare data and compile.
    all_gather(np.zeros(1))
    broadcast_arrays(np.zeros(1, np.int32))
    DistributedFlags().exchange([False])


def is_primary_host() -> bool:
    """Returns whether this is process 0."""
    return jax.process_index() == 0


def wait_for_all_hosts() -> None:
    """Blocks until all hosts have called this function, for at most an hour.

    JAX's own barrier at exit times out after five minutes, because JAX passes no `shutdown_timeout` to its clients.
    """
    if jax.process_count() > 1:
        wait_at_barrier = ocp.multihost.get_barrier_sync_fn()
        wait_at_barrier(key=f"sgf-{next(_barrier_ids)}", timeout_ms=1000 * _BARRIER_TIMEOUT_SECONDS)


def get_host_shard(count: int) -> range:
    """Returns this host's indices out of `range(count)`. The shards are contiguous, and in the order of the hosts."""
    start = count * jax.process_index() // jax.process_count()
    stop = count * (jax.process_index() + 1) // jax.process_count()
    return range(start, stop)


def all_gather(rows: np.ndarray) -> np.ndarray:
    """Returns the concatenation of all hosts' `rows`, in the order of the hosts. Their row counts may differ.

    The rows are sent as bytes, so 64-bit dtypes are preserved.
    """
    if jax.process_count() == 1:
        return rows
    local_bytes = np.frombuffer(rows.tobytes(), np.uint8)
    byte_counts = multihost_utils.process_allgather(np.array([local_bytes.size], np.int32)).ravel()
    padded_size = 1 << int(byte_counts.max()).bit_length()  # a power of two, so that few shapes are compiled
    padded_buffers = multihost_utils.process_allgather(np.pad(local_bytes, (0, padded_size - local_bytes.size)))
    buffers = [buffer[:byte_count] for buffer, byte_count in zip(padded_buffers, byte_counts, strict=True)]
    return np.concatenate(buffers).view(rows.dtype).reshape(-1, *rows.shape[1:])


def broadcast_json[Value](value: Value, value_type: type[Value]) -> Value:
    """Returns the primary host's `value`, which is sent as JSON and decoded as `value_type`. It should be small."""
    local_line = msgspec.json.encode(value) + b"\n"
    lines_by_host = all_gather(np.frombuffer(local_line, np.uint8)).tobytes().splitlines()
    return msgspec.json.decode(lines_by_host[0], type=value_type)


def broadcast_arrays[Value](tree: Value) -> Value:
    """Returns the primary host's `tree` of 32-bit arrays, bit for bit. The other hosts pass arrays of equal shapes."""
    if jax.process_count() == 1:
        return tree
    local_bits = jax.tree.map(lambda leaf: np.asarray(leaf).view(np.uint32), tree)
    primary_bits = multihost_utils.broadcast_one_to_all(local_bits)
    return jax.tree.map(lambda bits, leaf: np.asarray(bits).view(leaf.dtype), primary_bits, tree)


def check_equal_across_hosts(value: object, description: str) -> None:
    """Raises a `UserError` on each host on which `repr(value)` differs from the primary host's.

    Args:
        value: What to compare.
        description: A plural noun phrase for the error message, such as "images or labels".
    """
    digest = hashlib.sha256(repr(value).encode()).hexdigest()
    if digest != broadcast_json(digest, str):
        raise UserError(
            f"The {description} differ between process {jax.process_index()} and process 0. Use the same on all hosts."
        )


class DistributedFlags:
    """Logical OR of boolean flags across hosts, delayed by one step so that no device waits for the all-reduce.

    With one host, there is no delay.
    """

    def __init__(self) -> None:
        self._pending_counts: jax.Array | None = None  # for each flag, the number of devices that have set it
        self._cleared_index: int | None = None

    def exchange(self, flags: Sequence[bool]) -> Sequence[bool]:
        """Sends this host's `flags`, and returns for each whether any host had set it in the previous call."""
        if jax.process_count() == 1:
            return flags
        previous_counts = self._pending_counts
        flags_by_device = np.tile(np.array(flags, np.int32), (jax.local_device_count(), 1))
        count_flags = _build_flag_counter()
        self._pending_counts = count_flags(shard_batch(flags_by_device, create_global_mesh()))
        limit_work_in_flight(self._pending_counts)
        counts = np.zeros(len(flags)) if previous_counts is None else np.asarray(previous_counts)
        global_flags = (counts > 0).tolist()
        if self._cleared_index is not None:
            global_flags[self._cleared_index] = False
            self._cleared_index = None
        return global_flags

    def clear(self, index: int) -> None:
        """Discards the pending value of the flag at `index`, because the request that it signals has been handled."""
        self._cleared_index = index


@functools.cache
def _build_flag_counter() -> Callable[[Any], jax.Array]:
    replicated_sharding = get_replicated_sharding(create_global_mesh())
    return jax.jit(lambda flags_by_device: flags_by_device.sum(axis=0), out_shardings=replicated_sharding)
