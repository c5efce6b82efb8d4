"""The conversion of `train.minutes` to a number of steps."""

import json

import pytest

from sgf_jax.cli.main import run
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.training.time_budget import MIN_STEPS, TimeBudget
from tests.samples import SFFNET
from tests.training.test_autoconfig import create_split, resolve_preset
from tests.training.training_runs import read_metric, read_metrics, train_sffnet


@pytest.fixture
def budget():
    """Has time for 4,000 steps of 0.5 s and three validations of 40 s, which start at time 100."""
    config = resolve_preset(create_split([(2048, 1152)], object_size=32), {"train.minutes": 37})
    return TimeBudget(
        config, image_count=1, step_seconds=0.5, validation_seconds=40, first_step_time=100, deadline=2220
    )


def test_step_count_leaves_time_for_the_validations(budget):
    assert budget.compute_step_count(seconds=2120) == 4000
    assert budget.compute_step_count(seconds=-5) == MIN_STEPS


@pytest.mark.parametrize(
    ("current_time", "expected"),
    [
        (600, 4000),  # on time
        (610, 4000),  # 2% late
        (1100, 1880),  # half the speed: the remaining 1,120 s do 560 s of work, of which 120 s are validations
        (350, 8240),  # twice the speed: the remaining 1,870 s do 3,740 s of work
        (5000, 1000 + MIN_STEPS),  # past the deadline
    ],
)
def test_step_count_is_corrected_when_the_speed_changes(budget, current_time, expected):
    assert budget.correct_step_count(4000, step=1000, current_time=current_time) == expected


@pytest.mark.slow
def test_corrected_length_is_stored_and_no_step_is_repeated(visdrone, tmp_path, monkeypatch):
    monkeypatch.setattr(TimeBudget, "compute_step_count", lambda *_: 8)
    monkeypatch.setattr(TimeBudget, "correct_step_count", lambda *_, **__: 5)
    train_sffnet(visdrone, tmp_path, train__steps=0, train__minutes=0.1, train__checkpoint_every=2)
    metadata = RunDirectory(tmp_path).read_metadata()
    assert metadata.config.train.steps == 5
    assert metadata.finished
    assert read_metric(tmp_path, "step") == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_run_with_minutes_stores_its_choices_and_equals_a_run_with_those_steps(visdrone, tmp_path, monkeypatch, capsys):
    measurements = []

    def record_measurement(budget, seconds):
        measurements.append((seconds, budget.step_seconds, budget.validation_seconds))
        return 6

    monkeypatch.setattr(TimeBudget, "compute_step_count", record_measurement)
    monkeypatch.setattr(TimeBudget, "correct_step_count", lambda _, step_count, **__: step_count)
    auto_fields = (
        "train.steps",
        "train.source_size",
        "train.crops_per_image",
        "train.validate_every",
        "eval.image_size",
    )
    overrides = {name: value for name, value in SFFNET.overrides.items() if name not in auto_fields}
    timed_run = tmp_path / "timed"
    argv = [
        "train",
        *SFFNET._replace(overrides=overrides).flags,
        "--config.train.minutes=0.1",
        f"--data={visdrone}",
        f"--workdir={timed_run}",
    ]

    assert run([*argv, "--config.auto.object_size=4"]) == 0
    assert "resized to a long side of 96" in capsys.readouterr().err
    stored_config = json.loads((timed_run / "run.json").read_text())["config"]
    assert stored_config["train"]["steps"] == 6
    assert stored_config["train"]["minutes"] == 0.1
    assert stored_config["eval"]["image_size"] == 96
    assert [line["step"] for line in read_metrics(timed_run) if "val/AP" in line] == [2, 4, 6]

    assert run(argv) == 0
    assert "has finished, at step 6" in capsys.readouterr().err
    assert len(measurements) == 1  # the resume does not measure again
    remaining_seconds, step_seconds, validation_seconds = measurements[0]
    assert remaining_seconds < 6
    assert min(step_seconds, validation_seconds) > 0

    fixed_length_run = tmp_path / "fixed"
    train_sffnet(visdrone, fixed_length_run, train__steps=6, train__source_size=96)
    assert read_metric(fixed_length_run, "loss") == read_metric(timed_run, "loss")
