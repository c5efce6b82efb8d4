"""Times the compiled programs of `sgf train` and `sgf predict`, on random inputs that are already on the devices."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.distributed.mesh import get_replicated_sharding, shard_batch
from sgf_jax.inference.detector import build_detection_program
from sgf_jax.input_pipeline.augment import Example
from sgf_jax.input_pipeline.loader import Batch
from sgf_jax.input_pipeline.targets import create_padded_targets
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import DetectionModel, Variables, initialize_variables
from sgf_jax.ops.backend import get_inference_batch_size, get_max_batches_in_flight
from sgf_jax.prefetch import prefetch_map
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.training.schedule import StepHyperparams
from sgf_jax.training.step import TrainStep

Mode = Literal["infer", "train"]

NUM_CLASSES = 10  # as in VisDrone
_OBJECTS_PER_IMAGE = 100  # as in a typical mosaic of VisDrone images
_MIN_ROUNDS = 3

_CompiledAndRunner = tuple[jax.stages.Compiled, Callable[[], Any]]


class Program(NamedTuple):
    """A compiled training step or inference pass, bound to its inputs."""

    run: Callable[[], Any]  # processes one batch, and may return before the devices have finished
    compile_seconds: float
    scratch_bytes: int  # XLA's temporary memory, per device


def compile_program(
    config: ExperimentConfig,
    mode: Mode,
    mesh: Mesh,
    batch_size: int,
    size: int,
    object_count: int = _OBJECTS_PER_IMAGE,
) -> Program:
    """Returns the program of a newly initialized model, on one random batch.

    Args:
        config: The config of the model and its optimizer.
        mode: `train` is a full step with the optimizer update. `infer` includes box decoding, but not NMS.
        mesh: The devices over which the batch is sharded.
        batch_size: The number of images over all devices.
        size: The side length of the square images, in pixels.
        object_count: The number of ground-truth boxes per image.
    """
    model = build_model(config, NUM_CLASSES)
    variables = initialize_variables(model, config.seed)
    batch = create_random_batch(model, batch_size, size, object_count)
    start_time = time.perf_counter()
    compile_for_mode = _compile_inference if mode == "infer" else _compile_train_step
    compiled, run = compile_for_mode(config, model, variables, batch, mesh)
    compile_seconds = time.perf_counter() - start_time
    memory_analysis = compiled.memory_analysis()
    scratch_bytes = memory_analysis.temp_size_in_bytes if memory_analysis else 0
    return Program(run=run, compile_seconds=compile_seconds, scratch_bytes=scratch_bytes)


def create_random_batch(
    model: DetectionModel,
    batch_size: int,
    size: int,
    object_count: int = _OBJECTS_PER_IMAGE,
    num_classes: int = NUM_CLASSES,
) -> Batch:
    """Returns a reproducible batch of `size` x `size` noise images, each with `object_count` random boxes."""
    rng = np.random.default_rng(0)
    samples = []
    for _ in range(batch_size):
        centers = rng.uniform(0, size, (object_count, 2))
        # The median side length is exp(2.4) = 11 pixels. Any distribution serves for the angle.
        sizes_and_angles = rng.lognormal(mean=2.4, sigma=0.6, size=(object_count, 3))
        pixels = rng.integers(0, 256, (size, size, model.input_channels), np.uint8)
        example = Example(
            pixels=pixels,
            corners=boxes_to_corners(np.column_stack([centers, sizes_and_angles])),
            class_ids=rng.integers(num_classes, size=object_count),
            region_corners=np.zeros((0, 4, 2)),
        )
        # As in training, the targets are padded for a mosaic of four images.
        targets = create_padded_targets(example, object_slots=4 * object_count, region_slots=1, rotated=model.rotated)
        samples.append(Batch(images=pixels, targets=targets))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *samples)


def measure_median_milliseconds(*runs: Callable[[], Any], seconds: float = 3.0) -> list[float]:
    """Returns the median duration of each function in `runs`, after one warm-up call.

    The calls are interleaved, so that a change in the machine's load affects all functions equally. They are repeated
    for at least three rounds, and until their total duration reaches `seconds`.
    """
    for run in runs:
        jax.block_until_ready(run())
    durations_by_round: list[list[float]] = []
    total_seconds = 0.0
    while len(durations_by_round) < _MIN_ROUNDS or total_seconds < seconds:
        round_durations = [_measure_seconds(run) for run in runs]
        durations_by_round.append(round_durations)
        total_seconds += sum(round_durations)
    durations_by_run = zip(*durations_by_round, strict=True)
    return [1000 * statistics.median(durations) for durations in durations_by_run]


def _compile_inference(
    config: ExperimentConfig, model: DetectionModel, variables: Variables, batch: Batch, mesh: Mesh
) -> _CompiledAndRunner:
    """Compiles inference at the batch size that prediction uses, which on a CPU is one image per device."""
    variables = jax.device_put(variables, get_replicated_sharding(mesh))
    images_per_device = len(batch.images) // mesh.size
    microbatch_count = images_per_device // get_inference_batch_size(images_per_device)
    microbatches = [shard_batch(images, mesh) for images in np.split(np.asarray(batch.images), microbatch_count)]
    program = build_detection_program(model, mesh, config.eval.max_detections)
    compiled = program.lower(variables, microbatches[0]).compile()
    return compiled, functools.partial(_run_microbatches, compiled, variables, microbatches)


def _run_microbatches(compiled: jax.stages.Compiled, variables: Variables, microbatches: Sequence[Any]) -> list[Any]:
    """Returns the output for each microbatch. As in prediction, several of them are in flight at once."""

    def run_microbatch(images: jax.Array) -> Any:
        return jax.block_until_ready(compiled(variables, images))

    if len(microbatches) == 1:
        return [run_microbatch(microbatches[0])]
    return list(prefetch_map(run_microbatch, microbatches, thread_count=get_max_batches_in_flight()))


def _compile_train_step(
    config: ExperimentConfig, model: DetectionModel, variables: Variables, batch: Batch, mesh: Mesh
) -> _CompiledAndRunner:
    train_step = TrainStep.from_config(model, mesh, config)
    hyperparams = StepHyperparams(
        learning_rate=config.optimizer.learning_rate,
        bias_learning_rate=config.optimizer.learning_rate,
        momentum=config.optimizer.momentum,
        weight_decay=config.optimizer.weight_decay,
        accumulation=1,
        second_stage=True,
    )
    state = jax.device_put(train_step.create_initial_state(variables, hyperparams), get_replicated_sharding(mesh))
    sharded_batch = shard_batch(batch, mesh)
    compiled = train_step.compile(state, sharded_batch, hyperparams)
    return compiled, functools.partial(compiled, state, sharded_batch, hyperparams)


def _measure_seconds(run: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start_time
