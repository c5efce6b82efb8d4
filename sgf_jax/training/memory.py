"""Host memory in training: the loader's cache size, heap trimming, and the errors for a step that does not fit."""

import contextlib
import platform
import zlib
from pathlib import Path

import jax
import numpy as np
import psutil

from sgf_jax.allocator import trim_heap
from sgf_jax.distributed import hosts
from sgf_jax.distributed.devices import translate_oom_errors
from sgf_jax.errors import UserError
from sgf_jax.schema.sections import TrainConfig

_DEFAULT_CACHE_FRACTION = 0.25  # of a machine's memory
_SCRATCH_MARGIN = 1.5  # in scratch buffers: between the one additional buffer that is normal, and two
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def compute_cache_bytes(config: TrainConfig) -> float:
    """Returns the size of this process's cache of decoded images. All hosts must call it together.

    By default, the processes on one machine share a quarter of its memory.
    """
    machine_id = zlib.crc32(platform.node().encode()) >> 1  # the shift makes it fit in an int32
    machine_ids = hosts.all_gather(np.array([machine_id], np.int32))
    if config.cache_gigabytes >= 0:
        return config.cache_gigabytes * 1e9
    local_process_count = np.count_nonzero(machine_ids == machine_id)
    return _DEFAULT_CACHE_FRACTION * _read_memory_limit() / local_process_count


def check_step_fits(executable: jax.stages.Compiled, config: TrainConfig) -> None:
    """Raises a `UserError` if a step on the CPU needs more memory than this process may use.

    An accelerator raises its own error. On a CPU, the operating system would kill the process with no message.
    """
    analysis = executable.memory_analysis() if jax.default_backend() == "cpu" else None
    if not analysis:
        return
    bytes_per_device = analysis.temp_size_in_bytes + analysis.argument_size_in_bytes + analysis.output_size_in_bytes
    required_bytes = jax.local_device_count() * bytes_per_device
    limit_bytes = _read_memory_limit()
    if required_bytes > limit_bytes:
        raise UserError(
            f"A step needs {required_bytes / 1e9:.1f} GB of memory, but this machine has {limit_bytes / 1e9:.1f} GB. "
            f"{_describe_remedy(config)}"
        )


class HeapTrimmer:
    """Returns freed memory to the operating system when fragmentation makes a CPU run's heap grow.

    malloc retains a step's scratch buffer for reuse. A small allocation inside it makes it unusable, and the next step
    then allocates another. Steps that alternate between two buffers are stable, but a third buffer is waste.
    """

    def __init__(self, executable: jax.stages.Compiled) -> None:
        analysis = executable.memory_analysis() if jax.default_backend() == "cpu" else None
        self._scratch_bytes = analysis.temp_size_in_bytes if analysis else 0
        self._limit_bytes = _read_memory_limit()
        self._baseline_resident_bytes: int | None = None  # measured after the first step since a trim

    def trim_if_needed(self) -> None:
        """Trims the heap if it holds a third scratch buffer, or if there is no memory left for another."""
        if not self._scratch_bytes:
            return
        resident_bytes = psutil.Process().memory_info().rss
        if self._baseline_resident_bytes is None:
            self._baseline_resident_bytes = resident_bytes
        available_bytes = min(psutil.virtual_memory().available, self._limit_bytes - resident_bytes)
        margin_bytes = _SCRATCH_MARGIN * self._scratch_bytes
        if resident_bytes > self._baseline_resident_bytes + margin_bytes or available_bytes < margin_bytes:
            trim_heap()
            self._baseline_resident_bytes = None


def translate_training_oom_errors(config: TrainConfig) -> contextlib.AbstractContextManager[None]:
    """Returns a context that converts an out-of-memory error to a `UserError` with the remedies for training."""
    return translate_oom_errors(_describe_remedy(config))


def _read_memory_limit() -> int:
    """Returns the machine's memory in bytes, or the cgroup limit of a container or a Slurm job if that is lower."""
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, cgroup_name = line.split(":", maxsplit=2)
            file_name = "memory.limit_in_bytes" if controller else "memory.max"  # cgroup v1 or v2
            cgroup = Path(cgroup_name.lstrip("/"))
            for ancestor in (cgroup, *cgroup.parents):
                with contextlib.suppress(OSError, ValueError):  # there is no such file, or it contains "max"
                    limits.append(int((_CGROUP_ROOT / controller / ancestor / file_name).read_text()))
    return min(limits)


def _describe_remedy(config: TrainConfig) -> str:
    remedy = "Use more devices" if config.remat else "Set --config.train.remat=true, or use more devices"
    return f"{remedy}. A new run can lower --config.train.batch_size, which gradient accumulation compensates for."
