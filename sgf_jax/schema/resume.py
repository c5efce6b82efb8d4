"""The config of a resumed run: the stored one, with what the command overrides."""

from collections.abc import Collection

from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.fields import AUTO, flatten_fields
from sgf_jax.schema.loading import apply_overrides, list_scales, load_config

_LENGTH_FIELDS = {"train.minutes", "train.steps", "train.epochs", "auto.epochs", "auto.min_steps"}
_SCALE_FIELDS = ("model.depth", "model.width", "model.max_channels", "model.backbone")


def merge_resumed_config(
    stored: ExperimentConfig, requested: ExperimentConfig, overridden_fields: Collection[str]
) -> ExperimentConfig:
    """Returns `stored`, with the fields that the command sets taken from `requested`.

    The command sets its `overridden_fields`, and each field in which `requested` differs from the preset that the run
    began with, as this release defines that preset. Those are a config file's edits and another scale or variant, but
    not a default that a release has changed. For example, a run that began with `sffnet:n` and SGD continues with SGD
    under `sffnet:n`, while `sffnet:s` sets `model.width`, which the caller then refuses.
    """
    if stored.network != requested.network:
        return requested
    stored_fields = flatten_fields(stored)
    requested_fields = flatten_fields(requested)
    preset_fields = flatten_fields(load_config(stored.preset or _infer_preset(stored, requested)))
    changes = {
        name: value
        for name, value in requested_fields.items()
        if (name in overridden_fields or value != preset_fields[name]) and name != "preset"
    }
    if changes.get("train.minutes"):
        changes.pop("train.steps", None)  # as in a new run, minutes take precedence
    if any(changes[name] != stored_fields[name] for name in changes.keys() & _LENGTH_FIELDS):
        # A new length replaces the stored one, which may have been given in another field.
        changes = {"train.minutes": 0.0, "train.steps": 0} | changes
    return apply_overrides(stored, changes)


def list_retained_fields(resumed: ExperimentConfig, requested: ExperimentConfig) -> list[str]:
    """Returns `name=value` for each field in which a resumed run differs from what the command would start anew."""
    requested_fields = flatten_fields(requested)
    chosen_by_training = {"preset", *(name for name, value in requested_fields.items() if value == AUTO)}
    if requested.train.source_size == AUTO:
        chosen_by_training.add("train.zoom")
    if requested.train.minutes or (requested.train.epochs == AUTO and not requested.train.steps):
        chosen_by_training.add("train.steps")
    return [
        f"{name}={value}"
        for name, value in flatten_fields(resumed).items()
        if name not in chosen_by_training and value != requested_fields.get(name)
    ]


def _infer_preset(stored: ExperimentConfig, requested: ExperimentConfig) -> str:
    """Returns the preset to assume for a run that recorded none, as runs of format 1 did not.

    It has the requested variants, and the shipped scale whose fields equal the run's. If no scale does, it is the
    requested preset.
    """
    stored_fields = flatten_fields(stored)
    for scale in list_scales(stored.network):
        scale_fields = flatten_fields(load_config(f"{stored.network}:{scale}"))
        if all(stored_fields.get(name) == scale_fields.get(name) for name in _SCALE_FIELDS):
            # `yolov10` does not exist at every scale. Without it, its fields count as set, and must match the run's.
            variants = [variant for variant in requested.preset.split(",")[1:] if variant != "yolov10"]
            return ",".join([f"{stored.network}:{scale}", *variants])
    return requested.preset or requested.network
