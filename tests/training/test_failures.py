"""No failure loses a saved checkpoint, and each one ends in recovery or in one error message."""

import contextlib
import resource
import shutil
import signal
import threading

import fsspec
import jax.numpy as jnp
import pytest

from sgf_jax import Detector
from sgf_jax.cli.main import run
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.errors import UserError
from sgf_jax.runs.checkpoints import AsyncCheckpointWriter
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.training import memory
from tests.samples import SFFNET, read_file_contents
from tests.training.training_runs import assert_same_weights, call_after_step, train_sffnet, train_until_crash


@pytest.fixture(scope="module")
def shared_crashed_run(visdrone, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("crashed")
    train_until_crash(SFFNET.load_config(train__checkpoint_minutes=1e-9), visdrone, workdir, crash_step=4)
    assert RunDirectory(workdir).list_steps("latest") == [3, 2]  # saved only because of train.checkpoint_minutes
    return workdir


@pytest.fixture
def crashed_run(shared_crashed_run, tmp_path):
    """A run of 4 steps, with checkpoints of steps 2 and 3, that a test may modify."""
    return shutil.copytree(shared_crashed_run, tmp_path / "run")


def flip_state_bits(checkpoint_directory):
    """Flips one bit in each large data file of the item `state`."""
    for path in (checkpoint_directory / "state").rglob("*"):
        if path.stat().st_size > 100_000:
            content = bytearray(path.read_bytes())
            content[len(content) // 2] ^= 1
            path.write_bytes(content)


def delete_state(checkpoint_directory):
    shutil.rmtree(checkpoint_directory / "state")


@contextlib.contextmanager
def limit_file_size(max_bytes):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


@pytest.mark.parametrize("corrupt_checkpoint", [flip_state_bits, delete_state])
def test_resume_falls_back_from_a_corrupt_checkpoint(crashed_run, visdrone, sffnet_run, capsys, corrupt_checkpoint):
    corrupt_checkpoint(crashed_run / "checkpoints/latest/3")
    train_sffnet(visdrone, crashed_run, train__loader_threads=5)
    stderr = capsys.readouterr().err
    assert "latest/3 is damaged" in stderr
    assert "Resuming at step 2" in stderr
    assert len(list(crashed_run.glob("checkpoints/damaged/latest-3-*/weights"))) == 1
    assert_same_weights(crashed_run, sffnet_run)


def test_run_without_a_valid_checkpoint_is_not_modified(crashed_run, visdrone):
    for checkpoint_directory in crashed_run.glob("checkpoints/latest/*"):
        flip_state_bits(checkpoint_directory)
    original_contents = read_file_contents(crashed_run)
    with pytest.raises(UserError, match="No earlier checkpoint is valid"):
        train_sffnet(visdrone, crashed_run)
    assert read_file_contents(crashed_run) == original_contents


def test_finished_run_without_latest_checkpoints_is_not_restarted(sffnet_run, visdrone, tmp_path):
    workdir = shutil.copytree(sffnet_run, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/latest")
    original_contents = read_file_contents(tmp_path)
    with pytest.raises(UserError, match="--init"):
        train_sffnet(visdrone, workdir, train__steps=8)
    assert read_file_contents(tmp_path) == original_contents


def test_sigterm_is_still_handled_during_the_last_save(visdrone, tmp_path, monkeypatch):
    original_write = AsyncCheckpointWriter._write
    sigterm_handlers = []

    def write_and_record_handler(*args):
        original_write(*args)
        sigterm_handlers.append(signal.getsignal(signal.SIGTERM))

    monkeypatch.setattr(AsyncCheckpointWriter, "_write", write_and_record_handler)
    train_sffnet(visdrone, tmp_path, train__steps=1)
    assert [callable(handler) for handler in sigterm_handlers] == [True, True]  # for `best` and for `latest`


@pytest.mark.parametrize(
    ("max_file_bytes", "message"), [(100_000, "Step 4 could not be saved"), (0, "could not be written")]
)
@pytest.mark.usefixtures("capsys")  # so that standard error is not captured in a file, which the limit would affect
def test_failed_write_keeps_the_earlier_checkpoints(crashed_run, visdrone, max_file_bytes, message):
    original_contents = read_file_contents(crashed_run / "checkpoints")
    with pytest.raises(UserError, match=f"{message}.*File too large.*intact"), limit_file_size(max_file_bytes):
        train_sffnet(visdrone, crashed_run)
    assert read_file_contents(crashed_run / "checkpoints") == original_contents


def test_insufficient_disk_space_is_reported_before_the_save(crashed_run, visdrone, monkeypatch):
    usage = shutil.disk_usage(crashed_run)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=3 << 20))
    with pytest.raises(UserError, match=r"Step 4 could not be saved.*has 3 MB free"):
        train_sffnet(visdrone, crashed_run)


@pytest.mark.slow
def test_training_continues_during_a_save(visdrone, tmp_path, monkeypatch):
    original_write = AsyncCheckpointWriter._write
    step_3_reached = threading.Event()
    wait_results = []

    def write_after_step_3(*args):
        wait_results.append(step_3_reached.wait(timeout=60))
        original_write(*args)

    monkeypatch.setattr(AsyncCheckpointWriter, "_write", write_after_step_3)
    call_after_step(monkeypatch, 3, step_3_reached.set)
    train_sffnet(visdrone, tmp_path, train__checkpoint_every=2)
    assert wait_results == [True, True, True]  # for latest/2, best/4 and latest/4


def test_loader_failure_ends_the_run_with_its_cause(crashed_run, visdrone, tmp_path, monkeypatch):
    records_directory = tmp_path / "records"
    Dataset(visdrone).prepare(records_directory)
    records_path = next(records_directory.glob("*train.array_record*"))

    def overwrite_records_with_zeros():
        with records_path.open("r+b") as file:
            file.write(bytes(records_path.stat().st_size))

    call_after_step(monkeypatch, 4, overwrite_records_with_zeros)
    with pytest.raises(UserError, match=r"The records in .* are damaged"):
        train_sffnet(
            records_directory, crashed_run, train__steps=100, train__checkpoint_minutes=60.0, train__cache_gigabytes=0
        )
    assert RunDirectory(crashed_run).list_steps("latest") == [3, 2]


def test_step_that_exceeds_host_memory_is_refused_with_the_remedy(visdrone, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_read_memory_limit", lambda: 1000)
    with pytest.raises(UserError, match=r"A step needs .*--config\.train\.remat=true"):
        train_sffnet(visdrone, tmp_path)


def test_out_of_memory_error_names_the_remedy():
    with (
        pytest.raises(UserError, match=r"Out of memory.*remat=true"),
        memory.translate_training_oom_errors(SFFNET.load_config().train),
    ):
        jnp.ones((1 << 25, 1 << 25)).block_until_ready()


@pytest.mark.slow
def test_run_and_records_work_on_object_storage(visdrone, sffnet_run):
    data_url = "memory://bucket/records"
    run_url = "memory://bucket/run"
    filesystem = fsspec.filesystem("memory")
    assert run(["prepare", str(visdrone), "--out", data_url]) == 0
    train_until_crash(SFFNET.load_config(train__checkpoint_every=2), data_url, run_url, crash_step=3)
    filesystem.pipe("bucket/run/checkpoints/latest/3/state/d", b"an interrupted upload")
    assert run(["train", *SFFNET.flags, "--data", data_url, "--workdir", run_url]) == 0
    assert_same_weights(run_url, sffnet_run)
    assert filesystem.cat("bucket/run/metrics.jsonl").count(b"\n") == 4
    assert Detector.load(run_url).classes[3] == "car"


def test_earlier_of_two_trainers_on_object_storage_stops(sffnet_run):
    metadata = RunDirectory(sffnet_run).read_metadata()
    earlier_directory = RunDirectory("memory://two")
    later_directory = RunDirectory("memory://two")
    with earlier_directory.acquire_lock(metadata), later_directory.acquire_lock(metadata):
        later_directory.write_metadata(metadata)
        with pytest.raises(UserError, match="Another process has started training"):
            earlier_directory.write_metadata(metadata)
