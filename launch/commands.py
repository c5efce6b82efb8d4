"""Prints or runs the commands that the launchers build.

A command is an argument list, so no local shell interprets it. It is quoted as text only for a dry run or a remote
shell.
"""

import math
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

Command = list[str]

SGF_COMMAND = [sys.executable, "-m", "sgf_jax"]

_SIGNAL_EXIT_OFFSET = 128  # a shell reports termination by signal N as 128 + N
EXIT_USER_ERROR = 2
EXIT_INTERRUPTED = _SIGNAL_EXIT_OFFSET + signal.SIGINT
EXIT_TERMINATED = _SIGNAL_EXIT_OFFSET + signal.SIGTERM

# After one process has failed, the others get this long to detect the lost peer and report it themselves.
_GRACE_PERIOD_SECONDS = 30
_POLL_INTERVAL_SECONDS = 0.1


def print_commands(commands: Sequence[Command]) -> None:
    """Prints each command on its own line, quoted for a POSIX shell."""
    for command in commands:
        print(shlex.join(command))


def list_stop_signals() -> list[signal.Signals]:
    """Returns those of SIGINT, SIGTERM and SIGHUP that this process does not ignore. nohup ignores SIGHUP."""
    stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    return [stop_signal for stop_signal in stop_signals if signal.getsignal(stop_signal) != signal.SIG_IGN]


def run_processes(commands: Sequence[Command]) -> int:
    """Runs `commands` in parallel, and returns the first nonzero exit status, or 0.

    Stop signals are forwarded to all processes. Once one process fails, the others are killed after a grace period.
    """
    # Each child has its own session, so it receives Ctrl-C once, from `forward_signal`, and not from the terminal too.
    processes = [subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) for command in commands]

    def forward_signal(signal_number: int, _frame: object) -> None:
        forwarded_signal = signal.SIGINT if signal_number == signal.SIGINT else signal.SIGTERM
        for process in processes:
            process.send_signal(forwarded_signal)

    previous_handlers = {stop_signal: signal.signal(stop_signal, forward_signal) for stop_signal in list_stop_signals()}
    try:
        return_code = _wait_for_processes(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)
    # `subprocess` reports termination by signal N as -N.
    return _SIGNAL_EXIT_OFFSET - return_code if return_code < 0 else return_code


def _wait_for_processes(processes: Sequence[subprocess.Popen[bytes]]) -> int:
    """Returns the first nonzero return code, or 0, once all processes have exited or the grace period has expired."""
    failure_code = 0
    deadline = math.inf
    while True:
        return_codes = [process.poll() for process in processes]
        if not failure_code:
            failure_code = next((code for code in return_codes if code), 0)
            # An interrupt starts no grace period, because the other processes may still be saving a checkpoint.
            if failure_code not in (0, EXIT_INTERRUPTED):
                deadline = time.monotonic() + _GRACE_PERIOD_SECONDS
        if None not in return_codes or time.monotonic() >= deadline:
            return failure_code
        time.sleep(_POLL_INTERVAL_SECONDS)
