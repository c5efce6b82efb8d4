"""Compares the training data loader with Ultralytics', on mosaics of 640 x 640 pixels and on one CPU core.

Each loader is timed with all decoded images cached in memory, and with decoding from files. Libraries are imported in
the worker processes, so that each loads only its own.
"""

import functools
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.interleaving import Workload, WorkloadBuilder, time_interleaved
from benchmarks.yolo_data import write_yolo_split
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.schema.loading import load_config

_FULL_CACHE_BYTES = 1e10
_SMALL_CACHE_BYTES = 2e8  # holds only the most recent images, which Ultralytics' loader keeps too
_BATCH_SIZE = 8
_BATCHES_PER_CALL = 24  # enough that batches prefetched between two rounds have little effect
_UNREACHED_STEP = 1 << 30
# The workload of Ultralytics' loader: mosaics of whole images, without rotation.
_LOADER_OVERRIDES = {
    "train.batch_size": _BATCH_SIZE,
    "train.loader_threads": 1,
    "train.image_size": 640,
    "train.source_size": 0,
    "augment.mosaic": 1,
    "augment.any_heading": 0,
}


def compare_loaders(data: str, config_name: str, round_count: int, *, with_peer: bool) -> dict[str, Any]:
    """Prints each loader's throughput on the train split of `data`, and returns its timing for the JSON report."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        loader_builders = {"ours": functools.partial(_build_sgf_workload, data, config_name)}
        if with_peer:
            loader_builders["Ultralytics"] = functools.partial(_build_peer_workload, data, Path(temporary_directory))
        builders: dict[str, WorkloadBuilder] = {}
        for loader_name, build_workload in loader_builders.items():
            builders[f"{loader_name}, cached"] = functools.partial(build_workload, is_cached=True)
            builders[f"{loader_name}, decoding"] = functools.partial(build_workload, is_cached=False)
        timings = time_interleaved(builders, round_count)
    for name, timing in timings.items():
        images_per_second = 1000 * _BATCH_SIZE * _BATCHES_PER_CALL / timing.median_milliseconds
        print(f"  {name:22}{images_per_second:6.0f} images/s {timing}", flush=True)
    return {name: timing._asdict() for name, timing in timings.items()}


def _pin_to_one_core() -> None:
    import cv2

    last_core = max(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {last_core})
    cv2.setNumThreads(1)


def _build_sgf_workload(data: str, config_name: str, *, is_cached: bool) -> Workload:
    _pin_to_one_core()
    from sgf_jax.input_pipeline.loader import TrainLoader
    from sgf_jax.models.build import build_model

    config = load_config(config_name, _LOADER_OVERRIDES)
    split = Dataset(data).open_split("train")
    model = build_model(config, num_classes=len(split.class_names))
    loader = TrainLoader(split, config, model, cache_bytes=_FULL_CACHE_BYTES if is_cached else _SMALL_CACHE_BYTES)
    start_steps = itertools.count(step=_BATCHES_PER_CALL)

    def load_batches(batch_count: int = _BATCHES_PER_CALL) -> None:
        start_step = next(start_steps)
        for _ in loader.iterate_batches(start_step, start_step + batch_count, mosaic_until=_UNREACHED_STEP):
            pass

    steps_per_epoch = len(split) // _BATCH_SIZE
    load_batches(steps_per_epoch if is_cached else 1)  # one epoch fills the cache
    return load_batches


def _build_peer_workload(data: str, temporary_directory: Path, *, is_cached: bool) -> Workload:
    _pin_to_one_core()
    from benchmarks.yolo import build_yolo_loader

    split = Dataset(data).read_annotations("train")
    image_directory = write_yolo_split(split, temporary_directory / ("cached" if is_cached else "decoding"))
    load_batch = build_yolo_loader(
        image_directory, num_classes=len(split.class_names), batch_size=_BATCH_SIZE, is_cached=is_cached
    )

    def load_batches() -> None:
        for _ in range(_BATCHES_PER_CALL):
            load_batch()

    return load_batches
