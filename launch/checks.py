"""Validates a `train` command before it is submitted, so that an error does not surface only after queueing."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from sgf_jax.errors import UserError
from sgf_jax.launch.train_flags import parse_train_flags
from sgf_jax.runs.directory import RunDirectory, check_shared_workdir
from sgf_jax.schema.fields import AUTO
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.resume import merge_resumed_config
from sgf_jax.storage import is_url


def check_train_command(argv: Sequence[str], count_devices: Callable[[], int | None], *, is_tpu_pod: bool) -> None:
    """Raises a `UserError` for an invalid config, a batch size that the devices do not divide, or an invalid workdir.

    Args:
        argv: The arguments of `sgf`, beginning with `train`.
        count_devices: Returns the job's number of devices, or None if that is unknown. It may query gcloud, so it is
            called only if the config sets a batch size.
        is_tpu_pod: Whether the job runs on a TPU pod, whose workdir must be a URL that all workers can access.
    """
    flags = parse_train_flags(argv)
    if not (flags.config and flags.data and flags.workdir):
        raise UserError("The train command needs --config, --data and --workdir.")
    if is_tpu_pod:
        check_shared_workdir(flags.workdir)
        config_name = flags.config.partition(":")[0]
        if config_name.endswith(".py") and not Path(config_name).expanduser().is_file():
            return  # the config file exists only on the workers
    config = load_config(flags.config, flags.overrides)
    # The submitting machine may have no credentials for a URL.
    stored_run = None if is_url(flags.workdir) else RunDirectory(flags.workdir).read_resumable()
    if stored_run:
        config = merge_resumed_config(stored_run.config, config, flags.overrides)
    if config.train.batch_size != AUTO:
        _check_batch_size(config.train.batch_size, count_devices(), is_resume=stored_run is not None)


def _check_batch_size(batch_size: int, device_count: int | None, *, is_resume: bool) -> None:
    if not device_count or batch_size % device_count == 0:
        return
    if is_resume:
        remedy = "A resumed run keeps its batch size, so use fewer devices, or start a new run with --init."
    else:
        next_multiple = math.ceil(batch_size / device_count) * device_count
        remedy = f"Use --config.train.batch_size={next_multiple}."
    raise UserError(f"train.batch_size is {batch_size}, which cannot be split over {device_count} devices. {remedy}")
