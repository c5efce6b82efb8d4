"""The package's metadata, and its installation outside the repository."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]


def read_pyproject():
    return tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())


def test_pyproject_lists_every_package():
    actual_packages = set()
    # configs/, datasets/ and launch/ enter the package through symlinks.
    for directory, _, file_names in (REPOSITORY_ROOT / "sgf_jax").walk(follow_symlinks=True):
        if any(file_name.endswith(".py") for file_name in file_names):
            actual_packages.add(".".join(directory.relative_to(REPOSITORY_ROOT).parts))
    assert actual_packages == set(read_pyproject()["tool"]["setuptools"]["packages"])


def test_dependencies_include_gcsfs_and_a_cublas_that_is_safe_on_blackwell():
    project = read_pyproject()["project"]
    assert any(requirement.startswith("gcsfs") for requirement in project["dependencies"])
    assert "nvidia-cublas>=13.2" in project["optional-dependencies"]["cuda"]


@pytest.mark.slow
@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_installation_outside_the_repository_runs_the_demo(install_source, tmp_path, user_environment):
    def run_command(*argv):
        return subprocess.check_output(list(map(str, argv)), cwd=tmp_path, env=user_environment, text=True)

    if install_source == "wheel":
        run_command(sys.executable, "-m", "build", "--outdir=dist", REPOSITORY_ROOT)
        (requirement,) = tmp_path.glob("dist/*.whl")
    else:
        requirement = f"git+{REPOSITORY_ROOT.as_uri()}"
    run_command(sys.executable, "-m", "venv", "env")
    run_command("env/bin/pip", "install", "--quiet", requirement)

    model_info = json.loads(run_command("env/bin/sgf", "info", "--config=sffnet:n", "--json"))
    assert model_info["parameters"] == 1_750_492
    assert "Scores on unseen scenes" in run_command("env/bin/sgf", "demo", "--config.train.steps=2")
    assert "torch" not in run_command("env/bin/pip", "list")
