"""Suggests the config field that an unknown name was meant to be."""

import difflib
import re
from collections.abc import Collection

# The fields of release 0.1.0 that have other names now. The migration of stored runs uses this table too.
RENAMED_FIELDS = {
    "optimizer.rate": "optimizer.learning_rate",
    "optimizer.warmup_bias_rate": "optimizer.warmup_bias_learning_rate",
    "optimizer.final_rate_share": "optimizer.final_learning_rate_fraction",
    "optimizer.decay": "optimizer.schedule",
    "optimizer.average_decay": "optimizer.ema_decay",
    "optimizer.average_ramp": "optimizer.ema_warmup_updates",
    "optimizer.images_per_update": "optimizer.effective_batch_size",
    "optimizer.first_stage_share": "optimizer.first_stage_fraction",
    "optimizer.warmup_max_share": "optimizer.warmup_max_fraction",
    "augment.max_share_without_mosaic": "augment.max_fraction_without_mosaic",
    "train.patience": "train.early_stopping_validations",
    "eval.nms": "eval.nms_iou_threshold",
    "model.nms_overlap": "eval.nms_iou_threshold",
    "model.min_score": "eval.min_score",
}
# The values of release 0.1.0 that have other names now, by field. Our optimizer differs from the published Muon.
RENAMED_VALUES = {"optimizer.name": {"muon": "orthogonal_adam"}}

# What other trainers call our fields, by the last part of our name.
_SYNONYMS = {
    "learning_rate": ("lr", "lr0", "base_lr"),
    "final_learning_rate_fraction": ("lrf",),
    "warmup_bias_learning_rate": ("warmup_bias_lr",),
    "schedule": ("scheduler", "lr_schedule", "lr_scheduler", "cos_lr"),
    "name": ("optimizer", "optim"),
    "weight_decay": ("wd",),
    "clip_norm": ("grad_clip", "clip_grad", "max_grad_norm"),
    "effective_batch_size": ("nbs", "accumulate", "accumulation", "gradient_accumulation"),
    "warmup_min_steps": ("warmup_steps",),
    "ema_decay": ("ema",),
    "epochs": ("num_epochs", "max_epochs"),
    "steps": ("num_steps", "max_steps", "iterations", "max_iters"),
    "minutes": ("time",),
    "batch_size": ("batch", "bs"),
    "image_size": ("imgsz", "img", "img_size", "input_size", "resolution"),
    "early_stopping_validations": ("early_stopping",),
    "loader_threads": ("workers", "num_workers"),
    "remat": ("gradient_checkpointing",),
    "precision": ("amp", "dtype"),
    "nms_iou_threshold": ("iou", "nms_iou"),
    "min_score": ("conf", "score_threshold"),
    "max_detections": ("max_det",),
    "epochs_without_mosaic": ("close_mosaic",),
    "rotate": ("degrees",),
    "flip": ("fliplr",),
    "flip_vertical": ("flipud",),
    "hue": ("hsv_h",),
    "saturation": ("hsv_s",),
    "value": ("hsv_v", "brightness"),
}
_MIN_SIMILARITY = 0.85  # for a typing error; below it, a suggestion is more often wrong than right


def suggest_field(name: str, field_names: Collection[str], default_section: str = "train") -> str | None:
    """Returns the field among `field_names` that `name` most likely means, or None if none is likely.

    Args:
        name: A dotted name, or only its last part, such as `lr`.
        field_names: The dotted names of the config's fields.
        default_section: Decides between fields whose last parts are equal, if `name` does not.
    """
    if RENAMED_FIELDS.get(name) in field_names:
        return RENAMED_FIELDS[name]
    fields_by_key: dict[str, list[str]] = {}
    for field_name in field_names:
        for key in _list_keys(field_name):
            fields_by_key.setdefault(key, []).append(field_name)
    section, _, last_part = name.rpartition(".")
    matches = difflib.get_close_matches(_normalize(last_part), fields_by_key, n=1, cutoff=_MIN_SIMILARITY)
    if not matches:
        return None
    candidates = fields_by_key[matches[0]]
    for preferred_section in (section, default_section):
        for candidate in candidates:
            if candidate.startswith(f"{preferred_section}."):
                return candidate
    return candidates[0]


def describe_unknown_field(name: str, field_names: Collection[str], default_section: str = "train") -> str:
    """Returns the error message for the unknown field `name`. The arguments are those of `suggest_field`."""
    suggestion = suggest_field(name, field_names, default_section)
    if suggestion is None:
        return f"The config has no field {name}. `sgf config C` lists the fields of a config C."
    if suggestion == RENAMED_FIELDS.get(name):
        return f"The config field {name} has been renamed. Use --config.{suggestion}."
    return f"The config has no field {name}. Did you mean --config.{suggestion}?"


def _list_keys(field_name: str) -> list[str]:
    """Returns the normalized names under which a user may look for this field."""
    last_part = field_name.rpartition(".")[2]
    former_names = [former.rpartition(".")[2] for former, current in RENAMED_FIELDS.items() if current == field_name]
    # Alone, `decay` could mean three fields.
    names = [last_part, *_SYNONYMS.get(last_part, ()), *(former for former in former_names if former != "decay")]
    return [_normalize(name) for name in names]


def _normalize(name: str) -> str:
    return re.sub("[-_]", "", name.lower())
