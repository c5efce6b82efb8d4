"""The local, Slurm and TPU launchers, with stub executables for sbatch, srun and gcloud."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from sgf_jax.cli.main import run
from sgf_jax.launch.commands import run_processes
from tests.runs.test_stored import STORED

# If a shell interpreted this path, it would create the file `injected`.
PATH_WITH_METACHARACTERS = "my data; $(touch injected) 'é' `x`"
TRAIN_ARGV = ["train", "--config=sffnet:n", "--data", PATH_WITH_METACHARACTERS, "--workdir=memory://run"]
BATCH_8_TRAIN_ARGV = ["train", "--config=sffnet:n,paper", "--data=DATA", "--workdir=memory://run"]
TPU_FLAGS = ["--name=pod", "--zone=z"]


def write_executable(path, script, interpreter="/bin/sh"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{interpreter}\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def stub_directory(tmp_path, monkeypatch):
    """A directory at the front of PATH."""
    directory = tmp_path / "bin"
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    return directory


@pytest.fixture
def stub_gcloud(stub_directory):
    """A gcloud that describes a slice of 16 devices, and runs the `--command` of `ssh` in a local shell."""
    script = """
    if [ "$4" = describe ]; then
        echo v4-32
    else
        for last_argument; do :; done
        exec sh -c "${last_argument#--command=}"
    fi
    """
    write_executable(stub_directory / "gcloud", script)


def test_local_processes_share_a_loopback_coordinator_and_get_disjoint_gpus(run_dry_launch):
    command0, command1 = run_dry_launch("local", "--processes=2", "--devices=2", argv=TRAIN_ARGV)
    assert command0[3:8] == TRAIN_ARGV
    coordinator_flag = command0[8]
    assert coordinator_flag.startswith("--coordinator=127.0.0.1:")
    assert command1[8:] == [coordinator_flag, "--processes=2", "--process=1", "--local-devices", "2", "3"]


@pytest.mark.parametrize(
    ("launcher", "flags", "program", "shell_command_flag"),
    [
        ("slurm", ["--nodes=2", "--gpus=4", "--sbatch=--time=1:00"], "sbatch", "--wrap="),
        ("tpu", [*TPU_FLAGS, "--python=srun"], "gcloud", "--command="),
    ],
)
def test_arguments_pass_through_the_remote_shell_unchanged(
    run_dry_launch, stub_directory, tmp_path, monkeypatch, launcher, flags, program, shell_command_flag
):
    """The stub of `program` passes its command to a real shell, and the stub of srun records what it receives."""
    shell_script = f"import os, sys; os.system(sys.argv[-1].removeprefix({shell_command_flag!r}))"
    recording_script = "import json, sys; json.dump(sys.argv, open('argv.json', 'w'))"
    write_executable(stub_directory / program, shell_script, interpreter=sys.executable)
    write_executable(stub_directory / "srun", recording_script, interpreter=sys.executable)
    monkeypatch.chdir(tmp_path)
    recorded_argv_path = tmp_path / "argv.json"

    (printed_command,) = run_dry_launch(launcher, *flags, argv=TRAIN_ARGV)
    assert printed_command[0] == program
    assert not recorded_argv_path.exists()

    assert run(["launch", launcher, *flags, "--", *TRAIN_ARGV]) == 0
    assert json.loads(recorded_argv_path.read_text())[-6:] == [*TRAIN_ARGV, "--detect-cluster"]
    assert not (tmp_path / "injected").exists()


def test_failing_process_terminates_the_others(monkeypatch):
    monkeypatch.setattr("sgf_jax.launch.commands._GRACE_PERIOD_SECONDS", 0)
    assert run_processes([["sleep", "600"], ["sh", "-c", "exit 3"]]) == 3


def test_sighup_stays_ignored_under_nohup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert run_processes([["sh", "-c", "kill -HUP $PPID; sleep 0.3"]]) == 0
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


def test_launcher_without_a_command_is_rejected(run_failing_cli):
    assert "after two dashes" in run_failing_cli("launch", "local", "--processes=2")


@pytest.mark.usefixtures("stub_gcloud")
def test_indivisible_batch_size_is_rejected_before_submission(run_failing_cli):
    message = run_failing_cli("launch", "slurm", "--dry-run", "--nodes=8", "--gpus=8", "--", *BATCH_8_TRAIN_ARGV)
    assert "batch_size=64" in message

    message = run_failing_cli("launch", "tpu", *TPU_FLAGS, "--python=true", "--", *BATCH_8_TRAIN_ARGV)
    assert "over 16 devices" in message

    resume_argv = ["train", "--config=sffnet:n", "--data=DATA", "--workdir", STORED / "sffnet"]
    message = run_failing_cli("launch", "slurm", "--dry-run", "--gpus=8", "--", *resume_argv)
    assert "A resumed run keeps its batch size" in message


def test_tpu_launcher_rejects_a_local_workdir(run_failing_cli):
    argv = ["train", "--config=sffnet:n,paper", "--data=DATA", "--workdir=runs/a"]
    assert "gs://" in run_failing_cli("launch", "tpu", *TPU_FLAGS, "--dry-run", "--", *argv)


@pytest.mark.usefixtures("stub_gcloud")
def test_tpu_launcher_expands_the_home_directory_on_the_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_executable(tmp_path / "my env/python", "touch ~/started")
    argv = [*BATCH_8_TRAIN_ARGV, "--config.train.batch_size=16"]
    assert run(["launch", "tpu", *TPU_FLAGS, "--python=~/my env/python", "--", *argv]) == 0
    assert (tmp_path / "started").exists()


def test_tpu_launcher_forwards_gcloud_options_and_defaults_to_this_python_version(run_dry_launch):
    (command,) = run_dry_launch("tpu", *TPU_FLAGS, "--gcloud=--internal-ip", argv=BATCH_8_TRAIN_ARGV)
    assert "--internal-ip" in command
    assert command[-1].startswith(f"--command=python3.{sys.version_info.minor} ")


def test_retried_ssh_command_attaches_to_the_detached_process(tmp_path):
    trainer_script = "echo started >> starts; until [ -e stop ]; do sleep 0.05; done; echo finished; exit 7"
    worker_script = (
        "import sys; from sgf_jax.launch.worker import run_detached; sys.exit(run_detached(sys.argv[1], sys.argv[2:]))"
    )
    starts_path = tmp_path / "starts"

    def start_worker(launch_id, shell_script=trainer_script):
        command = [sys.executable, "-c", worker_script, launch_id, "sh", "-c", shell_script]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True)

    try:
        with start_worker("launch-a") as disconnected_worker:
            while not starts_path.exists() and disconnected_worker.poll() is None:
                time.sleep(0.05)
            os.killpg(disconnected_worker.pid, signal.SIGKILL)  # simulates a dropped SSH connection
        retried_worker = start_worker("launch-a")
        with start_worker("launch-b", shell_script="echo conflict >> starts") as conflicting_worker:
            assert conflicting_worker.wait(timeout=60) == 2
    finally:
        (tmp_path / "stop").touch()
    output, _ = retried_worker.communicate(timeout=60)
    assert output == "finished\n"
    assert retried_worker.returncode == 7
    with start_worker("launch-a") as worker_after_exit:
        assert worker_after_exit.wait(timeout=60) == 7
    assert starts_path.read_text() == "started\n"
