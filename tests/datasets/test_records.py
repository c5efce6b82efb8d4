"""Prepared records: writing them atomically, opening them, and caching them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow_datasets as tfds

from sgf_jax.cli.main import run
from sgf_jax.datasets.dataset import Dataset, is_prepared_records
from sgf_jax.errors import UserError
from tests import layouts
from tests.samples import read_file_contents

# Runs the command line, and kills the process when it has written the first split.
SELF_KILLING_CLI = """
import os
import signal
import sys

from sgf_jax.cli.main import run

os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
run(sys.argv[1:])
"""


@pytest.fixture
def source_directory(tmp_path):
    layouts.write_roboflow_coco(tmp_path / "data", rotated=True)
    return tmp_path / "data"


def list_corners(split):
    return [record.annotations.corners.tolist() for record in split]


def test_records_need_no_source_and_open_in_tfds(source_directory, tmp_path):
    assert run(["prepare", str(source_directory), "--out", str(tmp_path / "records")]) == 0
    expected = list_corners(Dataset(source_directory).read_annotations("val"))
    shutil.rmtree(source_directory)
    moved_directory = (tmp_path / "records").rename(tmp_path / "moved")
    assert list_corners(Dataset(moved_directory).open_split("val")) == expected
    assert tfds.builder_from_directory(moved_directory).as_data_source("train")[1]["name"] == b"img000002.jpg"


def test_is_prepared_records_is_true_for_a_url_or_a_records_directory(source_directory, tmp_path):
    Dataset(source_directory).prepare(tmp_path / "records")
    assert is_prepared_records(tmp_path / "records")
    assert is_prepared_records(str(tmp_path / "records"))
    assert is_prepared_records("memory://records")
    assert not is_prepared_records(source_directory)
    assert not is_prepared_records(source_directory / "train/_annotations.coco.json")
    assert not is_prepared_records(tmp_path / "missing")


def test_killed_preparation_leaves_no_output_and_can_be_repeated(source_directory, tmp_path):
    output_directory = tmp_path / "records"
    command = [sys.executable, "-c", SELF_KILLING_CLI, "prepare", source_directory, "--out", output_directory]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert not list(tmp_path.rglob("dataset_info.json"))
    assert not output_directory.exists()
    assert [len(split) for split in Dataset(source_directory).prepare(output_directory)] == [3, 3]
    assert not list(tmp_path.glob("*partial"))


def test_concurrent_preparations_all_return_complete_records(source_directory, tmp_path):
    with ThreadPoolExecutor(max_workers=4) as pool:
        results = list(pool.map(lambda _: Dataset(source_directory).prepare(tmp_path / "records"), range(4)))
    for splits in results:
        assert [len(list(split)) for split in splits] == [3, 3]


def test_output_inside_the_source_or_among_other_files_is_rejected(source_directory, tmp_path, run_failing_cli):
    assert "never written to" in run_failing_cli("prepare", source_directory, "--out", source_directory / "records")
    assert "never written to" in run_failing_cli("inspect", source_directory, "--out", source_directory)
    user_file = layouts.write_file(tmp_path / "notes/a.txt", "the user's text")
    assert "holds other files" in run_failing_cli("prepare", source_directory, "--out", user_file.parent)
    assert user_file.read_text() == "the user's text"


def test_repeated_preparation_ignores_timestamps_but_not_image_ids(source_directory, tmp_path):
    records_directory = tmp_path / "records"
    Dataset(source_directory).prepare(records_directory)
    original_contents = read_file_contents(records_directory)
    os.utime(source_directory / "train/img000001.jpg", (0, 0))
    Dataset(source_directory).prepare(records_directory)
    json_path = source_directory / "train/_annotations.coco.json"
    document = json.loads(json_path.read_text())
    document["images"][-1]["id"] = 99  # the background image
    json_path.write_text(json.dumps(document))
    with pytest.raises(UserError, match="records of other data"):
        Dataset(source_directory).prepare(records_directory)
    assert read_file_contents(records_directory) == original_contents


def test_truncated_records_are_rejected(source_directory, tmp_path):
    Dataset(source_directory).prepare(tmp_path / "records")
    shard_path = next((tmp_path / "records").glob("*val.array_record*"))
    shard_path.write_bytes(shard_path.read_bytes()[:-1000])
    with pytest.raises(UserError, match="truncated"):
        Dataset(tmp_path / "records")


def test_cache_is_in_sgf_cache_and_keeps_only_the_current_version(source_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("SGF_CACHE", str(tmp_path / "cache"))
    Dataset(source_directory).open_split("train")
    replacement_path = source_directory / "valid/img000001.jpg"
    shutil.copy(replacement_path, source_directory / "train")
    assert Dataset(source_directory).open_split("train")[0].images["rgb"] == replacement_path.read_bytes()
    assert len(list((tmp_path / "cache").rglob("dataset_info.json"))) == 1
