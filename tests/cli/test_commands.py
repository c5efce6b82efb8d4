"""The commands, end to end, on tiny runs."""

import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from sgf_jax import demo
from sgf_jax.cli.main import run
from tests.samples import SFFNET, SGFNET, read_file_contents


def read_detection_lines(output_directory):
    return [json.loads(line) for line in (output_directory / "detections.jsonl").read_text().splitlines()]


def test_help_imports_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "sgf_jax", "--help"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "predict" in process.stdout
    assert " jax\n" not in process.stderr


@pytest.mark.parametrize(
    ("run_fixture", "data_fixture", "protocol", "protocol_metrics"),
    [
        ("sffnet_run", "visdrone", "coco", {"APs"}),
        ("sgfnet_run", "dronevehicle", "dota", {"angle_error", "AA5", "AA10"}),
    ],
)
def test_eval_reproduces_the_runs_validation(
    run_fixture, data_fixture, protocol, protocol_metrics, run_json_cli, request
):
    workdir = request.getfixturevalue(run_fixture)
    scores = run_json_cli("eval", workdir, "--data", request.getfixturevalue(data_fixture))
    last_metrics = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])
    assert scores["protocol"] == protocol
    assert protocol_metrics | {"AP50", "AP75"} < set(scores)
    assert scores["AP"] == last_metrics["val/AP"]
    assert {"AP", "AP50"} <= set(scores["per_class"]["car"])


def test_predict_continues_past_a_corrupt_image_and_overwrites_nothing(nonsaturated_run, tmp_path, run_failing_cli):
    image_sizes = {"a/x.jpg": (80, 50), "b/x.JPG": (40, 25), "b/x.png": (20, 20)}
    for name, size in image_sizes.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", size, "blue").save(tmp_path / name)
    (tmp_path / "a/broken.jpg").write_text("no image")
    output_directory = tmp_path / "results"
    for _ in range(2):  # the second run must not read the first one's pictures as input
        message = run_failing_cli("predict", nonsaturated_run, "--out", output_directory, "--threshold=0", tmp_path)
        assert "broken.jpg is not a readable image" in message
        assert "1 of 4 files failed" in message
    lines = read_detection_lines(output_directory)
    assert [(line["image"][-7:], (line["width"], line["height"])) for line in lines] == list(image_sizes.items())
    assert set(lines[0]["detections"][0]) == {"label", "score", "box"}
    assert {Image.open(path).size for path in output_directory.glob("*.jpg")} == set(image_sizes.values())


def test_predict_without_pictures_writes_the_same_detections(nonsaturated_run, visdrone, tmp_path):
    command = ["predict", str(nonsaturated_run), str(visdrone / "VisDrone2019-DET-val/images"), "--threshold=0"]
    assert run([*command, f"--out={tmp_path / 'with'}"]) == 0
    assert run([*command, f"--out={tmp_path / 'without'}", "--no-pictures"]) == 0
    assert [path.name for path in (tmp_path / "without").glob("[!.]*")] == ["detections.jsonl"]
    assert read_detection_lines(tmp_path / "without") == read_detection_lines(tmp_path / "with")


def test_predict_pairs_modalities_by_name(sgfnet_run, dronevehicle, tmp_path, run_failing_cli):
    val = shutil.copytree(dronevehicle / "val", tmp_path / "val")
    output_directory = tmp_path / "results"
    (val / "valimgr/00001.jpg").unlink()
    message = run_failing_cli(
        "predict", sgfnet_run, val / "valimg", "--infrared", val / "valimgr", "--out", output_directory, "--threshold=0"
    )
    assert "valimgr/00001.jpg: no such file" in message
    assert [len(line["detections"][0]["rbox"]) for line in read_detection_lines(output_directory)] == [5] * 4
    assert len(list(output_directory.glob("*.jpg"))) == 8

    infrared_path = val / "valimgr/00002.jpg"
    assert run(["predict", str(sgfnet_run), f"--infrared={infrared_path}", f"--out={output_directory}"]) == 0
    assert [line["image"] for line in read_detection_lines(output_directory)] == [str(infrared_path)]


def test_info_totals_match_the_modules_and_resnet50(run_json_cli):
    info = run_json_cli("info", "--config=sgfnet:r50")
    assert list(info["modules"]) == ["backbone", "fpn", "fdm", "sgm", "agc", "head"]
    assert info["parameters"] == sum(module["parameters"] for module in info["modules"].values())
    # Without its classifier, ResNet-50 has 23,508,032 parameters and 4.087 G multiply-adds at 224. It runs twice.
    assert info["modules"]["backbone"]["parameters"] == 23_508_032
    assert info["modules"]["backbone"]["gflops"] == pytest.approx(2 * 2 * 4.087 * (640 / 224) ** 2, rel=1e-3)


def test_bench_reports_its_timings(run_json_cli):
    result = run_json_cli("bench", *SFFNET.flags, "--size=96")
    assert (result["device"], result["batch"], result["size"]) == ("1 x cpu", 1, 96)
    assert result["milliseconds"] > 0
    assert result["compile_seconds"] > 0


@pytest.mark.slow
def test_demo_trains_scores_and_draws(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_SCENE_COUNTS", {"train": 8, "val": 2, "test": 8})
    baseline_flags = ["--config.model.block=plain", "--config.model.neck=yolov10"]
    assert run(["demo", f"--workdir={tmp_path}", *SFFNET.flags[1:], *baseline_flags]) == 0
    assert "Scores on unseen scenes, under the coco protocol" in capsys.readouterr().out
    assert len(list((tmp_path / "pictures").iterdir())) == 8


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--data=nowhere", "nowhere: no such file or directory"),
        ("--config.train.batch_sise=4", "Did you mean --config.train.batch_size?"),
        ("--config.train.batch_size=6", "cannot be split over 4 devices. Use --config.train.batch_size=8."),
        ("--config.model.wpm=false", "model.wpm is True in run.json but False in the config"),
        ("--epochs=3", "unrecognized arguments: --epochs=3"),
    ],
)
def test_invalid_train_command_changes_nothing(flag, message, sffnet_run, visdrone, run_failing_cli):
    original_contents = read_file_contents(sffnet_run)
    assert message in run_failing_cli("train", *SFFNET.flags, "--data", visdrone, "--workdir", sffnet_run, flag)
    assert read_file_contents(sffnet_run) == original_contents


def test_workdir_of_another_model_is_refused(sffnet_run, dronevehicle, run_failing_cli):
    message = run_failing_cli("train", *SGFNET.flags, "--data", dronevehicle, "--workdir", sffnet_run)
    assert "network is sffnet in run.json but sgfnet" in message
    assert "holds another model" in run_failing_cli("demo", "--workdir", sffnet_run)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("images/00002.jpg", "00002.jpg is not a readable image"),
        ("annotations/00002.txt", "00002.txt, line 1: '1,2,3'"),
    ],
)
def test_corrupt_file_stops_training_before_it_starts(name, message, visdrone, tmp_path, run_failing_cli):
    data = shutil.copytree(visdrone, tmp_path / "data")
    (data / "VisDrone2019-DET-val" / name).write_text("1,2,3")
    assert message in run_failing_cli("train", *SFFNET.flags, "--data", data, "--workdir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_eval_and_predict_errors_name_their_cause(sffnet_run, visdrone, tmp_path, run_failing_cli):
    assert "has no run.json" in run_failing_cli("eval", tmp_path, "--data", visdrone)
    assert "no labeled data set" in run_failing_cli("eval", sffnet_run, "--data", tmp_path)
    assert "It has: train, val" in run_failing_cli("eval", sffnet_run, "--data", visdrone, "--split=test")
    assert "fixed by training" in run_failing_cli("eval", sffnet_run, "--data", visdrone, "--config.model.wpm=false")
    assert "holds no JPEG" in run_failing_cli("predict", sffnet_run, tmp_path, "--out", tmp_path)
    assert "between 0 and 1" in run_failing_cli("predict", sffnet_run, visdrone, "--out", tmp_path, "--threshold=25")
    corrupt_run = shutil.copytree(sffnet_run, tmp_path / "corrupt")
    shutil.rmtree(corrupt_run / "checkpoints/best/4/weights")
    assert "is damaged" in run_failing_cli("eval", corrupt_run, "--data", visdrone)
