"""Tests with real `sgf` processes: several hosts on loopback, recovery from SIGKILL, and memory use in a long run."""

import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest
from orbax.checkpoint import v1 as ocp

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.launch.local import build_local_commands
from sgf_jax.runs.directory import RunDirectory
from tests.samples import (
    SFFNET,
    SGFNET,
    TinyConfig,
    annotate_with_predictions,
    format_polygon,
    format_xml,
    generate_scenes,
    write_pair,
)

pytestmark = pytest.mark.slow

SGF_COMMAND = [sys.executable, "-m", "sgf_jax"]
# SFFNet without the paper's modules compiles and runs faster.
BASELINE_CONFIG = TinyConfig(
    SFFNET.config, SFFNET.overrides | {"model.block": "plain", "model.neck": "yolov10", "eval.image_size": 64}
)
USER_ERROR_STATUS = 2
INTERRUPTED_STATUS = 130


def build_single_host_command(argv, device_count=1):
    return ["env", f"JAX_NUM_CPU_DEVICES={device_count}", *SGF_COMMAND, *argv]


build_four_device_command = functools.partial(build_single_host_command, device_count=4)


def build_two_host_command(argv):
    return [*SGF_COMMAND, "launch", "local", "--processes=2", "--devices=2", "--cpu", "--", *argv]


def build_train_argv(tiny_config, data_directory, run_directory, overrides):
    override_flags = [f"--config.{name}={value}" for name, value in overrides.items()]
    return ["train", *tiny_config.flags, f"--data={data_directory}", f"--workdir={run_directory}", *override_flags]


def run_to_completion(command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result


def read_metrics(run_directory):
    """Returns the complete lines of metrics.jsonl. A trainer may be in the middle of writing the last line."""
    path = run_directory / "metrics.jsonl"
    if not path.exists():
        return []
    *complete_lines, _ = path.read_text().split("\n")
    return [json.loads(line) for line in complete_lines]


def get_last_logged_step(run_directory):
    return max((metrics["step"] for metrics in read_metrics(run_directory)), default=0)


def get_last_checkpoint_step(run_directory, series="latest"):
    return RunDirectory(run_directory).list_steps(series)[0]


def wait_for_step(run_directory, step, process):
    deadline = time.monotonic() + 600
    while get_last_logged_step(run_directory) < step:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)


def load_last_checkpoint(run_directory, series="latest"):
    path = run_directory / "checkpoints" / series / str(get_last_checkpoint_step(run_directory, series))
    array_metadata = ocp.checkpointables_metadata(path).metadata
    abstract_tree = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), array_metadata)
    return ocp.load_checkpointables(path, abstract_tree)


def write_dataset_with_one_crowded_image(data_directory):
    """Writes four pairs, of which the first has 900 objects."""
    crowded_boxes = np.random.default_rng(0).uniform(low=(8, 8, 10, 5, -1.5), high=(88, 88, 20, 9, 1.5), size=(900, 5))
    for index, (name, scene) in enumerate(itertools.islice(generate_scenes("train", paired=True), 4)):
        boxes = crowded_boxes if index == 0 else scene.boxes
        polygons = [format_polygon("car", corners) for corners in boxes_to_corners(boxes)]
        xml = format_xml(*polygons, size=(96, 96))
        write_pair(data_directory, "train", name, scene.rgb, scene.infrared[..., 0], xml)


def flatten_optimizer_state(state):
    return np.concatenate(jax.tree.leaves(state["opt_state"]), axis=None)


@pytest.mark.parametrize("tiny_config", [SFFNET, SGFNET], ids=["sffnet", "sgfnet"])
def test_step_is_equal_on_one_device_four_devices_and_two_hosts_with_a_crowded_image(tiny_config, tmp_path):
    data_directory = tmp_path / "data"
    write_dataset_with_one_crowded_image(data_directory)
    # After one step of SGD without weight decay, the optimizer's momentum is the gradient.
    overrides = {
        "train.steps": 1,
        "augment.mosaic": 0,
        "optimizer.name": "sgd",
        "optimizer.learning_rate": 0.01,
        "optimizer.weight_decay": 0,
        "optimizer.first_stage_fraction": 0,
    }
    command_builders = {
        "one_device": build_single_host_command,
        "four_devices": build_four_device_command,
        "two_hosts": build_two_host_command,
    }
    stderr_by_topology = {}
    for topology, build_command in command_builders.items():
        argv = build_train_argv(tiny_config, data_directory, tmp_path / topology, overrides)
        stderr_by_topology[topology] = run_to_completion(build_command(argv)).stderr
    assert stderr_by_topology["two_hosts"].count("on 4 x cpu in 2 processes") == 1

    expected_loss = read_metrics(tmp_path / "one_device")[0]["loss"]
    expected_state = load_last_checkpoint(tmp_path / "one_device")["state"]
    expected_gradient = flatten_optimizer_state(expected_state)
    for topology in ("four_devices", "two_hosts"):
        loss = read_metrics(tmp_path / topology)[0]["loss"]
        state = load_last_checkpoint(tmp_path / topology)["state"]
        gradient = flatten_optimizer_state(state)
        gradient_error = np.linalg.norm(gradient - expected_gradient) / np.linalg.norm(expected_gradient)
        print(f"{topology}: relative error of loss {abs(loss / expected_loss - 1):.1e}, gradient {gradient_error:.1e}")
        assert loss == pytest.approx(expected_loss, rel=1e-4)
        assert gradient_error < 2e-3
        for group_name, expected_weights in expected_state["variables"].items():
            np.testing.assert_allclose(state["variables"][group_name], expected_weights, atol=1e-4, rtol=1e-4)


def test_evaluation_on_two_hosts_matches_one_host(nonsaturated_run, visdrone, tmp_path):
    data_directory = annotate_with_predictions(nonsaturated_run, visdrone, tmp_path)
    argv = ["eval", str(nonsaturated_run), f"--data={data_directory}", "--json"]
    expected = json.loads(run_to_completion(build_single_host_command(argv)).stdout)
    actual = json.loads(run_to_completion(build_two_host_command(argv)).stdout)
    assert expected["AP"] > 1
    assert actual["AP"] == pytest.approx(expected["AP"], abs=1e-3)
    assert actual["AR100"] == pytest.approx(expected["AR100"], abs=1e-3)


def read_training_curve(run_directory):
    return [(metrics["step"], metrics["loss"], metrics.get("val/AP")) for metrics in read_metrics(run_directory)]


def test_run_that_is_killed_twenty_times_equals_an_uninterrupted_run(visdrone, tmp_path):
    overrides = {
        "train.steps": 200,
        "train.checkpoint_every": 1,
        "train.validate_every": 20,
        "train.early_stopping_validations": 0,
    }
    reference_run = tmp_path / "reference"
    killed_run = tmp_path / "killed"
    run_to_completion(build_single_host_command(build_train_argv(BASELINE_CONFIG, visdrone, reference_run, overrides)))

    rng = np.random.default_rng(0)
    interrupted_save_count = 0
    for attempt in range(20):
        thread_override = {"train.loader_threads": 1 + attempt % 3}
        argv = build_train_argv(BASELINE_CONFIG, visdrone, killed_run, overrides | thread_override)
        is_killed_during_startup = attempt % 5 == 0
        with subprocess.Popen(build_single_host_command(argv), stderr=subprocess.DEVNULL) as process:
            if is_killed_during_startup:
                time.sleep(rng.uniform(0, 10))
            else:
                wait_for_step(killed_run, get_last_logged_step(killed_run) + 1, process)
                time.sleep(rng.uniform(0, 1))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        if any(killed_run.glob("checkpoints/*/*tmp*")):
            interrupted_save_count += 1
    print(f"{interrupted_save_count} kills interrupted a save. Last checkpoint: {get_last_checkpoint_step(killed_run)}")
    run_to_completion(build_single_host_command(build_train_argv(BASELINE_CONFIG, visdrone, killed_run, overrides)))

    assert interrupted_save_count > 0
    for series in ("latest", "best"):
        actual_checkpoint = load_last_checkpoint(killed_run, series)
        expected_checkpoint = load_last_checkpoint(reference_run, series)
        jax.tree.map(np.testing.assert_array_equal, actual_checkpoint, expected_checkpoint)
    training_curve = read_training_curve(killed_run)
    assert training_curve == read_training_curve(reference_run)
    assert [step for step, _, _ in training_curve] == list(range(1, 201))


def test_run_that_resumes_on_other_topologies_loads_the_same_batches(visdrone, tmp_path):
    """At a learning rate of almost 0, a step's loss depends only on its batch."""
    overrides = {"train.steps": 100_000, "optimizer.learning_rate": 1e-20, "optimizer.warmup_bias_learning_rate": 0}

    def train_and_terminate(build_command, run_directory, step_count):
        start_step = len(read_metrics(run_directory))
        command = build_command(build_train_argv(BASELINE_CONFIG, visdrone, run_directory, overrides))
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_for_step(run_directory, start_step + step_count, process)
            process.terminate()
            _, stderr = process.communicate(timeout=120)
        assert process.returncode == INTERRUPTED_STATUS, stderr
        assert f"at step {start_step} of" in stderr
        assert get_last_checkpoint_step(run_directory) == len(read_metrics(run_directory))  # SIGTERM lost no step

    resumed_run = tmp_path / "resumed"
    reference_run = tmp_path / "reference"
    for build_command in (
        build_four_device_command,
        build_single_host_command,
        build_two_host_command,
        build_single_host_command,
    ):
        train_and_terminate(build_command, resumed_run, step_count=3)
    actual_losses = [metrics["loss"] for metrics in read_metrics(resumed_run)]
    train_and_terminate(build_single_host_command, reference_run, step_count=len(actual_losses))
    expected_losses = [metrics["loss"] for metrics in read_metrics(reference_run)]

    np.testing.assert_allclose(actual_losses, expected_losses[: len(actual_losses)], rtol=1e-4)
    assert np.std(actual_losses) > 0.02 * np.mean(actual_losses)  # so other batches would give other losses


@pytest.mark.parametrize(
    ("failing_index", "signal_number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_killed_or_suspended_host_stops_the_other_with_one_error(visdrone, tmp_path, failing_index, signal_number):
    argv = build_train_argv(BASELINE_CONFIG, visdrone, tmp_path, {"train.steps": 100_000, "train.checkpoint_every": 2})
    commands = build_local_commands(argv, process_count=2, device_count=2, cpu=True)
    # Each of these processes supervises a child process that trains.
    supervisors = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    surviving_supervisor = supervisors[1 - failing_index]
    try:
        wait_for_step(tmp_path, 7, supervisors[0])
        concurrent_result = subprocess.run(build_single_host_command(argv), capture_output=True, text=True)
        assert concurrent_result.returncode == USER_ERROR_STATUS
        assert "Another process is training" in concurrent_result.stderr
        (failing_worker,) = psutil.Process(supervisors[failing_index].pid).children()
        os.kill(failing_worker.pid, signal_number)
        _, stderr = surviving_supervisor.communicate(timeout=200)
    finally:
        for supervisor in supervisors:
            if supervisor.poll() is None:
                for worker in psutil.Process(supervisor.pid).children():
                    worker.kill()

    assert surviving_supervisor.returncode == USER_ERROR_STATUS
    stderr_lines = stderr.splitlines()
    assert stderr_lines[-1].startswith("sgf: Another host has stopped")
    # No traceback or log line of JAX appears among the trainer's own messages.
    expected_prefixes = ("train", "val", "Start", "Train", "Step", "sgf: ")
    assert all(line.startswith(expected_prefixes) for line in stderr_lines), stderr
    assert load_last_checkpoint(tmp_path)["state"]["update_count"] >= 1


def test_resident_memory_does_not_grow_over_5000_steps(visdrone, tmp_path):
    overrides = {
        "train.steps": 5050,
        "train.log_every": 10,
        "train.early_stopping_validations": 0,
        "train.validate_every": 500,
    }
    command = build_single_host_command(build_train_argv(BASELINE_CONFIG, visdrone, tmp_path, overrides))
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    resident_megabytes = []
    with subprocess.Popen(command, env=environment) as process:
        for step in range(900, 5000, 500):
            wait_for_step(tmp_path, step, process)
            resident_megabytes.append(psutil.Process(process.pid).memory_info().rss // 2**20)
    print("resident megabytes:", resident_megabytes)
    assert process.returncode == 0
    assert max(resident_megabytes[-3:]) < 1.03 * max(resident_megabytes[:3])
