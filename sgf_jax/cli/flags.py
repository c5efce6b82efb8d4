"""Declares the commands and their flags."""

import argparse
import importlib.metadata
import re
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn, get_args

from sgf_jax.cli.launching import add_launchers
from sgf_jax.errors import UserError
from sgf_jax.schema.defaults import DEFAULT_THRESHOLD, SUBMISSION_THRESHOLD, Format, Protocol, Target

OVERRIDE_PREFIX = "--config."

_CONFIG_EPILOG = (
    "Any config field can be set as --config.FIELD=VALUE, such as --config.train.epochs=15. "
    "`sgf config C` lists the fields."
)
_RUN_EPILOG = "The run's eval and data fields and its precision can be set, such as --config.eval.image_size=1536."
_DATA_EPILOG = "The data fields of a config can be set, such as --config.data.pairing=_W,_T."
_CONFIG_HELP = "a shipped config or a file, such as sffnet:n, sffnet:x,paper or my_config.py"
_DATA_HELP = "a data set's directory, its data.yaml or COCO JSON, or prepared records"
_RUN_HELP = "the --workdir of an `sgf train`, a PyTorch export, or an SFFNet .pt file"


class _Parser(argparse.ArgumentParser):
    """Raises a `UserError` where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def create_parser(override_flags: Collection[str]) -> argparse.ArgumentParser:
    """Returns the parser of all commands.

    Args:
        override_flags: The `--config.FIELD` flags on the command line. argparse has no wildcards, so each is declared,
            and the config checks its name later.
    """
    parser = _Parser(prog="sgf", description="Drone object detection in JAX.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("sgf-jax"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, description: str, epilog: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(
            name, help=description, description=description, epilog=epilog, allow_abbrev=False
        )
        for flag in override_flags:
            command.add_argument(flag, dest=flag, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        return command

    for name, description, epilog, add_flags in (
        ("demo", "Train and score a small model on generated scenes.", _CONFIG_EPILOG, _add_demo_flags),
        ("inspect", "Check a data set, count its contents and draw samples.", _DATA_EPILOG, _add_inspect_flags),
        ("prepare", "Write a data set as TFDS records, which also serve as DATA.", _DATA_EPILOG, _add_prepare_flags),
        ("config", "Print every field of a config, with its value and meaning.", _CONFIG_EPILOG, _add_config_flags),
        ("train", "Train a model, or resume its run.", _CONFIG_EPILOG, _add_train_flags),
        ("eval", "Score a run on a labeled split.", _RUN_EPILOG, _add_eval_flags),
        ("score", "Score any detector's output on a labeled split.", _DATA_EPILOG, _add_score_flags),
        ("predict", "Detect objects in images and videos.", _RUN_EPILOG, _add_predict_flags),
        ("report", "Write an HTML page of curves, scores and errors.", _RUN_EPILOG, _add_report_flags),
        ("export", "Write a run for PyTorch, ONNX or the SFFNet authors' code.", _RUN_EPILOG, _add_export_flags),
        ("info", "Count a model's parameters and FLOPs.", _CONFIG_EPILOG, _add_info_flags),
        ("bench", "Time inference or a training step.", _CONFIG_EPILOG, _add_bench_flags),
    ):
        add_flags(add_command(name, description, epilog))

    description = "Run on several processes, Slurm or a TPU pod, or sweep over configs."
    add_launchers(subparsers.add_parser("launch", help=description, description=description), _parse_positive_int)
    return parser


def _add_demo_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--model", choices=["sffnet", "sgfnet"], default="sffnet")
    command.add_argument("--workdir", type=Path, metavar="RUN", help="default: runs/demo-MODEL")


def _add_inspect_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", metavar="DATA", help=_DATA_HELP)
    command.add_argument("--out", type=Path, metavar="DIR", help="for the sample pictures; default: in the cache")
    _add_json_flag(command)


def _add_prepare_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", metavar="DATA", help=_DATA_HELP)
    command.add_argument("--out", required=True, metavar="RECORDS", help="a new directory or a URL")


def _add_config_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("config", metavar="C", help=_CONFIG_HELP)
    _add_json_flag(command)


def _add_train_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--config", required=True, help=_CONFIG_HELP)
    command.add_argument("--data", required=True, help=_DATA_HELP)
    command.add_argument("--workdir", required=True, metavar="RUN", help="the run's directory or URL")
    command.add_argument("--init", metavar="RUN", help="fine-tune from this run's weights, also with other classes")
    _add_cluster_flags(command)


def _add_eval_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN", help=_RUN_HELP)
    command.add_argument("--split", default="val", help="default: val")
    _add_scoring_flags(command)
    _add_inference_flags(command)
    _add_cluster_flags(command)


def _add_score_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "detections", type=Path, metavar="DETECTIONS", help="a file or a directory in a format that `predict` writes"
    )
    command.add_argument("--split", help="default: val, or else test, or else the only split")
    _add_scoring_flags(command)


def _add_predict_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN", help=_RUN_HELP)
    command.add_argument("sources", nargs="*", metavar="SOURCE", help="an image, a video, a directory or a pattern")
    command.add_argument(
        "--infrared",
        action="extend",
        nargs="+",
        default=[],
        metavar="SOURCE",
        help="the infrared files, which are paired with the RGB files by name",
    )
    command.add_argument("--out", required=True, type=Path, metavar="DIR")
    command.add_argument(
        "--threshold",
        type=float,
        help=f"the minimum score; default: {DEFAULT_THRESHOLD}, and {SUBMISSION_THRESHOLD} in visdrone and dota files",
    )
    command.add_argument(
        "--format", action="append", default=[], choices=get_args(Format), dest="formats", help="also write DIR/FORMAT"
    )
    command.add_argument(
        "--no-pictures", action="store_false", dest="pictures", help="write no annotated images or videos"
    )
    command.add_argument("--explain", action="store_true", help="also draw heat maps of the network's features")
    _add_inference_flags(command)


def _add_report_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("runs", nargs="+", metavar="RUN", help="several runs are shown side by side")
    command.add_argument("--data", help="default: the data that each run was trained on")
    command.add_argument("--split", default="val", help="default: val")
    command.add_argument("--out", type=Path, metavar="FILE", help="default: report.html, inside a single RUN")
    _add_protocol_flag(command)
    _add_inference_flags(command)


def _add_export_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN", help=_RUN_HELP)
    command.add_argument("--to", required=True, choices=get_args(Target))
    command.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty directory")
    command.add_argument(
        "--size", type=_parse_input_size, metavar="N|WxH", help="of the ONNX input; default: from eval.image_size"
    )


def _add_info_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--config", required=True, help=_CONFIG_HELP)
    command.add_argument("--classes", type=_parse_positive_int, default=10, help="the number of classes; default: 10")
    command.add_argument("--depth", type=_parse_positive_int, default=1, help="the levels of modules; default: 1")
    command.add_argument("--size", type=_parse_side_length, default=640, help="of a square image; default: 640")
    _add_json_flag(command)


def _add_bench_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--config", required=True, help=_CONFIG_HELP)
    command.add_argument("--mode", choices=["infer", "train"], default="infer")
    command.add_argument(
        "--batch", type=_parse_positive_int, help="default: 1 to infer; train.batch_size, or else 8, to train"
    )
    command.add_argument(
        "--size", type=_parse_side_length, help="of a square image; default: train.image_size, or else 640"
    )
    command.add_argument("--operators", choices=["plain", "tuned"], help="default: those that this backend trains with")
    _add_json_flag(command)


def _add_json_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one JSON object")


def _add_protocol_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--protocol",
        choices=get_args(Protocol),
        help="default: dota for rotated boxes, uavdt for UAVDT, coco-uncapped for crowded maps, else coco",
    )


def _add_scoring_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--data", required=True, help=_DATA_HELP)
    _add_protocol_flag(command)
    command.add_argument("--groups", type=Path, metavar="CSV", help="rows of an image or a directory, and its group")
    _add_json_flag(command)


def _add_inference_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--tile",
        type=_parse_non_negative_int,
        metavar="N",
        help="a tile's side in the image's pixels; 0 never tiles; default: tile the images that would shrink too far",
    )
    command.add_argument(
        "--batch",
        type=_parse_positive_int,
        dest="eval_batch_size",
        metavar="B",
        help="images or tiles per device; default: 1 on a CPU, and 8 on an accelerator",
    )


def _add_cluster_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("several hosts", "`sgf launch` sets these.")
    group.add_argument("--coordinator", type=_parse_address, metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--processes", type=_parse_positive_int, metavar="N", help="the number of processes")
    group.add_argument("--process", type=_parse_non_negative_int, metavar="I", help="this process's index, from 0")
    group.add_argument(
        "--local-devices", type=_parse_non_negative_int, nargs="+", metavar="ID", help="its GPUs; default: all"
    )
    group.add_argument("--detect-cluster", action="store_true", help="get all these from Slurm or the TPU pod")


def _parse_address(text: str) -> str:
    if not re.fullmatch(r".+:\d{1,5}", text):
        raise argparse.ArgumentTypeError(f"{text} is not HOST:PORT")
    return text


def _parse_non_negative_int(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a non-negative integer")
    return int(text)


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _parse_side_length(text: str) -> int:
    side_length = _parse_positive_int(text)
    if side_length % 32 != 0 or side_length > 8192:
        raise argparse.ArgumentTypeError(f"{text} is not a multiple of 32 up to 8192")
    return side_length


def _parse_input_size(text: str) -> tuple[int, int]:
    """Returns the width and the height that `WxH` gives, or `N` for a square."""
    width, _, height = text.lower().partition("x")
    return _parse_side_length(width), _parse_side_length(height or width)
