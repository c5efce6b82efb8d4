"""Rejects `data` config fields that would have no effect on a data set."""

from collections.abc import Collection
from pathlib import Path

from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.split import SplitSummary
from sgf_jax.errors import UserError
from sgf_jax.media.alignment import Alignment
from sgf_jax.schema.fields import convert_to_dict
from sgf_jax.schema.sections import DataConfig

# The fields that are applied when a split is read, and that prepared records therefore fix.
_READ_TIME_FIELDS = ("labels", "pairing", "infrared_folder", "alignment")


def check_data_settings(dataset: Dataset, field_names: Collection[str], split_name: str = "train") -> None:
    """Raises a `UserError` if one of `field_names` differs from its default and is not applied to `dataset`.

    Args:
        dataset: The data set, with the config that it was opened with.
        field_names: The dotted names of the fields that the user set. A stored run's values are not checked, because
            they may not apply to other data.
        split_name: The split to check. If the data set lacks it, the first split is checked.
    """
    if split_name not in dataset.split_names:
        split_name = dataset.split_names[0]
    for name, value in _get_changed_values(dataset, field_names).items():
        if name not in _READ_TIME_FIELDS:
            continue
        summary = dataset.read_annotations(split_name).summary
        if not _is_applied(dataset, summary, name):
            reason = _explain_no_effect(dataset, summary, name)
            raise UserError(f"data.{name}={value} has no effect on {dataset.path}: {reason}")


def check_no_holdout(dataset: Dataset, field_names: Collection[str], reason: str) -> None:
    """Raises a `UserError` with `reason` if one of the dotted `field_names` changes how images are held out."""
    for name, value in _get_changed_values(dataset, field_names).items():
        if name.startswith("holdout"):
            raise UserError(f"data.{name}={value} has no effect on {dataset.path}: {reason}. Remove the setting.")


def _get_changed_values(dataset: Dataset, field_names: Collection[str]) -> dict[str, object]:
    """Returns the values of the `data` fields in `field_names` that differ from their defaults, by undotted name."""
    defaults = convert_to_dict(DataConfig())
    values = convert_to_dict(dataset.config)
    return {name: value for name, value in values.items() if f"data.{name}" in field_names and value != defaults[name]}


def _is_applied(dataset: Dataset, summary: SplitSummary, name: str) -> bool:
    """Returns whether the split was read with the config's value of the field `name`."""
    value = getattr(dataset.config, name)
    if name == "alignment":
        if summary.alignment is None:
            return False
        if not dataset.is_prepared:
            return True
        requested_alignment = Alignment.read(Path(value).expanduser(), summary.alignment.reference_modality)
        return requested_alignment.homography == summary.alignment.homography
    if summary.settings is None:
        # The records of release 0.1.0 store no settings, so any pairing is accepted if they are paired.
        return name != "labels" and len(summary.info.modalities) > 1
    return getattr(summary.settings, name) == value


def _explain_no_effect(dataset: Dataset, summary: SplitSummary, name: str) -> str:
    """Returns why the field `name` is not applied, and the remedy."""
    if dataset.is_prepared or summary.settings is None:
        return (
            "its records were not prepared with that value. Remove the setting, or run `sgf prepare` on the source "
            "with it."
        )
    if name == "labels":
        return f"only its {summary.settings.labels} images are labeled. Remove the setting."
    if len(summary.info.modalities) > 1:
        return f"the {summary.info.format} format is paired and aligned already. Remove the setting."
    return "its images are not paired. Set data.pairing or data.infrared_folder, or remove the setting."
