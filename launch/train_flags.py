"""Parses and formats the flags of the `train` command that a launcher wraps."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_OVERRIDE_PREFIX = "--config."


class TrainFlags(NamedTuple):
    """The values of the flags that identify a run. An absent flag's value is the empty string."""

    config: str
    data: str
    workdir: str
    overrides: dict[str, str]  # the `--config.FIELD=VALUE` flags, by dotted field name


def parse_train_flags(argv: Sequence[str]) -> TrainFlags:
    """Returns the flags of the `train` command in `argv`, which may be nested, as in `launch slurm ... -- train`."""
    override_flags = sorted({argument.split("=")[0] for argument in argv if argument.startswith(_OVERRIDE_PREFIX)})
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--config", "--data", "--workdir", *override_flags):
        parser.add_argument(flag, dest=flag, default="")
    # argparse would treat all arguments after a `--` as positional.
    args, _ = parser.parse_known_args([argument for argument in argv if argument != "--"])
    values = vars(args)
    return TrainFlags(
        config=values["--config"],
        data=values["--data"],
        workdir=values["--workdir"],
        overrides={flag.removeprefix(_OVERRIDE_PREFIX): values[flag] for flag in override_flags},
    )


def format_override_flags(overrides: Mapping[str, Any]) -> list[str]:
    """Returns a `--config.FIELD=VALUE` flag for each item of `overrides`."""
    return [f"{_OVERRIDE_PREFIX}{field_name}={value}" for field_name, value in overrides.items()]
