import shlex

import pytest

from sgf_jax.cli.main import run


@pytest.fixture
def run_dry_launch(capsys):
    """Runs `sgf launch LAUNCHER --dry-run FLAGS -- ARGV`, and returns the printed commands as argument lists."""

    def run_launcher(launcher, *flags, argv):
        capsys.readouterr()
        assert run(["launch", launcher, "--dry-run", *map(str, flags), "--", *argv]) == 0
        return [shlex.split(line) for line in capsys.readouterr().out.splitlines()]

    return run_launcher
