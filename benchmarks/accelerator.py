"""Benchmarks a GPU or TPU. It needs no network access and no data set.

    python -m benchmarks.accelerator [--out accelerator.json] [--miniature]

On a GPU, all cases compile in parallel processes and are then timed one at a time. Only one process can use a TPU, so
there, and on a CPU, the cases run in sequence. No case starts after `--minutes`. A second run reaches the skipped
cases, because compiled programs are cached. `--miniature` runs the same cases at tiny sizes.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from sgf_jax.cli.process import configure_process

# These settings must precede the import of JAX.
if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several processes share the GPU
    configure_process()

import jax
import numpy as np

from benchmarks.operators import list_operator_cases, prepare_operator_comparison
from sgf_jax.benchmark import NUM_CLASSES, Mode, compile_program, create_random_batch, measure_median_milliseconds
from sgf_jax.demo import run_demo
from sgf_jax.distributed.mesh import create_mesh, describe_mesh
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import initialize_variables
from sgf_jax.ops.backend import Implementation, get_compute_dtype, use_implementation
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.schema.loading import load_config

ReportRows = dict[str, dict[str, Any]]  # metrics by row name, and then by metric name
MeasureFunction = Callable[[], ReportRows]
# A case compiles in one phase and measures in another, so that no compilation overlaps a measurement.
PrepareFunction = Callable[[], MeasureFunction]

_CONFIG_NAMES = ("sffnet:n", "sgfnet:n")
_MODES: tuple[Mode, ...] = ("train", "infer")

_prepared_measurements: list[MeasureFunction] = []  # in a worker process, its case between the two phases


def prepare_precision_comparison(row_name: str, config_name: str, image_size: int) -> MeasureFunction:
    """Returns a function that reports the difference between the raw outputs in bfloat16 and in float32.

    BatchNorm uses batch statistics, which keeps the activations of the untrained model at a realistic scale.
    """
    float32_model = build_model(load_config(config_name, {"precision": "float32"}), NUM_CLASSES)
    bfloat16_model = build_model(load_config(config_name, {"precision": "bfloat16"}), NUM_CLASSES)
    variables = initialize_variables(float32_model, seed=0)
    images = create_random_batch(float32_model, batch_size=2, size=image_size).images

    def compute_flat_outputs(module: Any) -> np.ndarray:
        outputs, _ = jax.jit(functools.partial(module.apply, train=True, mutable="batch_stats"))(variables, images)
        return np.concatenate(jax.tree.leaves(outputs), axis=None)

    with jax.default_matmul_precision("float32"):
        differences = np.abs(compute_flat_outputs(float32_model.module) - compute_flat_outputs(bfloat16_model.module))
    metrics = {"mean_gap": float(differences.mean()), "largest_gap": float(differences.max())}
    return lambda: {row_name: metrics}


def prepare_throughput(
    row_name: str,
    config_name: str,
    mode: Mode,
    *,
    batch_per_device: int,
    image_size: int,
    min_seconds: float,
    implementation: Implementation | None = None,
) -> MeasureFunction:
    """Returns a function that times training or inference on all local devices, for at least `min_seconds`.

    `implementation` overrides the backend's choice between the plain and the tuned operators.
    """
    mesh = create_mesh()
    batch_size = batch_per_device * mesh.size
    with use_implementation(implementation):
        program = compile_program(load_config(config_name), mode, mesh, batch_size=batch_size, size=image_size)

    def measure_throughput() -> ReportRows:
        (milliseconds,) = measure_median_milliseconds(program.run, seconds=min_seconds)
        metrics = {
            "images_per_second": 1000 * batch_size / milliseconds,
            "compile_seconds": program.compile_seconds,
            "scratch_gigabytes": program.scratch_bytes / 1e9,
        }
        return {row_name: metrics}

    return measure_throughput


def prepare_pytorch_throughput(
    row_name: str, config_name: str, mode: Mode, *, batch_per_device: int, image_size: int, min_seconds: float
) -> MeasureFunction:
    """Returns a function that times the same network in eager PyTorch, on one device."""
    from benchmarks.eager import DEVICE, create_pytorch_program

    run = create_pytorch_program(load_config(config_name), mode, batch_per_device, image_size)
    run()  # cuDNN selects its algorithms in the first call

    def measure_throughput() -> ReportRows:
        (milliseconds,) = measure_median_milliseconds(run, seconds=min_seconds)
        return {row_name: {f"images_per_second_on_{DEVICE}": 1000 * batch_per_device / milliseconds}}

    return measure_throughput


def prepare_short_training(row_name: str, config_name: str, overrides: Mapping[str, Any]) -> MeasureFunction:
    """Returns a function that runs the demo, and reports its AP50 and its end-to-end training throughput."""

    def train_demo(extra_overrides: Mapping[str, Any]) -> ReportRows:
        config = load_config(f"{config_name},demo", {**overrides, **extra_overrides})
        with tempfile.TemporaryDirectory() as workdir:
            scores = run_demo(config, Path(workdir))
            training_log: list[dict[str, Any]] = RunDirectory(workdir).read_metrics()
        metrics = {"AP50": scores.overall["AP50"], "skipped_steps": training_log[-1]["skipped_steps"]}
        for metric_name in ("images_per_second", "data_wait_share"):
            metrics[metric_name] = float(np.median([entry[metric_name] for entry in training_log]))
        return {row_name: metrics}

    if jax.default_backend() == "gpu":
        train_demo({"train.steps": 2})  # fills the compilation cache
    return functools.partial(train_demo, extra_overrides={})


def prepare_operators(batch_size: int, side_length: int, min_seconds: float) -> MeasureFunction:
    """Returns a function that times the plain and the tuned implementation of each operator, with its gradients."""
    comparisons = {}
    for operator_name, operator_case in list_operator_cases(batch_size, side_length).items():
        comparisons[f"operator {operator_name}"] = prepare_operator_comparison(operator_case)
    return lambda: {row_name: compare(min_seconds) for row_name, compare in comparisons.items()}


def list_cases(*, miniature: bool) -> dict[str, PrepareFunction]:
    """Returns the cases by name. The most important ones come first, because the deadline may skip the last ones."""
    image_size = 64 if miniature else 640
    batch_per_device = 1 if miniature else 16
    min_seconds = 0.0 if miniature else 1.0
    workload = {"batch_per_device": batch_per_device, "image_size": image_size, "min_seconds": min_seconds}
    demo_overrides = {"train.batch_size": 8 * jax.local_device_count()}
    if miniature:
        demo_overrides["train.steps"] = 2
    all_cases: dict[str, PrepareFunction] = {}

    def add_case(name: str, prepare: Callable[..., MeasureFunction], *args: Any, **kwargs: Any) -> None:
        all_cases[name] = functools.partial(prepare, name, *args, **kwargs)

    for config_name in _CONFIG_NAMES:
        add_case(f"{config_name} short training", prepare_short_training, config_name, demo_overrides)
        for mode in _MODES:
            add_case(f"{config_name} {mode}", prepare_throughput, config_name, mode, **workload)
            if importlib.util.find_spec("torch"):
                add_case(f"{config_name} {mode} in PyTorch", prepare_pytorch_throughput, config_name, mode, **workload)
    all_cases["operators"] = functools.partial(
        prepare_operators,
        batch_size=batch_per_device,
        side_length=image_size // 8,  # a feature map at stride 8
        min_seconds=min_seconds / 4,
    )
    add_case("sffnet:n train, tuned forms", prepare_throughput, "sffnet:n", "train", **workload, implementation="tuned")
    for config_name in _CONFIG_NAMES:
        add_case(f"{config_name} bfloat16", prepare_precision_comparison, config_name, image_size)
    return all_cases


def run_in_sequence(selected_cases: Mapping[str, PrepareFunction], deadline: float) -> Iterator[ReportRows]:
    """Yields each case's rows. Cases that would start after `deadline`, a `time.monotonic` value, are skipped."""
    for name, prepare in selected_cases.items():
        if time.monotonic() < deadline:
            measure = prepare()
            yield measure()
        else:
            yield {name: {"skipped": True}}


def run_in_processes(selected_cases: Mapping[str, PrepareFunction], deadline: float) -> Iterator[ReportRows]:
    """Prepares all cases in parallel, each in its own process, and then measures and yields them one at a time.

    Cases that are not prepared by `deadline`, a `time.monotonic` value, are skipped.
    """
    with contextlib.ExitStack() as exit_stack:
        executors = {}
        futures: dict[str, Future[Any]] = {}
        for name, prepare in selected_cases.items():
            executor = ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn"))
            executors[name] = exit_stack.enter_context(executor)
            futures[name] = executor.submit(_prepare_in_worker, prepare)
        _, timed_out_futures = wait(futures.values(), timeout=deadline - time.monotonic())
        for name, future in futures.items():
            if future in timed_out_futures:
                _terminate_workers(executors[name])
        for name, future in futures.items():
            if future in timed_out_futures:
                yield {name: {"skipped": True}}
                continue
            if not future.exception():
                future = executors[name].submit(_measure_in_worker)
            # A failure is reported and not raised, which would discard the compilations of the other cases.
            error = future.exception()
            yield {name: {"error": repr(error)}} if error else future.result()
            executors[name].shutdown()


def _prepare_in_worker(prepare: PrepareFunction) -> None:
    _prepared_measurements.append(prepare())


def _measure_in_worker() -> ReportRows:
    measure = _prepared_measurements.pop()
    return measure()


def _terminate_workers(executor: ProcessPoolExecutor) -> None:
    # `executor.terminate_workers` needs Python 3.14, and GPU images come with 3.12.
    for process in executor._processes.values():
        process.terminate()


def _format_metric(name: str, value: object) -> str:
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the selected cases, prints their metrics, and saves them as JSON."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("accelerator.json"))
    parser.add_argument("--minutes", type=float, default=6.5)
    parser.add_argument("--only", default="", help="run the cases whose names contain this text")
    parser.add_argument("--miniature", action="store_true")
    args = parser.parse_args(argv)
    deadline = time.monotonic() + 60 * args.minutes
    report: dict[str, Any] = {
        "device": describe_mesh(create_mesh()),
        "jax": jax.__version__,
        "type": str(get_compute_dtype("auto")),
    }
    print(*report.values())
    all_cases = list_cases(miniature=args.miniature)
    selected_cases = {name: prepare for name, prepare in all_cases.items() if args.only in name}
    run_cases = run_in_processes if jax.default_backend() == "gpu" else run_in_sequence
    for rows in run_cases(selected_cases, deadline):
        for row_name, metrics in rows.items():
            cells = [_format_metric(name, value) for name, value in metrics.items()]
            print(f"{row_name:28}", *cells, sep="  ", flush=True)
        report |= rows
        # The file is rewritten after each case, so that a crash loses no earlier result.
        args.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
