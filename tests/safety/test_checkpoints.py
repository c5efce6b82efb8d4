"""No failure around a save loses a run, and cached records that are in use are not deleted."""

import gc
import json
import logging
import os
import shutil
import socket
import sys
import threading
import time
import types

import fsspec
import numpy as np
import orbax.checkpoint as ocp
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from sgf_jax.cli.main import run
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.errors import UserError
from sgf_jax.launch.commands import run_processes
from sgf_jax.launch.local import build_local_commands
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.runs.orbax_io import write_checkpoint
from sgf_jax.training import loop
from tests import layouts
from tests.samples import SFFNET
from tests.training.training_runs import (
    SimulatedCrashError,
    assert_same_weights,
    call_after_step,
    get_newest_steps,
    raise_simulated_crash,
    read_metric,
    train_sffnet,
)

POD_SCRIPT = """
import argparse

import jax
import numpy as np

from sgf_jax.distributed import hosts
from sgf_jax.runs.checkpoints import AsyncCheckpointWriter, load_weights
from sgf_jax.runs.directory import RunDirectory

parser = argparse.ArgumentParser()
parser.add_argument("workdir")
parser.add_argument("--coordinator")
parser.add_argument("--processes", type=int)
parser.add_argument("--process", type=int)
args = parser.parse_args()

hosts.initialize_cluster(args.coordinator, args.processes, args.process, local_devices=None)
jax._src.distributed.global_state.process_id = 1 - args.process
variables = {"params": {"kernel": np.arange(4, dtype=np.float32)}}
if hosts.is_primary_host():
    directory = RunDirectory(args.workdir)
    with AsyncCheckpointWriter(directory) as writer:
        writer.save(1, collect=lambda: (variables, variables), best_metadata=None)
    assert load_weights(directory, variables)["params"]["kernel"].tolist() == [0, 1, 2, 3]
hosts.all_gather(np.zeros(1))
"""


def test_run_and_records_work_under_a_path_with_brackets(visdrone, sffnet_run, tmp_path, caplog):
    directory = tmp_path / "Survey [2026]"
    Dataset(visdrone).prepare(directory / "records")
    train_sffnet(directory / "records", directory / "run")
    assert_same_weights(directory / "run", sffnet_run)
    assert (directory / "run/checkpoints/best/4/weights/manifest.ocdbt").is_file()
    assert not [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def test_checkpoint_without_a_top_level_manifest_still_opens(sffnet_run, tmp_path):
    """Release 0.1.0 stored such checkpoints under a path with brackets."""
    workdir = shutil.copytree(sffnet_run, tmp_path / "Survey [2026]/run")
    item_directory = workdir / "checkpoints/best/4/weights"
    (item_directory / "manifest.ocdbt").unlink()
    shutil.rmtree(item_directory / "d")
    assert_same_weights(workdir, sffnet_run)


def test_checkpoint_that_does_not_read_back_is_discarded(visdrone, sffnet_run, tmp_path, monkeypatch, caplog):
    workdir = shutil.copytree(sffnet_run, tmp_path / "run")
    original_save = ocp.Checkpointer.save

    def save_and_delete_arrays(self, path, *args, **kwargs):
        original_save(self, path, *args, **kwargs)
        logging.getLogger("absl").warning("a warning from Orbax")
        shutil.rmtree(path / "weights/ocdbt.process_0")

    monkeypatch.setattr(ocp.Checkpointer, "save", save_and_delete_arrays)
    with pytest.raises(UserError, match="Step 5 could not be saved"):
        train_sffnet(visdrone, workdir, train__steps=5)
    assert get_newest_steps(workdir) == {"latest": 4, "best": 4}
    assert "a warning from Orbax" in caplog.text


@pytest.mark.parametrize("failing_item", ["weights", "state"])
def test_failed_write_waits_for_the_other_item(tmp_path, monkeypatch, failing_item):
    other_item_written = threading.Event()

    def wait_for_slow_write():
        time.sleep(0.05)
        other_item_written.set()

    async def start_fake_write(_self, directory, args):
        wait_for_result = raise_simulated_crash if directory.name.startswith(failing_item) else wait_for_slow_write
        return [types.SimpleNamespace(result=wait_for_result)]

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "async_save", start_fake_write)
    tree = {"kernel": np.zeros(4, np.float32)}
    with pytest.raises(SimulatedCrashError):
        write_checkpoint(tmp_path / "1", {"weights": tree, "state": tree}, metadata={})
    assert other_item_written.is_set()


def test_checkpoints_work_where_the_distributed_id_differs_from_the_process_index(tmp_path):
    """Two processes on loopback simulate a TPU pod, whose runtime numbers the processes by topology."""
    script_commands = []
    for command in build_local_commands([], process_count=2, device_count=1, cpu=True):
        env_prefix = command[:3]
        cluster_flags = command[-3:]
        script_commands.append([*env_prefix, sys.executable, "-c", POD_SCRIPT, str(tmp_path), *cluster_flags])
    assert run_processes(script_commands) == 0


def test_failed_validation_saves_the_step_and_is_repeated_on_resume(visdrone, sffnet_run, tmp_path):
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(SimulatedCrashError):
        monkeypatch.setattr(loop, "validate", raise_simulated_crash)
        train_sffnet(visdrone, tmp_path)
    assert get_newest_steps(tmp_path) == {"latest": 4, "best": None}
    train_sffnet(visdrone, tmp_path)
    assert get_newest_steps(tmp_path) == {"latest": 4, "best": 4}
    assert_same_weights(tmp_path, sffnet_run)
    assert read_metric(tmp_path, "val/AP") == read_metric(sffnet_run, "val/AP")


def test_editing_and_evaluating_the_data_does_not_affect_a_running_trainer(visdrone, sffnet_run, tmp_path, monkeypatch):
    monkeypatch.setenv("SGF_CACHE", str(tmp_path / "cache"))
    data = shutil.copytree(visdrone, tmp_path / "data")

    def edit_and_evaluate():
        (data / "VisDrone2019-DET-val/annotations/00000.txt").write_text("1,1,20,20,1,4,0,0\n")
        assert run(["eval", str(sffnet_run), f"--data={data}"]) == 0

    call_after_step(monkeypatch, 2, edit_and_evaluate)
    train_sffnet(data, tmp_path / "run")
    expected_ap = read_metric(sffnet_run, "val/AP")[-1]
    assert expected_ap is not None
    assert read_metric(tmp_path / "run", "val/AP")[-1] == expected_ap


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("SGF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def yolo_data(tmp_path):
    layouts.write_yolo(tmp_path / "data", rotated=False)
    return tmp_path / "data"


def count_cached_splits(cache_directory):
    return len(list(cache_directory.rglob("dataset_info.json")))


def edit_label(data):
    layouts.write_file(data / "labels/train/img000001.txt", "0 0.5 0.5 0.1 0.1")


def test_hosts_with_separate_copies_of_the_data_share_one_cache(cache_directory, yolo_data, tmp_path, monkeypatch):
    primary_host_split = Dataset(yolo_data).open_split("train")
    original_data = yolo_data.rename(tmp_path / "original")
    shutil.copytree(original_data, yolo_data)  # the same path and content, with other ctimes
    monkeypatch.setattr(socket, "gethostname", lambda: "second-host")
    Dataset(yolo_data).open_split("train")
    assert count_cached_splits(cache_directory) == 1
    assert primary_host_split[0].name == "img000001.jpg"

    # The primary host's file lock may be invisible to this host, so its lease alone must protect its records.
    del primary_host_split
    gc.collect()
    edit_label(yolo_data)
    Dataset(yolo_data).open_split("train")
    assert count_cached_splits(cache_directory) == 2


def test_unused_records_are_pruned_after_a_rename_and_after_two_weeks(cache_directory, yolo_data, tmp_path):
    Dataset(yolo_data).open_split("train")
    renamed_data = yolo_data.rename(tmp_path / "renamed")
    edit_label(renamed_data)
    Dataset(renamed_data).open_split("train")
    assert count_cached_splits(cache_directory) == 1

    for path in cache_directory.rglob("*"):
        os.utime(path, times=(0, 0))
    assert Dataset(renamed_data).open_split("val").name == "val"
    assert count_cached_splits(cache_directory) == 1


@pytest.mark.parametrize("is_storage_failing", [False, True])
def test_log_upload_never_prevents_a_checkpoint(visdrone, monkeypatch, is_storage_failing):
    """gcsfs takes the size of a file over 5 MiB before reading it to its end, so it rejects a file that has grown."""
    original_put_file = MemoryFileSystem.put_file
    original_pipe_file = MemoryFileSystem.pipe_file

    def reject_growing_file(self, local_path, remote_path, **kwargs):
        if remote_path.endswith("metrics.jsonl"):
            raise OSError("Invalid Content-Range")
        original_put_file(self, local_path, remote_path, **kwargs)

    def reject_snapshot(self, remote_path, content, **kwargs):
        if is_storage_failing and remote_path.endswith("metrics.jsonl"):
            raise OSError("Service unavailable")
        original_pipe_file(self, remote_path, content, **kwargs)

    monkeypatch.setattr(MemoryFileSystem, "put_file", reject_growing_file)
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", reject_snapshot)
    run_url = f"memory://logs-{is_storage_failing}"
    train_sffnet(visdrone, run_url)
    assert RunDirectory(run_url).list_steps("latest") == [4]
    assert fsspec.filesystem("memory").exists(f"{run_url}/metrics.jsonl") != is_storage_failing


def test_best_checkpoint_is_scored_again_when_eval_settings_change(visdrone, nonsaturated_run, tmp_path, monkeypatch):
    workdir = shutil.copytree(nonsaturated_run, tmp_path / "run")  # its best checkpoint has a stored AP of 100
    shutil.rmtree(workdir / "checkpoints/latest/5")  # it has no training state
    changed_flags = ["--config.eval.quality=0.5", "--config.train.steps=6"]
    argv = ["train", *SFFNET.flags, f"--data={visdrone}", f"--workdir={workdir}", *changed_flags]
    assert run(argv) == 0
    assert json.loads((workdir / "run.json").read_text())["best"]["score"] < 50
    monkeypatch.setattr(loop, "validate", lambda *_: pytest.fail("The stored score is up to date."))
    assert run(argv) == 0
