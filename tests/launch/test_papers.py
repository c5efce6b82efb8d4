"""The papers' tables, and the ablation studies that reproduce them."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from sgf_jax import Detector
from sgf_jax.cli.main import run
from sgf_jax.launch.paper_table import PaperTable, TableRow
from sgf_jax.launch.papers import TABLES
from sgf_jax.launch.study import DEFAULT_SEEDS, AblationStudy, format_summary, write_lighting_groups
from sgf_jax.schema.fields import flatten_fields
from sgf_jax.schema.loading import apply_prediction_overrides
from sgf_jax.schema.sections import DataConfig
from tests.samples import SFFNET


def create_study(table_name):
    return AblationStudy(TABLES[table_name], ["train", "--data=DATA"], output_directory="out", seeds=DEFAULT_SEEDS)


@pytest.mark.parametrize("table_name", TABLES)
def test_each_row_is_a_valid_distinct_experiment_with_three_seeds(table_name):
    study = create_study(table_name)
    experiments = set()
    for row, trials in zip(study.table.rows, study.trials_by_row, strict=True):
        assert [trial.config.seed for trial in trials] == [0, 1, 2]
        assert len(row.published_values) <= len(study.table.metric_names)
        eval_config = apply_prediction_overrides(trials[0].config, row.eval_overrides)
        row_overrides = {**row.train_overrides, **row.eval_overrides}
        assert row_overrides.items() <= flatten_fields(eval_config).items()
        experiments.add((eval_config, row.metrics_section))
    assert len(experiments) == len(study.table.rows)


def test_trials_share_a_workdir_exactly_if_their_configs_are_equal():
    trials = [trial for table_name in TABLES for trial in create_study(table_name).trials]
    workdirs = {trial.workdir for trial in trials}
    configs = {trial.config for trial in trials}
    assert len(workdirs) == len(configs) < len(trials)


def test_summary_has_means_standard_deviations_and_p_values():
    rows = [TableRow("a", (1.5, 0.9)), TableRow("b", (4.0,)), TableRow("c", ())]
    table = PaperTable(title="", metric_names=("AP", "phi"), rows=rows, config="", split="", protocol="")
    metrics_by_row = [[{"AP": 1}, {"AP": 2}, {"AP": 3}], [{"AP": 3}, {"AP": 4}, {"AP": 5}], []]
    # For row b, t is 2 / sqrt(2 / 3) with 4 degrees of freedom.
    assert format_summary(table, metrics_by_row) == [
        ["row", "seeds", "AP", "paper", "phi", "paper", "p"],
        ["a", "3", "2.00 ± 1.00", "1.5", "-", "0.9", "-"],
        ["b", "3", "4.00 ± 1.00", "4.0", "-", "-", "0.070"],
        ["c", "0", "-", "-", "-", "-", "-"],
    ]


def test_darkest_images_are_assigned_to_night(dronevehicle, tmp_path):
    data_directory = shutil.copytree(dronevehicle, tmp_path / "data")
    for image_index, gray_level in enumerate((200, 10, 90, 30, 150)):
        image = Image.new("RGB", (96, 96), color=(gray_level,) * 3)
        image.save(data_directory / f"val/valimg/{image_index:05}.jpg")
    groups_path = tmp_path / "lighting.csv"

    write_lighting_groups(str(data_directory), DataConfig(), split_name="val", output_path=groups_path)

    group_names = [group_name for _, group_name in csv.reader(groups_path.read_text().splitlines())]
    assert group_names == ["day", "night", "day", "night", "day"]


@pytest.mark.parametrize(
    ("table_name", "expected_message"),
    [("sgfnet-7", "no labeled test split"), ("sgfnet-12", "sgfnet-15")],
    ids=["missing split", "unknown table"],
)
def test_invalid_study_is_rejected_before_training(
    table_name, expected_message, dronevehicle, tmp_path, run_failing_cli
):
    output_directory = tmp_path / "out"
    sweep_flags = [f"--paper={table_name}", f"--out={output_directory}"]
    assert expected_message in run_failing_cli("launch", "sweep", *sweep_flags, "--", "train", "--data", dronevehicle)
    assert not output_directory.exists()


@pytest.mark.slow
def test_study_trains_the_missing_seed_and_scores_both(sffnet_run, visdrone, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)
    kernel_table = TABLES["sffnet-6"]
    default_rows = [row for row in kernel_table.rows if row.label == "wpm_kernel 31"]
    monkeypatch.setitem(TABLES, "mini", kernel_table._replace(rows=default_rows))
    shutil.copytree(sffnet_run, tmp_path / "sffnet-n,seed=0")
    sweep_flags = ["--paper=mini", f"--out={tmp_path}", "--seeds", "0", "1"]
    capsys.readouterr()

    assert run(["launch", "sweep", *sweep_flags, "--", "train", f"--data={visdrone}", *SFFNET.flags]) == 0

    stdout, stderr = capsys.readouterr()
    assert "1 of 2 runs have finished" in stderr
    assert "not the paper's" in stdout
    best_scores = [json.loads(path.read_text())["best"]["score"] for path in tmp_path.glob("*/run.json")]
    expected_cell = f"{np.mean(best_scores):.2f} ± {np.std(best_scores, ddof=1):.2f}"
    _header, row = csv.reader((tmp_path / "mini.csv").read_text(encoding="utf-8-sig").splitlines())
    assert row[:4] == ["wpm_kernel 31", "2", expected_cell, "31.6"]


@pytest.mark.xdist_group("sffnet")
def test_half_quality_averages_single_pixel_stripes(sffnet_run):
    striped_image = np.zeros((96, 96, 3), np.uint8)
    striped_image[::2] = 200
    detector = Detector.load(sffnet_run, {"eval.quality": 0.5})
    network_input = detector.prepare_image({"rgb": striped_image}).get_letterboxed_tile()
    assert (network_input.pixels == 100).all()
