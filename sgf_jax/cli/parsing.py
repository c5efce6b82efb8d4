"""Turns a command line into a namespace, with the `--config.FIELD=VALUE` flags collected as overrides."""

import argparse
from collections.abc import Sequence

from sgf_jax.cli.flags import OVERRIDE_PREFIX, create_parser
from sgf_jax.errors import UserError

# The positional argument of each command that takes several.
_VARIADIC_ARGUMENTS = {"predict": "sources", "report": "runs"}
_COMMANDS_WITH_CONFIG = {"demo", "train", "config", "info", "bench"}
_COMMANDS_WITH_RUN = {"eval", "predict", "report", "export"}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Returns the values of the flags, or raises a `UserError`.

    The namespace also has `overrides`, the config values by dotted field name, and `launched_argv`, the command after
    `sgf launch ... --`.
    """
    argv = list(argv)
    launched_argv: list[str] = []
    if argv[:1] == ["launch"] and "--" in argv:
        separator_index = argv.index("--")
        launched_argv = argv[separator_index + 1 :]
        argv = argv[:separator_index]

    override_flags = {argument.partition("=")[0] for argument in argv if argument.startswith(OVERRIDE_PREFIX)}
    args, unparsed_arguments = create_parser(override_flags).parse_known_args(argv)
    args.launched_argv = launched_argv
    if unparsed_arguments:
        if args.command not in _VARIADIC_ARGUMENTS or any(argument.startswith("-") for argument in unparsed_arguments):
            raise UserError(_describe_unknown_arguments(args.command, unparsed_arguments))
        # argparse does not assign the positional arguments that follow a flag.
        getattr(args, _VARIADIC_ARGUMENTS[args.command]).extend(unparsed_arguments)
    if args.command == "predict" and len(args.infrared) > 1 and not args.sources:
        raise UserError(
            "Put the RGB sources before --infrared. For infrared alone, give a directory or a quoted pattern."
        )

    args.overrides = {
        name.removeprefix(OVERRIDE_PREFIX): value for name, value in vars(args).items() if name in override_flags
    }
    if getattr(args, "eval_batch_size", None):
        args.overrides["eval.batch_size"] = args.eval_batch_size
    return args


def _describe_unknown_arguments(command: str, arguments: Sequence[str]) -> str:
    """Returns the error message, with the config field that an argument such as `--lr` or `epochs=3` may stand for."""
    from sgf_jax.schema.hints import suggest_field
    from sgf_jax.schema.loading import is_prediction_field, list_all_field_names

    field_names: list[str] = []
    if command in _COMMANDS_WITH_CONFIG:
        field_names = list_all_field_names()
    elif command in _COMMANDS_WITH_RUN:
        field_names = [name for name in list_all_field_names() if is_prediction_field(name)]
    if command == "predict":
        field_names.remove("eval.min_score")  # prediction has --threshold

    message = f"unrecognized arguments: {' '.join(arguments)}."
    for argument in arguments:
        is_setting = argument.startswith("--") or "=" in argument
        name = argument.lstrip("-").partition("=")[0]
        suggestion = suggest_field(name, field_names) if is_setting else None
        if suggestion:
            return f"{message} Did you mean --config.{suggestion}?"
    return f"{message} See `sgf {command} --help`."
