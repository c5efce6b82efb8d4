"""Migrates format 1, which release 0.1.0 stored, to the current format.

Files are converted in memory as they are read. run.json and each checkpoint have their own `format_version`, because a
format-1 run that has resumed holds checkpoints of both formats.
"""

import re
from typing import Any

import msgspec

from sgf_jax.runs.trees import KeyPath, Shape, Tree, collect_shapes, flatten_tree, unflatten_tree
from sgf_jax.runs.vector_index import INDEX_KEY, VectorIndex, build_vector_index, encode_index
from sgf_jax.schema.fields import flatten_fields
from sgf_jax.schema.hints import RENAMED_FIELDS, RENAMED_VALUES

FORMAT_VERSION = 2

# For each field that a format-1 config may lack, the value that reproduces how that run trained and predicted.
_CONFIG_DEFAULTS: dict[str, Any] = {
    "preset": "",
    "data.reader": "",
    "data.labels": "auto",
    "data.skip_unreadable": False,
    "data.pairing": "",
    "data.infrared_folder": "",
    "data.alignment": "",
    "data.holdout": 0.1,
    "data.holdout_seed": 0,
    "train.checkpoint_minutes": 10.0,
    "train.loader_threads": 0,
    "train.remat": False,
    "train.zoom": 0.0,
    "train.minutes": 0.0,
    "train.crops_per_image": 1.0,
    "auto.object_size": 16.0,
    "auto.epochs": 100,
    "auto.min_steps": 1000,
    "auto.min_batch_size": 8,
    "optimizer.adam_learning_rate_scale": 1.0,
    "optimizer.hold_fraction": 0.0,
    "augment.any_heading": 0.0,
    "augment.initial_scale": 1.0,
    "augment.scale_ramp_fraction": 0.6,
    "eval.tile": -1,
    "eval.quality": 1.0,
    "eval.nms_iou_threshold": 0.0,
    "eval.min_score": 0.0,
    "eval.min_padding": 0,
    "eval.batch_size": 0,
    "eval.box_voting": False,
    "model.variant": "text",
}
_SFFNET_CONFIG_DEFAULTS: dict[str, Any] = {
    "model.branch_init": "zero",
    "model.kernel_init": "uniform",
    "model.one_to_one": True,
    "model.expected_objects": 5.0,
}

# The keys that a format-1 run.json, an element of its `starts`, and a checkpoint's metadata may lack.
_RUN_DEFAULTS: dict[str, Any] = {
    "alignment": None,
    "starts": [],
    "finished": False,
    "best": None,
    "training_image_size": None,
}
_START_DEFAULTS = {"data": ""}
_CHECKPOINT_DEFAULTS: dict[str, Any] = {
    "format_version": 1,
    "checksums": {"weights": None, "state": None},
    "score": 0.0,
    "needs_validation": False,
}

# Flax names a module that has no `name=` after its class, and the class `Unit` is now `ConvBNAct`.
_UNIT_MODULE_NAME = re.compile(r"Unit_(\d+)")

_RENAMED_STATE_KEYS = {
    "weights": "variables",
    "average": "ema_variables",
    "summed_gradients": "accumulated_gradients",
    "summed_batches": "accumulated_batch_count",
    "updates": "update_count",
    "skipped": "skipped_step_count",
}
# The current names of the transformations that have state, by their position in format 1's outer `optax.chain`.
_OPTIMIZER_NAMES_BY_POSITION = {"0": "freeze", "2": "first_stage", "3": "second_stage"}


def migrate_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a run.json or an export.json in the current format."""
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    migrated = _RUN_DEFAULTS | stored
    migrated["format_version"] = FORMAT_VERSION
    migrated["config"] = _migrate_config(stored["config"])
    migrated["starts"] = [_START_DEFAULTS | start for start in migrated["starts"]]
    return migrated


def complete_checkpoint_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's metadata with the keys that format 1 may lack, including its `format_version` of 1."""
    if "format_version" in stored:
        return stored
    return _CHECKPOINT_DEFAULTS | stored


def migrate_variables(stored_variables: Tree, abstract_variables: Tree) -> Tree:
    """Returns format-1 variables under the paths that they have in `abstract_variables`."""
    arrays = flatten_tree(stored_variables)
    return unflatten_tree({_migrate_variable_path(path, abstract_variables): array for path, array in arrays.items()})


def migrate_state(stored_state: Tree, stored_variables: Tree, abstract_variables: Tree) -> Tree:
    """Returns a format-1 training state in the current format.

    Format 1 has no index. Its vectors concatenate the variables in the sorted order of the paths that they had when
    they were saved, so the index is rebuilt from those paths, and only then renamed. The vectors are not changed.

    Args:
        stored_state: The checkpoint's item `state`.
        stored_variables: The same checkpoint's item `weights`, not migrated. Only its paths and shapes are used.
        abstract_variables: The shapes of the current model's variables.
    """
    index = _rebuild_index(stored_variables)
    for group, entries in index.items():
        index[group] = [
            msgspec.structs.replace(entry, path=_migrate_variable_path(entry.path, abstract_variables))
            for entry in entries
        ]
    state = {new_key: stored_state[old_key] for old_key, new_key in _RENAMED_STATE_KEYS.items()}
    state["opt_state"] = _migrate_optimizer_state(stored_state["optimizer"])
    state[INDEX_KEY] = encode_index(index)
    return state


def _migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    stored_values = flatten_fields(config)
    values = dict(_CONFIG_DEFAULTS)
    if config["network"] == "sffnet":
        values |= _SFFNET_CONFIG_DEFAULTS
    else:
        stored_values.pop("eval.nms", None)  # SGFNet ignored it, and had model.nms_overlap
    values |= {RENAMED_FIELDS.get(name, name): value for name, value in stored_values.items()}
    for name, renamed_values in RENAMED_VALUES.items():
        values[name] = renamed_values.get(values[name], values[name])
    return unflatten_tree({tuple(name.split(".")): value for name, value in values.items()})


def _migrate_variable_path(path: KeyPath, abstract_variables: Tree) -> KeyPath:
    """Returns `path` with `ConvBNAct_N` for each `Unit_N` that the current model lacks.

    The model still has a `Unit_N` if the user passes it as `name=`, or has a class of their own called `Unit`.
    """
    migrated_path = []
    subtree = abstract_variables
    for name in path:
        match = _UNIT_MODULE_NAME.fullmatch(name)
        migrated_name = f"ConvBNAct_{match[1]}" if match and name not in subtree else name
        migrated_path.append(migrated_name)
        subtree = subtree.get(migrated_name, {})
    return tuple(migrated_path)


def _rebuild_index(stored_variables: Tree) -> VectorIndex:
    shapes_by_group: dict[str, dict[KeyPath, Shape]] = {}
    for path, shape in sorted(collect_shapes(stored_variables).items()):
        shapes_by_group.setdefault(_get_format_1_group(path), {})[path] = shape
    return build_vector_index(shapes_by_group)


def _get_format_1_group(path: KeyPath) -> str:
    """Returns the vector that held a variable. The rule is repeated here because the models' own rule may change."""
    if path[0] != "params":
        return "statistics"
    group = path[-1] if path[-1] in ("kernel", "bias") else "gain"
    is_mask_generator = path[1:3] == ("sgm", "mask")
    return f"second_stage_{group}" if is_mask_generator else group


def _migrate_optimizer_state(stored: Tree) -> Tree:
    """Returns the state with names for its positions: `2/inner_state/0/mu` becomes `first_stage/moments/mu`."""
    arrays = {}
    for (position, *inner_keys), array in flatten_tree(stored).items():
        # In each stage's inner chain, only the transformation that tracks the moments has state.
        names = ["moments" if key.isdigit() else key for key in inner_keys if key != "inner_state"]
        path = (_OPTIMIZER_NAMES_BY_POSITION[position], *names)
        arrays[path] = array
    return unflatten_tree(arrays)
