"""Collectives between two processes on loopback. The checks are in host_worker.py."""

import sys
from pathlib import Path

from sgf_jax.launch.commands import run_processes
from sgf_jax.launch.local import build_local_commands

WORKER_PATH = Path(__file__).with_name("host_worker.py")


def test_all_gather_and_broadcast_reach_all_hosts():
    worker_commands = []
    for sgf_command in build_local_commands([], process_count=2, device_count=2, cpu=True):
        # The worker replaces `sgf`, between `env` with its two variables and the three cluster flags.
        environment_prefix = sgf_command[:3]
        cluster_flags = sgf_command[-3:]
        worker_commands.append([*environment_prefix, sys.executable, str(WORKER_PATH), *cluster_flags])
    assert run_processes(worker_commands) == 0
