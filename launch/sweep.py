"""Grid search over config fields: one training run, called a trial, for each combination of their values.

A trial's directory is named after its values, such as `model.wpm_kernel=15,seed=0`. A sweep has no other state, so a
repeated command skips the finished trials and resumes the others.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from sgf_jax.console import get_logger, truncate_list
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.partition import partition_for_resume
from sgf_jax.errors import UserError
from sgf_jax.launch.commands import (
    EXIT_INTERRUPTED,
    EXIT_TERMINATED,
    EXIT_USER_ERROR,
    SGF_COMMAND,
    Command,
    run_processes,
)
from sgf_jax.launch.train_flags import TrainFlags, format_override_flags, parse_train_flags
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.hints import RENAMED_FIELDS, RENAMED_VALUES
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.resume import list_retained_fields, merge_resumed_config
from sgf_jax.storage import remove_credentials

logger = get_logger(__name__)

# The renamed fields of release 0.1.0 that each network lacked or ignored. The NMS threshold, for example, was
# `eval.nms` for SFFNet and `model.nms_overlap` for SGFNet.
_UNUSED_LEGACY_FIELDS = {"sffnet": ("model.nms_overlap", "model.min_score"), "sgfnet": ("eval.nms",)}

_open_dataset = functools.lru_cache(maxsize=1)(Dataset)  # a sweep's trials usually share their data set


class Trial(NamedTuple):
    """One training run of a sweep, which may not have started yet."""

    name: str  # the last component of `workdir`
    workdir: str
    config: ExperimentConfig
    overridden_fields: tuple[str, ...]  # the fields that `command` sets with `--config.FIELD`
    data: str  # the value of `--data`
    command: Command

    def read_finished_run(self) -> RunMetadata | None:
        """Returns the run in `workdir` if it has finished with this trial's config and data, and otherwise None."""
        run_directory = RunDirectory(self.workdir)
        if not run_directory.exists():
            return None
        stored_run = run_directory.read_metadata()
        resumed_config = merge_resumed_config(stored_run.config, self.config, self.overridden_fields)
        has_same_config = stored_run.config in (resumed_config, resumed_config.without_infrared())
        latest_data = stored_run.starts[-1].data if stored_run.starts else self.data
        has_same_data = remove_credentials(latest_data) == remove_credentials(self.data)
        return stored_run if stored_run.finished and has_same_config and has_same_data else None

    def check_data_unchanged(self) -> None:
        """Raises a `UserError` if this trial has finished, and its images or annotations have changed since.

        The remaining trials would then train on different data, and their scores would not be comparable.
        """
        finished_run = self.read_finished_run()
        manifest = RunDirectory(self.workdir).read_manifest()
        # The submitting machine may not have the data.
        if finished_run and manifest and Path(self.data).expanduser().exists():
            partition_for_resume(_open_dataset(self.data, finished_run.config.data), manifest, self.workdir)

    def list_retained_fields(self) -> list[str]:
        """Returns `name=value` for each field in which the finished run differs from a new run of this trial."""
        finished_run = self.read_finished_run()
        return list_retained_fields(finished_run.config, self.config) if finished_run else []


def parse_sweep_command(argv: Sequence[str], default_config: str = "") -> TrainFlags:
    """Returns the flags of the `train` command in `argv`, or raises a `UserError` if a sweep cannot run it."""
    flags = parse_train_flags(argv)
    config_name = flags.config or default_config
    if "train" not in argv or not config_name or not flags.data or flags.workdir:
        raise UserError("A sweep's command must end in `-- train --config=C --data DATA`, with no --workdir.")
    return flags._replace(config=config_name)


def create_trials(
    argv: Sequence[str], output_directory: str, values_by_field: Mapping[str, Sequence[str]]
) -> list[Trial]:
    """Returns a trial for each combination of the values in `values_by_field`.

    This loads all configs, so an invalid value is reported before any trial starts. See `create_trial` for the other
    arguments.
    """
    unique_values = [dict.fromkeys(values) for values in values_by_field.values()]
    trials = []
    for combination in itertools.product(*unique_values):
        trial_overrides = dict(zip(values_by_field, combination, strict=True))
        trials.append(create_trial(argv, output_directory, trial_overrides))
    return trials


def create_trial(
    argv: Sequence[str], output_directory: str, trial_overrides: Mapping[str, Any], name_prefix: str = ""
) -> Trial:
    """Returns the trial that runs `argv` with `trial_overrides`.

    Args:
        argv: The arguments of `sgf`: a `train` command without `--workdir`, which a launcher may precede.
        output_directory: The path or URL that contains the directories of all trials.
        trial_overrides: The values that distinguish this trial and form its name, by dotted field name.
        name_prefix: The text that precedes those values in the name.
    """
    flags = parse_sweep_command(argv)
    all_overrides = {**flags.overrides, **trial_overrides}
    config = load_config(flags.config, all_overrides)
    parent_directory = output_directory.rstrip("/")
    name = _resolve_trial_name(parent_directory, name_prefix, trial_overrides, config.network)
    workdir = f"{parent_directory}/{name}"
    return Trial(
        name=name,
        workdir=workdir,
        config=config,
        overridden_fields=tuple(all_overrides),
        data=flags.data,
        command=[*SGF_COMMAND, *argv, f"--workdir={workdir}", *format_override_flags(trial_overrides)],
    )


def list_unfinished_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Returns the trials that still need training, after checking the data and logging the finished ones."""
    unfinished_trials = [trial for trial in trials if not trial.read_finished_run()]
    finished_count = len(trials) - len(unfinished_trials)
    logger.info("%d of %d runs have finished.", finished_count, len(trials))
    _open_dataset.cache_clear()  # the files may have changed since an earlier sweep in this process
    for trial in trials:
        trial.check_data_unchanged()
        if retained_fields := trial.list_retained_fields():
            logger.info("%s was trained with %s.", trial.name, ", ".join(truncate_list(retained_fields)))
    return unfinished_trials


def run_trials(trials: Sequence[Trial]) -> int:
    """Runs `trials` in sequence, and returns an exit status. A failure does not stop the sweep, but a signal does."""
    failed_names = []
    for trial_number, trial in enumerate(trials, start=1):
        logger.info("Run %d of %d: %s", trial_number, len(trials), trial.name)
        exit_status = run_processes([trial.command])
        if exit_status in (EXIT_INTERRUPTED, EXIT_TERMINATED):
            return EXIT_INTERRUPTED
        if exit_status != 0:
            failed_names.append(trial.name)
    if failed_names:
        logger.warning("These runs failed: %s. Repeat the command to retry them.", ", ".join(failed_names))
        return EXIT_USER_ERROR
    return 0


def _resolve_trial_name(parent_directory: str, prefix: str, overrides: Mapping[str, Any], network: str) -> str:
    """Returns a trial's directory name, with the field names of release 0.1.0 if only that directory has a run.

    For example, a trial with `optimizer.learning_rate=0.01` uses an existing `optimizer.rate=0.01`.
    """
    unused_fields = _UNUSED_LEGACY_FIELDS.get(network, ())
    legacy_fields = {current: legacy for legacy, current in RENAMED_FIELDS.items() if legacy not in unused_fields}
    legacy_overrides = {}
    for field_name, value in overrides.items():
        legacy_values = {current: legacy for legacy, current in RENAMED_VALUES.get(field_name, {}).items()}
        legacy_overrides[legacy_fields.get(field_name, field_name)] = legacy_values.get(str(value), value)
    name = prefix + _format_trial_name(overrides)
    legacy_name = prefix + _format_trial_name(legacy_overrides)
    if legacy_name == name or RunDirectory(f"{parent_directory}/{name}").exists():
        return name
    return legacy_name if RunDirectory(f"{parent_directory}/{legacy_name}").exists() else name


def _format_trial_name(overrides: Mapping[str, Any]) -> str:
    """Returns `FIELD=VALUE,...`, with percent-encoded values, so that the result is a single path component."""
    return ",".join(f"{field_name}={quote(str(value), safe='')}" for field_name, value in overrides.items())
