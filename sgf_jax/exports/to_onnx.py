"""Converts a PyTorch model to a single ONNX file that TensorRT 8.6 can parse, and runs such a file."""

import copy
import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxscript import ir, optimizer

from sgf_jax.exports.parity import ExportRunner
from sgf_jax.exports.sgf_portable.detection_model import DetectionModel
from sgf_jax.structures import CHANNELS, ImageSize

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # must be set before onnxruntime is imported

import onnxruntime

OPSET = 17  # the highest that TensorRT 8.6 supports
MAX_TOP_K = 3839  # TensorRT's parser requires k < 3840

_EXPORTER_OPSET = 18  # the lowest that PyTorch writes
_IR_VERSION = 8  # that of opset 17
# Opset 18 added these attributes, and the networks leave them at values that give opset 17's behavior.
_OPSET_18_ATTRIBUTES = ("num_outputs", "antialias", "keep_aspect_ratio_policy")
# These take `axes` as an input in opset 18, and as an attribute in opset 17.
_AXES_INPUT_OPERATORS = ("ReduceMax", "ReduceMean")


def write_onnx(torch_model: DetectionModel, size: ImageSize, path: Path) -> None:
    """Writes a fused copy of `torch_model` to `path`, with a batch size of 1 and the fixed input `size`."""
    fused_model = copy.deepcopy(torch_model).fuse()
    settings = torch_model.settings
    fused_model.settings = {**settings, "candidates": min(settings["candidates"], MAX_TOP_K)}
    modalities = settings["cameras"]
    example_inputs = tuple(torch.rand(1, CHANNELS[modality], size.height, size.width) for modality in modalities)
    # Only two messages are suppressed. The networks use no torchvision operator, and the warning about LeafSpec comes
    # from PyTorch's own code.
    logging.getLogger("torch.onnx._internal.exporter._registration").addFilter(_is_unrelated_to_torchvision)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")
        program = torch.onnx.export(
            fused_model,
            example_inputs,
            input_names=modalities,
            output_names=["boxes", "scores", "labels"],
            opset_version=_EXPORTER_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # it has stack traces, which contain the user's paths
    _convert_to_opset_17(program.model)
    program.save(path, external_data=False)
    onnx.checker.check_model(path, full_check=True)


def create_onnx_runner(path: Path) -> ExportRunner:
    """Returns a function that runs the ONNX file at `path` on the CPU."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    input_names = [model_input.name for model_input in session.get_inputs()]

    def run_session(*inputs: np.ndarray) -> Sequence[np.ndarray]:
        return session.run(None, dict(zip(input_names, inputs, strict=True)))

    return run_session


def _convert_to_opset_17(model: ir.Model) -> None:
    """Converts `model` in place. ONNX's version converter has no rule for the Split or Resize of opset 18."""
    for node in model.graph:
        for name in _OPSET_18_ATTRIBUTES:
            node.attributes.pop(name, None)
        if node.op_type in _AXES_INPUT_OPERATORS:
            _move_axes_to_attribute(node)
    model.opset_imports[""] = OPSET
    model.ir_version = _IR_VERSION
    optimizer.remove_unused_nodes(model)


def _move_axes_to_attribute(node: ir.Node) -> None:
    """Replaces a reduction's optional second input, a constant, with the attribute `axes`."""
    node.attributes.pop("noop_with_empty_axes", None)
    axes = node.inputs[1] if len(node.inputs) > 1 else None
    if axes is not None:
        assert axes.const_value is not None
        node.attributes.add(ir.AttrInt64s("axes", axes.const_value.numpy().tolist()))
    node.resize_inputs(1)


def _is_unrelated_to_torchvision(record: logging.LogRecord) -> bool:
    return "torchvision is not installed" not in record.getMessage()
