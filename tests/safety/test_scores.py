"""Default settings give correct metrics, and results state the conditions under which they were obtained."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import sgf_jax
from sgf_jax.cli.main import run
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.inference.detector import Detector
from sgf_jax.models.detection_model import BoxPredictions
from tests.layouts import format_table, write_file

# VisDrone's category IDs.
IGNORED_REGION = 0
CAR = 4
BUS = 9

GRID_COLUMN_COUNT = 316  # 100,000 objects form a square
PEAK_MEMORY_SCRIPT = """
import resource, sys
from sgf_jax.cli.main import run

resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
assert run(sys.argv[1:]) == 0
peak_kilobytes = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(peak_kilobytes)
"""


@pytest.fixture
def fixed_predictions(monkeypatch):
    """Replaces the network's output by four 12 x 8 boxes with known scores. The last two have an IoU of 1/3."""
    centers = np.float32([(15, 15), (45, 15), (15, 60), (21, 60)])
    rotated_boxes = np.column_stack([centers, np.tile(np.float32([12, 8, 0]), (4, 1))])
    axis_aligned_boxes = np.hstack([centers - (6, 4), centers + (6, 4)])
    scores = np.float32([0.9, 0.03, 0.02, 0.015])
    class_ids = np.zeros(4, int)

    def compile_fake_batch(detector, letterboxed_images, multi_label_modes):
        boxes = rotated_boxes if detector.model.rotated else axis_aligned_boxes
        batch_size = len(letterboxed_images)
        predictions = BoxPredictions(*(np.stack([array] * batch_size) for array in (boxes, scores, class_ids)))
        return lambda: dict.fromkeys(multi_label_modes, predictions)

    monkeypatch.setattr(Detector, "compile_batch", compile_fake_batch)


def count_detection_rows(directory):
    return sum(len(path.read_text().splitlines()) for path in directory.glob("*.txt") if path.name != "classes.txt")


@pytest.mark.usefixtures("fixed_predictions")
def test_submission_formats_keep_low_scores_by_default(sffnet_run, visdrone, tmp_path, capsys):
    image_path = visdrone / "VisDrone2019-DET-val/images/00000.jpg"
    formats = ["visdrone", "dota", "yolo"]
    default_directory = tmp_path / "default"
    thresholded_directory = tmp_path / "thresholded"

    summary = sgf_jax.predict(sffnet_run, image_path, out=default_directory, formats=formats)
    assert summary.objects == 1
    assert [count_detection_rows(default_directory / name) for name in formats] == [4, 4, 1]
    sgf_jax.predict(sffnet_run, image_path, out=thresholded_directory, formats=formats, threshold=0.5)
    assert [count_detection_rows(thresholded_directory / name) for name in formats] == [1, 1, 1]

    warning = "filtered by a score threshold"
    capsys.readouterr()
    sgf_jax.score(default_directory / "visdrone", visdrone)
    assert warning not in capsys.readouterr().err
    sgf_jax.score(thresholded_directory / "visdrone", visdrone)
    assert warning in capsys.readouterr().err


@pytest.mark.usefixtures("fixed_predictions")
def test_sgfnet_score_and_nms_thresholds_can_be_overridden_after_training(sgfnet_run, tmp_path):
    run_directory = shutil.copytree(sgfnet_run, tmp_path / "run")
    metadata_path = run_directory / "run.json"
    original_text = metadata_path.read_text()
    assert '"min_score": 0.0' in original_text
    metadata_path.write_text(original_text.replace('"min_score": 0.0', '"min_score": 0.05'))
    image = np.zeros((96, 96, 3), np.uint8)
    assert len(Detector.load(run_directory)(image, threshold=0.01)) == 3
    assert len(Detector.load(run_directory, {"eval.nms_iou_threshold": 0.5})(image, threshold=0.01)) == 4


@pytest.mark.usefixtures("fixed_predictions")
def test_sgfnet_results_list_the_input_modalities(sgfnet_run, dronevehicle, tmp_path):
    summary = sgf_jax.predict(sgfnet_run, dronevehicle / "val/valimg", out=tmp_path)
    assert "from rgb alone, without infrared" in str(summary)
    first_line = (tmp_path / "detections.jsonl").read_text().splitlines()[0]
    assert json.loads(first_line)["modalities"] == ["rgb"]
    assert sgf_jax.evaluate(sgfnet_run, dronevehicle).modalities == ["rgb", "infrared"]


@pytest.mark.usefixtures("fixed_predictions")
def test_predicted_yolo_labels_load_as_a_dataset(sffnet_run, visdrone, tmp_path):
    image_directory = shutil.copytree(visdrone / "VisDrone2019-DET-val/images", tmp_path / "data/images")
    output_directory = tmp_path / "output"
    argv = ["predict", str(sffnet_run), str(image_directory), f"--out={output_directory}", "--format=yolo-labels"]
    assert run(argv) == 0
    (output_directory / "yolo-labels").rename(tmp_path / "data/labels")
    annotations = Dataset(tmp_path / "data").read_annotations("train")[0].annotations
    np.testing.assert_allclose(annotations.corners[:, ::2], [[(9, 11), (21, 19)]], atol=1e-3)


def create_grid_boxes(count):
    """Returns disjoint objects of an orthophoto, as left, top, width and height."""
    rows, columns = np.divmod(np.arange(count), GRID_COLUMN_COUNT)
    return [[20 * column, 20 * row, 12, 12] for row, column in zip(rows.tolist(), columns.tolist(), strict=True)]


def write_perfect_detections(directory, boxes):
    lines = ["image,label,score,x1,y1,x2,y2"]
    for index, (left, top, width, height) in enumerate(boxes):
        score = 1 - index / len(boxes)
        lines.append(f"map.tif,car,{score},{left},{top},{left + width},{top + height}")
    return write_file(directory / "detections.csv", "\n".join(lines))


def write_coco_annotations(directory, boxes, crowd_boxes=()):
    annotations = [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]
    annotations += [{"image_id": 1, "category_id": 1, "bbox": box, "iscrowd": 1} for box in crowd_boxes]
    document = {
        "images": [{"id": 1, "file_name": "map.tif"}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": annotations,
    }
    return write_file(directory / "val.json", json.dumps(document))


def write_visdrone_annotations(directory, boxes, region_boxes):
    rows = [(*box, 1, CAR, 0, 0) for box in boxes]
    rows += [(*box, 1, IGNORED_REGION, 0, 0) for box in region_boxes]
    split_directory = directory / "VisDrone2019-DET-val"
    write_file(split_directory / "annotations/map.txt", format_table(rows, ","))
    write_file(split_directory / "images/map.tif", b"")
    return split_directory


def test_the_default_protocol_for_an_orthophoto_is_uncapped(tmp_path, run_json_cli):
    boxes = create_grid_boxes(2000)
    dataset_path = write_coco_annotations(tmp_path, boxes)
    scores = run_json_cli("score", write_perfect_detections(tmp_path, boxes), "--data", dataset_path)
    assert (scores["protocol"], scores["AP"], scores["images"], scores["objects"]) == ("coco-uncapped", 100, 1, 2000)


def measure_peak_megabytes(*argv):
    """Runs a command in a subprocess, and returns its peak resident memory."""
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *map(str, argv)], text=True)
    return int(output.splitlines()[-1]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "protocol",
    ["coco", *(pytest.param(name, marks=pytest.mark.slow) for name in ("coco-uncapped", "uavdt", "visdrone", "dota"))],
)
def test_scoring_100000_objects_takes_under_a_gigabyte(tmp_path, protocol):
    boxes = create_grid_boxes(100_000)
    region_boxes = [[offset, 7000 + offset, 5, 5] for offset in range(2000)]
    if protocol == "visdrone":  # it masks only regions without a class, which the COCO format lacks
        dataset_path = write_visdrone_annotations(tmp_path, boxes[len(region_boxes) :], region_boxes)
    else:
        dataset_path = write_coco_annotations(tmp_path, boxes, crowd_boxes=region_boxes)
    detections_path = write_perfect_detections(tmp_path, boxes)
    megabytes = measure_peak_megabytes("score", detections_path, "--data", dataset_path, f"--protocol={protocol}")
    print(protocol, megabytes)
    assert megabytes < 1000


def score_visdrone_files(directory, annotations, detections):
    """Returns the `visdrone` metrics of one image, given rows of left, top, width, height, score and category."""
    write_file(directory / "VisDrone2019-DET-val/images/a.jpg", np.zeros((200, 200, 3), np.uint8))
    annotation_rows = [(*row, 0, 0) for row in annotations]
    write_file(directory / "VisDrone2019-DET-val/annotations/a.txt", format_table(annotation_rows, ","))
    detection_rows = [(*row, -1, -1) for row in detections]
    write_file(directory / "submission/a.txt", format_table(detection_rows, ","))
    return sgf_jax.score(directory / "submission", directory, protocol="visdrone").overall


def test_the_visdrone_protocol_keeps_the_first_500_rows_of_a_file(tmp_path):
    false_positives = [(100, 100, 10, 10, 0.1, CAR)] * 500
    perfect_detection = (0, 0, 10, 10, 0.9, CAR)
    metrics = score_visdrone_files(tmp_path, [(0, 0, 10, 10, 1, CAR)], [*false_positives, perfect_detection])
    assert metrics["AP"] == 0


def test_an_object_with_score_0_ignores_only_detections_of_its_class(tmp_path):
    annotations = [(0, 0, 10, 10, 1, CAR), (50, 50, 40, 40, 0, CAR), (0, 100, 10, 10, 1, BUS)]
    car_detections = [(55, 55, 9, 9, 0.9, CAR), (70, 70, 9, 9, 0.8, CAR), (0, 0, 10, 10, 0.7, CAR)]
    bus_detections = [(55, 55, 9, 9, 0.9, BUS), (0, 100, 10, 10, 0.7, BUS)]
    metrics = score_visdrone_files(tmp_path, annotations, car_detections + bus_detections)
    # Cars have precision 1 at recall 1/2, because the toolkit counts the ignored object. Buses have precision 1/2.
    assert (metrics["AP"], metrics["AR500"]) == (50, 75)
