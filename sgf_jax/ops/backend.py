"""What depends on the platform: each operator's implementation, compiler options, the compute dtype and batching."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax

from sgf_jax.prefetch import get_thread_count
from sgf_jax.schema.experiment import Precision

# "plain" is the reference implementation on stock JAX. "tuned" computes the same values and gradients in another way.
Implementation = Literal["plain", "tuned"]

Operator = Literal[
    "pointwise_conv",
    "dense_conv",
    "strided_conv",
    "depthwise_conv",
    "large_kernel_conv",
    "batch_norm",
    "max_pool",
    "box_mean",
    "bilinear_sampling",
    "rotated_sampling",
    "spectrum_scaling",
    "softmax_moments",
    "attention",
    "fusion_barrier",
]

# An operator is listed for a platform only if benchmarks/accelerator.py measured its tuned implementation to be faster.
_TUNED_OPERATORS_BY_PLATFORM: dict[str, tuple[Operator, ...]] = {"cpu": get_args(Operator)}

_implementation_override = jax.make_user_context(default_value=None)  # part of jit's cache key


def use_implementation(implementation: Implementation | None) -> AbstractContextManager[None]:
    """Returns a context in which every operator is traced with `implementation`. None is the platform's default."""
    return _implementation_override(implementation)


def get_implementation[**Parameters, Result](
    operator: Operator, *, reference: Callable[Parameters, Result], cpu: Callable[Parameters, Result]
) -> Callable[Parameters, Result]:
    """Returns the function that computes `operator` on the default platform, or the one that is forced by the context.

    Args:
        operator: The operator's name in the table of tuned operators.
        reference: The implementation on stock JAX.
        cpu: The implementation that is tuned for XLA's CPU backend, with the same signature. It runs on any platform,
            so `use_implementation("tuned")` selects it on an accelerator too.
    """
    if _implementation_override.value is None:
        uses_cpu_implementation = operator in _TUNED_OPERATORS_BY_PLATFORM.get(jax.default_backend(), ())
    else:
        uses_cpu_implementation = _implementation_override.value == "tuned"
    return cpu if uses_cpu_implementation else reference


def insert_fusion_barrier[Tree](values: Tree) -> Tree:
    """Returns `values` unchanged. On a CPU, XLA must write them to memory, and their gradients too.

    Without the barrier, XLA would compute them inside their consumer's loop, which can be slower.
    """
    implementation = get_implementation("fusion_barrier", reference=_skip_barrier, cpu=lax.optimization_barrier)
    return implementation(values)


def _skip_barrier(values: Any, /) -> Any:
    return values


def get_compiler_options(*, runs_once: bool = False) -> dict[str, Any]:
    """Returns the XLA options for a program that runs a network.

    Args:
        runs_once: Whether compile time matters more than run time, as it does for initialization.
    """
    if not _is_cpu_platform():
        return {}
    if runs_once:
        return {"xla_backend_optimization_level": 0}
    # The pass `cse_barrier_expander` would remove the barriers that delay rematerialization and limit fusion.
    return {"xla_disable_hlo_passes": "cse_barrier_expander", "xla_cpu_prefer_vector_width": 512}


def get_compute_dtype(precision: Precision) -> jnp.dtype:
    """Returns the dtype of activations. "auto" is float32 on a CPU, and bfloat16 on an accelerator."""
    if precision == "auto":
        precision = "float32" if _is_cpu_platform() else "bfloat16"
    return jnp.dtype(precision)


def limit_work_in_flight(result: object) -> None:
    """Blocks until `result` is computed, on a CPU only.

    Asynchronous dispatch gains nothing there, and each queued program holds its own scratch memory.
    """
    if _is_cpu_platform():
        jax.block_until_ready(result)


def get_inference_batch_size(accelerator_batch_size: int = 8) -> int:
    """Returns the batch size per device. It is 1 on a CPU, which slows down once a batch exceeds its cache."""
    return 1 if _is_cpu_platform() else accelerator_batch_size


def get_max_batches_in_flight() -> int:
    """Returns how many inference batches may run concurrently.

    With two, one batch's transfers overlap the other's computation. A CPU takes up to four, because the serial parts of
    one program leave cores idle.
    """
    if _is_cpu_platform():
        return min(max(get_thread_count(), 2), 4)
    return 2


def _is_cpu_platform() -> bool:
    return jax.default_backend() == "cpu"
