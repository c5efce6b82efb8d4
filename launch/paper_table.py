"""The description of a paper's results table, from which `sgf launch sweep --paper` reproduces it."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

FieldValues = Mapping[str, Any]  # values by dotted config field name

_NO_OVERRIDES: FieldValues = MappingProxyType({})


class TableRow(NamedTuple):
    """One experiment of a table.

    Attributes:
        label: The text in the first column.
        published_values: The paper's values, in the order of the table's `metric_names`. Trailing ones may be missing.
        train_overrides: The config fields that are set for training.
        eval_overrides: The config fields that are set only for scoring.
        metrics_section: The keys of the section of `sgf eval --json` that has the row's metrics, such as
            `("per_class", "car")`. By default, the row has the overall metrics.
        config: A config that replaces the table's.
    """

    label: str
    published_values: Sequence[float]
    train_overrides: FieldValues = _NO_OVERRIDES
    eval_overrides: FieldValues = _NO_OVERRIDES
    metrics_section: tuple[str, ...] = ()
    config: str = ""


class PaperTable(NamedTuple):
    """A table's rows and columns, and how its runs are trained and scored.

    Attributes:
        title: The caption that is printed above the results.
        metric_names: The columns, as keys of `sgf eval --json`, or `phi` from the training log.
        rows: The experiments. Each is tested for a significant difference from the first, on the first metric.
        config: The config to which the rows' overrides apply.
        split: The name of the split to score.
        protocol: The evaluation protocol.
    """

    title: str
    metric_names: Sequence[str]
    rows: Sequence[TableRow]
    config: str
    split: str
    protocol: str


def create_rows_for_field(field_name: str, published_by_value: Mapping[Any, Sequence[float]]) -> list[TableRow]:
    """Returns a row for each value of one config field, with a label such as `wpm_kernel 31`."""
    short_name = field_name.rpartition(".")[2]
    return [
        TableRow(f"{short_name} {value}", published_values, train_overrides={field_name: value})
        for value, published_values in published_by_value.items()
    ]
