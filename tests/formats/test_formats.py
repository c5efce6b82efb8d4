"""Detection files: writing and reading each format, and the errors for invalid files."""

import csv
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sgf_jax.boxes.corners import corners_to_xyxy
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.readers import visdrone
from sgf_jax.datasets.source import SkipCounter
from sgf_jax.errors import UserError
from sgf_jax.evaluation.detection_files import score_file
from sgf_jax.evaluation.protocols import PROTOCOLS
from sgf_jax.formats.interface import ImageDetections
from sgf_jax.formats.registry import WRITERS, open_writer
from sgf_jax.outputs import OutputDirectory
from sgf_jax.structures import ImageSize
from tests import layouts
from tests.layouts import write_file
from tests.samples import ImageCase, create_evaluation_inputs

SPECIAL_CLASS_NAMES = ("=1+1", "../<script>, é", "'a")  # these need escaping in spreadsheets and in file names
FORMATS_WITH_SCORES = [name for name in WRITERS if name != "yolo-labels"]
CSV_HEADER = "image,label,score,x1,y1,x2,y2\n"


def reverse_class_ids(class_ids):
    return len(layouts.CLASS_NAMES) - 1 - class_ids


def generate_noisy_detections(rotated):
    """Yields three perturbed copies of each val object, from a model whose class order is the data set's reversed."""
    rng = np.random.default_rng(0)
    for sample in layouts.generate_samples("val", rotated):
        boxes = np.tile(sample.boxes if rotated else corners_to_xyxy(sample.corners), (3, 1))
        noise_scales = (1, 1, 1, 1, 0.1) if rotated else (1, 1, 1, 1)
        boxes = boxes + rng.normal(0, noise_scales, boxes.shape)
        class_ids = np.array([layouts.CLASS_NAMES.index(name) for name in sample.names] * 3, int)
        yield ImageDetections(
            name=f"{sample.name}.jpg",
            stem=sample.name,
            size=layouts.SIZE,
            boxes=boxes.astype(np.float32),
            scores=np.sort(rng.random(len(boxes)))[::-1],
            labels=reverse_class_ids(class_ids),
        )


def write_format(output_directory, format_name, class_names, detections_per_image):
    """Writes the detections, and returns the format's directory."""
    with OutputDirectory(output_directory, "predict") as output, open_writer(output, format_name, class_names) as write:
        for detections in detections_per_image:
            write(detections)
    return output_directory / format_name


@pytest.mark.parametrize("class_names", [layouts.CLASS_NAMES, SPECIAL_CLASS_NAMES], ids=["plain", "special characters"])
@pytest.mark.parametrize("rotated", [False, True], ids=["axis-aligned", "rotated"])
@pytest.mark.parametrize("format_name", FORMATS_WITH_SCORES)
def test_a_round_trip_preserves_the_metrics(tmp_path, format_name, rotated, class_names):
    layouts.write_yolo(tmp_path / "data", rotated)
    yaml_path = write_file(tmp_path / "data/data.yaml", json.dumps({"val": "images/val", "names": class_names}))
    split = Dataset(yaml_path).read_annotations("val")
    detections_per_image = list(generate_noisy_detections(rotated))

    directory = write_format(tmp_path / "output", format_name, class_names[::-1], detections_per_image)
    scores = score_file(directory, split)

    expected_protocol = "dota" if rotated and format_name != "visdrone" else "coco"  # VisDrone has no rotated boxes
    images = [
        ImageCase(record.annotations, detections.boxes, list(reverse_class_ids(detections.labels)), detections.scores)
        for record, detections in zip(split, detections_per_image, strict=True)
    ]
    expected = PROTOCOLS[expected_protocol](create_evaluation_inputs(images))
    assert scores.protocol == expected_protocol
    assert scores.overall == pytest.approx(expected.overall, abs=1e-3)
    assert 10 < scores.overall["AP"] < 90


def test_visdrone_writer_restores_the_original_category_ids(tmp_path):
    rows = "".join(f"1,2,3,4,1,{category_id},0,0\n" for category_id in (0, 1, 10, 11))
    annotations = visdrone.read_annotations(write_file(tmp_path / "a.txt", rows), SkipCounter())
    detections = ImageDetections(
        name="a.jpg",
        stem="a",
        size=ImageSize(9, 9),
        boxes=corners_to_xyxy(annotations.corners),
        scores=np.array([0.5, 0.25]),
        labels=annotations.class_ids,
    )
    directory = write_format(tmp_path, "visdrone", visdrone.CLASS_NAMES, [detections])
    contents = {path.name: path.read_text() for path in directory.iterdir()}
    assert contents == {"a.txt": "1,2,3,4,0.5,1,-1,-1\n1,2,3,4,0.25,10,-1,-1\n"}


def test_csv_writer_escapes_names_that_look_like_formulas(tmp_path):
    detections = ImageDetections(
        name="@a.jpg",
        stem="@a",
        size=ImageSize(9, 9),
        boxes=np.array([[1.0, 2, 3, 4]]),
        scores=np.array([0.5]),
        labels=np.array([0]),
    )
    directory = write_format(tmp_path, "csv", SPECIAL_CLASS_NAMES, [detections])
    with (directory / "detections.csv").open(encoding="utf-8-sig") as file:
        _, row = csv.reader(file)
    assert row == ["'@a.jpg", "'=1+1", "0.5", "1", "2", "3", "4"]


def generate_coco_document_and_results(rng):
    """Returns ground truth and results with crowds, stated areas, fractional boxes, tied scores and unsorted IDs."""
    image_ids = [31, 4, 17]
    annotations = []
    results = []
    for annotation_id in range(1, 200):
        box = np.round([*rng.uniform(0, 200, 2), *rng.lognormal(3.5, 0.8, 2)], 1)
        ids = {"image_id": int(rng.choice(image_ids)), "category_id": int(rng.choice([9, 2]))}
        area = 0.6 * box[2] * box[3]
        is_crowd = rng.random() < 0.1
        annotations.append({**ids, "id": annotation_id, "area": area, "iscrowd": int(is_crowd), "bbox": box.tolist()})
        for detected_box in box * rng.normal(1, 0.04, (2, 4)):
            results.append({**ids, "bbox": detected_box.round(1).tolist(), "score": round(rng.random(), 1)})
    document = {
        "info": {},
        "categories": [{"id": 9, "name": "a"}, {"id": 2, "name": "b"}],
        "annotations": annotations,
        "images": [{"id": image_id, "file_name": f"{99 - image_id}.jpg"} for image_id in image_ids],
    }
    return document, results


@pytest.mark.parametrize("seed", range(3))
def test_metrics_of_coco_files_match_pycocotools(tmp_path, seed):
    document, results = generate_coco_document_and_results(np.random.default_rng(seed))
    annotations_path = write_file(tmp_path / "val.json", json.dumps(document))
    results_path = write_file(tmp_path / "results.json", json.dumps(results))
    ground_truth = COCO(annotations_path)
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(results_path)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    metrics = score_file(results_path, Dataset(annotations_path).read_annotations("val")).overall
    np.testing.assert_allclose(list(metrics.values()), 100 * evaluator.stats, atol=1e-6)


def test_an_annotation_with_id_0_can_be_matched(tmp_path):
    layouts.write_coco(tmp_path / "data", rotated=False)
    annotations = layouts.create_coco_document("val", rotated=False)["annotations"]
    perfect_results = [annotation | {"score": 1} for annotation in annotations]
    results_path = write_file(tmp_path / "results.json", json.dumps(perfect_results))
    split = Dataset(tmp_path / "data").read_annotations("val")
    assert score_file(results_path, split).overall["AP"] == 100


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("a.jsonl", '{"image": "x.jpg", "detections": []}', r"line 1: the val split has no image 'x\.jpg'"),
        ("a.jsonl", '{"image": "img000001", "detections": []}\n' * 2, "line 2: .* the same image as line 1"),
        ("a.jsonl", '\n{"image": "img000001", "detec', "line 2: "),
        (
            "a.json",
            '[{"image_id": "img000001", "category_id": 1, "bbox": [1, 1, 2, 2], "score": 1}]',
            "from 0 or from 1",
        ),
        ("a.json", '[{"image_id": "img000001", "category_id": 0, "bbox": [1, 1, 2, 2]}]', "has no score"),
        ("a.csv", "image,label,score\n", "line 1: the header"),
        ("a.csv", CSV_HEADER + "img000001,car,1,5,5,3,9", "line 2: .* below 0"),
        ("a.csv", CSV_HEADER + "img000001,tank,1,5,5,7,9", "only the classes tank, but the data set's classes are car"),
        ("results/img000001.txt", "0 0.5 0.5 0.1 0.1", "line 1: .* and a score"),
        ("results/img000001.txt", "0 0.5 0.5 0.1 0.1 7", "a score from 0 to 1"),
        ("results/Task1_car.txt", "img000001 0.5 1 1 2 1 2 2 1", "line 1: "),
        ("results/notes.md", "", "should be one .jsonl"),
    ],
)
def test_invalid_files_raise_a_specific_error(tmp_path, file_name, content, expected_message):
    layouts.write_yolo(tmp_path / "data", rotated=False)
    split = Dataset(tmp_path / "data").read_annotations("val")
    path = write_file(tmp_path / file_name, content)
    with pytest.raises(UserError, match=expected_message):
        score_file(path.parent if "/" in file_name else path, split)
