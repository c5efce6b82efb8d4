"""Tunes glibc's allocator for XLA's CPU backend, which requests its scratch memory anew at every call.

Faulting in fresh pages can cost more than the computation, so malloc is told to use huge pages and to keep freed
blocks. On an accelerator, none of this applies.
"""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import sys

_CORE_COUNT = os.cpu_count() or 1
_COMMON_TUNABLES = {"hugetlb": 1, "mmap_threshold": 32 << 20, "trim_threshold": 256 << 20, "top_pad": 64 << 20}
# Each arena keeps its own freed blocks, and by default there are eight per core.
_INFERENCE_TUNABLES = _COMMON_TUNABLES | {"arena_max": _CORE_COUNT}
# A training step needs gigabytes, which are kept too. The trainer trims the heap if that begins to waste memory.
_TRAINING_TUNABLES = _COMMON_TUNABLES | {"mmap_max": 0, "trim_threshold": 1 << 40, "arena_max": 2 * _CORE_COUNT}


def restart_with_tuned_allocator(*, is_training: bool) -> None:
    """Replaces this process by itself with tuned malloc settings, because glibc reads them only at startup.

    It returns at once if JAX may use an accelerator, without glibc, or if the environment has malloc settings.
    """
    existing_tunables = os.environ.get("GLIBC_TUNABLES", "")
    if not _has_glibc() or "glibc.malloc." in existing_tunables or _may_use_accelerator():
        return
    settings = _TRAINING_TUNABLES if is_training else _INFERENCE_TUNABLES
    tunables = [existing_tunables, *(f"glibc.malloc.{name}={value}" for name, value in settings.items())]
    os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": ":".join(filter(None, tunables))})


def trim_heap() -> None:
    """Returns freed memory to the system. Compiling and saving free much, which glibc would keep."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _may_use_accelerator() -> bool:
    """Returns whether JAX has a GPU or TPU plugin that it may use, without importing JAX."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms != "cpu"
    return bool(importlib.metadata.entry_points(group="jax_plugins") or importlib.util.find_spec("libtpu"))
