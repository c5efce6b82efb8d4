"""Renders the report from page.html: one self-contained HTML file, with no script and no network request."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from sgf_jax.datasets.split import Split
from sgf_jax.evaluation.error_analysis import ErrorAnalysis
from sgf_jax.evaluation.scores import Metrics, Scores
from sgf_jax.media.files import normalize_unicode
from sgf_jax.reports.charts import Line, draw_chart, get_palette_color
from sgf_jax.reports.diagnostics import compute_diagnostics, draw_precision_recall_chart

GENERATOR_TAG = '<meta name="generator" content="sgf report">'  # identifies a file that `sgf report` may replace

# Keys of metrics.jsonl, and the labels of those whose key is not self-explanatory.
_CHARTED_METRICS = ("loss", "val/AP", "val/AP50", "box", "class", "dfl", "angle", "phi", "rate", "images_per_second")
_METRIC_LABELS = {"rate": "learning rate"}
_SUMMARY_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AP50_instance_weighted", "angle_error")
# These config fields are shown even if all runs have the same value.
_MAIN_FIELDS = ("network", "train.image_size", "train.batch_size", "optimizer.name", "eval.image_size")


class RunEvaluation(NamedTuple):
    """A run's results on one split of the data set `dataset_name`."""

    dataset_name: str
    split: Split
    scores: Scores
    error_analysis: ErrorAnalysis


class RunReport(NamedTuple):
    """Everything that the report shows of one run."""

    name: str
    config_fields: Mapping[str, Any]  # by dotted name
    log_entries: Sequence[Mapping[str, float | None]]  # the lines of metrics.jsonl
    evaluation: RunEvaluation | None
    unscored_reason: str  # why `evaluation` is None, or empty


def render_page(runs: Sequence[RunReport]) -> str:
    """Returns the HTML of the report. A run's index in `runs` determines its color."""
    evaluations = {run_index: run.evaluation for run_index, run in enumerate(runs) if run.evaluation}
    all_scores = [evaluation.scores for evaluation in evaluations.values()]
    conditions = {(result.split.summary.names_digest, result.scores.protocol) for result in evaluations.values()}
    diagnostics_by_run = {
        run_index: compute_diagnostics(evaluation.split, evaluation.error_analysis)
        for run_index, evaluation in evaluations.items()
    }
    overall_lines = [
        diagnostics.overall_line._replace(color=get_palette_color(run_index))
        for run_index, diagnostics in diagnostics_by_run.items()
    ]
    field_names = dict.fromkeys(name for run in runs for name in run.config_fields)
    all_settings = {name: [run.config_fields.get(name, "") for run in runs] for name in field_names}
    page = _load_template().render(
        generator_tag=GENERATOR_TAG,
        get_palette_color=get_palette_color,
        runs=runs,
        scored_run_indices=list(evaluations),
        are_scores_comparable=len(conditions) <= 1,
        summary_metrics=[name for name in _SUMMARY_METRICS if any(name in scores.overall for scores in all_scores)],
        training_charts=_draw_training_charts(runs),
        breakdowns={
            "class": _join_breakdowns([scores.per_class for scores in all_scores]),
            "size": _join_breakdowns([scores.per_size for scores in all_scores]),
        },
        comparison_chart=draw_precision_recall_chart(overall_lines) if len(overall_lines) > 1 else None,
        main_settings={
            name: values for name, values in all_settings.items() if name in _MAIN_FIELDS or len(set(values)) > 1
        },
        all_settings=all_settings,
        diagnostics_by_run=diagnostics_by_run,
    )
    return normalize_unicode(page)


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["format_metric"] = lambda value: "-" if value is None else f"{value:.1f}"
    return environment.get_template("page.html")


def _draw_training_charts(runs: Sequence[RunReport]) -> dict[str, str]:
    """Returns a chart's data URL, by its label, for each metric that any run has logged."""
    charts = {}
    for metric_name in _CHARTED_METRICS:
        lines = []
        for run_index, run in enumerate(runs):
            entries = [entry for entry in run.log_entries if entry.get(metric_name) is not None]
            if entries:
                steps = np.array([entry["step"] for entry in entries], float)
                values = np.array([entry[metric_name] for entry in entries], float)
                lines.append(Line(steps, values, color=get_palette_color(run_index)))
        if lines:
            label = _METRIC_LABELS.get(metric_name, metric_name)
            charts[label] = draw_chart(lines, x_label="step", y_label=label)
    return charts


def _join_breakdowns(breakdowns: Sequence[Mapping[str, Metrics]]) -> dict[str, list[Metrics]]:
    """Returns each run's metrics by row name, such as a class. A run that lacks the row has empty metrics."""
    row_names = dict.fromkeys(name for breakdown in breakdowns for name in breakdown)
    return {name: [breakdown.get(name, {}) for breakdown in breakdowns] for name in row_names}
