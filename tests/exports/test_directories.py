"""Export directories, made from the stored runs, whose BatchNorm statistics, offsets and angles are trained."""

import dataclasses
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from sgf_jax import Detector, UserError
from sgf_jax.cli.main import run
from sgf_jax.exports.parity import ParityError
from sgf_jax.exports.sgf_portable.build import load
from sgf_jax.exports.sgf_portable.preprocessing import prepare
from sgf_jax.runs.weights import load_model
from tests.samples import read_file_contents

STORED_RUNS = Path(__file__).parents[1] / "runs/stored/1"

# The operators that the exports use. onnx-tensorrt's docs/operators.md lists each of them as supported.
TENSORRT_OPERATORS = """
Abs Add And ArgMax Atan BatchNormalization Cast Clip Concat Conv Cos Div Equal Erf Exp Expand Gather GatherElements
GatherND Greater GreaterOrEqual GridSample InstanceNormalization IsNaN LayerNormalization Less MatMul MaxPool Mul Neg
Pad Pow Range ReduceMax ReduceMean ReduceSum Relu Reshape Resize Shape Sigmoid Sin Slice Softmax Split Squeeze Sub Tile
TopK Transpose Unsqueeze Where
"""
TENSORRT_TOP_K_LIMIT = 3840
SGF_JAX_MODULES = ["jax", "flax", "sgf_jax", "cv2", "jaxtyping", "scipy"]

PYTORCH_SCRIPT = """
import torch
from model import finish, load, prepare

model = load(".")
prepared_image = prepare(model.settings, torch.ones(50, 80, 3, dtype=torch.uint8))
boxes, scores, labels = finish(model.settings, prepared_image, *model(*prepared_image.inputs), threshold=0)
print(scores.tolist())
"""
ONNX_SCRIPT = """
import runpy
import sys

sys.argv[1:] = ["../image.png"]
example = runpy.run_path("example.py", run_name="__main__")
boxes, scores, labels = example["detect"](example["read_image"]("../image.png", "rgb"), threshold=0)
print(boxes[:3].tolist())
"""


class ExportedRun(NamedTuple):
    run_directory: Path
    export_directory: Path


@pytest.fixture(scope="module", params=["sffnet", "sgfnet"])
def exported_run(request, tmp_path_factory):
    run_directory = STORED_RUNS / request.param
    export_directory = tmp_path_factory.mktemp("export")
    assert run(["export", str(run_directory), "--to=pytorch", f"--out={export_directory}"]) == 0
    return ExportedRun(run_directory, export_directory)


@pytest.fixture
def model(exported_run):
    return load(exported_run.export_directory)


@pytest.fixture
def inputs(model):
    """A batch of two random images for each of the model's modalities."""
    channels = torch.rand(2, 4, 64, 96, generator=torch.Generator().manual_seed(0))
    rgb_and_infrared = channels.split(3, dim=1)
    return rgb_and_infrared[: len(model.settings["cameras"])]


def run_isolated_script(script, directory, blocked_modules):
    """Runs `script` in `directory`, where importing any of `blocked_modules` fails, and returns its JSON output."""
    preamble = f"import sys\nsys.modules.update(dict.fromkeys({blocked_modules}))\nsys.path.insert(0, '.')\n"
    command = [sys.executable, "-B", "-c", preamble + script]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def assert_bit_identical(actual, expected):
    assert jax.tree.map(lambda array: array.tobytes(), actual) == jax.tree.map(lambda array: array.tobytes(), expected)


def test_export_round_trip_is_bit_identical(exported_run):
    run_metadata, run_variables = load_model(exported_run.run_directory)
    export_metadata, export_variables = load_model(exported_run.export_directory)
    assert export_metadata == dataclasses.replace(run_metadata, starts=())
    assert_bit_identical(export_variables, run_variables)


def test_pytorch_export_needs_only_torch_and_safetensors(exported_run):
    blocked_modules = [*SGF_JAX_MODULES, "numpy", "PIL"]
    scores = run_isolated_script(PYTORCH_SCRIPT, exported_run.export_directory, blocked_modules)
    detector = Detector.load(exported_run.run_directory, {"eval.pad_step": 128})
    expected = detector(np.ones((50, 80, 3), np.uint8), threshold=0)
    np.testing.assert_allclose(scores[:5], expected.scores[:5], rtol=1e-3)


def test_model_accepts_inputs_prepared_from_a_numpy_image(model):
    prepared_image = prepare(model.settings, np.ones((50, 80, 3), np.uint8))
    boxes, _, _ = model(*prepared_image.inputs)
    assert len(boxes) == 1


def test_activation_checkpointing_preserves_scores_and_gradients(model, inputs, monkeypatch):
    _, expected_scores, _ = model(*inputs)
    monkeypatch.setattr("sgf_jax.exports.sgf_portable.detection_model._MAX_STORED_PIXELS", 0)
    _, scores, _ = model(*inputs)
    torch.testing.assert_close(scores, expected_scores, atol=1e-5, rtol=0)
    assert scores.requires_grad


def test_weights_fine_tuned_in_pytorch_load_in_jax(exported_run, model, inputs, tmp_path):
    model.train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loss = sum(output.square().mean() for output in model.raw(*inputs).values())
    loss.backward()
    optimizer.step()
    model.save(tmp_path)

    stem_name = "stem" if hasattr(model.backbone, "stem") else "unit1"

    def load_stem_kernel(directory):
        _, variables = load_model(directory)
        return variables["params"]["backbone"][stem_name]["conv"]["kernel"]

    tuned_kernel = load_stem_kernel(tmp_path)
    torch_kernel = getattr(model.backbone, stem_name).conv.weight.detach()
    np.testing.assert_array_equal(tuned_kernel, torch_kernel.permute(2, 3, 1, 0))
    assert (tuned_kernel != load_stem_kernel(exported_run.export_directory)).any()


@pytest.mark.parametrize("prefix", ["", "_orig_mod.module."])  # the prefix of torch.compile around DDP
def test_state_dict_with_batch_counters_and_wrapper_prefixes_loads_in_jax(prefix, model, tmp_path):
    model.save(tmp_path)
    save_file(model.state_dict(prefix=prefix), tmp_path / "weights.safetensors")
    assert Detector.load(tmp_path).classes == tuple(model.classes)


def test_autocast_preserves_outputs(model, inputs):
    model.requires_grad_(False)
    expected_logits = model.raw(*inputs)["class_logits"]
    with torch.autocast("cpu", dtype=torch.bfloat16):
        boxes, _, _ = model(*inputs)
        logits = model.raw(*inputs)["class_logits"]
    assert boxes.dtype == torch.float32
    assert (logits - expected_logits).abs().mean() < 0.05


def test_fused_model_preserves_outputs_and_cannot_be_saved(model, inputs, tmp_path):
    model.requires_grad_(False)
    expected = model.raw(*inputs)
    torch.testing.assert_close(model.fuse().raw(*inputs), expected, atol=2e-3, rtol=0)
    with pytest.raises(ValueError, match="fused"):
        model.save(tmp_path)


def test_mismatched_tensors_are_named(exported_run, tmp_path):
    directory = shutil.copytree(exported_run.export_directory, tmp_path / "export")
    tensors = load_file(directory / "weights.safetensors")
    name = next(iter(tensors))
    tensors["extra"] = tensors.pop(name)
    save_file(tensors, directory / "weights.safetensors")
    with pytest.raises(UserError, match=f"{name} is missing; extra is unexpected"):
        Detector.load(directory)

    tensors[name] = torch.zeros(2, 3)
    save_file(tensors, directory / "weights.safetensors")
    with pytest.raises(UserError, match=rf"{name} has shape \(2, 3\), expected \("):
        Detector.load(directory)


def test_export_into_an_earlier_export_is_refused_and_changes_no_file(tmp_path, run_failing_cli):
    with tarfile.open(STORED_RUNS / "export.tar.xz") as archive:  # written by release 0.1.0
        archive.extractall(tmp_path, filter="data")
    directory = tmp_path / "export"
    (directory / "notes.txt").write_text("a user's file")
    expected_contents = read_file_contents(directory)
    assert "is not empty" in run_failing_cli("export", STORED_RUNS / "sffnet", "--to=pytorch", "--out", directory)
    assert read_file_contents(directory) == expected_contents


def test_export_of_a_custom_block_is_refused(tmp_path, run_failing_cli):
    run_directory = shutil.copytree(STORED_RUNS / "sffnet", tmp_path / "run")
    metadata_path = run_directory / "run.json"
    metadata_path.write_text(metadata_path.read_text().replace('"mddc"', '"my_blocks:Gate"'))
    message = run_failing_cli("export", run_directory, "--to=pytorch", "--out", tmp_path / "export")
    assert "my_blocks:Gate has no PyTorch implementation" in message


def test_failed_verification_leaves_no_files(tmp_path, run_failing_cli, monkeypatch):
    parity_error = ParityError(score=0.5, pixels=0)
    monkeypatch.setattr("sgf_jax.exports.directory.measure_parity_with_jax", lambda *_, **__: parity_error)
    message = run_failing_cli("export", STORED_RUNS / "sffnet", "--to=pytorch", "--out", tmp_path / "export")
    assert "Export verification failed" in message
    assert not list((tmp_path / "export").iterdir())


def test_missing_extra_is_named(tmp_path, run_failing_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    message = run_failing_cli("export", STORED_RUNS / "sffnet", "--to=pytorch", "--out", tmp_path / "export")
    assert "pip install 'sgf-jax[pytorch]'" in message


@pytest.mark.slow
def test_torch_export_and_torch_compile_preserve_scores(model, inputs):
    model.requires_grad_(False)
    _, expected_scores, _ = model(*inputs)
    for traced_model in (torch.export.export(model, inputs).module(), torch.compile(model, fullgraph=True)):
        _, scores, _ = traced_model(*inputs)
        torch.testing.assert_close(scores, expected_scores, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_onnx_export_uses_tensorrt_operators_and_its_example_needs_no_torch(exported_run, tmp_path):
    onnx_directory = tmp_path / "onnx"
    argv = ["export", str(exported_run.export_directory), "--to=onnx", "--size=96x64", f"--out={onnx_directory}"]
    assert run(argv) == 0
    model_path = onnx_directory / "model.onnx"
    onnx_model = onnx.load(model_path)
    graph = onnx_model.graph
    assert [(opset.domain, opset.version) for opset in onnx_model.opset_import] == [("", 17)]
    assert {node.op_type for node in graph.node} <= set(TENSORRT_OPERATORS.split())
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert all(constants[node.input[1]] < TENSORRT_TOP_K_LIMIT for node in graph.node if node.op_type == "TopK")
    assert b"sgf_portable/" not in model_path.read_bytes()  # as in a stack trace with the user's paths

    pixels = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    boxes = run_isolated_script(ONNX_SCRIPT, onnx_directory, blocked_modules=[*SGF_JAX_MODULES, "torch"])
    expected = Detector.load(exported_run.run_directory, {"eval.pad_step": 32})(pixels, threshold=0)
    np.testing.assert_allclose(boxes, expected.boxes[:3], atol=0.05)
