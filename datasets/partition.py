"""Assigns images to training and validation: for a new run, for a resumed run, and for scoring."""

import contextlib
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from sgf_jax.console import get_logger, truncate_list
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.holdout import Holdout, choose_format_1_holdout, choose_holdout
from sgf_jax.datasets.manifest import DataManifest, describe_changes, identify_images
from sgf_jax.datasets.split import Split
from sgf_jax.errors import UserError

logger = get_logger(__name__)


class Partition(NamedTuple):
    """A run's training and validation images."""

    training: Split
    validation: Split | None
    duplicates: Split | None = None  # left out of training, because identical files are in `validation`
    is_held_out: bool = False  # whether `validation` was taken from the train split
    notes: tuple[str, ...] = ()  # messages for the user

    def create_manifest(self, inherited_digests: Collection[str] = ()) -> DataManifest:
        """Returns the manifest of a run whose initial weights were trained on the images with `inherited_digests`."""
        return DataManifest(
            train=identify_images(self.training),
            val=identify_images(self.validation),
            duplicates=identify_images(self.duplicates),
            is_held_out=self.is_held_out,
            inherited_digests=sorted(inherited_digests),
        )


def partition_for_new_run(dataset: Dataset, inherited_digests: Collection[str] = ()) -> Partition:
    """Returns the train split with the val split, or with images held out from it. The test split is never used.

    Args:
        dataset: The data set to train on.
        inherited_digests: The digests of the images that the initial weights were trained on. They are held out only
            if no other images can be.
    """
    train_split = dataset.open_split("train")
    if val_split := _open_separate_val_split(dataset):
        return _remove_duplicates(Partition(train_split, val_split))
    entries = train_split.summary.entries
    config = dataset.config
    holdout = choose_holdout(entries, config.holdout, config.holdout_seed, excluded_digests=set(inherited_digests))
    if holdout is None:
        holdout = choose_holdout(entries, config.holdout, config.holdout_seed)
    return _remove_duplicates(_apply_holdout(train_split, holdout))


def partition_for_resume(dataset: Dataset, manifest: DataManifest, run: object) -> Partition:
    """Returns the partition that `manifest` records, or raises a `UserError` that says how the data has changed."""
    train_split = dataset.open_split("train")
    val_split = dataset.open_complete_split("val") if "val" in dataset.split_names else None
    held_out_images = manifest.val if manifest.is_held_out else []
    stored_val_images = [] if manifest.is_held_out else manifest.val
    stored_train_images = [*manifest.train, *manifest.duplicates, *held_out_images]
    train_images = identify_images(train_split)
    changes = describe_changes(stored_train_images, train_images, split_name="train")
    # A val split that only repeats the train split was not used, so it is not compared.
    if stored_val_images or _open_separate_val_split(dataset):
        changes += describe_changes(stored_val_images, identify_images(val_split), split_name="val")
    if changes:
        raise UserError(
            f"Cannot resume {run}, because its data has changed: {'; '.join(changes)}. To train on the new data, "
            f"choose another --workdir and give --init {run}."
        )
    index_by_image = {image: index for index, image in enumerate(train_images)}
    if manifest.is_held_out:
        val_split = _select_validation(train_split, [index_by_image[image] for image in manifest.val])
    return Partition(
        training=train_split.select([index_by_image[image] for image in manifest.train]),
        validation=val_split if manifest.val else None,
        duplicates=train_split.select([index_by_image[image] for image in manifest.duplicates]),
        is_held_out=manifest.is_held_out,
    )


def partition_without_manifest(dataset: Dataset, names_digest: str) -> Partition | None:
    """Returns the partition whose training images have `names_digest`, or None if the data has other images.

    That digest is all that a format-1 run, or weights that were saved without a manifest, record about their data.
    The partition of release 0.1.0 is tried first, and then the current one.
    """
    train_split = dataset.open_split("train")
    if "val" in dataset.split_names:
        partition = Partition(train_split, dataset.open_complete_split("val"))
    else:
        config = dataset.config
        holdout = choose_format_1_holdout(train_split.summary.entries, config.holdout, config.holdout_seed)
        partition = _apply_holdout(train_split, holdout)
    if partition.training.summary.names_digest != names_digest:
        partition = partition_for_new_run(dataset)
    return partition if partition.training.summary.names_digest == names_digest else None


def open_scored_split(
    dataset: Dataset, name: str, manifest: DataManifest | None, names_digest: str
) -> tuple[Split, list[str]]:
    """Returns the split on which to score a run, and the names of its images that the run trained on.

    Args:
        dataset: The data set to score on.
        name: The split's name. If the run held out images of this data, `val` is those images, even if others have been
            added since.
        manifest: The run's manifest, if it has one.
        names_digest: The run's digest of its training images' names, which is used if it has no manifest.
    """
    if manifest is None and names_digest:
        manifest = _reconstruct_manifest(dataset, name, names_digest)
    trained_digests = manifest.collect_trained_digests() if manifest else set()
    split = None
    if manifest and _should_use_stored_holdout(dataset, name, manifest):
        split = _find_held_out_images(dataset.open_split("train"), manifest)
    if split is None and _needs_holdout(dataset, name):
        partition = partition_for_new_run(dataset, trained_digests)
        _log_notes(partition)
        split = partition.validation
    if split is None:
        split = dataset.open_complete_split(name)
    trained_names = [entry.name for entry in split.summary.entries if entry.digest in trained_digests]
    if trained_names:
        logger.warning(
            "The run trained on %d of these %d images, so the score overstates its accuracy on new images: %s.",
            len(trained_names),
            len(split),
            ", ".join(truncate_list(trained_names, max_count=50)),
        )
    return split, trained_names


def open_labels_for_scoring(dataset: Dataset, name: str) -> Split:
    """Returns a split without decoding its images. Without a val split, `val` is what a new run would hold out."""
    if _needs_holdout(dataset, name):
        train_split = dataset.read_annotations("train")
        holdout = choose_holdout(train_split.summary.entries, dataset.config.holdout, dataset.config.holdout_seed)
        partition = _apply_holdout(train_split, holdout)
        if partition.validation:
            _log_notes(partition)
            return partition.validation
    return dataset.open_complete_split(name, with_images=False)


def _needs_holdout(dataset: Dataset, split_name: str) -> bool:
    """Returns whether `split_name` is a missing val split, which can be held out from the train split."""
    return split_name == "val" and "val" not in dataset.split_names and "train" in dataset.split_names


def _should_use_stored_holdout(dataset: Dataset, split_name: str, manifest: DataManifest) -> bool:
    """Returns whether `split_name` refers to a run's held-out images: it is `val`, and is missing or repeats train."""
    if not (manifest.is_held_out and split_name == "val" and "train" in dataset.split_names):
        return False
    if "val" not in dataset.split_names:
        return True
    val_digests = _collect_digests(dataset.open_complete_split("val"))
    return all(image.image_digest in val_digests for image in manifest.train)


def _reconstruct_manifest(dataset: Dataset, split_name: str, names_digest: str) -> DataManifest | None:
    """Returns a manifest for a run that has only `names_digest`, or None if it did not train on `dataset`.

    Raises:
        UserError: If `split_name` needs the run's held-out images, and they cannot be determined.
    """
    if _needs_holdout(dataset, split_name):
        partition = partition_without_manifest(dataset, names_digest)
        if partition is None:
            raise UserError(
                f"{dataset.path} has no val split, and its images differ from those that the run was given. The run "
                "did not record which images it held out, so it may have trained on any of them. Give the original "
                "data, or a val split of new images. For unrelated data, give --split train."
            )
        return partition.create_manifest()
    if "train" in dataset.split_names:
        # Here the train split is needed only to report duplicates, so it may be unreadable or from other data.
        with contextlib.suppress(UserError):
            if dataset.read_annotations("train").summary.names_digest == names_digest:
                return Partition(dataset.open_split("train"), validation=None).create_manifest()
    return None


def _open_separate_val_split(dataset: Dataset) -> Split | None:
    """Returns the val split, unless there is none or it repeats every training image that has objects."""
    if "val" not in dataset.split_names:
        return None
    val_split = dataset.open_complete_split("val")
    val_digests = _collect_digests(val_split)
    train_entries = dataset.open_split("train").summary.entries
    is_separate = any(entry.object_count and entry.digest not in val_digests for entry in train_entries)
    return val_split if is_separate else None


def _find_held_out_images(train_split: Split, manifest: DataManifest) -> Split | None:
    """Returns the images of `train_split` whose content the run held out, or None if there are none."""
    held_out_digests = {image.image_digest for image in manifest.val}
    duplicate_names = {image.name for image in manifest.duplicates}
    indices = [
        index
        for index, entry in enumerate(train_split.summary.entries)
        if entry.digest in held_out_digests and entry.name not in duplicate_names
    ]
    if not indices:
        return None
    logger.info(
        "The val split is the %d images that the run held out, and %d were found.", len(manifest.val), len(indices)
    )
    return _select_validation(train_split, indices)


def _apply_holdout(train_split: Split, holdout: Holdout | None) -> Partition:
    if holdout is None:
        return Partition(train_split, validation=None)
    training_indices = sorted(set(range(len(train_split))) - set(holdout.indices))
    note = (
        f"There is no separate val split, so {len(holdout.indices)} of the {len(train_split)} training images are "
        f"held out, in {holdout.grouping}."
    )
    return Partition(
        training=train_split.select(training_indices),
        validation=_select_validation(train_split, holdout.indices),
        is_held_out=True,
        notes=(note,),
    )


def _select_validation(train_split: Split, indices: list[int]) -> Split:
    """Returns the records at `indices` as a split named `val`, without the train split's skipped items."""
    subset = train_split.select(indices)
    summary = msgspec.structs.replace(subset.summary, skipped={}, unreadable=[])
    return Split("val", summary, subset.load_record)


def _remove_duplicates(partition: Partition) -> Partition:
    """Returns `partition` without the training images whose bytes are also in its validation set."""
    if partition.validation is None:
        return partition
    training = partition.training
    val_digests = _collect_digests(partition.validation)
    entries = training.summary.entries
    duplicates = training.select([index for index, entry in enumerate(entries) if entry.digest in val_digests])
    if not duplicates:
        return partition
    distinct = training.select([index for index, entry in enumerate(entries) if entry.digest not in val_digests])
    if not distinct.summary.object_count:
        # Every training image with objects has a held-out copy, so validation is dropped instead.
        return Partition(training, validation=None, duplicates=partition.validation)
    names = ", ".join(truncate_list([entry.name for entry in duplicates.summary.entries]))
    note = f"{len(duplicates)} images are left out of training, because the val split has identical files: {names}."
    return partition._replace(training=distinct, duplicates=duplicates, notes=(*partition.notes, note))


def _collect_digests(split: Split) -> set[str]:
    return {entry.digest for entry in split.summary.entries}


def _log_notes(partition: Partition) -> None:
    for note in partition.notes:
        logger.info("%s", note)
