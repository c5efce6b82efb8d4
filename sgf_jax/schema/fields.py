"""The base class of config sections, their constrained field types, and functions over dotted field names."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from sgf_jax.errors import UserError

AUTO = -1  # the value of a field that training chooses

_MAX_FLOAT = 1e30  # excludes infinity

NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=_MAX_FLOAT)]
PositiveFloat = Annotated[float, Meta(gt=0, le=_MAX_FLOAT)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
PositiveFraction = Annotated[float, Meta(gt=0, le=1)]
FractionBelowOne = Annotated[float, Meta(ge=0, lt=1)]
IntOrAuto = Annotated[int, Meta(ge=AUTO)]


class ConfigSection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable, hashable group of config fields.

    msgspec checks each field's type and range. `__post_init__` checks what a range cannot express.
    """


class FieldInfo(NamedTuple):
    """What the schema says about one config field."""

    description: str
    choices: tuple[Any, ...]  # empty unless the field is an enumeration


def document(description: str) -> Meta:
    """Returns the annotation that holds a field's description, which `sgf config` and the manual show."""
    return Meta(description=description)


def check_field(name: str, value: object, *, is_valid: bool, expected: str) -> None:
    """Raises a `UserError` that names the field, its value and what is `expected`, unless `is_valid`."""
    if not is_valid:
        raise UserError(f"Config field {name} is {value!r}, but must be {expected}.")


def check_positive_or_auto(name: str, value: float) -> None:
    """Raises a `UserError` unless `value` is at least 1, or `AUTO`."""
    check_field(name, value, is_valid=value >= 1 or value == AUTO, expected="at least 1, or -1")


def convert_to_dict(section: ConfigSection) -> dict[str, Any]:
    """Returns the section's fields as nested dictionaries of JSON values."""
    return msgspec.to_builtins(section)


def flatten_fields(values: ConfigSection | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested values by their dotted names, such as `train.epochs`, each preceded by `prefix`."""
    if isinstance(values, ConfigSection):
        values = convert_to_dict(values)
    flat_values = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat_values.update(flatten_fields(value, prefix=f"{prefix}{name}."))
        else:
            flat_values[prefix + name] = value
    return flat_values


def list_fields(section_class: type[ConfigSection], prefix: str = "") -> dict[str, FieldInfo]:
    """Returns the schema of every field of `section_class` and its subsections, by dotted name."""
    struct_type = msgspec.inspect.type_info(section_class)
    assert isinstance(struct_type, msgspec.inspect.StructType)
    fields = {}
    for field in struct_type.fields:
        field_type = field.type
        description = ""
        if isinstance(field_type, msgspec.inspect.Metadata):
            description = (field_type.extra_json_schema or {})["description"]
            field_type = field_type.type
        if isinstance(field_type, msgspec.inspect.StructType) and issubclass(field_type.cls, ConfigSection):
            fields.update(list_fields(field_type.cls, prefix=f"{prefix}{field.name}."))
        else:
            choices = field_type.values if isinstance(field_type, msgspec.inspect.LiteralType) else ()
            fields[prefix + field.name] = FieldInfo(description=description, choices=tuple(choices))
    return fields
