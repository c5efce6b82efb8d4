"""Cluster initialization and device selection, with a stub for JAX's distributed runtime."""

import gc
import os
import socket
import sys

import jax
import pytest

from sgf_jax import Detector
from sgf_jax.cli import main
from sgf_jax.cli.cluster import join_cluster
from sgf_jax.cli.parsing import parse_arguments
from sgf_jax.distributed import hosts
from sgf_jax.errors import UserError
from tests.runs.test_stored import STORED, create_test_image

TRAIN_ARGV = ["train", "--config=sffnet:n,paper", "--data=DATA", "--workdir=memory://run"]


@pytest.fixture
def get_distributed_options(monkeypatch):
    """Returns the options with which `sgf train FLAGS` would initialize `jax.distributed`, without connecting."""

    def get_options(*flags):
        recorded_options = {}
        monkeypatch.setattr(hosts, "_initialize_distributed", recorded_options.update)
        join_cluster(parse_arguments([*TRAIN_ARGV, *flags]))
        return recorded_options

    return get_options


def test_detect_cluster_respects_local_devices(get_distributed_options):
    options = get_distributed_options("--detect-cluster", "--local-devices", "2", "3")
    assert options["local_device_ids"] == [2, 3]


@pytest.mark.parametrize(
    ("host_name", "resolved_address", "expected_bind_host"),
    [("node1", "127.0.1.1", "0.0.0.0"), ("node1", "10.0.0.5", "node1"), ("localhost", "127.0.0.1", "localhost")],
)
def test_coordinator_binds_to_an_address_that_other_hosts_can_reach(
    get_distributed_options, monkeypatch, host_name, resolved_address, expected_bind_host
):
    monkeypatch.setattr(socket, "gethostbyname", lambda _: resolved_address)
    options = get_distributed_options(f"--coordinator={host_name}:9000", "--processes=2", "--process=0")
    assert options["coordinator_bind_address"] == f"{expected_bind_host}:9000"


def test_incomplete_cluster_flags_are_rejected(run_failing_cli):
    assert "together" in run_failing_cli(*TRAIN_ARGV, "--processes=2")


def test_final_barrier_has_a_timeout_of_one_hour(monkeypatch):
    timeouts_ms = []

    def record_timeout(key, timeout_ms):
        timeouts_ms.append(timeout_ms)

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr("orbax.checkpoint.multihost.get_barrier_sync_fn", lambda: record_timeout)
    hosts.wait_for_all_hosts()
    assert timeouts_ms == [3_600_000]


@pytest.mark.parametrize("variable_name", ["SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"])
def test_job_that_requests_gpus_does_not_fall_back_to_the_cpu(variable_name, monkeypatch, run_failing_cli):
    jax.devices()  # initializes the CPU backend before the environment changes
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv(variable_name, "0")
    assert f"{variable_name} asks for GPUs" in run_failing_cli(*TRAIN_ARGV)


@pytest.mark.parametrize("command", ["info", "export"])
def test_cpu_only_commands_reserve_no_accelerator(command, monkeypatch):
    # With a malloc setting in the environment, `main` does not restart the process.
    monkeypatch.setattr(os, "environ", {"GLIBC_TUNABLES": "glibc.malloc.check=0", "JAX_PLATFORMS": "cuda"})
    # `main` changes these two process-wide settings, which must not outlast the test.
    monkeypatch.setattr(gc, "set_threshold", lambda _: None)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(sys, "argv", ["sgf", command])
    monkeypatch.setattr(main, "run", lambda _: 0)
    main.main()
    assert os.environ["JAX_PLATFORMS"] == "cpu"


def test_prediction_uses_eval_batch_size_and_names_it_when_out_of_memory(monkeypatch):
    batch_sizes = []

    def raise_out_of_memory(program, model, mesh, input_shape, precision):
        batch_sizes.append(input_shape[0])
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 GiB")

    monkeypatch.setattr("sgf_jax.inference.detector._compile_program", raise_out_of_memory)
    detector = Detector.load(STORED / "sffnet", {"eval.batch_size": 3})
    rgb_image = create_test_image()[..., :3]
    with pytest.raises(UserError, match=r"Out of memory.*eval\.batch_size"):
        detector([rgb_image, rgb_image])
    assert batch_sizes == [3 * jax.local_device_count()]


def test_batch_flag_overrides_eval_batch_size():
    args = parse_arguments(["eval", "RUN", "--data=DATA", "--batch=2"])
    assert args.overrides == {"eval.batch_size": 2}
