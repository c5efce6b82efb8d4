"""Prints results as tables on standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

from sgf_jax.console import truncate_list
from sgf_jax.evaluation.scores import Metrics, Scores
from sgf_jax.schema.reference import FieldDescription, format_value

if TYPE_CHECKING:
    from sgf_jax.reports.inspection import Inspection
    from sgf_jax.reports.model_info import ModelInfo

_METRIC_COLUMNS = ("AP", "AP50", "AP75", "angle_error")
_SPLIT_COUNTS = ("images", "objects", "ignored_regions", "difficult", "images_without_objects", "most_objects")
_MAX_LISTED_FILES = 50
_UNLIMITED_WIDTH = 10_000


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table whose first column holds names, and whose other columns are right-aligned."""
    value_columns = [Column(name, justify="right") for name in header[1:]]
    _print_rows([Column(header[0]), *value_columns], rows)


def print_config(fields: Sequence[FieldDescription]) -> None:
    """Prints a row per config field, with its value and its meaning."""
    columns = [Column("field", no_wrap=True), Column("value", overflow="fold"), Column("meaning")]
    _print_rows(columns, [(field.name, format_value(field.value), field.description) for field in fields])


def print_model_info(model_info: "ModelInfo") -> None:
    """Prints the parameters and the GFLOPs of each module, and their totals."""
    rows = [(name, f"{cost.parameters:,}", f"{cost.gflops:.2f}") for name, cost in model_info.modules.items()]
    rows.append(("total", f"{model_info.parameters:,}", f"{model_info.gflops:.2f}"))
    print_table(header=("module", "parameters", "GFLOPs"), rows=rows)
    if model_info.training_parameters != model_info.parameters:
        print(f"With the modules that only training uses, there are {model_info.training_parameters:,} parameters.")


def print_scores(scores: Scores, subject: str) -> None:
    """Prints each breakdown of `scores`, and then the overall metrics. `subject` names the scored images."""
    source = f", from {' and '.join(scores.modalities)}" if scores.modalities else ""
    print(f"Scores on {subject}, under the {scores.protocol} protocol: {scores.images} images{source}")
    if scores.trained_images:
        print(f"The run trained on {len(scores.trained_images)} of them.")
    print()
    metric_names = [name for name in _METRIC_COLUMNS if name in scores.overall]
    breakdowns = {
        "class": scores.per_class,
        "size": scores.per_size,
        "aspect ratio": scores.per_aspect,
        "group": scores.per_group,
    }
    for title, breakdown in breakdowns.items():
        if breakdown:
            rows = [(name, *_format_metrics(metrics, metric_names)) for name, metrics in breakdown.items()]
            print_table(header=(title, *metric_names), rows=rows)
            print()
    print("  ".join(f"{name} {value:.2f}" for name, value in scores.overall.items() if value is not None))


def print_inspection(inspection: "Inspection") -> None:
    """Prints a data set's statistics with a column per split, and then what was found wrong with it."""
    box_type = "rotated" if inspection.rotated else "axis-aligned"
    print(f"{inspection.format}: {box_type} boxes in {' and '.join(inspection.modalities)} images")
    splits = inspection.splits.values()
    columns_by_title: dict[str, Sequence[Mapping[str, float]]] = {
        "count": [{name.replace("_", " "): getattr(split, name) for name in _SPLIT_COUNTS} for split in splits],
        "class": [split.per_class for split in splits],
        "size": [split.per_size for split in splits],
        "side in pixels": [split.sides for split in splits],
        "skipped": [split.skipped for split in splits],
    }
    for title, columns in columns_by_title.items():
        row_names = dict.fromkeys(name for column in columns for name in column)
        rows = [(name, *(f"{column.get(name, 0):,.0f}" for column in columns)) for name in row_names]
        if rows:
            print()
            print_table(header=(title, *inspection.splits), rows=rows)

    print()
    for name, split in inspection.splits.items():
        for message in truncate_list(split.unreadable, max_count=_MAX_LISTED_FILES):
            print(f"Left out of {name}: {message}")
        if not split.has_images:
            print(f"The {name} split has labels and no images.")
    if "train" in inspection.splits and "val" not in inspection.splits:
        print("There is no val split, so training holds out the fraction of its images that data.holdout gives.")
    for message in truncate_list(inspection.in_two_splits, max_count=_MAX_LISTED_FILES):
        print(message)
    for path in inspection.pictures:
        print(f"See {path}")


def _format_metrics(metrics: Metrics, names: Sequence[str]) -> list[str]:
    return ["-" if metrics[name] is None else f"{metrics[name]:.2f}" for name in names]


def _print_rows(columns: Sequence[Column], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH  # so that a row stays on one line, for grep
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
