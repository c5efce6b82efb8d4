"""Builds the `gcloud` command that runs `sgf` on every worker of a Cloud TPU slice."""

import re
import shlex
import subprocess
import uuid
from collections.abc import Sequence

from sgf_jax.launch.commands import Command

_GCLOUD_COMMAND = ["gcloud", "compute", "tpus", "tpu-vm"]
# The size in an accelerator type, such as the 32 of `v4-32`, counts TensorCores or chips. In v4 and v5p, two
# TensorCores form one JAX device.
_SIZE_PER_DEVICE = {"v2": 1, "v3": 1, "v4": 2, "v5p": 2, "v5litepod": 1, "v6e": 1}


def build_tpu_command(
    argv: Sequence[str], *, slice_name: str, zone: str, project: str | None, python: str, gcloud_options: Sequence[str]
) -> Command:
    """Returns the command that runs `sgf` with the arguments `argv` on all workers, through `sgf_jax.launch.worker`.

    `python` is the workers' interpreter. A leading `~/` in it is expanded to the home directory on the workers.
    """
    launch_id = uuid.uuid4().hex[:12]
    python_arguments = ["-m", "sgf_jax.launch.worker", launch_id, "--", *argv, "--detect-cluster"]
    return [
        *_GCLOUD_COMMAND,
        "ssh",
        slice_name,
        *_list_location_flags(zone, project),
        "--worker=all",
        *gcloud_options,
        f"--command={_quote_remote_path(python)} {shlex.join(python_arguments)}",
    ]


def query_device_count(slice_name: str, zone: str, project: str | None) -> int | None:
    """Returns the slice's number of JAX devices, or None if gcloud does not report a known accelerator type."""
    location_flags = _list_location_flags(zone, project)
    command = [*_GCLOUD_COMMAND, "describe", slice_name, *location_flags, "--format=value(acceleratorType)"]
    accelerator_type = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.strip()
    match = re.fullmatch(r"(?P<generation>\w+)-(?P<size>\d+)", accelerator_type)
    if match is None or match["generation"] not in _SIZE_PER_DEVICE:
        return None
    return int(match["size"]) // _SIZE_PER_DEVICE[match["generation"]]


def _list_location_flags(zone: str, project: str | None) -> list[str]:
    flags = [f"--zone={zone}"]
    if project:
        flags.append(f"--project={project}")
    return flags


def _quote_remote_path(path: str) -> str:
    """Returns `path` quoted for the remote shell, except for a leading `~/`, which that shell must expand."""
    if path.startswith("~/"):
        return f"~/{shlex.quote(path.removeprefix('~/'))}"
    return shlex.quote(path)
