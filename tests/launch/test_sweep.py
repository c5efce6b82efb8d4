"""`sgf launch sweep`: which trials it runs, and in which directories. No test here trains a model."""

import tarfile
from pathlib import Path

import pytest

from sgf_jax.cli.main import run
from sgf_jax.launch import sweep
from sgf_jax.launch.papers import TABLES
from sgf_jax.launch.study import AblationStudy
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.runs.metadata import BestCheckpoint, RunMetadata, TrainingStart
from sgf_jax.schema.loading import load_config
from tests.runs.test_stored import STORED
from tests.samples import read_file_contents

DATA_PATH = "my data; $(touch injected) 'é' `x`"
TRAIN_ARGV = ["train", "--config=sffnet:n", "--data", DATA_PATH]


def write_run(directory, config, *, finished=True, data=DATA_PATH):
    """Writes only run.json, from which a sweep reads a trial's state."""
    metadata = RunMetadata(
        config=config,
        class_names=("car",),
        training_scale=1.0,
        training_images="",
        second_stage_from=0,
        starts=(TrainingStart(step=0, devices="", versions={}, commit=None, data=data),),
        finished=finished,
        best=BestCheckpoint(step=1, score=2.0),
    )
    directory.mkdir()
    RunDirectory(directory).write_metadata(metadata)


def list_trial_names(commands):
    workdir_flags = [argument for command in commands for argument in command if argument.startswith("--workdir=")]
    return [Path(flag).name for flag in workdir_flags]


def test_sweep_skips_only_runs_that_finished_with_the_same_config_and_data(run_dry_launch, tmp_path):
    def write_trial(seed, wpm_kernel=15, **run_options):
        config = load_config("sffnet:n", {"model.wpm_kernel": wpm_kernel, "seed": seed})
        write_run(tmp_path / f"model.wpm_kernel=15,seed={seed}", config, **run_options)

    write_trial(seed=0)
    write_trial(seed=1, finished=False)
    write_trial(seed=2, wpm_kernel=7)
    write_trial(seed=3, data="other data")
    sweep_flags = ["--out", tmp_path, "--vary", "model.wpm_kernel"]

    commands = run_dry_launch("sweep", *sweep_flags, 15, "--seeds", 0, 3, argv=TRAIN_ARGV)
    assert list_trial_names(commands) == ["model.wpm_kernel=15,seed=3"]

    commands = run_dry_launch("sweep", *sweep_flags, 15, 31, "--seeds", 0, 1, 2, argv=TRAIN_ARGV)
    expected_flags = [
        [f"--config.model.wpm_kernel={wpm_kernel}", f"--config.seed={seed}"]
        for wpm_kernel, seed in [(15, 1), (15, 2), (31, 0), (31, 1), (31, 2)]
    ]
    assert [command[-2:] for command in commands] == expected_flags
    assert commands[0][3:8] == [*TRAIN_ARGV, f"--workdir={tmp_path}/model.wpm_kernel=15,seed=1"]


def test_sweep_continues_after_a_failed_trial(tmp_path, monkeypatch):
    exit_statuses = [1, 0]
    monkeypatch.setattr(sweep, "run_processes", lambda _: exit_statuses.pop(0))
    assert run(["launch", "sweep", f"--out={tmp_path}", "--seeds", "0", "1", "--", *TRAIN_ARGV]) == 2
    assert not exit_statuses


def test_sweep_wraps_a_launcher_and_percent_encodes_values(run_dry_launch, tmp_path):
    argv = ["launch", "slurm", "--gpus=8", "--", *TRAIN_ARGV]
    (command,) = run_dry_launch("sweep", "--out", tmp_path, "--vary", "data.infrared_folder", "../a b", argv=argv)
    assert command[3:-1] == [*argv, f"--workdir={tmp_path}/data.infrared_folder=..%2Fa%20b"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--vary", "model.wpm_kernal", 1, "--", *TRAIN_ARGV], "Did you mean --config.model.wpm_kernel?"),
        (["--vary", "optimizer.rate", 0.1, "--", *TRAIN_ARGV], "--config.optimizer.learning_rate"),
        (["--seeds", 1, "--", *TRAIN_ARGV, "--workdir=run"], "no --workdir"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_trial_runs(arguments, expected_message, tmp_path, run_failing_cli):
    assert expected_message in run_failing_cli("launch", "sweep", "--out", tmp_path, *arguments)


def test_finished_legacy_sweep_reports_its_scores_without_training(tmp_path, monkeypatch, capsys):
    """The archive has a sweep over `optimizer.rate`, which release 0.1.0 trained."""
    with tarfile.open(STORED / "sweep.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    original_contents = read_file_contents(tmp_path)
    monkeypatch.setattr(sweep, "run_processes", lambda commands: pytest.fail(f"A trial was started: {commands}"))
    sweep_flags = [f"--out={tmp_path}/sweep", "--vary", "optimizer.learning_rate", "0.01", "0.02"]

    assert run(["launch", "sweep", *sweep_flags, "--", "train", "--config=sffnet:n", "--data=visdrone"]) == 0

    table_rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["optimizer.rate=0.02", "0.04"] in table_rows
    assert read_file_contents(tmp_path) == original_contents


@pytest.mark.parametrize(
    ("config_name", "field_name", "existing_fields", "expected_field"),
    [
        ("sffnet:n", "optimizer.learning_rate", [], "optimizer.learning_rate"),
        ("sffnet:n", "optimizer.learning_rate", ["optimizer.rate"], "optimizer.rate"),
        (
            "sffnet:n",
            "optimizer.learning_rate",
            ["optimizer.rate", "optimizer.learning_rate"],
            "optimizer.learning_rate",
        ),
        ("sffnet:n", "eval.nms_iou_threshold", ["eval.nms", "model.nms_overlap"], "eval.nms"),
        ("sgfnet:n", "eval.nms_iou_threshold", ["eval.nms", "model.nms_overlap"], "model.nms_overlap"),
        ("sgfnet:n", "eval.min_score", ["model.min_score"], "model.min_score"),
    ],
)
def test_unfinished_trial_resumes_in_its_legacy_directory(
    config_name, field_name, existing_fields, expected_field, run_dry_launch, tmp_path
):
    config = load_config(config_name, {field_name: 0.5})
    for existing_field in existing_fields:
        write_run(tmp_path / f"{existing_field}=0.5,seed=0", config, finished=False)
    argv = ["train", f"--config={config_name}", "--data", DATA_PATH]

    (command,) = run_dry_launch("sweep", "--out", tmp_path, "--vary", field_name, 0.5, "--seeds", 0, argv=argv)

    assert command[-3:] == [
        f"--workdir={tmp_path}/{expected_field}=0.5,seed=0",
        f"--config.{field_name}=0.5",
        "--config.seed=0",
    ]


def test_study_scores_the_finished_run_in_a_legacy_directory(tmp_path, monkeypatch):
    legacy_directory = tmp_path / "sgfnet-r50,paper,optimizer.first_stage_share=0.25,seed=0"
    write_run(legacy_directory, load_config("sgfnet:r50,paper", {"optimizer.first_stage_fraction": 0.25}))
    monkeypatch.setattr("sgf_jax.launch.study._evaluate_run", lambda workdir, _: {"workdir": workdir})

    study = AblationStudy(TABLES["sgfnet-11"], ["train", "--data", DATA_PATH], str(tmp_path), seeds=["0"])

    # The rows have first stages of 0, 5, 10, 15 and 20 of 60 epochs.
    assert study.collect_metrics() == [[], [], [], [{"workdir": str(legacy_directory)}], []]
    assert len(sweep.list_unfinished_trials(study.trials)) == 4


def test_trial_with_a_renamed_value_resumes_in_its_legacy_directory(run_dry_launch, tmp_path):
    write_run(tmp_path / "optimizer.name=muon", load_config("sffnet:n"), finished=False)
    sweep_flags = ["--out", tmp_path, "--vary", "optimizer.name", "orthogonal_adam"]
    assert list_trial_names(run_dry_launch("sweep", *sweep_flags, argv=TRAIN_ARGV)) == ["optimizer.name=muon"]
