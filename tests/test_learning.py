"""Complete training runs through the command line, which must reach a minimum accuracy. Each takes minutes."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from benchmarks.tiles import compare_tiling
from sgf_jax import Detector
from sgf_jax.boxes.corners import corners_to_xyxy
from sgf_jax.configs.common import WHOLE_IMAGES
from sgf_jax.datasets.dataset import Dataset
from tests.layouts import write_file

pytestmark = pytest.mark.slow

# The augmentations that the overfitting tests disable for both networks.
COMMON_AUGMENTATIONS = ("scale", "translate", "flip", "hue", "saturation", "value")


@pytest.fixture
def run_sgf(user_environment):
    """Returns a function that runs an `sgf` command in a subprocess, and returns its standard output."""

    def run_command(*argv):
        command = [sys.executable, "-m", "sgf_jax", *map(str, argv)]
        return subprocess.run(command, check=True, env=user_environment, stdout=subprocess.PIPE, text=True).stdout

    return run_command


def format_config_flags(overrides):
    return [f"--config.{name}={value}" for name, value in overrides.items()]


def disable_augmentations(*names):
    return {f"augment.{name}": 0 for name in names}


def evaluate_run(run_sgf, run_directory, data_directory, split):
    return json.loads(run_sgf("eval", run_directory, f"--data={data_directory}", f"--split={split}", "--json"))


def create_coco_entry(image_id, class_id, box):
    x1, y1, x2, y2 = map(float, box)
    width = x2 - x1
    height = y2 - y1
    return {"image_id": image_id, "category_id": int(class_id), "bbox": [x1, y1, width, height], "area": width * height}


def compute_ap50_above_area(ground_truth, detections, class_names, min_area):
    """Returns pycocotools' AP50 and the number of objects that count. Smaller boxes neither count nor are penalized.

    Args:
        ground_truth: Each image's `Annotations`.
        detections: Each image's list of detections, as in detections.jsonl.
        class_names: The names by class ID.
        min_area: The smallest area that counts, in square pixels.
    """
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    coco_annotations = []
    for image_id, annotations in enumerate(ground_truth):
        for class_id, box in zip(annotations.class_ids, corners_to_xyxy(annotations.corners), strict=True):
            annotation_id = len(coco_annotations) + 1
            coco_annotations.append(create_coco_entry(image_id, class_id, box) | {"id": annotation_id, "iscrowd": 0})
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(len(ground_truth))],
        "categories": [{"id": class_id} for class_id in range(len(class_names))],
        "annotations": coco_annotations,
    }
    coco.createIndex()

    coco_results = []
    for image_id, image_detections in enumerate(detections):
        for detection in image_detections:
            class_id = class_names.index(detection["label"])
            coco_results.append(create_coco_entry(image_id, class_id, detection["box"]) | {"score": detection["score"]})

    evaluation = COCOeval(coco, coco.loadRes(coco_results), iouType="bbox")
    evaluation.params.areaRng = [[min_area, 1e10]]
    evaluation.evaluate()
    evaluation.accumulate()
    # The axes are IoU threshold, recall, class, area range and detection limit. A class without objects has -1.
    precision = evaluation.eval["precision"][0, :, :, 0, -1]
    object_count = sum(annotation["area"] >= min_area for annotation in coco_annotations)
    return 100 * precision[precision >= 0].mean(), object_count


def copy_visdrone_subset(source_directory, target_directory, image_count):
    """Copies random images of one size, 1360 x 765, with their annotations."""
    image_paths = sorted((source_directory / "images").iterdir())
    same_size_paths = [path for path in image_paths if Image.open(path).size == (1360, 765)]
    (target_directory / "images").mkdir(parents=True)
    (target_directory / "annotations").mkdir()
    for image_path in np.random.default_rng(0).choice(same_size_paths, image_count, replace=False):
        shutil.copy(image_path, target_directory / "images")
        shutil.copy(source_directory / "annotations" / f"{image_path.stem}.txt", target_directory / "annotations")


def test_sffnet_overfits_eight_real_images(shared, run_sgf, tmp_path):
    image_count = 8
    data_directory = tmp_path / "VisDrone2019-DET-train"
    run_directory = tmp_path / "run"
    output_directory = tmp_path / "predictions"
    copy_visdrone_subset(shared / "data/visdrone/VisDrone2019-DET-train", data_directory, image_count)
    overrides = {
        **disable_augmentations(*COMMON_AUGMENTATIONS, "mosaic"),
        **WHOLE_IMAGES,
        "train.steps": 160,
        "train.aspect": 0.6,
        "eval.image_size": 640,
        "optimizer.name": "adamw",
        "optimizer.learning_rate": 1e-2,
        "optimizer.weight_decay": 0,
    }
    flags = format_config_flags(overrides)
    run_sgf("train", "--config=sffnet:n", f"--data={data_directory}", f"--workdir={run_directory}", *flags)
    run_sgf("predict", run_directory, data_directory / "images", f"--out={output_directory}", "--threshold=0.001")

    split = Dataset(data_directory).open_split("train")
    ground_truth = [split[index].annotations for index in range(image_count)]
    lines = (output_directory / "detections.jsonl").read_text().splitlines()
    detections = [json.loads(line)["detections"] for line in lines]
    # 8 pixels in the file are fewer than 4 pixels at the network's input.
    ap50, object_count = compute_ap50_above_area(ground_truth, detections, split.class_names, min_area=8**2)
    print(f"AP50 {ap50:.1f} on {object_count} objects")
    assert ap50 >= 80


def test_default_recipe_overfits_one_orthophoto(shared, run_sgf, tmp_path):
    image_path = shared / "data/geo/orthophoto/OSBS_029.tif"
    image_side_length = 400
    data_directory = tmp_path / "data"
    run_directory = tmp_path / "run"
    yolo_lines = []
    for box in ElementTree.parse(image_path.with_suffix(".xml")).iter("bndbox"):
        x1, y1, x2, y2 = (float(box.findtext(tag)) / image_side_length for tag in ("xmin", "ymin", "xmax", "ymax"))
        yolo_lines.append(f"0 {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n")
    write_file(data_directory / "images/train/map.tif", image_path.read_bytes())
    write_file(data_directory / "labels/train/map.txt", "".join(yolo_lines))
    write_file(data_directory / "data.yaml", "train: images/train\nnames: [tree]")

    run_sgf("train", "--config=sffnet:n", f"--data={data_directory}", f"--workdir={run_directory}")
    assert evaluate_run(run_sgf, run_directory, data_directory, split="train")["AP50"] >= 80


def test_sgfnet_overfits_five_real_pairs(shared, run_sgf, tmp_path):
    data_directory = tmp_path / "data/train"
    run_directory = tmp_path / "run"
    shutil.copytree(shared / "data/dronevehicle/train", data_directory)
    overrides = {
        **disable_augmentations(*COMMON_AUGMENTATIONS, "rotate", "flip_vertical", "modality_dropout", "infrared_gamma"),
        **WHOLE_IMAGES,
        "train.aspect": 0.8,
        "train.steps": 400,
        "train.batch_size": 1,
        "optimizer.learning_rate": 1e-3,
    }
    flags = format_config_flags(overrides)
    run_sgf("train", "--config=sgfnet:r18", f"--data={data_directory}", f"--workdir={run_directory}", *flags)
    metrics = evaluate_run(run_sgf, run_directory, data_directory, split="train")
    print(metrics)
    assert metrics["AP50"] >= 90
    assert metrics["angle_error"] < 5


def test_sgfnet_quick_recipe_generalizes_to_validation_cars(shared, run_sgf, tmp_path):
    data_directory = shared / "data/dronevehicle"
    flags = ["--config=sgfnet:r18,quick", "--config.train.steps=600"]
    run_sgf("train", *flags, f"--data={data_directory}", f"--workdir={tmp_path}")
    metrics = evaluate_run(run_sgf, tmp_path, data_directory, split="val")
    assert metrics["per_class"]["car"]["AP50"] >= 60


def measure_demo_ap50(run_sgf, run_directory, *flags):
    """Trains the demo, and returns its AP50 on the test split of the generated scenes."""
    run_sgf("demo", f"--workdir={run_directory}", *flags)
    return evaluate_run(run_sgf, run_directory, run_directory / "scenes", split="test")["AP50"]


def test_sffnet_demo_reaches_60_ap50(run_sgf, tmp_path):
    assert measure_demo_ap50(run_sgf, tmp_path) >= 60


def test_sgfnet_demo_reaches_60_ap50_and_outperforms_each_single_modality(run_sgf, tmp_path):
    ap50_by_modalities = {}
    for modalities in ("both", "rgb", "infrared"):
        flags = ["--model=sgfnet", f"--config.model.modalities={modalities}"]
        ap50_by_modalities[modalities] = measure_demo_ap50(run_sgf, tmp_path / modalities, *flags)
    assert ap50_by_modalities["both"] >= 60
    assert ap50_by_modalities["both"] > max(ap50_by_modalities["rgb"], ap50_by_modalities["infrared"])


@pytest.mark.parametrize("network", ["sffnet", "sgfnet"])
def test_tiled_inference_is_as_accurate_as_inference_on_separate_images(run_sgf, tmp_path, network):
    run_sgf("demo", f"--model={network}", f"--workdir={tmp_path}")
    metrics = compare_tiling(Detector.load(tmp_path))
    assert metrics["tiled AP50"] > metrics["separate AP50"] - 2 > 70
    # Among the objects that cross a tile's edge, tiling must leave few more with duplicate detections.
    extra_duplicate_count = metrics["tiled, with several"] - metrics["separate, with several"]
    assert extra_duplicate_count < 0.03 * metrics["on a tile edge"]
