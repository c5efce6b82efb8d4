"""`inspect` and `score`, on the real samples and against the official tools' results."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from sgf_jax.cli.main import run
from tests import layouts
from tests.layouts import write_file

PYCOCOTOOLS_METRICS = {
    **{"AP": 25.1707, "AP50": 41.1419, "AP75": 25.3228, "APs": 24.5204, "APm": 27.2234, "APl": 29.8009},
    **{"AR1": 11.3822, "AR10": 35.6161, "AR100": 44.3033, "ARs": 44.8567, "ARm": 44.4376, "ARl": 37.8488},
}
VISDRONE_TOOLKIT_METRICS = {
    **{"AP": 26.9730, "AP50": 44.5007, "AP75": 26.9038},
    **{"AR1": 0.8993, "AR10": 8.4956, "AR100": 38.9219, "AR500": 44.0146},
}
# A class's name stands for its AP50.
DRONEVEHICLE_METRICS = {"AP50": 41.3077, "AP75": 20.6845, "bus": 13.6364, "car": 68.9790}
DOTA_METRICS = {
    **{"AP50": 49.1641, "AP75": 31.2994},
    **{"harbor": 5.4545, "large-vehicle": 66.1049, "ship": 64.6515, "small-vehicle": 60.4455},
}


@pytest.mark.parametrize(
    ("data_name", "flags", "protocol", "expected_metrics"),
    [
        ("visdrone", [], "coco", PYCOCOTOOLS_METRICS),
        ("visdrone", ["--protocol=visdrone"], "visdrone", VISDRONE_TOOLKIT_METRICS),
        ("dronevehicle", [], "dota", DRONEVEHICLE_METRICS),
        ("dota", [], "dota", DOTA_METRICS),
    ],
)
def test_reference_detections_get_the_official_scores(
    shared, run_json_cli, data_name, flags, protocol, expected_metrics
):
    detections_path = shared / f"reference/{data_name}-val-detections"
    scores = run_json_cli("score", detections_path, "--data", shared / "data" / data_name, *flags)
    scores |= {class_name: metrics["AP50"] for class_name, metrics in scores["per_class"].items()}
    assert scores["protocol"] == protocol
    assert {name: scores[name] for name in expected_metrics} == pytest.approx(expected_metrics, abs=1e-3)


@pytest.mark.parametrize(
    ("data_name", "expected_counts"),
    [
        ("visdrone", {"train": (480, 29560, 965, 0), "val": (138, 10203, 393, 0)}),
        ("dronevehicle", {"train": (5, 51, 0, 0), "val": (9, 166, 0, 0)}),
        ("uavdt", {"train": (407, 5414, 670, 0), "test": (1007 + 298 + 1859, 5619 + 4147 + 22633, 209 + 9335, 0)}),
        ("dota", {"val": (2, 600, 0, 6)}),
    ],
)
def test_inspect_counts_the_real_samples(shared, run_json_cli, data_name, expected_counts):
    inspection = run_json_cli("inspect", shared / "data" / data_name)
    actual_counts = {
        name: (split["images"], split["objects"], split["ignored_regions"], split["difficult"])
        for name, split in inspection["splits"].items()
    }
    assert inspection["format"] == data_name
    assert actual_counts == expected_counts


def test_uavdt_is_scored_without_its_frames(shared, run_json_cli, tmp_path):
    data = shared / "data/uavdt"
    lines = ["image,label,score,x1,y1,x2,y2"]
    for sequence in ("M0203", "M0801", "M1001"):
        rows = np.loadtxt(data / f"UAV-benchmark-MOTD_v1.0/GT/{sequence}_gt_whole.txt", int, delimiter=",")
        for frame_number, _, x, y, width, height, *_, category_id in rows:
            class_name = layouts.CLASS_NAMES[category_id - 1]
            lines.append(f"{sequence}/img1/img{frame_number:06}.jpg,{class_name},0.5,{x},{y},{x + width},{y + height}")
    lines += ["M1001_img001201,car,0.9,350,81,360,91"] * 50  # inside an ignored region
    detections_path = write_file(tmp_path / "detections.csv", "\n".join(lines))
    groups_path = write_file(tmp_path / "groups.csv", "M0801,fog")
    command = ("score", detections_path, "--data", data, f"--groups={groups_path}")
    uavdt_scores = run_json_cli(*command)
    coco_scores = run_json_cli(*command, "--protocol=coco")
    assert uavdt_scores["protocol"] == "uavdt"
    assert uavdt_scores["per_group"]["fog"]["AP"] == 100
    assert coco_scores["per_class"]["car"]["AP"] < 100
    assert coco_scores["per_class"]["car"]["AP"] != uavdt_scores["per_class"]["car"]["AP"]


def test_inspect_draws_samples_and_reports_an_image_in_two_splits(tmp_path, capsys):
    data = tmp_path / "data"
    layouts.write_dronevehicle(data, True)
    shutil.copy(data / "train/trainimg/img000001.jpg", data / "val/valimg/img000002.jpg")
    assert run(["inspect", str(data), f"--out={tmp_path / 'samples'}"]) == 0
    assert "img000001.jpg in train and img000002.jpg in val are identical files" in capsys.readouterr().out
    widths = {path.name: Image.open(path).width for path in (tmp_path / "samples").glob("[!.]*")}
    assert set(widths) == {"labels.jpg", "overlay.jpg"}
    assert min(widths.values()) > 1600


def test_groups_are_read_as_a_spreadsheet_saves_them(tmp_path, run_json_cli, run_failing_cli):
    data = tmp_path / "data"
    layouts.write_coco(data, False)
    annotations = layouts.create_coco_document("val", False)["annotations"]
    first_image_detections = [annotation | {"score": 1} for annotation in annotations if annotation["image_id"] == 0]
    detections_path = write_file(tmp_path / "detections.json", json.dumps(first_image_detections))
    groups_path = tmp_path / "groups.csv"
    command = ("score", detections_path, "--data", data, "--groups", groups_path)

    write_file(groups_path, "\ufeffimage;group\r\nimg000001.jpg;day\r\n;\r\nIMG000002;night\r\nelsewhere;day")
    group_metrics = run_json_cli(*command)["per_group"]
    assert {name: metrics["AP"] for name, metrics in group_metrics.items()} == {"day": 100, "night": 0}
    write_file(groups_path, "img000001.jpg,day\nimg000002.jpg\n")
    assert "groups.csv, line 2" in run_failing_cli(*command)


def test_scoring_imports_neither_jax_nor_tfds(tmp_path):
    data = tmp_path / "data"
    layouts.write_dota(data, True)
    detections_path = write_file(tmp_path / "Task1_car.txt", "img000001 0.5 0 0 9 0 9 9 0 9")
    command = [sys.executable, "-X", "importtime", "-m", "sgf_jax", "score", detections_path, "--data", data]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "under the dota protocol" in process.stdout
    assert " jax\n" not in process.stderr
    assert "tensorflow_datasets" not in process.stderr


def test_name_outside_the_output_encoding_is_printed_escaped(tmp_path):
    data = tmp_path / "data"
    layouts.write_dota(data, True)
    detections_path = write_file(tmp_path / "Task1_car.txt", "img000001 0.5 0 0 9 0 9 9 0 9")
    groups_path = write_file(tmp_path / "groups.csv", "img000001,d\u00e4mmerung")
    command = [sys.executable, "-m", "sgf_jax", "score", detections_path, "--data", data, "--groups", groups_path]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert "d\\xe4mmerung" in process.stdout
