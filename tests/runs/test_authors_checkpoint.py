"""Reading and writing checkpoints of the SFFNet authors' implementation."""

import collections
import functools
import io
import json
import os
import pickle
import re
import subprocess
import sys
import types
import zipfile
from typing import NamedTuple

import jax
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from sgf_jax import Detector
from sgf_jax.cli.main import run
from sgf_jax.datasets.readers.visdrone import CLASS_NAMES
from sgf_jax.errors import UserError
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import get_abstract_variables
from sgf_jax.runs.authors_layout import convert_to_state_dict
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.runs.torch_archive import read_torch_archive
from sgf_jax.runs.weights import load_model
from sgf_jax.schema.loading import load_config
from tests.marks import mark_slow
from tests.samples import SFFNET


class RandomWeights(NamedTuple):
    variables: dict
    state_dict: dict  # the same weights, under the authors' names


def create_random_weights(config, class_count):
    """Returns random weights that are exactly representable in float16."""
    rng = np.random.default_rng(0)

    def create_random_array(abstract_array):
        return rng.random(abstract_array.shape, np.float32).astype(np.float16).astype(np.float32)

    variables = jax.tree.map(create_random_array, get_abstract_variables(build_model(config, class_count)))
    return RandomWeights(variables, convert_to_state_dict(variables))


@pytest.fixture(scope="module")
def tiny_weights():
    return create_random_weights(SFFNET.load_config(), class_count=3)


def build_module_tree(module_class, state_dict):
    """Returns nested instances of `module_class` that have `state_dict` as their state dict."""
    root_module = module_class()
    for name, array in state_dict.items():
        *module_names, tensor_name = name.split(".")
        module = root_module
        for module_name in module_names:
            if not hasattr(module, module_name):
                module.add_module(module_name, module_class())
            module = getattr(module, module_name)
        if tensor_name in ("weight", "bias"):
            module.register_parameter(tensor_name, torch.nn.Parameter(torch.tensor(array)))
        else:
            module.register_buffer(tensor_name, torch.tensor(array))
    return root_module


def save_trainer_checkpoint(state_dict, class_names, path, **extra_entries):
    """Pickles a half-precision module as the authors' trainer does. Its class cannot be imported afterwards."""
    package = types.ModuleType("unavailable_package")
    package.Layer = type("Layer", (torch.nn.Module,), {"__module__": package.__name__})
    model = build_module_tree(package.Layer, state_dict)
    model.names = class_names
    model.yaml = {"nc": len(class_names)}
    model.stride = torch.tensor([8.0, 16.0, 32.0])
    model.args = types.SimpleNamespace(data=path, device=torch.device("cpu"))
    ema_model = model.half().to(memory_format=torch.channels_last)
    checkpoint = {"epoch": 3, "best_fitness": np.float64(0.3), "model": None, "ema": ema_model, **extra_entries}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, package.__name__, package)
        torch.save(checkpoint, path)


def test_reference_state_dict_round_trip_is_bit_identical(shared, tmp_path):
    source_path = shared / "reference/sffnet_n_released.safetensors"
    assert run(["export", str(source_path), "--to=authors", f"--out={tmp_path}"]) == 0
    expected = safetensors.numpy.load_file(source_path)
    actual = safetensors.numpy.load_file(tmp_path / "state_dict.safetensors")
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert actual[name].tobytes() == tensor.tobytes(), name
    metadata, _ = load_model(source_path)
    assert metadata.class_names == CLASS_NAMES


@pytest.mark.parametrize("scale", mark_slow("nsmblx", except_for=("n",)))
def test_scale_and_class_count_are_inferred(scale, tmp_path):
    config = load_config(f"sffnet:{scale},paper")
    weights = create_random_weights(config, class_count=2)
    safetensors.numpy.save_file(weights.state_dict, tmp_path / "model.safetensors")
    metadata, variables = load_model(tmp_path / "model.safetensors")
    inferred_model = build_model(metadata.config, num_classes=2)
    expected_model = build_model(config, num_classes=2)
    assert get_abstract_variables(inferred_model) == get_abstract_variables(expected_model)
    assert metadata.class_names == ("0", "1")
    jax.tree.map(np.testing.assert_array_equal, variables, weights.variables)


def test_trainer_checkpoint_loads_without_importing_its_module_classes(tiny_weights, tmp_path):
    save_trainer_checkpoint(tiny_weights.state_dict, {0: "car", 1: "truck", 2: "bus"}, tmp_path / "best.pt")
    metadata, variables = load_model(tmp_path / "best.pt")
    assert metadata.class_names == ("car", "truck", "bus")
    assert metadata.config.eval.min_padding == 16
    assert metadata.config.eval.nms_iou_threshold == 0
    jax.tree.map(np.testing.assert_array_equal, variables, tiny_weights.variables)


@pytest.mark.parametrize(
    ("file_name", "save_tensors"),
    [("weights.pth", torch.save), ("weights.safetensors", safetensors.torch.save_file)],
    ids=["pth", "safetensors"],
)
def test_prefixed_bfloat16_state_dict_loads_with_a_names_file(file_name, save_tensors, tiny_weights, tmp_path):
    tensors = collections.OrderedDict()
    for name, array in tiny_weights.state_dict.items():
        tensor = torch.tensor(array)
        tensors[f"module.{name}"] = tensor.bfloat16() if tensor.is_floating_point() else tensor
    save_tensors(tensors, tmp_path / file_name)
    # The file has a byte order mark, CRLF line endings and a trailing empty line.
    (tmp_path / "weights.names").write_bytes("\ufeffKäfer\r\nsheep\r\ncow\r\n\r\n".encode())
    metadata, variables = load_model(tmp_path / file_name)
    assert metadata.class_names == ("Käfer", "sheep", "cow")
    assert_close_in_bfloat16 = functools.partial(np.testing.assert_allclose, rtol=2**-8)
    jax.tree.map(assert_close_in_bfloat16, variables, tiny_weights.variables)


@pytest.mark.parametrize("function", [os.system, subprocess.Popen, eval, torch.load])
def test_pickle_that_calls_a_function_is_refused(function, tiny_weights, tmp_path, run_failing_cli):
    marker_path = tmp_path / "executed"

    class Payload:
        def __reduce__(self):
            return function, (f"touch {marker_path}",)

    save_trainer_checkpoint(tiny_weights.state_dict, ["a", "b", "c"], tmp_path / "best.pt", train_args=Payload())
    message = run_failing_cli("predict", tmp_path / "best.pt", tmp_path, f"--out={tmp_path / 'predictions'}")
    assert re.search(rf"would call [\w.]+\.{function.__name__}\. Nothing was executed", message)
    assert not marker_path.exists()


@pytest.mark.parametrize(("offset", "shape", "strides"), [(3, (2,), (1,)), (0, (2,), (9,)), (0, (10**12,), (0,))])
def test_tensor_outside_its_storage_is_refused(offset, shape, strides, tmp_path):
    storage = np.zeros(4, np.float32)

    class Tensor:
        def __reduce__(self):
            requires_grad = False
            backward_hooks = {}
            return torch._utils._rebuild_tensor_v2, (storage, offset, shape, strides, requires_grad, backward_hooks)

    class StoragePickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "0", "cpu", storage.size) if value is storage else None

    buffer = io.BytesIO()
    StoragePickler(buffer, protocol=2).dump(Tensor())
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", buffer.getvalue())
        archive.writestr("model/data/0", storage.tobytes())
    with pytest.raises(UserError, match=r"is corrupt.*ValueError"):
        read_torch_archive(tmp_path / "model.pt")


def test_invalid_files_are_refused_with_the_cause(tiny_weights, tmp_path):
    fused_state_dict = {name: array for name, array in tiny_weights.state_dict.items() if ".bn." not in name}
    safetensors.numpy.save_file(fused_state_dict, tmp_path / "fused.safetensors")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "linear.pt")
    (tmp_path / "truncated.pt").write_bytes((tmp_path / "linear.pt").read_bytes()[:200])
    (tmp_path / "empty.safetensors").touch()
    expected_messages = {
        "fused.safetensors": "is missing.*before fusing",
        "linear.pt": "not a checkpoint of the SFFNet authors' model",
        "truncated.pt": "is corrupt",
        "empty.safetensors": "is corrupt",
        "missing.pt": "no such file",
    }
    for file_name, expected_message in expected_messages.items():
        with pytest.raises(UserError, match=expected_message):
            load_model(tmp_path / file_name)


@pytest.mark.slow
def test_exported_state_dict_predicts_and_scores_like_its_run(nonsaturated_run, visdrone, tmp_path, run_json_cli):
    export_directory = tmp_path / "export"
    assert run(["export", str(nonsaturated_run), "--to=authors", f"--out={export_directory}"]) == 0
    state_dict_path = export_directory / "state_dict.safetensors"
    assert str(visdrone).encode() not in state_dict_path.read_bytes()

    image_path = next(visdrone.rglob("*.jpg"))
    expected = Detector.load(nonsaturated_run)(image_path, threshold=0)
    for location in (state_dict_path, export_directory):
        actual = Detector.load(location)(image_path, threshold=0)
        np.testing.assert_array_equal(actual.boxes, expected.boxes)
    expected_metrics = run_json_cli("eval", nonsaturated_run, f"--data={visdrone}")
    assert run_json_cli("eval", state_dict_path, f"--data={visdrone}") == expected_metrics
    assert run(["report", str(state_dict_path), f"--out={tmp_path / 'report.html'}"]) == 0


@pytest.fixture
def stored_metadata():
    """The parsed run.json of a run of the tiny SFFNet, with three classes."""
    config = SFFNET.load_config()
    metadata = RunMetadata(config, ("a", "b", "c"), training_scale=1.0, training_images="", second_stage_from=0)
    return json.loads(metadata.encode())


def test_header_metadata_cannot_name_a_module_to_import(stored_metadata, tiny_weights, tmp_path):
    stored_metadata["config"]["model"]["block"] = "this:Block"  # a standard module that nothing else imports
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file(tiny_weights.state_dict, path, metadata={"sgf_jax": json.dumps(stored_metadata)})
    metadata, _ = load_model(path)
    assert metadata.config.model.block == "mddc"
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("field", "value", "remedy"),
    [("variant", "text", "variant=released"), ("one_to_one", False, "one_to_one=true"), ("wpm", False, "wpm=true")],
)
def test_export_of_another_architecture_is_refused(field, value, remedy, stored_metadata, tmp_path, run_failing_cli):
    stored_metadata["config"]["model"][field] = value
    stored_metadata["config"]["eval"]["nms_iou_threshold"] = 0.6  # a network without the one-to-one head needs NMS
    (tmp_path / "run.json").write_text(json.dumps(stored_metadata))
    export_directory = tmp_path / "export"
    message = run_failing_cli("export", tmp_path, "--to=authors", f"--out={export_directory}")
    assert f"--config.model.{remedy}" in message
    assert not export_directory.exists()
