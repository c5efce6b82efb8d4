"""The accelerator benchmark, at miniature sizes on the CPU."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import get_args

import pytest

from benchmarks import accelerator
from sgf_jax.ops.backend import Operator

REPOSITORY_ROOT = Path(__file__).parents[2]


def prepare_stub_case(name):
    """Defined at module level, so that a spawned worker process can unpickle it."""
    if name == "failing":
        raise ValueError("no memory")
    if name == "slow":
        time.sleep(600)
    return lambda: {name: {"process_id": os.getpid()}}


@pytest.mark.slow
def test_every_operator_is_measured_and_its_implementations_agree(tmp_path):
    report_path = tmp_path / "report.json"
    accelerator.main(["--miniature", "--only=operator", f"--out={report_path}"])
    report = json.loads(report_path.read_text())
    for operator_name in get_args(Operator):
        assert report[f"operator {operator_name}"]["gap"] < 1e-3, operator_name


@pytest.mark.slow
def test_parallel_cases_continue_after_a_failure_and_a_timeout(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT)  # the workers import this module
    cases = {name: functools.partial(prepare_stub_case, name) for name in ("failing", "slow", "working")}
    failing_rows, slow_rows, working_rows = accelerator.run_in_processes(cases, deadline=time.monotonic() + 40)
    assert failing_rows == {"failing": {"error": "ValueError('no memory')"}}
    assert slow_rows == {"slow": {"skipped": True}}
    assert working_rows["working"]["process_id"] != os.getpid()


@pytest.mark.slow
def test_miniature_run_reports_all_cases(tmp_path, user_environment):
    report_path = tmp_path / "report.json"
    flags = ["--miniature", "--minutes=60", f"--out={report_path}"]
    subprocess.run([sys.executable, "-m", "benchmarks.accelerator", *flags], check=True, env=user_environment)
    report = json.loads(report_path.read_text())
    for config_name in ("sffnet:n", "sgfnet:n"):
        assert report[f"{config_name} short training"]["skipped_steps"] == 0
        assert 0 < report[f"{config_name} bfloat16"]["mean_gap"] < 0.5
        assert report[f"{config_name} train"]["images_per_second"] > 0
        assert report[f"{config_name} train in PyTorch"]["images_per_second_on_cpu"] > 0
