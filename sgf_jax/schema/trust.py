"""Keeps a stored run from choosing the Python modules that are imported when it is opened."""

import os
from collections.abc import Mapping
from typing import Any

from sgf_jax.errors import UserError
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.fields import flatten_fields

TRUSTED_MODULES_VARIABLE = "SGF_TRUSTED_MODULES"

# The fields that may name a user's module, each with its values that do not.
CODE_FIELDS = {"model.block": ("mddc", "plain"), "data.reader": ("",)}


def get_custom_code(config: ExperimentConfig) -> dict[str, str]:
    """Returns the fields of `config` that name a user's module. As overrides, they allow its import."""
    values = flatten_fields(config)
    return {
        name: values[name]
        for name, built_in_values in CODE_FIELDS.items()
        if name in values and values[name] not in built_in_values
    }


def check_code_trusted(stored: ExperimentConfig, field_name: str, requested: Mapping[str, Any], run: object) -> None:
    """Raises a `UserError` if a field of `stored` names a module that the user has not named too.

    Args:
        stored: The config that was read from `run`.
        field_name: A key of `CODE_FIELDS`, whose module is about to be imported.
        requested: The values that the user gave, by dotted field name.
        run: The run's location, for the message.
    """
    module = get_custom_code(stored).get(field_name)
    if module is None or module == requested.get(field_name):
        return
    if not module or module not in os.environ.get(TRUSTED_MODULES_VARIABLE, "").split(","):
        raise UserError(
            f"{run} has {field_name}={module!r}, and opening it would run that Python module. If you trust the module, "
            f"give the same value as --config.{field_name}, or list it in ${TRUSTED_MODULES_VARIABLE}."
        )
