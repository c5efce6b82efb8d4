"""Reproduces a paper's table: creates its trials, scores the finished ones, and compares with the published values."""

import csv
import functools
import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.partition import open_labels_for_scoring, open_scored_split
from sgf_jax.errors import UserError
from sgf_jax.input_pipeline.resizing import find_content_window
from sgf_jax.launch.commands import SGF_COMMAND
from sgf_jax.launch.paper_table import PaperTable, TableRow
from sgf_jax.launch.sweep import Trial, create_trial, parse_sweep_command
from sgf_jax.launch.train_flags import format_override_flags
from sgf_jax.prefetch import prefetch_map
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.schema.fields import flatten_fields
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.sections import DataConfig
from sgf_jax.schema.trust import get_custom_code

RunMetrics = Mapping[str, Any]  # the output of `sgf eval --json` for one run, or a section of it

DEFAULT_SEEDS = ("0", "1", "2")

# Each lighting group's upper quantile of image brightness, from the group sizes that the SGFNet paper reports.
_LIGHTING_QUANTILES = {"night": 0.35, "twilight": 0.48, "day": 1.0}
_EMPTY_CELL = "-"


class AblationStudy:
    """A sweep over the rows of a paper's table, with one trial per row and seed.

    A trial is named after its config and the fields that its row changes, such as
    `sffnet-s,paper,model.wpm=False,seed=0`. So tables with the same output directory share their common runs.

    Attributes:
        table: The table to reproduce.
        has_custom_config: Whether the command overrides the table's config or any of its fields.
        trials_by_row: Each row's trials, in the order of the seeds.
        trials: All distinct trials. Rows that differ only in their scoring have the same ones.
    """

    def __init__(self, table: PaperTable, argv: Sequence[str], output_directory: str, seeds: Sequence[str]) -> None:
        """Loads the configs of all trials. `argv` ends in a `train` command, whose `--config` is optional."""
        self._train_flags = parse_sweep_command(argv, default_config=table.config)
        self.table = table
        self.has_custom_config = bool(self._train_flags.overrides) or self._train_flags.config != table.config
        self.trials_by_row = [self._create_row_trials(row, argv, output_directory, seeds) for row in table.rows]
        trials_by_name = {trial.name: trial for row_trials in self.trials_by_row for trial in row_trials}
        self.trials = list(trials_by_name.values())

    @property
    def _data_config(self) -> DataConfig:
        return self.trials[0].config.data  # no row changes a data field

    def check_data(self) -> None:
        """Raises a `UserError` if the table's split cannot be scored, which would otherwise show after all training."""
        open_labels_for_scoring(Dataset(self._train_flags.data, self._data_config), self.table.split)

    def collect_metrics(self) -> list[list[RunMetrics]]:
        """Scores the finished trials, and returns their metrics by row and then by seed."""
        evaluate_run = functools.cache(_evaluate_run)  # rows may report different metrics of the same run
        metrics_by_row = []
        with tempfile.TemporaryDirectory() as temporary_directory:
            table_flags = self._prepare_eval_flags(Path(temporary_directory))
            for row, row_trials in zip(self.table.rows, self.trials_by_row, strict=True):
                row_metrics = []
                for trial in row_trials:
                    if not trial.read_finished_run():
                        continue
                    # `sgf eval` imports a run's custom modules only if the command names them.
                    override_flags = format_override_flags({**row.eval_overrides, **get_custom_code(trial.config)})
                    metrics = evaluate_run(trial.workdir, (*table_flags, *override_flags))
                    row_metrics.append(_select_section(metrics, row.metrics_section))
                metrics_by_row.append(row_metrics)
        return metrics_by_row

    def _create_row_trials(
        self, row: TableRow, argv: Sequence[str], output_directory: str, seeds: Sequence[str]
    ) -> list[Trial]:
        config_name = row.config or self._train_flags.config
        base_fields = flatten_fields(load_config(config_name, self._train_flags.overrides))
        # Sorting the fields and omitting the unchanged ones gives equal configs equal names.
        changed_fields = {
            field_name: value
            for field_name, value in sorted(row.train_overrides.items())
            if value != base_fields[field_name]
        }
        row_argv = [*argv, f"--config={config_name}"]
        name_prefix = config_name.replace(":", "-").replace("/", "-") + ","
        return [
            create_trial(row_argv, output_directory, changed_fields | {"seed": seed}, name_prefix=name_prefix)
            for seed in dict.fromkeys(seeds)
        ]

    def _prepare_eval_flags(self, temporary_directory: Path) -> list[str]:
        """Returns the `sgf eval` flags that all rows share, and writes the `--groups` file if a row needs it."""
        data = self._train_flags.data
        flags = [f"--data={data}", f"--split={self.table.split}", f"--protocol={self.table.protocol}"]
        if any("per_group" in row.metrics_section for row in self.table.rows):
            groups_path = temporary_directory / "lighting.csv"
            write_lighting_groups(data, self._data_config, self.table.split, groups_path)
            flags.append(f"--groups={groups_path}")
        return flags


def format_summary(table: PaperTable, metrics_by_row: Sequence[Sequence[RunMetrics]]) -> list[list[str]]:
    """Returns the cells of the result table, beginning with its header.

    Each metric has two columns: its mean and sample standard deviation over the seeds, and its published value. The
    last column is the p-value of Welch's t-test between a row and the first row, on the table's first metric.
    """
    header = ["row", "seeds"]
    for metric_name in table.metric_names:
        header += [metric_name, "paper"]
    summary = [[*header, "p"]]
    tested_metric = table.metric_names[0]
    baseline_values = _list_values(metrics_by_row[0], tested_metric)
    for row_index, (row, row_metrics) in enumerate(zip(table.rows, metrics_by_row, strict=True)):
        published_values = dict(zip(table.metric_names, row.published_values, strict=False))
        cells = [row.label, str(len(row_metrics))]
        for metric_name in table.metric_names:
            cells.append(_format_mean_and_std(_list_values(row_metrics, metric_name)))
            cells.append(str(published_values.get(metric_name, _EMPTY_CELL)))
        # Rows for classes or groups come from the same runs, so they are not independent samples.
        if row_index == 0 or row.metrics_section:
            cells.append(_EMPTY_CELL)
        else:
            cells.append(_format_p_value(_list_values(row_metrics, tested_metric), baseline_values))
        summary.append(cells)
    return summary


def write_lighting_groups(data: str, data_config: DataConfig, split_name: str, output_path: Path) -> None:
    """Writes the CSV file for `sgf eval --groups` that assigns each image to night, twilight or day.

    The SGFNet paper gives the groups' sizes but no assignment rule, so images are ranked by mean RGB brightness.
    """
    split, _ = open_scored_split(Dataset(data, data_config), split_name, manifest=None, names_digest="")

    def measure_brightness(image_index: int) -> float:
        images = split.decode_images(split[image_index], ["rgb"])
        # The default data config excludes DroneVehicle's white border, even if training keeps it.
        left, top, right, bottom = find_content_window(images, DataConfig())
        return float(images["rgb"][top:bottom, left:right].mean())

    brightness = list(prefetch_map(measure_brightness, range(len(split))))
    ranks = np.argsort(np.argsort(brightness, kind="stable"))
    quantiles = (ranks + 0.5) / len(split)
    group_names = list(_LIGHTING_QUANTILES)
    group_indices = np.searchsorted(list(_LIGHTING_QUANTILES.values()), quantiles)
    with output_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for record_summary, group_index in zip(split.summary.entries, group_indices, strict=True):
            writer.writerow([record_summary.name, group_names[group_index]])


def _evaluate_run(workdir: str, flags: Sequence[str]) -> RunMetrics:
    """Returns the output of `sgf eval`, with `phi`, the orthogonality of SGFNet's bands at the last logged step."""
    command = [*SGF_COMMAND, "eval", *flags, "--json", "--", workdir]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if process.returncode != 0:
        raise UserError(
            f"`sgf eval` failed for {workdir} with exit status {process.returncode}. Repeat the command to retry."
        )
    training_log = RunDirectory(workdir).read_metrics()
    orthogonality = training_log[-1].get("phi") if training_log else None
    return json.loads(process.stdout) | {"phi": orthogonality}


def _select_section(metrics: RunMetrics, keys: Sequence[str]) -> RunMetrics:
    """Returns the nested dictionary at `keys`, which is empty if the data has no such class or group."""
    for key in keys:
        metrics = metrics.get(key, {})
    return metrics


def _list_values(row_metrics: Sequence[RunMetrics], metric_name: str) -> list[float]:
    return [metrics[metric_name] for metrics in row_metrics if metrics.get(metric_name) is not None]


def _format_mean_and_std(values: Sequence[float]) -> str:
    if not values:
        return _EMPTY_CELL
    if len(values) == 1:
        return f"{values[0]:.2f}"
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=1):.2f}"


def _format_p_value(values: Sequence[float], baseline_values: Sequence[float]) -> str:
    # The test is undefined for a sample of one value, and if neither sample has any variance.
    if min(len(values), len(baseline_values)) < 2 or not np.ptp(values) + np.ptp(baseline_values) > 0:
        return _EMPTY_CELL
    return f"{stats.ttest_ind(values, baseline_values, equal_var=False).pvalue:.3f}"
