"""Measures the wall time and peak memory of `sgf` commands, from process start to exit."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from sgf_jax.datasets.dataset import Dataset

# A child process inherits its parent's peak resident memory, so the command is started from this small process.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
seconds = time.perf_counter() - start_time
peak_kibibytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(seconds, peak_kibibytes * 1024 / 1e9)
"""


class ResourceUsage(NamedTuple):
    """The wall time and the peak resident memory of one command."""

    seconds: float
    gigabytes: float


def measure_command(*argv: object, environment: dict[str, str] | None = None) -> ResourceUsage:
    """Runs `sgf` with the arguments `argv` and the extra variables in `environment`, and returns its resource usage."""
    command = [sys.executable, "-c", _MEASUREMENT_SCRIPT, sys.executable, "-m", "sgf_jax", *map(str, argv)]
    inherited_environment = dict(os.environ)
    inherited_environment.pop("GLIBC_TUNABLES", None)  # each command chooses its own allocator settings
    process = subprocess.run(command, capture_output=True, text=True, env=inherited_environment | (environment or {}))
    if process.returncode != 0:
        raise RuntimeError(process.stderr)
    seconds, gigabytes = process.stdout.split()
    return ResourceUsage(seconds=float(seconds), gigabytes=float(gigabytes))


def time_commands(data: str, config_name: str, step_count: int, output_root: Path) -> dict[str, list[ResourceUsage]]:
    """Prints and returns each command's resource usage with cold caches, and then with warm ones.

    The caches are those of compiled programs and prepared records. Each command writes into `output_root/NAME-cold`
    and `output_root/NAME-warm`. The training throughput is printed too.
    """
    first_val_record = Dataset(data).read_annotations("val")[0]
    image_directory = Path(str(first_val_record.images["rgb"])).parent
    train_flags = [
        f"--config={config_name}",
        f"--data={data}",
        f"--config.train.steps={step_count}",
        "--config.train.log_every=5",
    ]
    run_directory = output_root / "train-cold"
    argument_builders: dict[str, Callable[[Path], Sequence[object]]] = {
        "prepare": lambda output_path: [data, f"--out={output_path}"],
        "train": lambda output_path: [*train_flags, f"--workdir={output_path}"],
        "eval": lambda _: [run_directory, f"--data={data}"],
        "predict": lambda output_path: [run_directory, image_directory, f"--out={output_path}", "--threshold=0"],
        "score": lambda _: [output_root / "predict-cold", f"--data={data}"],
    }
    usages_by_command: dict[str, list[ResourceUsage]] = {}
    for name, build_arguments in argument_builders.items():
        cache_variables = {
            "SGF_CACHE": str(output_root / f"{name}-cache"),
            "JAX_COMPILATION_CACHE_DIR": str(output_root / f"{name}-compiled"),
        }
        usages_by_command[name] = []
        cells = []
        for cache_state in ("cold", "warm"):
            arguments = build_arguments(output_root / f"{name}-{cache_state}")
            usage = measure_command(name, *arguments, environment=cache_variables)
            usages_by_command[name].append(usage)
            cells.append(f"{cache_state} {usage.seconds:6.1f} s {usage.gigabytes:4.1f} GB")
        print(f"  {name:9}", *cells, sep="   ", flush=True)
    _print_training_throughput(output_root / "train-warm/metrics.jsonl")
    return usages_by_command


def _print_training_throughput(log_path: Path) -> None:
    # The first logging interval includes the start-up.
    log_entries = [json.loads(line) for line in log_path.read_text().splitlines()[1:]]
    images_per_second = statistics.median(entry["images_per_second"] for entry in log_entries)
    data_wait_fraction = statistics.median(entry["data_wait_share"] for entry in log_entries)
    print(
        f"  training runs at {images_per_second:.2f} images/s, and waits for data {data_wait_fraction:.1%} of the time"
    )
