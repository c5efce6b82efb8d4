"""Builds the `sbatch` command of a Slurm job with one task per GPU."""

import hashlib
import shlex
from collections.abc import Sequence

from sgf_jax.launch.commands import SGF_COMMAND, Command

# Slurm sends SIGTERM this long before the time limit, which is enough to finish a validation and save a checkpoint.
_SIGNAL_LEAD_SECONDS = 300


def build_slurm_command(
    argv: Sequence[str], *, node_count: int, gpus_per_node: int, cpus_per_task: int, sbatch_options: Sequence[str]
) -> Command:
    """Returns the command that submits `sgf` with the arguments `argv`.

    The job's name is a hash of `argv`, and the singleton dependency runs jobs with equal names in sequence. So if a
    command is submitted twice, the second job resumes the run of the first.
    """
    argv_digest = hashlib.sha256(repr(list(argv)).encode()).hexdigest()
    # Since Slurm 22.05, srun does not always inherit sbatch's --cpus-per-task.
    task_command = ["srun", f"--cpus-per-task={cpus_per_task}", *SGF_COMMAND, *argv, "--detect-cluster"]
    return [
        "sbatch",
        f"--job-name=sgf-{argv_digest[:8]}",
        f"--nodes={node_count}",
        f"--ntasks-per-node={gpus_per_node}",
        f"--gpus-per-node={gpus_per_node}",
        f"--cpus-per-task={cpus_per_task}",
        "--dependency=singleton",
        "--requeue",
        "--open-mode=append",
        f"--signal=TERM@{_SIGNAL_LEAD_SECONDS}",
        *sbatch_options,
        f"--wrap={shlex.join(task_command)}",
    ]
