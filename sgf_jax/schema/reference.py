"""Lists a config's fields with their values and descriptions.

`python -m sgf_jax.schema.reference` prints docs/config-reference.md.
"""

from typing import Any, NamedTuple

from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.fields import flatten_fields, list_fields
from sgf_jax.schema.loading import load_config

_PAGE_INTRODUCTION = """# Config reference

`sgf config C` prints these fields with the values of any config C, and [Configs](configs.md) explains how to set them.
The defaults below are those of `sffnet:n` and `sgfnet:r50`. `make docs` generates this page from the schema.
"""


class FieldDescription(NamedTuple):
    """One row of `sgf config`."""

    name: str
    value: Any
    description: str


def describe_fields(config: ExperimentConfig) -> list[FieldDescription]:
    """Returns every field of `config`, in the schema's order."""
    values = flatten_fields(config)
    rows = [FieldDescription("network", config.network, "The network, which --config chooses.")]
    for name, field in list_fields(type(config)).items():
        choices = f" One of {', '.join(map(str, field.choices))}." if field.choices else ""
        rows.append(FieldDescription(name, values[name], field.description + choices))
    return rows


def format_value(value: object) -> str:
    """Returns `value` as it is typed after `--config.FIELD=`."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}"
    return str(value) or "''"


def format_reference_page() -> str:
    """Returns the Markdown of the manual's config reference."""
    sffnet_rows = describe_fields(load_config("sffnet:n"))
    sgfnet_rows = describe_fields(load_config("sgfnet:r50"))
    sgfnet_values = {row.name: row.value for row in sgfnet_rows}
    lines = [_PAGE_INTRODUCTION, "## Both networks\n", "| field | SFFNet | SGFNet | meaning |", "|---|---|---|---|"]
    for row in sffnet_rows:
        if not row.name.startswith("model."):
            values = f"{format_value(row.value)} | {format_value(sgfnet_values[row.name])}"
            lines.append(f"| `{row.name}` | {values} | {row.description} |")
    for title, rows in (("SFFNet", sffnet_rows), ("SGFNet", sgfnet_rows)):
        lines += [f"\n## {title}'s model\n", "| field | default | meaning |", "|---|---|---|"]
        for row in rows:
            if row.name.startswith("model."):
                lines.append(f"| `{row.name}` | {format_value(row.value)} | {row.description} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(format_reference_page())
