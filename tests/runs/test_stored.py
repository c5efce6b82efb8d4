"""Runs, exports and records of format 1 still open, give the same detections, and resume to the same weights.

Everything in stored/1 was written by commit 820d688 or earlier, from the data in tests.samples, and must never be
regenerated. The runs' arrays were set to repeating patterns that differ between arrays, so that they compress well.
NAME.json holds a model's top detections. NAME-resumed.npz holds 8 evenly spaced elements of each EMA array after one
resumed step, which depend on the weights, on their EMA and on the optimizer's moments.
"""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from sgf_jax import Detector
from sgf_jax.cli.main import run
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.errors import UserError
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.runs.migration import FORMAT_VERSION
from sgf_jax.runs.orbax_io import read_metadata
from sgf_jax.schema.loading import load_config
from sgf_jax.training.fine_tuning import inherit_architecture
from tests.samples import read_file_contents
from tests.training.training_runs import load_run_variables

STORED = Path(__file__).parent / "stored/1"
SHORT_RUN_FLAGS = [
    "--config.train.batch_size=4",
    "--config.train.image_size=64",
    "--config.train.log_every=1",
    "--config.eval.image_size=96",
]
SFFNET_FLAGS = [*SHORT_RUN_FLAGS, "--config.model.depth=0.1", "--config.model.width=0.125"]
# The flags that started each run, apart from its length. SGFNet's has no overrides, which a resume does not need.
ORIGINAL_FLAGS = {
    "sffnet": ["--config=sffnet:n", *SFFNET_FLAGS],
    "sgfnet": ["--config=sgfnet:r18"],
    "gate": ["--config=sffnet:n", *SFFNET_FLAGS, "--config.model.block=my_blocks:Gate"],
    "muon": ["--config=sffnet:n,quick", *SFFNET_FLAGS, "--config.train.source_size=96"],
}
# The run `gate` was trained when this block called `Unit(x.shape[-1], 3, silu=False)`.
GATE_BLOCK_SOURCE = """
import flax.linen as nn

from sgf_jax.models.blocks import ConvBNAct


class Gate(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        return x * nn.sigmoid(ConvBNAct(features=x.shape[-1], kernel_size=3, activation=False)(x, train=train))
"""
# It runs in the stored export's directory, so it uses the names that the export had in release 0.1.0.
EXPORT_SCRIPT = """
import json

import numpy as np
from model import finish, load, prepare

model = load(".").requires_grad_(False)
prepared_image = prepare(model.settings, np.load("../image.npy"))
boxes, scores, class_ids = finish(model.settings, prepared_image, *model(*prepared_image.inputs), threshold=0)
class_names = [model.classes[class_id] for class_id in class_ids]
print(json.dumps({"class_names": class_names, "scores": scores.tolist(), "boxes": boxes.tolist()}))
"""
SAMPLES_PER_ARRAY = 8
WEIGHT_ATOL = 2e-6


@pytest.fixture
def copy_fixture(tmp_path, monkeypatch):
    """Returns a function that copies a stored fixture to `tmp_path`. The custom block can be imported from there."""
    (tmp_path / "my_blocks.py").write_text(GATE_BLOCK_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SGF_TRUSTED_MODULES", "my_blocks:Gate")

    def copy_or_extract(name):
        if (STORED / name).is_dir():
            return shutil.copytree(STORED / name, tmp_path / name)
        with tarfile.open(STORED / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        return tmp_path / name

    return copy_or_extract


def create_test_image():
    """Returns the image that the expected detections are from, with three RGB channels and one infrared channel."""
    y, x = np.mgrid[:96, :96]
    return np.dstack([x * y, 3 * x + y * y, x * x - 5 * y, 7 * x + 11 * y]).astype(np.uint8)


def assert_expected_detections(fixture_name, *, class_names, scores, boxes):
    expected = json.loads((STORED / f"{fixture_name}.json").read_text())
    np.testing.assert_allclose(scores[: len(expected["scores"])], expected["scores"], rtol=1e-4)
    # Rounding may swap detections whose scores are nearly equal, so each one is searched for.
    for class_name, score, box in zip(expected["names"], expected["scores"], expected["boxes"], strict=True):
        has_class = np.array(class_names) == class_name
        has_score = np.isclose(scores, score, rtol=1e-4, atol=0)
        has_box = np.abs(np.asarray(boxes) - box).max(axis=1) <= 0.01
        assert (has_class & has_score & has_box).any()


def sample_latest_variables(workdir, array_names):
    """Returns evenly spaced elements of the latest checkpoint's arrays, in one row for each of `array_names`."""
    shutil.rmtree(workdir / "checkpoints/best", ignore_errors=True)  # it would be loaded instead
    arrays = flatten_dict(load_run_variables(workdir), sep="/")
    assert sorted(arrays) == sorted(array_names)
    rows = []
    for name in array_names:
        indices = np.linspace(0, arrays[name].size - 1, SAMPLES_PER_ARRAY).astype(int)
        rows.append(arrays[name].ravel()[indices])
    return np.array(rows)


@pytest.mark.parametrize("name", [*ORIGINAL_FLAGS, "export", "sweep"])
def test_stored_model_gives_the_expected_detections(name, copy_fixture):
    path = copy_fixture(name)
    if name == "sweep":
        path /= "optimizer.rate=0.02"
    image = create_test_image()
    infrared_argument = {"infrared": image[..., 3]} if name == "sgfnet" else {}
    detections = Detector.load(path)(image[..., :3], **infrared_argument, threshold=0)
    assert_expected_detections(name, class_names=detections.names, scores=detections.scores, boxes=detections.boxes)


def test_stored_export_still_runs_in_pytorch(copy_fixture, tmp_path):
    np.save(tmp_path / "image.npy", create_test_image()[..., :3])
    output = subprocess.check_output([sys.executable, "-c", EXPORT_SCRIPT], cwd=copy_fixture("export"))
    assert_expected_detections("export", **json.loads(output))


@pytest.mark.parametrize(
    "name",
    [
        "sgfnet",
        pytest.param("sffnet", marks=pytest.mark.slow),
        pytest.param("muon", marks=pytest.mark.slow),
        pytest.param("gate", marks=pytest.mark.slow),
    ],
)
def test_stored_run_resumes_to_the_expected_weights(name, copy_fixture, request):
    workdir = copy_fixture(name)
    data = request.getfixturevalue("dronevehicle" if name == "sgfnet" else "visdrone")
    expected = np.load(STORED / f"{name}-resumed.npz")
    array_names = [array_name.replace("/Unit_0/", "/ConvBNAct_0/") for array_name in expected["names"]]
    initial_values = sample_latest_variables(workdir, array_names)

    argv = ["train", *ORIGINAL_FLAGS[name], "--config.train.steps=5", f"--data={data}", f"--workdir={workdir}"]
    assert run(argv) == 0

    assert RunDirectory(workdir).list_steps("latest") == [5, 4]
    assert json.loads((workdir / "run.json").read_text())["format_version"] == FORMAT_VERSION
    assert read_metadata(workdir / "checkpoints/latest/5")["format_version"] == FORMAT_VERSION
    resumed_values = sample_latest_variables(workdir, array_names)
    np.testing.assert_allclose(resumed_values, expected["values"], rtol=2e-5, atol=WEIGHT_ATOL)
    # The tolerance must be far below the step's effect, or the comparison would prove nothing.
    assert np.median(np.abs(resumed_values - initial_values)) > 10 * WEIGHT_ATOL


def test_fine_tuning_inherits_the_variant_and_the_heads_unless_they_are_overridden():
    config = load_config("sffnet:n")
    inherited_config = inherit_architecture(config, STORED / "sffnet", overridden_fields=())
    assert inherited_config.model.variant == "text"
    assert inherited_config.model.one_to_one
    overridden_fields = ("model.variant", "model.one_to_one")
    assert inherit_architecture(config, STORED / "sffnet", overridden_fields) == config


def test_finished_sweep_does_not_train_again(copy_fixture, tmp_path, monkeypatch, capsys):
    original_contents = read_file_contents(copy_fixture("sweep"))
    monkeypatch.chdir(tmp_path)
    sweep_argv = ["launch", "sweep", "--out=sweep", "--vary", "optimizer.learning_rate", "0.01", "0.02"]
    train_argv = ["train", *ORIGINAL_FLAGS["sffnet"], "--config.train.steps=4", "--data=visdrone"]
    assert run([*sweep_argv, "--", *train_argv]) == 0
    assert "2 of 2 runs have finished" in capsys.readouterr().err
    assert read_file_contents(tmp_path / "sweep") == original_contents


def test_stored_records_match_their_source_data(copy_fixture, dronevehicle):
    stored_dataset = Dataset(copy_fixture("records"))
    assert stored_dataset.split_names == ("train", "val")
    for split_name in stored_dataset.split_names:
        stored_split = stored_dataset.open_split(split_name)
        source_split = Dataset(dronevehicle).open_split(split_name)
        assert stored_split.class_names == source_split.class_names
        for stored_record, source_record in zip(stored_split, source_split, strict=True):
            assert stored_record.name == source_record.name
            assert stored_record.size == source_record.size
            for actual, expected in zip(stored_record.annotations, source_record.annotations, strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-6)
            for modality in ("rgb", "infrared"):
                stored_image = stored_split.decode_images(stored_record, [modality])[modality]
                source_image = source_split.decode_images(source_record, [modality])[modality]
                # JPEG encoders differ slightly between releases.
                assert np.abs(stored_image.astype(float) - source_image).mean() < 1


def test_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="newer sgf-jax"):
        Detector.load(tmp_path)
