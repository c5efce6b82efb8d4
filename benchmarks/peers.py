"""Compares the speed of sgf-jax with that of its peers: PyTorch, ONNX Runtime, Ultralytics and pycocotools.

    python -m benchmarks.peers --data VisDrone
    python -m benchmarks.peers --only networks --cases sffnet:s/train/8/640/900 --peers eager compiled

Workloads are warmed up and then interleaved, and each network uses all cores. A case is CONFIG/MODE/BATCH/SIZE, with
an optional /OBJECTS per image. The loader, command and scoring benchmarks need --data.
"""

import argparse
import importlib.util
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.networks import PEERS, NetworkCase, compare_networks, measure_matmul_gflops
from sgf_jax.cli.process import configure_process

_BENCHMARK_NAMES = ("networks", "loader", "commands")


def list_default_cases() -> list[str]:
    """Returns the default of `--cases`: many input shapes for the smallest scales, and two for each larger one."""
    smallest_configs = ("sffnet:n", "sgfnet:n")
    cases = []
    for config_name in smallest_configs:
        cases += [f"{config_name}/infer/{shape}" for shape in ("1/640", "8/640", "1/1024", "1/736")]
    for config_name in smallest_configs:
        cases += [f"{config_name}/train/{shape}" for shape in ("8/640/5", "8/640/100", "8/640/900", "8/416")]
    for scale in ("s", "m", "b", "l", "x"):
        cases += [f"sffnet:{scale}/infer/1/640", f"sffnet:{scale}/train/2/640"]
    for scale in ("r18", "r50"):
        cases += [f"sgfnet:{scale}/infer/1/640", f"sgfnet:{scale}/train/1/640"]
    return cases


def run_benchmarks(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """Runs the selected benchmarks, and yields each result with its key in the JSON report."""
    has_ultralytics = importlib.util.find_spec("ultralytics") is not None
    if not has_ultralytics:
        print("Ultralytics is not installed, so its networks and its loader are skipped.")
    peer_names = [name for name in args.peers if has_ultralytics or not name.startswith("yolo")]
    if "networks" in args.only:
        matmul_gflops = measure_matmul_gflops()
        print(f"A large matrix multiplication runs at {matmul_gflops:.0f} GFLOP/s.")
        yield "matrix_gflops", matmul_gflops
        for case_name in args.cases:
            yield case_name, compare_networks(NetworkCase.parse(case_name), peer_names, matmul_gflops, args.rounds)
    if "loader" in args.only and args.data:
        from benchmarks.loader import compare_loaders

        with_peer = has_ultralytics and bool(peer_names)
        yield "loader", compare_loaders(args.data, args.config, args.rounds, with_peer=with_peer)
    if "commands" in args.only and args.data:
        from benchmarks.commands import time_commands
        from benchmarks.scoring import compare_scoring

        with tempfile.TemporaryDirectory() as temporary_directory:
            output_root = Path(temporary_directory)
            yield "commands", time_commands(args.data, args.config, args.steps, output_root)
            yield "scoring", compare_scoring(output_root / "predict-cold", args.data)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the selected benchmarks, and rewrites the JSON report after each result."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", choices=_BENCHMARK_NAMES, default=_BENCHMARK_NAMES, help="`commands` includes scoring"
    )
    parser.add_argument("--cases", nargs="+", default=list_default_cases())
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--data")
    parser.add_argument("--config", default="sffnet:n", help="the config for the loader and the commands")
    parser.add_argument("--steps", type=int, default=30, help="the number of steps of `sgf train`")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("peers.json"))
    args = parser.parse_args(argv)
    report = {}
    for key, result in run_benchmarks(args):
        report[key] = result
        args.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    configure_process(is_training=True)  # the peers' processes inherit the same malloc settings
    main()
