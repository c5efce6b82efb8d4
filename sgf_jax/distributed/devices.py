"""Checks that a job got the GPUs that it requested, and translates out-of-memory errors."""

import contextlib
import os
from collections.abc import Iterator

import jax

from sgf_jax.errors import UserError

_SLURM_GPU_VARIABLES = ("SLURM_GPUS_PER_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_MAX_CAUSE_LENGTH = 150  # characters of XLA's message


def check_requested_gpus(*, has_local_devices: bool, is_cluster_job: bool) -> None:
    """Raises a `UserError` if a flag or an environment variable requests GPUs, but JAX runs on the CPU.

    JAX falls back to the CPU if no GPU works, which would spend a GPU allocation on a run that takes weeks.

    Args:
        has_local_devices: Whether `--local-devices` was passed.
        is_cluster_job: Whether `--detect-cluster` was passed. If not, JAX_PLATFORMS=cpu overrides Slurm's variables.
    """
    if jax.default_backend() != "cpu":
        return
    is_cpu_selected = os.environ.get("JAX_PLATFORMS") == "cpu"
    gpu_requests = []
    if has_local_devices:
        gpu_requests.append("--local-devices")
    if is_cluster_job or not is_cpu_selected:
        gpu_requests += [name for name in _SLURM_GPU_VARIABLES if os.environ.get(name)]
    if not is_cpu_selected and os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"):
        gpu_requests.append("CUDA_VISIBLE_DEVICES")
    if gpu_requests:
        raise UserError(
            f"{gpu_requests[0]} asks for GPUs, but JAX found none. Check `nvidia-smi` and JAX_PLATFORMS, and install "
            f"'sgf-jax[cuda]'. To run on the CPU, remove {gpu_requests[0]}."
        )


@contextlib.contextmanager
def translate_oom_errors(remedy: str) -> Iterator[None]:
    """Converts an out-of-memory error of the host or a device into a `UserError` that ends with `remedy`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        message = str(error)
        is_out_of_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in message
        if not is_out_of_memory:
            raise
        cause = message.splitlines()[0][:_MAX_CAUSE_LENGTH] if message else "on the host"
        raise UserError(f"Out of memory ({cause}). {remedy}") from error
