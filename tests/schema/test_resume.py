"""Which config a resumed run continues with."""

import pytest
from msgspec.structs import replace

from sgf_jax.errors import UserError
from sgf_jax.schema.fields import convert_to_dict, flatten_fields
from sgf_jax.schema.loading import load_config, parse_config
from sgf_jax.schema.resume import list_retained_fields, merge_resumed_config

# What training chose, and a default of an earlier release.
STORED_FIELDS = {"train.batch_size": 32, "train.steps": 900, "eval.image_size": 1024, "optimizer.name": "sgd"}


def list_changes(stored, config, overrides=None):
    """Returns the fields in which the resumed config differs from the stored one."""
    merged = merge_resumed_config(stored, load_config(config, overrides), tuple(overrides or ()))
    stored_fields = flatten_fields(stored)
    return {name: value for name, value in flatten_fields(merged).items() if value != stored_fields[name]}


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ("sffnet", {}, {}),
        ("sffnet:n", {"train.steps": 900}, {}),
        ("sffnet:n", {"train.steps": 1000}, {"train.steps": 1000}),
        ("sffnet:n", {"train.epochs": 5}, {"train.epochs": 5, "train.steps": 0}),
        ("sffnet:n", {"train.minutes": 5}, {"train.minutes": 5, "train.steps": 0}),
        (
            "sffnet:n",
            {"optimizer.name": "orthogonal_adam"},
            {"optimizer.name": "orthogonal_adam"},
        ),  # explicit, although it is the default
        ("sffnet:s", {}, {"model.width": 0.5, "model.compact_c5": True}),
        ("sffnet:n,native", {}, {"train.zoom": 1.0}),
        ("sffnet:n,quick", {}, {"auto.epochs": 5, "auto.min_steps": 400, "train.steps": 0}),
    ],
)
def test_only_what_the_command_sets_changes(config, overrides, expected):
    assert list_changes(load_config("sffnet:n", STORED_FIELDS), config, overrides) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, {}),
        ({"train.minutes": 40}, {}),
        ({"train.minutes": 60}, {"train.minutes": 60, "train.steps": 0}),
        ({"train.steps": 1000}, {"train.minutes": 0, "train.steps": 1000}),
    ],
)
def test_measured_length_is_kept_until_another_is_given(overrides, expected):
    stored = load_config("sffnet:n", STORED_FIELDS)
    stored = replace(stored, train=replace(stored.train, minutes=40.0))
    assert list_changes(stored, "sffnet:n", overrides) == expected


def test_edits_to_a_config_file_apply(tmp_path):
    path = tmp_path / "my_config.py"
    template = "from sgf_jax.configs import sffnet\ndef get_config():\n c = sffnet.get_config('s')\n c.{}\n return c"
    path.write_text(template.format("train.steps = 900"))
    stored = load_config(str(path), STORED_FIELDS)
    assert list_changes(stored, str(path)) == {}
    path.write_text(template.format("train.steps = 2000"))
    assert list_changes(stored, str(path)) == {"train.steps": 2000}


def test_run_without_a_preset_accepts_any_variant_at_its_own_scale():
    stored = replace(load_config("sffnet:n", STORED_FIELDS), preset="")
    assert list_changes(stored, "sffnet:n") == list_changes(stored, "sffnet:n,quick") == {}
    assert list_changes(stored, "sffnet:s")["model.width"] == 0.5


def test_retained_fields_leave_out_what_training_chose():
    stored = load_config("sffnet:n", STORED_FIELDS)
    assert list_retained_fields(stored, load_config("sffnet:n")) == ["optimizer.name=sgd"]
    short_run = load_config("sffnet:n,paper", {"train.epochs": 1})
    assert list_retained_fields(short_run, load_config("sffnet:n,paper")) == ["train.epochs=1"]


def test_stored_preset_cannot_name_a_file():
    fields = convert_to_dict(load_config("sffnet:n"))
    with pytest.raises(UserError, match="Config field preset is"):
        parse_config(fields | {"preset": "downloaded/code.py"})


def test_two_lengths_are_refused():
    with pytest.raises(UserError, match="Give only one"):
        load_config("sffnet:n", {"train.minutes": 5, "train.steps": 5})
