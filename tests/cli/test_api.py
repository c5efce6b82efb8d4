"""`inspect`, `prepare` and `info` as Python functions, and the package's logging."""

import logging

import pytest

import sgf_jax
from tests.samples import SFFNET, SPLITS


def test_prepared_records_have_the_statistics_of_their_source(visdrone, tmp_path):
    assert sgf_jax.prepare(visdrone, out=tmp_path / "records") == SPLITS
    source_inspection = sgf_jax.inspect(visdrone, out=tmp_path / "samples")
    assert source_inspection.splits["val"].images == SPLITS["val"]
    assert source_inspection.pictures == [str(tmp_path / "samples/labels.jpg")]
    assert sgf_jax.inspect(tmp_path / "records").splits == source_inspection.splits


def test_info_matches_the_command(run_json_cli):
    model_info = sgf_jax.info(SFFNET.config, size=64, overrides=SFFNET.overrides)
    assert model_info.as_json() == run_json_cli("info", *SFFNET.flags, "--size=64")
    assert 0 < model_info.modules["backbone"].parameters < model_info.parameters < model_info.training_parameters
    with pytest.raises(sgf_jax.UserError, match="size=100"):
        sgf_jax.info("sffnet:n", size=100)


def test_logger_level_filters_messages(visdrone, tmp_path, capsys, caplog):
    sgf_jax.prepare(visdrone, out=tmp_path / "records")
    assert "train: 8 images" in capsys.readouterr().err
    with caplog.at_level(logging.WARNING, logger="sgf_jax"):
        sgf_jax.prepare(visdrone, out=tmp_path / "records")
    assert not capsys.readouterr().err
