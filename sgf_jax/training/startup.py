"""Determines the config and the data that a `train` call uses, for a new run or a resumed one.

All hosts must call the functions here together, because only the primary host reads the run directory.
"""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from sgf_jax.console import get_logger
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.manifest import DataManifest
from sgf_jax.datasets.partition import (
    Partition,
    partition_for_new_run,
    partition_for_resume,
    partition_without_manifest,
)
from sgf_jax.datasets.settings import check_data_settings, check_no_holdout
from sgf_jax.datasets.split import Split
from sgf_jax.distributed import hosts
from sgf_jax.errors import UserError
from sgf_jax.runs.directory import RunDirectory, check_resumable
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.fields import flatten_fields
from sgf_jax.schema.resume import merge_resumed_config
from sgf_jax.schema.trust import CODE_FIELDS, check_code_trusted, get_custom_code
from sgf_jax.training.fine_tuning import inherit_architecture

logger = get_logger(__name__)

_PER_HOST_FIELDS = r"train\.(cache_gigabytes|loader_threads)|data\.alignment"


def read_stored_metadata(workdir: str | Path) -> RunMetadata | None:
    """Returns the metadata of the run to resume, or None if `workdir` is free for a new run."""
    encoded_metadata = ""
    if hosts.is_primary_host():
        directory = RunDirectory(workdir)
        if not directory.exists():
            directory.check_unused()
        stored = directory.read_resumable()
        if stored:
            encoded_metadata = stored.encode()
    encoded_metadata = hosts.broadcast_json(encoded_metadata, str)
    if not encoded_metadata:
        return None
    return RunMetadata.parse(encoded_metadata.encode(), name=str(workdir))


def build_new_run_config(
    requested: ExperimentConfig, *, init: str | Path | None, overridden_fields: Collection[str]
) -> ExperimentConfig:
    """Returns `requested` with the architecture of `init`. `train.minutes` takes precedence over `train.steps`."""
    config = requested
    if config.train.minutes:
        config = config.with_steps(0)
    if init:
        config = inherit_architecture(config, init, overridden_fields)
    return config


def build_resumed_config(
    requested: ExperimentConfig, stored: RunMetadata, *, workdir: str | Path, overridden_fields: Collection[str]
) -> ExperimentConfig:
    """Returns the stored config, with the fields that the command sets taken from `requested`.

    Raises:
        UserError: If the run is of another network, or names a Python module that the user has not named too.
    """
    if stored.config.network != requested.network:  # report this first, because the data probably differs too
        check_resumable(stored, dataclasses.replace(stored, config=requested), location=workdir)
    for field_name in CODE_FIELDS:
        check_code_trusted(stored.config, field_name, requested=get_custom_code(requested), run=workdir)
    return merge_resumed_config(stored.config, requested, overridden_fields)


def open_training_data(
    dataset: Dataset, *, workdir: str | Path, stored: RunMetadata | None, init: str | Path | None
) -> tuple[Partition, DataManifest]:
    """Returns the training and validation splits, and the manifest that records them.

    A resumed run gets the splits that its manifest records. A fine-tuned run avoids holding out the images that `init`
    trained on.

    Args:
        dataset: The data set, opened with the run's `data` section.
        workdir: The run directory.
        stored: The metadata of the run to resume, or None for a new run.
        init: The run whose weights a new run starts from, if any.
    """
    data_fields = flatten_fields(dataset.config, prefix="data.")
    stored_fields = flatten_fields(stored.config.data, prefix="data.") if stored else {}
    changed_fields = [name for name, value in data_fields.items() if value != stored_fields.get(name)]
    check_data_settings(dataset, changed_fields)

    source_manifest = _read_manifest(workdir if stored else init)
    if stored and source_manifest:
        inherited_digests = set(source_manifest.inherited_digests)
        partition = partition_for_resume(dataset, source_manifest, workdir)
    elif stored:
        inherited_digests = set()
        # If the images have changed, `check_resumable` later refuses the new partition.
        partition = partition_without_manifest(dataset, stored.training_images) or partition_for_new_run(dataset)
    else:
        inherited_digests = source_manifest.collect_trained_digests() if source_manifest else set()
        partition = partition_for_new_run(dataset, inherited_digests)
        if partition.validation and not partition.is_held_out:
            check_no_holdout(dataset, data_fields, reason="it has a val split")

    if not partition.training.summary.object_count:
        raise UserError(f"{dataset.path}: the train split has no labeled objects. Check its label files.")
    for note in partition.notes:
        logger.info(note)
    manifest = partition.create_manifest(inherited_digests)
    hosts.check_equal_across_hosts(manifest, description="images or labels")
    return partition, manifest


def adapt_to_modalities(config: ExperimentConfig, training_split: Split) -> ExperimentConfig:
    """Returns `config`, changed to take only RGB if the data has no infrared images."""
    rgb_config = config.without_infrared()
    if training_split.modalities != ("rgb",) or rgb_config == config:
        return config
    logger.info(
        "The data has no infrared images, so the model takes RGB alone. To add them, set data.pairing or "
        "data.infrared_folder."
    )
    return rgb_config


def check_hosts_agree(metadata: RunMetadata) -> None:
    """Raises a `UserError` if this host's config or data differs from the primary host's.

    Hosts with different schedules would deadlock, by waiting for each other at different steps.
    """
    encoded_metadata = hosts.broadcast_json(metadata.encode(), str)
    primary_metadata = RunMetadata.parse(encoded_metadata.encode(), name="The primary host's config")
    differences = primary_metadata.describe_differences(
        metadata, ignored_fields=_PER_HOST_FIELDS, locations=("on the primary host", "on this host")
    )
    if differences:
        raise UserError(f"The hosts disagree: {differences}. Give all hosts the same command and data set.")


def _read_manifest(run: str | Path | None) -> DataManifest | None:
    manifest = None
    if run and hosts.is_primary_host():
        manifest = RunDirectory(run).read_manifest()
    return hosts.broadcast_json(manifest, DataManifest | None)  # type: ignore[arg-type]
