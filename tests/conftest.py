"""Tests run on four CPU devices, with their own cache directory."""

import gc
import json
import os
import shutil
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# The models here are tiny, so compiling them takes longer than running them.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"

import filelock
import jax
import pytest

from sgf_jax.cli.main import run
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import get_abstract_variables
from sgf_jax.runs.checkpoints import AsyncCheckpointWriter, load_weights
from sgf_jax.runs.directory import RunDirectory
from tests.samples import SFFNET, SGFNET, write_dronevehicle, write_visdrone

gc.set_threshold(200_000)  # as the command does, because tracing creates millions of long-lived objects

SHARED = Path(__file__).parents[2] / "shared"

_DIRECTORIES_THAT_TRAIN = {"cli", "inference", "runs", "training", "reports", "manual", "safety"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each network's tests share its trained run and its compiled step, so they stay in one worker."""
    for item in items:
        if item.path.parent.name in _DIRECTORIES_THAT_TRAIN:
            uses_sgfnet = "sgfnet" in f"{item.name} {item.fixturenames}"
            item.add_marker(pytest.mark.xdist_group("sgfnet" if uses_sgfnet else "sffnet"))


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory):
    """A temporary directory that all workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def cache(session_directory):
    """The cache directory."""
    cache_directory = session_directory / "cache"
    os.environ["SGF_CACHE"] = str(cache_directory)
    compilation_cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(cache_directory / "compiled"))
    jax.config.update("jax_compilation_cache_dir", compilation_cache)
    return cache_directory


@pytest.fixture(scope="session")
def shared():
    """The directory of real samples and reference values, which is not part of the repository."""
    if not SHARED.is_dir():
        pytest.skip("needs the real samples and reference values in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def visdrone(tmp_path_factory):
    """A generated data set in VisDrone's layout."""
    return write_visdrone(tmp_path_factory.mktemp("visdrone"))


@pytest.fixture(scope="session")
def dronevehicle(tmp_path_factory):
    """A generated data set in DroneVehicle's layout."""
    return write_dronevehicle(tmp_path_factory.mktemp("dronevehicle"))


@pytest.fixture(scope="session")
def sffnet_run(tmp_path_factory, session_directory, visdrone):
    """A finished run of `SFFNET`. The first worker trains it, and the others copy it.

    In the first worker, tests that train with the same flags reuse its compiled step.
    """
    workdir = tmp_path_factory.mktemp("runs") / "sffnet"
    original_run = session_directory / "sffnet_run"
    with filelock.FileLock(session_directory / "sffnet_run.lock"):
        if original_run.exists():
            shutil.copytree(original_run, workdir)
        else:
            assert run(["train", *SFFNET.flags, f"--data={visdrone}", f"--workdir={workdir}"]) == 0
            shutil.copytree(workdir, original_run)
    return workdir


@pytest.fixture(scope="session")
def nonsaturated_run(sffnet_run, tmp_path_factory):
    """`sffnet_run` with larger BatchNorm variances. After four steps, its own statistics saturate every score at 1."""
    directory = RunDirectory(shutil.copytree(sffnet_run, tmp_path_factory.mktemp("nonsaturated") / "run"))
    model = build_model(SFFNET.load_config(), num_classes=10)
    variables = load_weights(directory, get_abstract_variables(model))
    variables = jax.tree.map_with_path(lambda path, array: array + 1 if path[-1].key == "var" else array, variables)
    with AsyncCheckpointWriter(directory) as writer:
        writer.save(5, collect=lambda: (variables, variables), best_metadata={"score": 100.0})
    return directory.path


@pytest.fixture(scope="session")
def sgfnet_run(tmp_path_factory, dronevehicle):
    """A finished run of `SGFNET`."""
    workdir = tmp_path_factory.mktemp("runs") / "sgfnet"
    assert run(["train", *SGFNET.flags, f"--data={dronevehicle}", f"--workdir={workdir}"]) == 0
    return workdir


@pytest.fixture
def run_json_cli(capsys):
    """Runs a command with --json, which must succeed, and returns the parsed output."""

    def run_command(*argv):
        capsys.readouterr()
        assert run([*map(str, argv), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run_command


@pytest.fixture
def run_failing_cli(capsys):
    """Runs a command that must end with status 2 and one error message, and returns that message."""

    def run_command(*argv):
        capsys.readouterr()
        assert run([str(argument) for argument in argv]) == 2
        stdout, stderr = capsys.readouterr()
        assert not stdout
        assert stderr.count("sgf: ") == 1
        return stderr.split("sgf: ")[1]

    return run_command


@pytest.fixture
def user_environment():
    """The environment for a subprocess that has one device and XLA's default settings."""
    return {name: value for name, value in os.environ.items() if name not in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES")}
