"""Functions that train, interrupt and compare tiny runs."""

import json

import jax
import numpy as np
import pytest

from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import get_abstract_variables
from sgf_jax.runs.checkpoints import load_weights
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.training import loop
from sgf_jax.training.monitor import TrainingMonitor
from tests.samples import SFFNET


class SimulatedCrashError(Exception):
    """An error that the trainer does not handle."""


def raise_simulated_crash(*_):
    raise SimulatedCrashError


def train_sffnet(data, workdir, **overrides):
    """Trains the tiny SFFNet. In the keywords, a double underscore stands for a dot."""
    loop.train(SFFNET.load_config(**overrides), data, workdir)


def call_after_step(monkeypatch, target_step, callback):
    """Makes the trainer call `callback` after `target_step`, before that step is validated or saved."""
    original_record_step = TrainingMonitor.record_step

    def record_step(self, step, metrics):
        original_record_step(self, step, metrics)
        if step == target_step:
            callback()

    monkeypatch.setattr(TrainingMonitor, "record_step", record_step)


def train_until_crash(config, data, workdir, *, crash_step):
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(SimulatedCrashError):
        call_after_step(monkeypatch, crash_step, raise_simulated_crash)
        loop.train(config, data, workdir)


def read_metrics(workdir):
    """Returns the lines of metrics.jsonl. Unlike `RunDirectory.read_metrics`, it fails on a truncated line."""
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def read_metric(workdir, name):
    """Returns one metric's value in each line of metrics.jsonl, or None where the line lacks it."""
    return [line.get(name) for line in read_metrics(workdir)]


def get_newest_steps(workdir):
    """Returns the step of the newest checkpoint in each series, or None for an empty series."""
    directory = RunDirectory(workdir)
    return {series: max(directory.list_steps(series), default=None) for series in ("latest", "best")}


def load_run_variables(workdir):
    directory = RunDirectory(workdir)
    metadata = directory.read_metadata()
    model = build_model(metadata.config, len(metadata.class_names))
    return load_weights(directory, get_abstract_variables(model))


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_same_weights(workdir, expected_workdir):
    assert_trees_equal(load_run_variables(workdir), load_run_variables(expected_workdir))
