"""Times several workloads in interleaved rounds, each in its own process.

Separate processes keep the libraries' thread pools and allocators from interfering with each other. Interleaving makes
a change in the machine's load affect all workloads equally.
"""

import contextlib
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import NamedTuple

Workload = Callable[[], object]  # must block until its work has finished
WorkloadBuilder = Callable[[], Workload]  # must be picklable, because it runs in the worker process

_MIN_SECONDS_PER_ROUND = 0.4
_COOLDOWN_SECONDS = 0.25  # a library's threads busy-wait for a while after its work


class Timing(NamedTuple):
    """The measurements of one workload. The field names are keys of the JSON report."""

    milliseconds: list[float]  # the median duration of a call, in each round
    setup_seconds: float  # includes compilation and the first call
    gigabytes: float  # the peak resident memory

    @property
    def median_milliseconds(self) -> float:
        """The median over all rounds."""
        return statistics.median(self.milliseconds)

    def __str__(self) -> str:
        value_range = f"({min(self.milliseconds):.0f} to {max(self.milliseconds):.0f})"
        return (
            f"{self.median_milliseconds:8.1f} ms {value_range:18} "
            f"setup {self.setup_seconds:4.0f} s {self.gigabytes:5.1f} GB"
        )


def time_interleaved(builders: Mapping[str, WorkloadBuilder], round_count: int) -> dict[str, Timing]:
    """Returns the timing of each named workload. Only one of them is built or runs at any time."""
    connections = {}
    setup_seconds = {}
    milliseconds: dict[str, list[float]] = {name: [] for name in builders}
    peak_gigabytes = {}
    with contextlib.ExitStack() as exit_stack:
        for name, build_workload in builders.items():
            connections[name] = _start_worker(build_workload, exit_stack)
            setup_seconds[name] = connections[name].recv()
        for _ in range(round_count):
            for name, connection in connections.items():
                time.sleep(_COOLDOWN_SECONDS)
                connection.send(None)  # starts the worker's round
                round_milliseconds, peak_gigabytes[name] = connection.recv()
                milliseconds[name].append(round_milliseconds)
    return {name: Timing(milliseconds[name], setup_seconds[name], peak_gigabytes[name]) for name in builders}


def _start_worker(build_workload: WorkloadBuilder, exit_stack: contextlib.ExitStack) -> Connection:
    """Returns the connection to a new worker process, which is terminated when `exit_stack` closes."""
    parent_connection, worker_connection = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_run_worker, args=(build_workload, worker_connection))
    process.start()
    exit_stack.callback(process.join)
    exit_stack.callback(process.terminate)  # callbacks run in reverse order
    worker_connection.close()  # so that `recv` raises EOFError if the worker dies
    return parent_connection


def _run_worker(build_workload: WorkloadBuilder, connection: Connection) -> None:
    """Sends the setup time, and then answers each request with one round's median duration and the peak memory."""
    start_time = time.perf_counter()
    run_workload = build_workload()
    run_workload()
    setup_seconds = time.perf_counter() - start_time
    run_workload()  # a warm-up call
    connection.send(setup_seconds)
    while True:
        connection.recv()
        durations: list[float] = []
        while sum(durations) < _MIN_SECONDS_PER_ROUND:
            start_time = time.perf_counter()
            run_workload()
            durations.append(time.perf_counter() - start_time)
        peak_kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        connection.send((1000 * statistics.median(durations), peak_kibibytes * 1024 / 1e9))
