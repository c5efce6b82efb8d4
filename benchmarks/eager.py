"""Benchmark programs that run the exported networks in PyTorch and in ONNX Runtime, with untrained weights.

The PyTorch networks use the channels-last layout, fused BatchNorm for inference, and bfloat16 autocast on a GPU.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from sgf_jax.exports.settings import build_export_settings
from sgf_jax.exports.sgf_portable.build import build_model
from sgf_jax.exports.sgf_portable.detection_model import DetectionModel
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.structures import CHANNELS, ImageSize

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_CLASS_COUNT = 10  # as in VisDrone


def autocast() -> torch.autocast:
    """Returns a context that enables bfloat16 autocast on a GPU, and does nothing on a CPU."""
    return torch.autocast(DEVICE, dtype=torch.bfloat16, enabled=DEVICE == "cuda")


def create_pytorch_program(
    config: ExperimentConfig, mode: str, batch: int, size: int, *, compiled: bool = False
) -> Callable[[], float]:
    """Returns a function that runs one step in PyTorch, and waits for the device by reading a scalar result.

    The loss of a training step is the mean square of the raw outputs. It is cheaper than the real loss, which favors
    PyTorch in a comparison.

    Args:
        config: The network to run.
        mode: `infer` or `train`.
        batch: The batch size.
        size: The side length of the square input.
        compiled: Whether to use torch.compile.
    """
    torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)  # as XLA does
    is_inference = mode == "infer"
    model = _build_untrained_model(config)
    if is_inference:
        model.fuse()
    model.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    input_shapes = [(batch, size, size, CHANNELS[modality]) for modality in model.settings["cameras"]]
    inputs = [torch.rand(shape, device=DEVICE).permute(0, 3, 1, 2) for shape in input_shapes]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    forward: Callable = model if is_inference else model.raw
    if compiled:
        forward = torch.compile(forward, options={"freezing": is_inference})

    def run_inference() -> float:
        with torch.inference_mode(), autocast():
            _, scores, _ = forward(*inputs)
            return scores[0, 0].item()

    def run_training_step() -> float:
        with autocast():
            outputs = forward(*inputs)
            loss = torch.stack([output.float().square().mean() for output in outputs.values()]).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_inference if is_inference else run_training_step


def create_onnx_program(config: ExperimentConfig, size: int) -> Callable[[], object]:
    """Returns a function that runs one square image of side length `size` in ONNX Runtime, on the CPU."""
    from sgf_jax.exports.to_onnx import create_onnx_runner, write_onnx  # the PyTorch programs need no ONNX packages

    model = _build_untrained_model(config)
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model.onnx")
        write_onnx(model, ImageSize(width=size, height=size), model_path)
        run_onnx = create_onnx_runner(model_path)
    rng = np.random.default_rng(0)
    inputs = [rng.random((1, CHANNELS[modality], size, size), np.float32) for modality in model.settings["cameras"]]
    return lambda: run_onnx(*inputs)


def _build_untrained_model(config: ExperimentConfig) -> DetectionModel:
    """Returns the PyTorch network of `config`, in training mode."""
    class_names = tuple(str(class_id) for class_id in range(_CLASS_COUNT))
    metadata = RunMetadata(config, class_names, training_scale=1.0, training_images="", second_stage_from=0)
    return build_model(build_export_settings(metadata))
