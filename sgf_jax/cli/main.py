"""The entry point of the `sgf` command. Nothing here imports JAX, so that `--help` answers at once."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence

from sgf_jax.cli.cluster import is_cluster_command, join_cluster, run_in_cluster
from sgf_jax.cli.launching import run_launch
from sgf_jax.cli.parsing import parse_arguments
from sgf_jax.cli.process import configure_process, run_steps_on_main_thread
from sgf_jax.errors import UserError

_TRAINING_COMMANDS = {"demo", "train", "bench"}
_CPU_COMMANDS = {"info", "export"}
_COMMANDS_WITHOUT_NETWORK = {"config", "info", "inspect", "prepare", "score"}

_USER_ERROR_STATUS = 2
_INTERRUPTED_STATUS = 130  # as shells report SIGINT


def main() -> int:
    """Configures this process for the command in `sys.argv`, runs the command, and returns its exit status."""
    argv = sys.argv[1:]
    command = argv[0] if argv else None
    only_prints_text = not {"-h", "--help", "--version"}.isdisjoint(argv)
    # A launcher's children would inherit its settings instead of choosing their own.
    if command != "launch" and not only_prints_text:
        configure_process(
            is_training=command in _TRAINING_COMMANDS,
            needs_accelerator=command not in _CPU_COMMANDS,
            runs_network=command not in _COMMANDS_WITHOUT_NETWORK,
        )
    return run(argv)


def run(argv: Sequence[str]) -> int:
    """Runs the command `argv`, which excludes the program's name. Returns the exit status: 2 for a user's mistake."""
    return _report_errors(functools.partial(_parse_and_run, argv))


def _parse_and_run(argv: Sequence[str]) -> int:
    args = parse_arguments(argv)
    if args.command == "launch":
        return run_launch(args)
    run_command = functools.partial(_run_command, args)
    if is_cluster_command(args):
        return run_in_cluster(argv, command=functools.partial(_report_errors, run_command))
    return run_command()


def _run_command(args: argparse.Namespace) -> int:
    from sgf_jax.cli import commands
    from sgf_jax.media.images import allow_large_images

    allow_large_images()
    if args.command in _TRAINING_COMMANDS:
        run_steps_on_main_thread()
    if is_cluster_command(args):
        join_cluster(args)
    if args.command == "train" or is_cluster_command(args):
        from sgf_jax.distributed.devices import check_requested_gpus

        check_requested_gpus(has_local_devices=bool(args.local_devices), is_cluster_job=args.detect_cluster)
    handler = getattr(commands, f"run_{args.command}")
    handler(args)
    return 0


def _report_errors(action: Callable[[], int]) -> int:
    """Returns the exit status of `action`, and prints a user's mistake as one message without a traceback."""
    try:
        return action()
    except (UserError, OSError) as error:
        print(f"sgf: {error}", file=sys.stderr)
        return _USER_ERROR_STATUS
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
