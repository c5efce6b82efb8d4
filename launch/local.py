"""Builds the commands of a multi-process job on one machine, whose coordinator listens on loopback."""

import socket
from collections.abc import Sequence

from sgf_jax.launch.commands import SGF_COMMAND, Command

_LOOPBACK_ADDRESS = "127.0.0.1"


def build_local_commands(argv: Sequence[str], process_count: int, device_count: int, *, cpu: bool) -> list[Command]:
    """Returns one `sgf` command per process.

    Args:
        argv: The arguments of `sgf`, beginning with `train` or `eval`.
        process_count: The number of processes in the job.
        device_count: The number of devices per process. With 2, process 0 gets GPUs 0 and 1, and process 1 gets GPUs
            2 and 3.
        cpu: Whether each process creates virtual CPU devices, instead of using GPUs.
    """
    coordinator_address = f"{_LOOPBACK_ADDRESS}:{_find_free_port()}"
    commands = []
    for process_index in range(process_count):
        command = [
            *SGF_COMMAND,
            *argv,
            f"--coordinator={coordinator_address}",
            f"--processes={process_count}",
            f"--process={process_index}",
        ]
        if cpu:
            commands.append(["env", "JAX_PLATFORMS=cpu", f"JAX_NUM_CPU_DEVICES={device_count}", *command])
        else:
            device_ids = range(process_index * device_count, (process_index + 1) * device_count)
            commands.append([*command, "--local-devices", *map(str, device_ids)])
    return commands


def _find_free_port() -> int:
    with socket.create_server((_LOOPBACK_ADDRESS, 0)) as server:
        _, port = server.getsockname()
    return port
