"""The run's length, and the hyperparameters at each step."""

import pytest

from sgf_jax.schema.loading import load_config
from sgf_jax.training.schedule import Schedule, StepHyperparams

# Values for the fields that training would otherwise choose from the data.
RESOLVED_FIELDS = {"train.batch_size": 8, "train.crops_per_image": 1.0, "optimizer.effective_batch_size": 8}


def list_learning_rates(schedule, step_indices):
    return [schedule.get_hyperparams(step_index).learning_rate for step_index in step_indices]


def test_sffnet_paper_schedule():
    schedule = Schedule(load_config("sffnet:n,paper"), image_count=800)
    assert schedule.step_count == 100_000
    assert schedule.warmup_steps == 300
    assert schedule.mosaic_until == 99_000
    expected_at_start = StepHyperparams(
        learning_rate=0,
        bias_learning_rate=0.1,
        momentum=0.8,
        weight_decay=5e-4,
        accumulation=1,
        second_stage=True,
        statistics_gain=1 / 0.03,
        adam_learning_rate_scale=4,
    )
    assert schedule.get_hyperparams(0) == pytest.approx(expected_at_start)
    expected_at_midpoint = expected_at_start._replace(
        learning_rate=5.05e-3, bias_learning_rate=5.05e-3, momentum=0.937, accumulation=8, statistics_gain=1
    )
    assert schedule.get_hyperparams(50_000) == pytest.approx(expected_at_midpoint)
    last_hyperparams = schedule.get_hyperparams(99_999)
    assert last_hyperparams.learning_rate == pytest.approx(1e-4, rel=1e-2)
    assert last_hyperparams.accumulation == 1  # so that the last gradients are applied


def test_short_run_accumulates_fewer_batches():
    overrides = {
        "train.epochs": 15,
        "optimizer.min_updates": 5000,
        "optimizer.warmup_max_fraction": 0.1,
        "augment.max_fraction_without_mosaic": 0.15,
    }
    schedule = Schedule(load_config("sffnet:n,paper", overrides), image_count=480)
    assert schedule.step_count == 900
    assert schedule.warmup_steps == 90
    assert schedule.accumulation == 1
    assert schedule.mosaic_until == 765
    assert schedule.validation_interval == 300


@pytest.mark.parametrize(("step_count", "expected_interval"), [(3, 1), (18, 6), (4000, 1334), (60_000, 5000)])
def test_default_run_validates_several_times(step_count, expected_interval):
    schedule = Schedule(load_config("sffnet:n", RESOLVED_FIELDS | {"train.steps": step_count}), image_count=2)
    assert schedule.validation_interval == expected_interval


def test_learning_rate_is_constant_and_then_decays_to_zero():
    overrides = {"train.steps": 1000, "optimizer.learning_rate": 0.01, "optimizer.hold_fraction": 0.4}
    schedule = Schedule(load_config("sffnet:n", RESOLVED_FIELDS | overrides), image_count=2)
    assert list_learning_rates(schedule, [15, 30, 400, 700, 1000]) == pytest.approx([0.005, 0.01, 0.01, 0.005, 0])


def test_sgfnet_paper_schedule_has_a_constant_learning_rate_for_ten_epochs():
    schedule = Schedule(load_config("sgfnet:r50,paper"), image_count=1600)
    assert list_learning_rates(schedule, [0, 1000, 3500]) == pytest.approx([1e-4, 1e-4, 5e-5])
    assert schedule.get_hyperparams(2250).learning_rate == pytest.approx(8.5355e-5, rel=1e-4)
    assert not schedule.get_hyperparams(999).second_stage
    assert schedule.get_hyperparams(1000).second_stage
    assert schedule.get_hyperparams(7).weight_decay == 0.05
