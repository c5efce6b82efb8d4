"""The training loop: its outputs, resuming, interrupts, early stopping and divergence."""

import shutil
import signal

import filelock
import jax
import pytest

from sgf_jax.errors import UserError
from sgf_jax.evaluation.scores import Scores
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.runs.orbax_io import read_item
from sgf_jax.training import loop
from tests.samples import SFFNET, SGFNET, read_file_contents
from tests.training.training_runs import (
    assert_trees_equal,
    call_after_step,
    get_newest_steps,
    read_metric,
    read_metrics,
    train_sffnet,
    train_until_crash,
)


def test_run_directory_has_metrics_events_and_checkpoints(sffnet_run):
    lines = read_metrics(sffnet_run)
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert all(line["loss"] == pytest.approx(line["box"] + line["class"] + line["dfl"]) for line in lines)
    assert ["val/AP" in line for line in lines] == [False, False, False, True]
    event_file = next((sffnet_run / "tensorboard").iterdir())
    assert b"val/AP50" in event_file.read_bytes()
    assert get_newest_steps(sffnet_run) == {"latest": 4, "best": 4}
    metadata = RunDirectory(sffnet_run).read_metadata()
    assert metadata.training_image_size == (96, 96)
    assert metadata.training_scale == pytest.approx(64 / 96)


@pytest.mark.parametrize(
    ("tiny_config", "data_fixture", "run_fixture"),
    [(SFFNET, "visdrone", "sffnet_run"), pytest.param(SGFNET, "dronevehicle", "sgfnet_run", marks=pytest.mark.slow)],
)
def test_resume_after_crash_gives_the_state_of_an_uninterrupted_run(
    tiny_config, data_fixture, run_fixture, tmp_path, request
):
    """SGFNet resumes in its first stage and ends in its second."""
    data = request.getfixturevalue(data_fixture)
    uninterrupted_run = request.getfixturevalue(run_fixture)
    train_until_crash(tiny_config.load_config(train__checkpoint_every=2), data, tmp_path, crash_step=4)
    assert get_newest_steps(tmp_path)["latest"] == 2
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')  # a truncated line

    loop.train(tiny_config.load_config(), data, tmp_path)

    resumed_state = read_item(tmp_path / "checkpoints/latest/4", "state", expected_checksum=None)
    expected_state = read_item(uninterrupted_run / "checkpoints/latest/4", "state", expected_checksum=None)
    assert len(jax.tree.leaves(resumed_state["opt_state"])) >= 3
    assert_trees_equal(resumed_state, expected_state)
    assert read_metric(tmp_path, "loss") == read_metric(uninterrupted_run, "loss")


@pytest.mark.parametrize(
    "signal_numbers", [[signal.SIGINT], [signal.SIGTERM, signal.SIGTERM]], ids=["Ctrl-C", "SIGTERM twice"]
)
def test_stop_signal_saves_the_current_step(visdrone, tmp_path, monkeypatch, signal_numbers):
    def raise_signals():
        for signal_number in signal_numbers:
            signal.raise_signal(signal_number)

    call_after_step(monkeypatch, 3, raise_signals)
    with pytest.raises(KeyboardInterrupt):
        train_sffnet(visdrone, tmp_path)
    assert get_newest_steps(tmp_path)["latest"] == 3


@pytest.mark.slow
def test_longer_resume_keeps_the_stage_boundary_and_logs_the_learning_rate(sgfnet_run, dronevehicle, tmp_path, capsys):
    workdir = shutil.copytree(sgfnet_run, tmp_path / "moved")
    loop.train(SGFNET.load_config(train__steps=8), dronevehicle, workdir)
    metadata = RunDirectory(workdir).read_metadata()
    assert metadata.second_stage_from == 3
    assert get_newest_steps(workdir)["latest"] == 8
    assert "from 4 to 8 steps, so the learning rate changes from 0.0007 to 0.000633" in capsys.readouterr().err
    assert [start.step for start in metadata.starts] == [0, 4]
    for start in metadata.starts:
        assert start.devices == "4 x cpu"
        assert start.versions["jax"] == jax.__version__


@pytest.mark.slow
def test_early_stopping_keeps_the_best_checkpoint(visdrone, tmp_path, monkeypatch):
    validation_aps = iter([1.0, 5.0, 4.0, 3.0])

    def return_next_scores(*_):
        return Scores("coco", dict.fromkeys(["AP", "AP50", "AP75"], next(validation_aps)), {})

    monkeypatch.setattr(loop, "validate", return_next_scores)
    for _ in range(2):  # the second call must find that the run has finished
        train_sffnet(visdrone, tmp_path, train__steps=50, train__validate_every=1, train__early_stopping_validations=2)
        assert get_newest_steps(tmp_path) == {"latest": 4, "best": 2}


@pytest.mark.slow
def test_consecutive_non_finite_steps_stop_training(visdrone, tmp_path):
    with pytest.raises(UserError, match=r"the last 20 steps were not finite.*--config\.optimizer\.learning_rate"):
        train_sffnet(visdrone, tmp_path, train__steps=100, optimizer__learning_rate=1e30)
    last_line = read_metrics(tmp_path)[-1]
    assert last_line["loss"] is None
    assert last_line["skipped_steps"] >= 19


def test_locked_or_foreign_directory_is_refused_and_unchanged(visdrone, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="Another process is training"):
        train_sffnet(visdrone, tmp_path)
    (tmp_path / "metrics.jsonl").write_text("foreign content")
    with pytest.raises(UserError, match="holds another model's"):
        train_sffnet(visdrone, tmp_path)
    assert list(read_file_contents(tmp_path).values()) == [b"foreign content"]
