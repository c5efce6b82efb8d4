"""Runs a command as one process of a multi-host job.

When a peer dies, JAX aborts the other processes from C++, with a stack dump. So the command runs in a child process,
and the parent supervises it and reports what happened.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence

from sgf_jax.errors import UserError
from sgf_jax.launch.commands import list_stop_signals

_CHILD_VARIABLE = "SGF_CLUSTER_CHILD"  # set in the child's environment
_STDIN_DESCRIPTOR, _STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR = range(3)
_SIGNAL_STATUS_BASE = 128  # shells report a signal as 128 plus its number

_LOST_PEER_PATTERN = re.compile(
    r"error from coordination service|propagate the following error"
    r"|distributed service detected fatal|Gloo [\w -]+ failed"
)
# The lines of JAX's warning that the coordinator did not answer. JAX retries, so the run may still continue.
_RETRY_PATTERN = re.compile(
    r"Error polling RPC failed|^(Additional GRPC error|:UNAVAILABLE:|=== Source Location|external/xla)|^$"
)
_LOST_PEER_MESSAGE = (
    "sgf: Another host has stopped, or could not be reached: see its own output. Saved checkpoints are intact, and the "
    "same commands resume from them."
)


def is_cluster_command(args: Namespace) -> bool:
    """Returns whether the flags make this process one of several. Raises a `UserError` if they are inconsistent."""
    if "detect_cluster" not in args:
        return False
    is_provided = [value is not None for value in (args.coordinator, args.processes, args.process)]
    is_manual = any(is_provided)
    if is_manual and (not all(is_provided) or args.detect_cluster):
        raise UserError("Give --coordinator, --processes and --process together, or --detect-cluster alone.")
    if args.local_devices and not (is_manual or args.detect_cluster):
        raise UserError("--local-devices is for one of several processes. Set CUDA_VISIBLE_DEVICES instead.")
    if is_manual and args.process >= args.processes:
        raise UserError(f"--process counts from 0, so it must be below {args.processes}.")
    return is_manual or args.detect_cluster


def run_in_cluster(argv: Sequence[str], command: Callable[[], int]) -> int:
    """Returns the exit status of `command`, which runs in a child process that is started with `argv`."""
    is_child = os.environ.pop(_CHILD_VARIABLE, None) is not None
    if not is_child:
        return _supervise_child(argv)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Gloo prints to the standard output descriptor, so results are written to a duplicate of it.
    sys.stdout = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT_DESCRIPTOR)
    try:
        status = command()
    except BaseException as error:
        is_lost_peer = _LOST_PEER_PATTERN.search(str(error))
        print(error if is_lost_peer else traceback.format_exc(), file=sys.stderr)
        status = 1
    if status not in (0, _SIGNAL_STATUS_BASE + signal.SIGINT):
        os._exit(status)  # a normal exit would wait for the other hosts, which are waiting for this one
    return status


def join_cluster(args: Namespace) -> None:
    """Connects this process to the others. Only the primary host prints from then on."""
    from sgf_jax.console import silence_output
    from sgf_jax.distributed import hosts

    if args.detect_cluster:
        hosts.initialize_detected_cluster(args.local_devices)
    else:
        hosts.initialize_cluster(
            coordinator=args.coordinator,
            process_count=args.processes,
            process_index=args.process,
            local_devices=args.local_devices,
        )
    if not hosts.is_primary_host():
        silence_output()
        sys.stdout = os.fdopen(_STDOUT_DESCRIPTOR, "w")  # which `run_in_cluster` has redirected to the null device


def _supervise_child(argv: Sequence[str]) -> int:
    """Runs the child, relays its standard error without JAX's connection errors, and returns its exit status."""
    child = subprocess.Popen(
        [sys.executable, "-m", "sgf_jax", *argv],
        env=os.environ | {_CHILD_VARIABLE: "1"},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,  # so that each signal reaches the child once, from this process
    )
    _forward_stop_signals(child)

    has_lost_peer = False
    has_error_message = False
    withheld_lines = []
    for line in child.stderr or ():
        has_lost_peer |= bool(_LOST_PEER_PATTERN.search(line))
        if line.startswith("sgf: "):
            has_error_message = True
            _write_stderr(line)
        elif not (has_lost_peer or _RETRY_PATTERN.search(line)):
            _write_stderr(line)
        elif line.strip():
            withheld_lines.append(line)
    status = child.wait()
    has_failed_with_peer = status != 0 and has_lost_peer

    messages = []
    if has_failed_with_peer and not has_error_message:
        messages.append(_LOST_PEER_MESSAGE)
    if withheld_lines:
        with tempfile.NamedTemporaryFile("w", prefix="sgf-jax-", suffix=".log", delete=False) as log_file:
            log_file.writelines(withheld_lines)
        messages.append(f"JAX's own messages about the connection are in {log_file.name}")
    if messages:
        _write_stderr(" ".join(messages) + "\n")

    if has_failed_with_peer:
        return 2
    return _SIGNAL_STATUS_BASE - status if status < 0 else status


def _forward_stop_signals(child: "subprocess.Popen[str]") -> None:
    """Makes each stop signal terminate `child`, which saves first. A second Ctrl-C kills it."""
    interrupt_count = 0

    def handle_signal(signal_number: int, _: object) -> None:
        nonlocal interrupt_count
        is_interrupt = signal_number == signal.SIGINT
        if is_interrupt:
            interrupt_count += 1
        if is_interrupt and interrupt_count > 1:
            child.kill()
        else:
            child.terminate()

    for signal_number in list_stop_signals():
        signal.signal(signal_number, handle_signal)


def _write_stderr(text: str) -> None:
    with contextlib.suppress(OSError):  # training continues when the terminal that started it disconnects
        os.write(_STDERR_DESCRIPTOR, text.encode())


def _exit_with_parent() -> None:
    os.read(_STDIN_DESCRIPTOR, 1)  # returns when the parent's end of the pipe closes
    os._exit(1)
