"""Runs on each worker of a TPU pod: starts `sgf` detached from the SSH connection, and streams its output.

    python -m sgf_jax.launch.worker LAUNCH_ID -- train ...

gcloud retries a command when its SSH connection drops, and a second trainer process would abort the job on all workers.
So a retry attaches to the running process, or reports its exit status. The state is in the worker's cache directory:

    start.lock          serializes the code that starts a process or tests whether one is running
    running.lock        is held by the detached process until it exits
    current             has the command digest and the launch ID of the latest process
    LAUNCH_ID.log       has that launch's output
    LAUNCH_ID.status    has its exit status, once it has exited
"""

import fcntl
import hashlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import filelock

from sgf_jax.cache import get_cache_directory
from sgf_jax.launch.commands import EXIT_USER_ERROR, SGF_COMMAND

_START_LOCK_FILE = "start.lock"
_RUNNING_LOCK_FILE = "running.lock"
_POLL_INTERVAL_SECONDS = 0.2
# The shell records the exit status. The trap keeps it alive while the trainer saves a checkpoint after a signal.
_WRAPPER_SCRIPT = 'trap : TERM INT; status_file=$1; shift; "$@"; echo $? > "$status_file"'


def run_detached(launch_id: str, command: Sequence[str]) -> int:
    """Streams the output of `command`, and returns its exit status.

    The command is started only if `launch_id` is new and no process is running. If another launch is running the same
    command, this one attaches to it. If it is running a different command, this one fails.
    """
    state_directory = get_cache_directory() / "launches" / socket.gethostname()
    state_directory.mkdir(parents=True, exist_ok=True)
    command_digest = hashlib.sha256(ascii(list(command)).encode()).hexdigest()
    log_path = state_directory / f"{launch_id}.log"
    current_launch_path = state_directory / "current"
    with (
        filelock.FileLock(state_directory / _START_LOCK_FILE),
        (state_directory / _RUNNING_LOCK_FILE).open("a") as running_lock,
    ):
        if log_path.exists():
            pass  # gcloud is retrying this launch
        elif _try_lock(running_lock, fcntl.LOCK_EX):
            current_launch_path.write_text(f"{command_digest} {launch_id}")
            _start_process(command, log_path, running_lock)
        else:
            running_digest, running_launch_id = current_launch_path.read_text().split()
            log_path = state_directory / f"{running_launch_id}.log"
            if running_digest != command_digest:
                print(f"sgf: Another launch is running on this worker. Its output is in {log_path}", file=sys.stderr)
                return EXIT_USER_ERROR
    return _stream_log(log_path)


def _start_process(command: Sequence[str], log_path: Path, running_lock: IO[str]) -> None:
    """Starts `command` in a new session. It inherits `running_lock`, and so holds that lock until it exits."""
    with log_path.open("wb") as log_file:
        subprocess.Popen(
            ["sh", "-c", _WRAPPER_SCRIPT, "sh", log_path.with_suffix(".status"), *command],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            pass_fds=[running_lock.fileno()],
            start_new_session=True,
        )


def _stream_log(log_path: Path) -> int:
    """Copies the log to standard output until its process exits. Returns the exit status, or 1 if none is recorded."""
    status_path = log_path.with_suffix(".status")
    with log_path.open("rb") as log_file:
        has_exited = False
        while not has_exited:
            # This is tested before the read, so that the last read includes all output.
            has_exited = status_path.exists() or not _is_process_running(log_path.parent)
            sys.stdout.buffer.write(log_file.read())
            sys.stdout.flush()
            time.sleep(_POLL_INTERVAL_SECONDS)  # also lets the shell finish writing the status
    status_text = status_path.read_text().strip() if status_path.exists() else ""
    return int(status_text or 1)


def _is_process_running(state_directory: Path) -> bool:
    with (
        filelock.FileLock(state_directory / _START_LOCK_FILE),
        (state_directory / _RUNNING_LOCK_FILE).open() as running_lock,
    ):
        return not _try_lock(running_lock, fcntl.LOCK_SH)


def _try_lock(file: IO[str], mode: int) -> bool:
    """Returns whether `file` could be locked without blocking. `mode` is `fcntl.LOCK_EX` or `fcntl.LOCK_SH`."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def main() -> int:
    """Returns the exit status of the `sgf` command that follows `--` in this process's arguments."""
    launch_id, _separator, *argv = sys.argv[1:]
    # If the TPU platform is named, JAX raises an error when it cannot initialize it, instead of using the CPU.
    os.environ.setdefault("JAX_PLATFORMS", "tpu,cpu")
    return run_detached(launch_id, [*SGF_COMMAND, *argv])


if __name__ == "__main__":
    sys.exit(main())
