"""Times a network against its peers, and against the lower bound that the matrix multiplication throughput sets.

Each workload runs in its own process. JAX and PyTorch are imported inside the functions, so that a process loads only
the library that it times.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

from benchmarks.interleaving import Workload, WorkloadBuilder, time_interleaved
from sgf_jax.cli.process import run_steps_on_main_thread
from sgf_jax.schema.loading import load_config
from sgf_jax.structures import ImageSize

if TYPE_CHECKING:
    from sgf_jax.benchmark import Mode

# The same network in eager PyTorch, under `torch.compile` and in ONNX Runtime, and two networks of Ultralytics.
PEERS = ("eager", "compiled", "onnx", "yolov10", "yolo26")

_MATRIX_SIZE = 2048


class NetworkCase(NamedTuple):
    """A network and the shape of its input."""

    config_name: str
    mode: "Mode"
    batch_size: int
    image_size: int
    object_count: int = 100  # per image, in training

    @classmethod
    def parse(cls, text: str) -> Self:
        """Returns the case that `CONFIG/MODE/BATCH/SIZE[/OBJECTS]` describes, such as `sffnet:n/infer/1/640`."""
        config_name, mode, *integer_fields = text.split("/")
        return cls(config_name, cast("Mode", mode), *map(int, integer_fields))

    def __str__(self) -> str:
        return "/".join(map(str, self))


def measure_matmul_gflops() -> float:
    """Returns the GFLOP/s of a large matrix multiplication in the compute type, in the faster of JAX and PyTorch."""
    timings = time_interleaved({"jax": _build_jax_matmul, "torch": _build_torch_matmul}, round_count=3)
    min_milliseconds = min(min(timing.milliseconds) for timing in timings.values())
    flop_count = 2 * _MATRIX_SIZE**3
    return flop_count / 1e6 / min_milliseconds


def compare_networks(
    case: NetworkCase, peer_names: Sequence[str], matmul_gflops: float, round_count: int
) -> dict[str, Any]:
    """Prints the timings of sgf-jax and of the peers that support `case`, and returns them for the JSON report."""
    floor_milliseconds = _count_flops(case) / 1e6 / matmul_gflops
    builders: dict[str, WorkloadBuilder] = {"ours": functools.partial(_build_sgf_workload, case)}
    if case.mode == "train":
        builders["its loss"] = functools.partial(_build_loss_workload, case)
    for peer_name in peer_names:
        if _supports_case(peer_name, case):
            builders[peer_name] = functools.partial(_build_peer_workload, peer_name, case)
    timings = time_interleaved(builders, round_count)

    sgf_milliseconds = timings["ours"].median_milliseconds
    print(f"{case}   floor {floor_milliseconds:.0f} ms, {floor_milliseconds / sgf_milliseconds:.0%} of ours")
    for name, timing in timings.items():
        line = f"  {name:9}{timing}"
        if name != "ours":
            line += f"   {timing.median_milliseconds / sgf_milliseconds:.2f} x ours"
        print(line, flush=True)
    return {"floor_milliseconds": floor_milliseconds} | {name: timing._asdict() for name, timing in timings.items()}


def _count_flops(case: NetworkCase) -> int:
    """Returns the floating-point operations of one batch. SFFNet's second head is not counted."""
    from sgf_jax.benchmark import NUM_CLASSES
    from sgf_jax.models.build import build_model
    from sgf_jax.models.counting import count_modules

    model = build_model(load_config(case.config_name), NUM_CLASSES)
    flops_per_image = sum(cost.flops for cost in count_modules(model, size=case.image_size, depth=1).values())
    # For each matrix multiplication of the forward pass, the backward pass has two.
    cost_factor = 3 if case.mode == "train" else 1
    return flops_per_image * case.batch_size * cost_factor


def _supports_case(peer_name: str, case: NetworkCase) -> bool:
    if peer_name == "onnx":
        return case.mode == "infer" and case.batch_size == 1
    if peer_name.startswith("yolo"):
        return case.config_name.startswith("sffnet")
    return True


def _build_sgf_workload(case: NetworkCase) -> Workload:
    import jax

    from sgf_jax.allocator import trim_heap
    from sgf_jax.benchmark import compile_program
    from sgf_jax.distributed.mesh import create_mesh

    run_steps_on_main_thread()
    program = compile_program(
        load_config(case.config_name),
        case.mode,
        mesh=create_mesh(jax.local_devices()[:1]),
        batch_size=case.batch_size,
        size=case.image_size,
        object_count=case.object_count,
    )
    trim_heap()
    return lambda: jax.block_until_ready(program.run())


def _build_loss_workload(case: NetworkCase) -> Workload:
    """Returns a workload that computes only the loss and its gradient, on random network outputs."""
    import jax
    import numpy as np

    from sgf_jax.benchmark import NUM_CLASSES, create_random_batch
    from sgf_jax.models.build import build_model
    from sgf_jax.models.detection_model import get_abstract_variables
    from sgf_jax.ops.backend import get_compiler_options

    model = build_model(load_config(case.config_name), NUM_CLASSES)
    batch = create_random_batch(model, case.batch_size, case.image_size, case.object_count)
    apply_model = functools.partial(model.module.apply, train=True, mutable="batch_stats")
    abstract_outputs, _ = jax.eval_shape(apply_model, get_abstract_variables(model), batch.images)
    rng = np.random.default_rng(0)
    random_outputs = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), abstract_outputs)
    outputs, targets = jax.device_put((random_outputs, batch.targets))
    image_size = ImageSize(width=case.image_size, height=case.image_size)
    compute_loss = functools.partial(model.compute_loss, size=image_size)
    compute_gradient = jax.jit(jax.grad(compute_loss, has_aux=True), compiler_options=get_compiler_options())
    return lambda: jax.block_until_ready(compute_gradient(outputs, targets))


def _build_peer_workload(peer_name: str, case: NetworkCase) -> Workload:
    if peer_name.startswith("yolo"):
        from benchmarks.yolo import build_yolo_workload

        return build_yolo_workload(
            _get_yolo_model_name(peer_name, case.config_name),
            case.mode,
            batch_size=case.batch_size,
            image_size=case.image_size,
            object_count=case.object_count,
        )
    from benchmarks.eager import create_onnx_program, create_pytorch_program

    config = load_config(case.config_name)
    if peer_name == "onnx":
        return create_onnx_program(config, case.image_size)
    return create_pytorch_program(config, case.mode, case.batch_size, case.image_size, compiled=peer_name == "compiled")


def _get_yolo_model_name(peer_name: str, config_name: str) -> str:
    """Returns the peer's model at the config's scale, such as `yolov10s` for `sffnet:s`."""
    _, _, scale_and_variants = config_name.partition(":")
    scale = scale_and_variants[:1] or "n"
    if peer_name == "yolo26" and scale == "b":
        scale = "l"  # YOLO26 has no scale b
    return peer_name + scale


def _build_jax_matmul() -> Workload:
    import jax.numpy as jnp

    from sgf_jax.ops.backend import get_compute_dtype

    matrix = jnp.ones((_MATRIX_SIZE, _MATRIX_SIZE), get_compute_dtype("auto"))
    return lambda: (matrix @ matrix)[0, 0].item()  # `item` waits for the device


def _build_torch_matmul() -> Workload:
    import torch

    from benchmarks.eager import DEVICE

    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    matrix = torch.ones(_MATRIX_SIZE, _MATRIX_SIZE, device=DEVICE, dtype=dtype)
    return lambda: (matrix @ matrix)[0, 0].item()  # `item` waits for the device
