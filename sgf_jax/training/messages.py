"""The messages that a training run logs at startup."""

import jax
from jax.sharding import Mesh

from sgf_jax.distributed.mesh import describe_mesh
from sgf_jax.ops.backend import get_compute_dtype
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.training.schedule import Schedule

_MIN_OBJECT_SIZE = 6  # in input pixels; a smaller median object size gets a warning


def describe_start(config: ExperimentConfig, mesh: Mesh, schedule: Schedule, start_step: int) -> str:
    """Returns a summary of the run's position, devices, precision and batch."""
    verb = "Resuming" if start_step else "Starting"
    devices = describe_mesh(mesh)
    if jax.process_count() > 1:
        devices += f" in {jax.process_count()} processes"
    precision = f"{get_compute_dtype(config.precision)}"
    if config.train.remat:
        precision += " with rematerialization"
    batch_size = config.train.batch_size
    message = (
        f"{verb} at step {start_step} of {schedule.step_count}, on {devices}, in {precision}: "
        f"{batch_size // mesh.size} images per device, and {schedule.accumulation} x {batch_size} images per update."
    )
    if schedule.second_stage_from:
        message += f" Stage 2 begins after step {schedule.second_stage_from}."
    return message


def describe_length_change(old_schedule: Schedule, new_schedule: Schedule, start_step: int) -> str:
    """Returns how the learning rate and the accumulation change when a run resumes with another length."""
    old_learning_rate = old_schedule.get_hyperparams(min(start_step, old_schedule.step_count - 1)).learning_rate
    new_learning_rate = new_schedule.get_hyperparams(start_step).learning_rate
    final_learning_rate = new_schedule.get_hyperparams(new_schedule.step_count - 1).learning_rate
    message = (
        f"The length changes from {old_schedule.step_count} to {new_schedule.step_count} steps, so the learning rate "
        f"changes from {old_learning_rate:.3g} to {new_learning_rate:.3g} and ends at {final_learning_rate:.3g}."
    )
    if old_schedule.accumulation != new_schedule.accumulation:
        message += (
            f" Gradient accumulation changes from {old_schedule.accumulation} to {new_schedule.accumulation} batches."
        )
    return message


def describe_scale_problem(scale: float, object_size: float) -> str:
    """Returns a warning if downscaling makes the objects too small to detect, and otherwise an empty string.

    Args:
        scale: The median of input pixels per source pixel.
        object_size: The median object size, in input pixels.
    """
    if object_size >= _MIN_OBJECT_SIZE or scale >= 1:
        return ""
    return (
        f"The images are scaled to {scale:.0%}, which makes half of the objects smaller than {object_size:.1f} pixels. "
        "To choose the scale from the objects' sizes, leave eval.image_size and train.source_size at -1."
    )
