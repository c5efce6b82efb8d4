"""A run is scored on images that it did not train on, or the result says otherwise."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy, xyxy_to_xywh
from sgf_jax.cli.main import run
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.scenes import generate_scene
from sgf_jax.inference import evaluate
from sgf_jax.training import loop
from tests import layouts
from tests.layouts import format_table, write_file
from tests.samples import SFFNET, SGFNET, generate_scenes, read_file_contents

IGNORED_REGION_ROW = (0, 0, 9, 9, 0, 0, 0, 0)


class HeldOutRun(NamedTuple):
    """A finished run on data that has no val split."""

    directory: Path
    data: Path
    held_out_names: list


class StopBeforeTrainingError(Exception):
    pass


def write_train_split(root, stems):
    """Writes or extends a VisDrone data set that has no val split, and returns `root`.

    Its counts of objects and regions are those of the `visdrone` fixture, so the compiled train step is reused.
    """
    object_count = max(len(scene.boxes) for _, scene in generate_scenes("train", paired=False))
    for stem in stems:
        scene = generate_scene(np.random.default_rng(list(stem.encode())), size=96, paired=False)
        boxes = xyxy_to_xywh(corners_to_xyxy(boxes_to_corners(scene.boxes))).round()
        rows = [(*box, 1, 4, 0, 0) for box in np.resize(boxes, (object_count, 4))]
        label_text = format_table([*rows, IGNORED_REGION_ROW], separator=",")
        write_file(root / f"VisDrone2019-DET-train/images/{stem}.jpg", scene.rgb)
        write_file(root / f"VisDrone2019-DET-train/annotations/{stem}.txt", label_text)
    return root


def list_image_names(split):
    return [entry.name for entry in split.summary.entries]


def list_partition(data, workdir, *flags):
    """Returns the names of the images that `sgf train` would train on, and of those that it would validate on."""
    names = {}

    def record_validation_split(_class_names, split):
        names["validation"] = list_image_names(split)

    def record_training_split(split, *_args, **_kwargs):
        names["training"] = list_image_names(split)
        raise StopBeforeTrainingError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StopBeforeTrainingError):
        patch.setattr(loop, "check_scorable", record_validation_split)
        patch.setattr(loop, "TrainLoader", record_training_split)
        run(["train", *SFFNET.flags, f"--data={data}", f"--workdir={workdir}", *flags])
    return names["training"], names["validation"]


def list_scored_images(run_directory, data):
    """Runs `sgf eval`, and returns the names of the images that it scored."""
    names = []
    detect_split = evaluate.detect_split

    def record_split(detector, split, *args, **kwargs):
        names.extend(list_image_names(split))
        return detect_split(detector, split, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "detect_split", record_split)
        assert run(["eval", str(run_directory), f"--data={data}"]) == 0
    return names


def copy_run_without_manifest(run_directory, destination):
    return shutil.copytree(run_directory, destination, ignore=shutil.ignore_patterns("data_manifest.json"))


@pytest.fixture(scope="module")
def held_out_run(tmp_path_factory):
    """A run on 40 images with even numbers as names."""
    root = tmp_path_factory.mktemp("held_out")
    data = write_train_split(root / "data", [f"{index:03}" for index in range(0, 80, 2)])
    _, held_out_names = list_partition(data, root / "run")
    assert run(["train", *SFFNET.flags, f"--data={data}", f"--workdir={root / 'run'}"]) == 0
    return HeldOutRun(root / "run", data, held_out_names)


@pytest.fixture
def extended_data(held_out_run, tmp_path):
    """A copy of that run's data, with 20 more images with odd numbers as names."""
    data = shutil.copytree(held_out_run.data, tmp_path / "data")
    return write_train_split(data, [f"{index:03}" for index in range(1, 41, 2)])


@pytest.fixture
def data_with_duplicate(visdrone, tmp_path):
    """A copy of `visdrone` in which the val image 00001.jpg has the bytes of the training image 00007.jpg."""
    data = shutil.copytree(visdrone, tmp_path / "data")
    shutil.copy(data / "VisDrone2019-DET-train/images/00007.jpg", data / "VisDrone2019-DET-val/images/00001.jpg")
    return data


def test_eval_uses_the_stored_held_out_images_after_images_are_added(held_out_run, extended_data, run_json_cli):
    assert list_scored_images(held_out_run.directory, extended_data) == held_out_run.held_out_names
    scores = run_json_cli("eval", held_out_run.directory, "--data", extended_data)
    objects_per_image = Dataset(extended_data).read_annotations("train").summary.entries[0].object_count
    assert scores["images"] == 4
    assert scores["objects"] == 4 * objects_per_image
    assert scores["trained_images"] == []


@pytest.mark.slow
def test_export_identifies_its_held_out_images_without_their_names(held_out_run, extended_data, tmp_path):
    export_directory = tmp_path / "export"
    assert run(["export", str(held_out_run.directory), "--to=authors", f"--out={export_directory}"]) == 0
    assert ".jpg" not in (export_directory / "data_manifest.json").read_text()
    assert list_scored_images(export_directory, extended_data) == held_out_run.held_out_names


def test_fine_tuning_holds_out_no_image_that_the_initial_run_trained_on(held_out_run, extended_data, tmp_path):
    _, validation_names = list_partition(extended_data, tmp_path / "run", f"--init={held_out_run.directory}")
    assert len(validation_names) >= 3
    for name in validation_names:
        is_new_image = int(name.removesuffix(".jpg")) % 2 == 1
        assert is_new_image or name in held_out_run.held_out_names


def test_run_without_a_manifest_is_scored_only_on_its_original_held_out_images(
    held_out_run, extended_data, tmp_path, run_failing_cli
):
    run_directory = copy_run_without_manifest(held_out_run.directory, tmp_path / "run")
    assert "did not record which images" in run_failing_cli("eval", run_directory, "--data", extended_data)
    assert list_scored_images(run_directory, held_out_run.data) == held_out_run.held_out_names


def test_eval_reports_a_renamed_training_image(sffnet_run, data_with_duplicate, run_json_cli):
    assert run_json_cli("eval", sffnet_run, "--data", data_with_duplicate)["trained_images"] == ["00001.jpg"]


def test_slices_of_one_photo_are_in_one_split(tmp_path):
    origins = [(x, y) for x in (0, 512, 1024, 1536) for y in (0, 512, 1024)]
    stems = [f"DJI_{photo_index:04}_{x}_{y}_{x + 640}_{y + 640}" for photo_index in range(10) for x, y in origins]
    training_names, validation_names = list_partition(write_train_split(tmp_path / "data", stems), tmp_path / "run")
    prefix_length = len("DJI_0000")
    training_photos = {name[:prefix_length] for name in training_names}
    assert training_photos.isdisjoint(name[:prefix_length] for name in validation_names)


def test_duplicate_of_a_validation_image_is_left_out_of_training(data_with_duplicate, tmp_path):
    training_names, validation_names = list_partition(data_with_duplicate, tmp_path / "run")
    assert training_names == [f"{index:05}.jpg" for index in range(7)]
    assert len(validation_names) == 5


def test_val_split_that_repeats_train_is_replaced_by_held_out_images(held_out_run, tmp_path):
    data = shutil.copytree(held_out_run.data, tmp_path / "data")
    shutil.copytree(data / "VisDrone2019-DET-train", data / "VisDrone2019-DET-val")
    training_names, validation_names = list_partition(data, tmp_path / "run")
    assert len(training_names) == 36
    assert validation_names == held_out_run.held_out_names


@pytest.mark.parametrize(
    ("removed_name", "replacement_name", "message"),
    [
        (
            "train/annotations/00001.txt",
            "train/annotations/00002.txt",
            "train has changed labels or paired images (00001",
        ),
        ("train/images/00001.jpg", "train/images/00002.jpg", "train has changed image files (00001.jpg)"),
        ("val/images/00001.jpg", None, "val has removed images (00001.jpg)"),
    ],
)
def test_resume_on_changed_data_is_rejected(
    sffnet_run, visdrone, tmp_path, run_failing_cli, removed_name, replacement_name, message
):
    data = shutil.copytree(visdrone, tmp_path / "data")
    run_directory = shutil.copytree(sffnet_run, tmp_path / "run")
    changed_path = data / f"VisDrone2019-DET-{removed_name}"
    changed_path.unlink()
    if replacement_name:
        shutil.copy(data / f"VisDrone2019-DET-{replacement_name}", changed_path)
    error = run_failing_cli("train", *SFFNET.flags, "--data", data, "--workdir", run_directory)
    assert message in error
    assert f"--init {run_directory}" in error
    assert read_file_contents(run_directory) == read_file_contents(sffnet_run)


def test_sweep_does_not_skip_a_finished_run_whose_labels_have_changed(sffnet_run, visdrone, tmp_path, run_failing_cli):
    data = shutil.copytree(visdrone, tmp_path / "data")
    metadata_path = shutil.copytree(sffnet_run, tmp_path / "sweep/seed=0") / "run.json"
    metadata_path.write_text(metadata_path.read_text().replace(str(visdrone), str(data)))
    write_file(data / "VisDrone2019-DET-train/annotations/00001.txt", "1,1,20,20,1,4,0,0\n")
    sweep_argv = ["launch", "sweep", "--dry-run", "--out", tmp_path / "sweep", "--seeds", 0, 1]
    assert "changed labels" in run_failing_cli(*sweep_argv, "--", "train", *SFFNET.flags, "--data", data)


@pytest.mark.slow
def test_run_without_a_manifest_resumes_with_its_duplicates(sffnet_run, data_with_duplicate, tmp_path):
    run_directory = copy_run_without_manifest(sffnet_run, tmp_path / "run")
    train_argv = ["train", *SFFNET.flags, f"--data={data_with_duplicate}", f"--workdir={run_directory}"]
    for step_count in (5, 6):  # the second resume uses the manifest that the first one wrote
        assert run([*train_argv, f"--config.train.steps={step_count}"]) == 0
    manifest = json.loads((run_directory / "data_manifest.json").read_text())
    assert len(manifest["train"]) == 8


@pytest.mark.parametrize("setting", ["labels=rgb", "pairing=_W,_T", "infrared_folder=thermal", "alignment=points.csv"])
def test_setting_that_prepared_records_ignore_is_rejected(dronevehicle, tmp_path, run_failing_cli, setting):
    Dataset(dronevehicle).prepare(tmp_path / "records")
    train_argv = ["train", *SGFNET.flags, "--data", tmp_path / "records", "--workdir", tmp_path / "run"]
    assert f"data.{setting} has no effect" in run_failing_cli(*train_argv, f"--config.data.{setting}")


def test_settings_that_a_format_ignores_are_rejected(sffnet_run, dronevehicle, visdrone, tmp_path, run_failing_cli):
    points_path = write_file(tmp_path / "points.csv", "0,0,0,0\n96,0,48,0\n96,96,48,48\n0,96,0,48")
    assert "aligned already" in run_failing_cli("inspect", dronevehicle, f"--config.data.alignment={points_path}")
    eval_argv = ["eval", sffnet_run, "--data", visdrone]
    assert "only its rgb images" in run_failing_cli(*eval_argv, "--config.data.labels=infrared")
    train_argv = ["train", *SFFNET.flags, "--data", visdrone, "--workdir", tmp_path / "run"]
    assert "it has a val split" in run_failing_cli(*train_argv, "--config.data.holdout=0.2")
    predict_argv = ["predict", sffnet_run, visdrone, "--out", tmp_path]
    assert "no effect" in run_failing_cli(*predict_argv, "--config.data.labels=rgb")


def test_setting_that_the_records_were_prepared_with_is_accepted(tmp_path, run_json_cli):
    layouts.write_dronevehicle(tmp_path / "data", rotated=True)
    assert run(["prepare", str(tmp_path / "data"), f"--out={tmp_path / 'records'}"]) == 0
    assert run_json_cli("inspect", tmp_path / "records", "--config.data.labels=infrared")["format"] == "dronevehicle"
