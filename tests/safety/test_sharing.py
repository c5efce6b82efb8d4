"""Files that are meant to be shared contain no private path, and a downloaded run executes no code."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import sgf_jax
from sgf_jax.cli.main import run
from sgf_jax.exports.parity import ParityError
from sgf_jax.runs.metadata import TrainingStart
from tests.samples import SFFNET, read_file_contents

STORED_RUNS = Path(__file__).parents[1] / "runs/stored/1"


def copy_run(source, destination, edit_metadata):
    """Copies a run directory, and lets `edit_metadata` modify the parsed run.json of the copy in place."""
    metadata_path = shutil.copytree(source, destination) / "run.json"
    metadata = json.loads(metadata_path.read_text())
    edit_metadata(metadata)
    metadata_path.write_text(json.dumps(metadata))
    return destination


def test_exports_and_reports_contain_no_private_path(tmp_path, monkeypatch):
    def add_private_paths(metadata):
        metadata["config"]["data"] |= {"alignment": "/home/secret/points.csv", "infrared_folder": "/home/secret/ir"}
        metadata["config"]["model"]["backbone_weights"] = "https://user:secret@example.invalid/weights.safetensors"
        metadata["starts"] = [{"step": 0, "devices": "", "versions": {}, "commit": None, "data": "/home/secret/data"}]

    run_directory = copy_run(STORED_RUNS / "sgfnet", tmp_path / "run", add_private_paths)
    shared_directory = tmp_path / "shared"
    # Verification would compile the JAX model, which this test does not need.
    parity_error = ParityError(score=0, pixels=0)
    monkeypatch.setattr("sgf_jax.exports.directory.measure_parity_with_jax", lambda *_, **__: parity_error)
    sgf_jax.export(run_directory, to="pytorch", out=shared_directory / "export")
    sgf_jax.report(run_directory, out=shared_directory / "report.html")
    leaking_files = [path for path, content in read_file_contents(shared_directory).items() if b"secret" in content]
    assert not leaking_files
    assert sgf_jax.Detector.load(shared_directory / "export").config.model.backbone_weights


def test_run_metadata_stores_no_credentials():
    training_start = TrainingStart.create(step=0, devices="", data="s3://key:secret@bucket/records?token=secret")
    assert training_start.data == "s3://bucket/records"


@pytest.fixture
def import_marker(tmp_path):
    """The file that the module `payload` creates when it is imported."""
    return tmp_path / "imported"


@pytest.fixture
def downloaded_run(sffnet_run, import_marker, tmp_path, monkeypatch):
    """A run whose `model.block` is in the importable module `payload`."""

    def set_block(metadata):
        metadata["config"]["model"]["block"] = "payload:Block"

    (tmp_path / "payload.py").write_text(f"open({str(import_marker)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    yield copy_run(sffnet_run, tmp_path / "run", set_block)
    sys.modules.pop("payload", None)


def test_commands_do_not_import_an_untrusted_block(downloaded_run, import_marker, visdrone, tmp_path, run_failing_cli):
    commands = [
        ["eval", downloaded_run, "--data", visdrone],
        ["predict", downloaded_run, visdrone, "--out", tmp_path / "predictions"],
        ["report", downloaded_run],
        ["train", *SFFNET.flags, "--data", visdrone, "--workdir", downloaded_run],
        ["train", *SFFNET.flags, "--data", visdrone, "--workdir", tmp_path / "new_run", "--init", downloaded_run],
    ]
    for argv in commands:
        assert "would run that Python module" in run_failing_cli(*argv)
    assert not import_marker.exists()


def test_block_named_on_the_command_line_is_imported(downloaded_run, import_marker, visdrone):
    run(["eval", str(downloaded_run), f"--data={visdrone}", "--config.model.block=payload:Block"])
    assert import_marker.exists()
