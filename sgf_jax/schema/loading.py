"""Loads an ml_collections config file, applies overrides, and validates the result against the schema."""

import ast
import functools
import operator
import re
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from ml_collections import ConfigDict

from sgf_jax.errors import UserError
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.fields import AUTO, ConfigSection, check_field, convert_to_dict, flatten_fields, list_fields
from sgf_jax.schema.hints import RENAMED_VALUES, describe_unknown_field
from sgf_jax.schema.networks import NETWORKS
from sgf_jax.schema.sections import DataConfig
from sgf_jax.schema.trust import CODE_FIELDS

_SHIPPED_DIRECTORY = Path(__file__).parent.parent / "configs"
_ANY_CONFIG = functools.reduce(operator.or_, (entry.config_class for entry in NETWORKS.values()))
_PREDICTION_FIELD_PREFIXES = ("eval.", "precision", "data.")
_TRAINED_DATA_FIELDS = ("data.crop_border", "data.stretch")
# How ml_collections reports setting or reading a field that a locked config lacks.
_UNKNOWN_KEY_MESSAGE = re.compile(r"""Key "(\w+)" does not exist|^["']+(\w+)["']+(?:$|\\?n|\n)""")


class _DataOnlyConfig(ConfigSection, frozen=True):
    data: DataConfig


def load_config(config: str | ConfigDict, overrides: Mapping[str, Any] | None = None) -> ExperimentConfig:
    """Returns the validated config.

    Args:
        config: A shipped config such as `sffnet:n`, a file such as `my_config.py:argument`, or a ConfigDict.
        overrides: Values by dotted field name. Strings are converted to the field's type, as on the command line.
    """
    overrides = overrides or {}
    if "preset" in overrides:
        raise UserError("The field preset only records the shipped config. Choose another one with --config.")
    values = config if isinstance(config, ConfigDict) else _run_config_file(str(config))
    loaded = parse_config(_merge_overrides(values.to_dict(), overrides))
    if {"train.minutes", "train.steps"} <= set(overrides) and loaded.train.minutes and loaded.train.steps:
        raise UserError("train.minutes and train.steps both set the run's length. Give only one of them.")
    return loaded


def load_data_config(overrides: Mapping[str, Any]) -> DataConfig:
    """Returns the default `data` section with `overrides`, for the commands that take no config."""
    values = _merge_overrides({"data": convert_to_dict(DataConfig())}, overrides)
    return _convert_values(values, _DataOnlyConfig, section_class=_DataOnlyConfig).data


def parse_config(values: Mapping[str, Any]) -> ExperimentConfig:
    """Returns the config that nested `values` describe, or raises a `UserError` that names the invalid field."""
    network = values.get("network")
    check_field("network", network, is_valid=network in NETWORKS, expected=f"one of {', '.join(NETWORKS)}")
    return _convert_values(values, _ANY_CONFIG, section_class=NETWORKS[values["network"]].config_class)


def apply_overrides(config: ExperimentConfig, overrides: Mapping[str, Any]) -> ExperimentConfig:
    """Returns `config` with `overrides`, which are values by dotted field name, validated anew."""
    return parse_config(_merge_overrides(convert_to_dict(config), overrides))


def apply_prediction_overrides(config: ExperimentConfig, overrides: Mapping[str, Any]) -> ExperimentConfig:
    """Returns a trained model's `config` with `overrides`, which may not change what training has fixed."""
    changed = parse_config(_merge_overrides(convert_to_dict(config), overrides, default_section="eval"))
    stored_fields = flatten_fields(config)
    for name, value in overrides.items():
        if name in CODE_FIELDS and value == stored_fields[name]:
            continue  # repeating the stored value confirms that its module may be imported
        if not is_prediction_field(name):
            raise UserError(f"{name} was fixed by training. Here, you can set eval fields, data fields and precision.")
    if changed.eval.image_size == AUTO:
        raise UserError(f"eval.image_size=-1 is for training. This run's value is {config.eval.image_size}.")
    return changed


def is_prediction_field(name: str) -> bool:
    """Returns whether the dotted field `name` may be changed when a trained model is used."""
    return name.startswith(_PREDICTION_FIELD_PREFIXES) and name not in _TRAINED_DATA_FIELDS


def list_scales(network: str) -> list[str]:
    """Returns the names of a shipped config's scales."""
    return list(runpy.run_path(str(_SHIPPED_DIRECTORY / f"{network}.py"))["SCALES"])


def list_all_field_names() -> list[str]:
    """Returns the dotted names of the fields that any network has."""
    return list(dict.fromkeys(name for entry in NETWORKS.values() for name in list_fields(entry.config_class)))


def _merge_overrides(
    values: Mapping[str, Any], overrides: Mapping[str, Any], default_section: str = "train"
) -> dict[str, Any]:
    merged = ConfigDict(values, type_safe=False)
    current_values = flatten_fields(values)
    for name, value in overrides.items():
        if name not in current_values:
            raise UserError(describe_unknown_field(name, current_values, default_section))
        needs_conversion = isinstance(value, str) and not isinstance(current_values[name], str)
        merged.update_from_flattened_dict({name: _parse_literal(value) if needs_conversion else value})
    return merged.to_dict()


def _convert_values(values: Mapping[str, Any], target_type: Any, section_class: type[ConfigSection]) -> Any:
    """Returns `values` as `target_type`. Errors are explained from the fields of `section_class`."""
    try:
        return msgspec.convert(values, target_type)
    except msgspec.ValidationError as error:
        raise UserError(_explain_validation_error(error, values, section_class)) from error


def _explain_validation_error(
    error: msgspec.ValidationError, values: Mapping[str, Any], section_class: type[ConfigSection]
) -> str:
    fields = list_fields(section_class)
    flat_values = flatten_fields(values)
    problem, _, path = str(error).partition(" - at `$.")
    name = path.removesuffix("`")
    if name in fields and name in flat_values:
        new_value = RENAMED_VALUES.get(name, {}).get(str(flat_values[name]))
        if new_value:
            return f"{name}={flat_values[name]} has been renamed. Use --config.{name}={new_value}."
        if choices := fields[name].choices:
            problem = f"expected one of {', '.join(map(str, choices))}"
        return f"Config field {name} is {flat_values[name]!r}: {problem[0].lower()}{problem[1:]}."
    for name in flat_values:
        if name not in fields and name != "network":
            return describe_unknown_field(name, fields)
    return f"The config is incomplete ({error}). Start from a shipped config's get_config()."


def _parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize())  # so that `true` is True
    except (ValueError, SyntaxError):
        return text  # validation then names the field and its type


def _run_config_file(config: str) -> ConfigDict:
    """Returns the result of `get_config` in the file that `config` names, called with the text after the colon."""
    name, *arguments = re.split(r":(?![\\/])", config, maxsplit=1)  # a drive letter's colon is no separator
    path = _SHIPPED_DIRECTORY / f"{name}.py" if name in NETWORKS else Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"--config={config}: no such config. Give a Python file or one of: {', '.join(NETWORKS)}.")
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        result = get_config(*arguments) if get_config else None
    except UserError:
        raise
    except Exception as error:
        raise UserError(_explain_file_error(path, error)) from error
    if not isinstance(result, ConfigDict):
        raise UserError(f"{path} must define get_config(), which returns an ml_collections.ConfigDict.")
    return result


def _explain_file_error(path: Path, error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    if not frames:
        return f"{path}: {type(error).__name__}: {error}"
    location = f"{path}, line {frames[-1].lineno}"
    unknown_key = _UNKNOWN_KEY_MESSAGE.search(str(error)) if isinstance(error, AttributeError | KeyError) else None
    if unknown_key is None:
        return f"{location}: {type(error).__name__}: {error}"
    # The error has only the last part of the name, and the source line has its section.
    key = unknown_key[1] or unknown_key[2]
    dotted_name = re.search(rf"config\.((?:\w+\.)*{key})\b", frames[-1].line or "")
    return f"{location}: {describe_unknown_field(dotted_name[1] if dotted_name else key, list_all_field_names())}"
