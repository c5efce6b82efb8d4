"""Loading and validating configs, the hints for unknown fields, and `sgf config`."""

from pathlib import Path

import pytest

from sgf_jax.cli.main import run
from sgf_jax.errors import UserError
from sgf_jax.schema.fields import flatten_fields
from sgf_jax.schema.hints import RENAMED_FIELDS
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.reference import format_reference_page

TRAIN_COMMAND = ("train", "--config=sffnet:n", "--data=unused", "--workdir=unused")


def test_overrides_are_converted_to_their_fields_types():
    overrides = {
        "train.epochs": "15",
        "optimizer.learning_rate": "1e-3",
        "augment.mosaic": "0",
        "model.deie": "false",
        "model.block": "plain",
    }
    config = load_config("sffnet:s,paper", overrides)
    assert (config.train.epochs, config.optimizer.learning_rate, config.augment.mosaic) == (15, 1e-3, 0.0)
    assert (config.model.deie, config.model.block, config.model.width) == (False, "plain", 0.5)
    assert config.eval.max_detections == 300


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ("sffnet:n", {"train.epoch": "3"}, "Did you mean --config.train.epochs"),
        ("sffnet:n", {"train.epochs": "many"}, "train.epochs is 'many': expected `int`"),
        ("sffnet:n", {"train.image_size": "100"}, "a multiple of 32"),
        ("sffnet:n", {"augment.flip": "2"}, "augment.flip is 2.0: expected `float` <= 1"),
        ("sffnet:n", {"optimizer.learning_rate": float("nan")}, "optimizer.learning_rate is nan"),
        ("sffnet:n", {"optimizer.name": "lion"}, "optimizer.name is 'lion': expected one of adamw, "),
        ("sffnet:n", {"optimizer.name": "muon"}, "Use --config.optimizer.name=orthogonal_adam"),
        ("sffnet:n,quick", {"eval.nms_iou_threshold": "0"}, "there is no NMS-free head"),
        ("sgfnet:n", {"eval.box_voting": "true"}, "is for SFFNet's axis-aligned boxes"),
        ("sffnet:q", {}, r"give one scale \(n, s, m, b, l, x\)"),
        ("sffnet:m,yolov10", {}, "exists at scales n and s"),
        ("sgfnet:r18,r50", {}, r"give one scale \(r50, r18, n\)"),
        ("sgfnet:n", {"model.attention.heads": "3"}, "must be a divisor"),
        ("yolo", {}, "no such config"),
    ],
)
def test_invalid_config_error_names_the_cause(config, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(config, overrides)


@pytest.mark.parametrize("flag_template", ["--config.{}=1", "--{}=1", "{}=1"])
@pytest.mark.parametrize(
    ("guess", "expected_field"),
    [
        ("lr", "optimizer.learning_rate"),
        ("lr0", "optimizer.learning_rate"),
        ("train.lr", "optimizer.learning_rate"),
        ("learning_rate", "optimizer.learning_rate"),
        ("ema", "optimizer.ema_decay"),
        ("ema_decay", "optimizer.ema_decay"),
        ("epochs", "train.epochs"),
        ("batch", "train.batch_size"),
        ("batchsize", "train.batch_size"),
        ("imgsz", "train.image_size"),
        ("eval.imgsz", "eval.image_size"),
    ],
)
def test_guessed_field_leads_to_the_right_one(guess, expected_field, flag_template, run_failing_cli):
    message = run_failing_cli(*TRAIN_COMMAND, flag_template.format(guess))
    assert f"Did you mean --config.{expected_field}?" in message


@pytest.mark.parametrize("guess", ["mixup", "device", "dropout", "project", "freeze"])
def test_unrelated_name_gets_no_suggestion(guess, run_failing_cli):
    assert "Did you mean" not in run_failing_cli(*TRAIN_COMMAND, f"--config.{guess}=1")


def test_flag_of_a_prediction_leads_to_an_eval_field(run_failing_cli):
    message = run_failing_cli("predict", "RUN", "a.jpg", "--out=unused", "--imgsz=640")
    assert "Did you mean --config.eval.image_size?" in message


@pytest.mark.parametrize(("former_name", "current_name"), RENAMED_FIELDS.items())
def test_renamed_field_is_refused_with_its_new_name(former_name, current_name):
    with pytest.raises(UserError, match=f"has been renamed. Use --config.{current_name}"):
        load_config("sgfnet:n", {former_name: 1})


def test_config_file_takes_an_argument_and_its_errors_name_the_line(tmp_path):
    path = tmp_path / "my config.py"
    path.write_text(
        "from sgf_jax.configs import sffnet\n"
        "def get_config(seed):\n"
        "    config = sffnet.get_config('s')\n"
        "    config.seed = int(seed)\n"
        "    return config\n"
    )
    assert load_config(f"{path}:7").seed == 7
    with pytest.raises(UserError, match="line 4: ValueError"):
        load_config(f"{path}:seven")


@pytest.mark.parametrize("statement", ["config.optimizer.rate = 0.01", "config.optimizer.rate *= 2"])
def test_config_file_with_a_renamed_field_gets_its_new_name(statement, tmp_path):
    path = tmp_path / "config.py"
    path.write_text(
        f"from sgf_jax.configs import sffnet\ndef get_config():\n    config = sffnet.get_config()\n    {statement}\n"
    )
    with pytest.raises(UserError, match=r"line 4: .* Use --config.optimizer.learning_rate"):
        load_config(str(path))


@pytest.mark.parametrize("config", ["sffnet:s,paper", "sgfnet:r18"])
def test_config_command_describes_every_field(config, run_json_cli, capsys):
    fields = run_json_cli("config", config, "--config.seed=7")
    assert {name: field["value"] for name, field in fields.items()} == flatten_fields(load_config(config, {"seed": 7}))
    assert all(field["description"].endswith(".") for field in fields.values())
    assert run(["config", config]) == 0
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.split()[0] for row in rows] == list(fields)


def test_reference_page_matches_the_schema():
    page = Path(__file__).parents[2] / "docs/config-reference.md"
    assert page.read_text() == format_reference_page() + "\n", "Run `make docs`."
