"""A stored run's `data.reader` is imported only if the user names it too."""

import json
import shutil
import sys

import pytest

import sgf_jax
from sgf_jax.cli.main import run
from sgf_jax.schema.trust import TRUSTED_MODULES_VARIABLE

READER_NAME = "stored_run_reader"


@pytest.fixture
def custom_reader_run(nonsaturated_run, tmp_path, monkeypatch):
    """A run whose config names an importable reader, which delegates to the VisDrone reader."""
    (tmp_path / f"{READER_NAME}.py").write_text(
        "from sgf_jax.datasets.readers.visdrone import LAYOUT, detect_dataset\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv(TRUSTED_MODULES_VARIABLE, raising=False)
    run_directory = shutil.copytree(nonsaturated_run, tmp_path / "run")
    metadata = json.loads((run_directory / "run.json").read_text())
    metadata["config"]["data"]["reader"] = READER_NAME
    (run_directory / "run.json").write_text(json.dumps(metadata))
    yield run_directory
    sys.modules.pop(READER_NAME, None)


def test_untrusted_reader_is_not_imported(custom_reader_run, visdrone, run_failing_cli):
    commands = [
        ["eval", custom_reader_run, "--data", visdrone],
        ["eval", custom_reader_run, "--data", visdrone, "--config.data.skip_unreadable=true"],
        ["report", custom_reader_run, "--data", visdrone],
        ["report", custom_reader_run],
    ]
    for argv in commands:
        assert f"data.reader={READER_NAME!r}" in run_failing_cli(*argv)
    assert READER_NAME not in sys.modules


def test_reader_is_imported_if_an_override_names_it(custom_reader_run, visdrone):
    assert sgf_jax.evaluate(custom_reader_run, visdrone, overrides={"data.reader": READER_NAME}).images == 5
    assert READER_NAME in sys.modules


def test_reader_is_imported_if_the_environment_names_it(custom_reader_run, visdrone, monkeypatch):
    monkeypatch.setenv(TRUSTED_MODULES_VARIABLE, READER_NAME)
    assert sgf_jax.evaluate(custom_reader_run, visdrone).images == 5
    assert READER_NAME in sys.modules


def test_empty_override_selects_the_built_in_readers(custom_reader_run, visdrone):
    assert sgf_jax.evaluate(custom_reader_run, visdrone, overrides={"data.reader": ""}).images == 5
    assert READER_NAME not in sys.modules


def test_prepared_records_need_no_trust(custom_reader_run, visdrone, tmp_path):
    assert run(["prepare", str(visdrone), f"--out={tmp_path / 'records'}"]) == 0
    assert sgf_jax.evaluate(custom_reader_run, tmp_path / "records").images == 5
    assert READER_NAME not in sys.modules
