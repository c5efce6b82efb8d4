"""Process-wide settings. They belong to the command, so importing the library changes none of them."""

import atexit
import gc
import io
import os
import sys

from sgf_jax.allocator import restart_with_tuned_allocator
from sgf_jax.cache import get_cache_directory


def configure_process(*, is_training: bool = False, needs_accelerator: bool = True, runs_network: bool = True) -> None:
    """Sets up garbage collection, JAX's environment variables and the allocator. Call it before importing JAX.

    Variables that are already in the environment take precedence, except `JAX_PLATFORMS` of a CPU-only command.

    Args:
        is_training: Whether the process runs training steps, for which JAX preallocates the accelerator's memory.
        needs_accelerator: If false, JAX is restricted to the CPU.
        runs_network: If true and there is no accelerator, the process restarts itself with a tuned allocator.
    """
    # Importing and tracing create millions of long-lived objects, which each collection would visit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    sys.unraisablehook = _report_unraisable
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale's encoding lacks
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(get_cache_directory() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.5")
    if not needs_accelerator:
        os.environ["JAX_PLATFORMS"] = "cpu"  # JAX would reserve 75% of each GPU, perhaps beside a training run
    elif not is_training:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if runs_network:
        restart_with_tuned_allocator(is_training=is_training)


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Hides the errors of the reads that were pending when a corrupt checkpoint failed, which is itself reported."""
    if not (unraisable.exc_type is RuntimeError and str(unraisable.exc_value) == "Event loop is closed"):
        sys.__unraisablehook__(unraisable)


def run_steps_on_main_thread() -> None:
    """Makes XLA's CPU backend run programs on the calling thread, whose malloc arena alone keeps large blocks.

    Call it before JAX first uses a device. It changes nothing on an accelerator.
    """
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
