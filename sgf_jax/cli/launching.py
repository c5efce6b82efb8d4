"""The flags and the implementation of `sgf launch`.

Every `sgf` command imports this module, so modules that are slow to import are imported where they are used.
"""

import argparse
import csv
import functools
import sys
from collections.abc import Callable, Sequence

from sgf_jax.errors import UserError
from sgf_jax.launch.commands import EXIT_INTERRUPTED, Command, print_commands, run_processes
from sgf_jax.launch.local import build_local_commands
from sgf_jax.launch.slurm import build_slurm_command
from sgf_jax.launch.tpu import build_tpu_command, query_device_count

_EPILOG = "The command follows two dashes: -- train --config=C --data DATA ..."


def add_launchers(launch_parser: argparse.ArgumentParser, parse_positive_int: Callable[[str], int]) -> None:
    """Adds a subcommand for each launcher.

    Args:
        launch_parser: The parser of `sgf launch`.
        parse_positive_int: The argparse type of a positive integer.
    """
    subparsers = launch_parser.add_subparsers(dest="launcher", required=True, metavar="LAUNCHER")

    def add_launcher(name: str, description: str) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(
            name, help=description, description=description, epilog=_EPILOG, allow_abbrev=False
        )
        parser.add_argument("--dry-run", action="store_true", help="print the commands without running them")
        return parser

    local = add_launcher("local", "Run several processes on this machine.")
    local.add_argument("--processes", required=True, type=parse_positive_int, metavar="N")
    local.add_argument(
        "--devices", type=parse_positive_int, default=1, metavar="N", help="devices per process; default: 1"
    )
    local.add_argument("--cpu", action="store_true", help="create virtual CPU devices instead of using GPUs")

    slurm = add_launcher("slurm", "Submit a Slurm job with one task per GPU.")
    slurm.add_argument("--nodes", type=parse_positive_int, default=1, metavar="N", help="default: 1")
    slurm.add_argument("--gpus", required=True, type=parse_positive_int, metavar="N", help="GPUs per node")
    slurm.add_argument("--cpus", type=parse_positive_int, default=8, metavar="N", help="CPU cores per GPU; default: 8")
    slurm.add_argument(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTION",
        help="an option for sbatch, such as --sbatch=--time=8:00:00",
    )

    tpu = add_launcher("tpu", "Run on every worker of a Cloud TPU slice, through gcloud.")
    tpu.add_argument("--name", required=True, help="the name of the slice")
    tpu.add_argument("--zone", required=True)
    tpu.add_argument("--project")
    tpu.add_argument(
        "--python",
        default=f"python{sys.version_info.major}.{sys.version_info.minor}",  # a TPU VM's default python3 is too old
        help="the workers' interpreter, which must have sgf-jax installed; default: %(default)s",
    )
    tpu.add_argument(
        "--gcloud",
        action="append",
        default=[],
        metavar="OPTION",
        help="an option for gcloud, such as --gcloud=--internal-ip",
    )

    sweep = add_launcher("sweep", "Train each combination of config values and seeds, skipping finished runs.")
    sweep.add_argument("--out", required=True, metavar="DIR", help="the parent directory of the runs")
    sweep.add_argument(
        "--vary",
        action="append",
        nargs="+",
        default=[],
        metavar=("FIELD", "VALUE"),
        help="a config field and its values; repeat the flag for more fields",
    )
    sweep.add_argument("--seeds", nargs="+", default=[], metavar="SEED")
    sweep.add_argument("--paper", metavar="TABLE", help="instead of --vary, a paper's table, such as sffnet-4")
    sweep.add_argument("--split", help="with --paper, the split to score; default: the paper's")


def run_launch(args: argparse.Namespace) -> int:
    """Runs or prints the launcher's commands for `args.launched_argv`, and returns the exit status."""
    argv = args.launched_argv
    if args.launcher == "sweep":
        return _run_study(args, argv) if args.paper else _run_sweep(args, argv)
    if not argv or argv[0] not in ("train", "eval"):
        raise UserError("Give a command after two dashes, as in: -- train --config=C --data DATA --workdir RUN.")
    commands = _build_commands(args, argv)
    if argv[0] == "train":
        from sgf_jax.launch.checks import check_train_command

        check_train_command(argv, functools.partial(_count_devices, args), is_tpu_pod=args.launcher == "tpu")
    if args.dry_run:
        print_commands(commands)
        return 0
    return run_processes(commands)


def _build_commands(args: argparse.Namespace, argv: Sequence[str]) -> list[Command]:
    if args.launcher == "local":
        return build_local_commands(argv, process_count=args.processes, device_count=args.devices, cpu=args.cpu)
    if args.launcher == "slurm":
        command = build_slurm_command(
            argv, node_count=args.nodes, gpus_per_node=args.gpus, cpus_per_task=args.cpus, sbatch_options=args.sbatch
        )
    else:
        command = build_tpu_command(
            argv,
            slice_name=args.name,
            zone=args.zone,
            project=args.project,
            python=args.python,
            gcloud_options=args.gcloud,
        )
    return [command]


def _count_devices(args: argparse.Namespace) -> int | None:
    """Returns the job's number of devices, or None if it is unknown. A dry run does not query gcloud."""
    if args.launcher == "local":
        return args.processes * args.devices
    if args.launcher == "slurm":
        return args.nodes * args.gpus
    return None if args.dry_run else query_device_count(args.name, args.zone, args.project)


def _run_sweep(args: argparse.Namespace, argv: Sequence[str]) -> int:
    """Trains the grid of `--vary` and `--seeds`, prints each run's best validation AP, and returns the exit status."""
    from sgf_jax.cli.tables import print_table
    from sgf_jax.launch.sweep import create_trials, list_unfinished_trials, run_trials

    values_by_field = _parse_varied_fields(args)
    if args.split:
        raise UserError("--split requires --paper. Other sweeps report each run's best validation AP.")
    trials = create_trials(argv, args.out, values_by_field)
    unfinished_trials = list_unfinished_trials(trials)
    if args.dry_run:
        print_commands([trial.command for trial in unfinished_trials])
        return 0
    exit_status = run_trials(unfinished_trials)
    rows = []
    for trial in trials:
        finished_run = trial.read_finished_run()
        if finished_run is None:
            rows.append((trial.name, "not finished"))
        else:
            rows.append((trial.name, f"{finished_run.best.score:.2f}" if finished_run.best else "-"))
    print_table(("run", "best val AP"), rows)
    return exit_status


def _parse_varied_fields(args: argparse.Namespace) -> dict[str, list[str]]:
    """Returns the values of `--vary` and `--seeds`, by dotted field name."""
    argument_lists = list(args.vary)
    if args.seeds:
        argument_lists.append(["seed", *args.seeds])
    values_by_field = {field_name.removeprefix("config."): values for field_name, *values in argument_lists}
    has_repeated_field = len(values_by_field) < len(argument_lists)
    if not values_by_field or not all(values_by_field.values()) or has_repeated_field:
        raise UserError("Give --seeds, or each field once with its values, as in --vary model.wpm_kernel 15 31.")
    return values_by_field


def _run_study(args: argparse.Namespace, argv: Sequence[str]) -> int:
    """Trains and scores the table that `--paper` names, prints and saves the results, and returns the exit status."""
    import fsspec

    from sgf_jax.cli.tables import print_table
    from sgf_jax.launch.papers import TABLES
    from sgf_jax.launch.study import DEFAULT_SEEDS, AblationStudy, format_summary
    from sgf_jax.launch.sweep import list_unfinished_trials, run_trials

    if args.paper not in TABLES:
        raise UserError(f"--paper is {args.paper}, but must be one of: {', '.join(TABLES)}.")
    if args.vary:
        raise UserError("--paper cannot be combined with --vary, because the table determines which fields vary.")
    published_table = TABLES[args.paper]
    table = published_table._replace(split=args.split or published_table.split)
    study = AblationStudy(table, argv, args.out, seeds=args.seeds or DEFAULT_SEEDS)
    unfinished_trials = list_unfinished_trials(study.trials)
    if args.dry_run:
        print_commands([trial.command for trial in unfinished_trials])
        return 0
    study.check_data()
    exit_status = run_trials(unfinished_trials)
    if exit_status == EXIT_INTERRUPTED:
        return exit_status

    header, *rows = format_summary(table, study.collect_metrics())
    caption = f"{table.title}: the {table.split} split, under the {table.protocol} protocol."
    has_retained_fields = any(trial.list_retained_fields() for trial in study.trials)
    if study.has_custom_config or table != published_table or has_retained_fields:
        caption += " The settings are not the paper's."
    print(caption, end="\n\n")
    print_table(header, rows)
    # Without a byte order mark, Excel misreads the ± signs.
    with fsspec.open(f"{args.out}/{args.paper}.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return exit_status
