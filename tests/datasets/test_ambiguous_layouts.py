"""Layouts in which guessing would silently give a wrong result."""

import json
import os
import shutil

import pytest

from sgf_jax.datasets.dataset import Dataset
from sgf_jax.errors import UserError
from sgf_jax.evaluation.detection_files import score_file
from sgf_jax.schema.sections import DataConfig
from tests import layouts
from tests.layouts import write_file

YOLO_ROW = "0 0.5 0.5 0.25 0.2"
XYXY_BOX = "60,40,100,60"  # the same box in pixels


def write_yolo(root, labeled_names, background_names=(), yaml_text="train: images\nnames: [car]"):
    """Writes a distinct image for each name, and returns the path of data.yaml."""
    for index, name in enumerate([*labeled_names, *background_names]):
        sample = next(layouts.generate_samples("x" * index))  # the length of the split's name is the seed
        write_file(root / f"images/{name}.jpg", sample.pixels)
        write_file(root / f"labels/{name}.txt", YOLO_ROW if name in labeled_names else "")
    return write_file(root / "data.yaml", yaml_text)


def write_perfect_detection(path, image_name):
    return write_file(path, f"image,label,score,x1,y1,x2,y2\n{image_name},car,1,{XYXY_BOX}\n")


def test_detections_use_the_category_ids_of_the_scored_split(tmp_path):
    layouts.write_cvat_coco(tmp_path, rotated=False)
    document = layouts.create_coco_document("val", rotated=False, category_ids=(3, 90, 7))
    write_file(tmp_path / "annotations/instances_Validation.json", json.dumps(document))
    detections = [annotation | {"score": 1} for annotation in document["annotations"]]
    detections_path = write_file(tmp_path / "detections.json", json.dumps(detections))
    assert score_file(detections_path, Dataset(tmp_path).read_annotations("val")).overall["AP"] == 100


def test_groups_distinguish_directories_with_the_same_name(tmp_path):
    split = Dataset(write_yolo(tmp_path, ["day/100MEDIA/a", "night/100MEDIA/a"])).read_annotations("train")
    groups_path = write_file(tmp_path / "groups.csv", "file,scene\nday/100MEDIA,day\nnight/100MEDIA/,night\nimages,all")
    detections_path = write_perfect_detection(tmp_path / "a.csv", "day/100MEDIA/a.jpg")
    group_metrics = score_file(detections_path, split, groups=groups_path).per_group
    ap_by_group = {name: round(metrics["AP"]) for name, metrics in group_metrics.items()}
    assert ap_by_group == {"day": 100, "night": 0, "all": 50}


def test_same_name_in_another_split_is_rejected_but_a_copy_matches(tmp_path):
    yaml_path = write_yolo(tmp_path, ["train/f1/a", "val/f2/a"], yaml_text="val: images/val\nnames: [car]")
    split = Dataset(yaml_path).read_annotations("val")
    with pytest.raises(UserError, match="has no image"):
        score_file(write_perfect_detection(tmp_path / "a.csv", "images/train/f1/a.jpg"), split)
    shutil.copytree(tmp_path / "images/val/f2", tmp_path / "copy")
    detections_path = write_perfect_detection(tmp_path / "a.csv", tmp_path / "copy/a.jpg")
    assert score_file(detections_path, split).overall["AP"] == pytest.approx(100)


def test_output_inside_the_image_directory_of_a_yaml_file_is_rejected(tmp_path, run_failing_cli):
    yaml_path = write_yolo(tmp_path, ["a"])
    assert "never written to" in run_failing_cli("inspect", yaml_path, "--out", tmp_path / "images/grids")


def test_unlabeled_dji_image_is_background_only_if_its_capture_is_unlabeled(tmp_path):
    labeled_names = ["DJI_20240101120000_0001_V", "DJI_0002_W_JPG.rf.a1"]
    paired_names = ["DJI_20240101120001_0001_T", "DJI_0002_T_JPG.rf.b2"]
    background_name = "DJI_20240101130000_0001_V"
    yaml_path = write_yolo(tmp_path, labeled_names, background_names=[*paired_names, background_name])
    stems = {record.name.removesuffix(".jpg") for record in Dataset(yaml_path).read_annotations("train")}
    assert stems == {*labeled_names, background_name}


def test_labels_on_both_modalities_require_data_labels(tmp_path):
    yaml_path = write_yolo(tmp_path, ["1_W", "2_W", "1_T"], background_names=["2_T"])
    with pytest.raises(UserError, match="Choose one set"):
        Dataset(yaml_path, DataConfig(pairing="_W,_T")).read_annotations("train")
    split = Dataset(yaml_path, DataConfig(labels="rgb", pairing="_W,_T")).read_annotations("train")
    assert split.summary.object_count == 2


def test_roboflow_export_does_not_use_a_split_of_its_parent_directory(tmp_path):
    layouts.write_roboflow_yolo(tmp_path, rotated=False)
    layouts.write_roboflow_yolo(tmp_path / "inner", rotated=False)
    shutil.rmtree(tmp_path / "inner/valid")
    (tmp_path / "inner/test/images").mkdir(parents=True)
    assert Dataset(tmp_path / "inner").split_names == ("train",)


def test_yolo_split_without_any_label_file_is_rejected(tmp_path):
    layouts.write_yolo(tmp_path, rotated=False)
    (tmp_path / "labels/val").rename(tmp_path / "labels/valid")
    with pytest.raises(UserError, match=r"such as .*labels/val/img"):
        Dataset(tmp_path).read_annotations("val")


@pytest.mark.parametrize(
    ("write_dataset", "relative_path", "content", "message"),
    [
        (layouts.write_yolo, "data.yaml", "val: [images/val, /missing/images/val]", "would both be"),
        (layouts.write_coco, "annotations/instances_val2017.json", "", "not COCO JSON"),
        (layouts.write_dota, "val/labelTxt/a.txt", "0 0 9 0 9 9 0 9 car -1", "line 1"),
        (layouts.write_dota, "val/labelTxt/a.txt", "0 0 9 0 9 9 0 9 car 0 0", "line 1"),
        (layouts.write_dota, "val/labelTxt/a.txt", "0 0 9 0 9 9 0 9 car 0.87", "line 1"),
        (layouts.write_dota, "val/labelTxt/a.txt", "0 0 9 0 9 9 0 9 car False", "line 1"),
    ],
)
def test_file_that_would_lose_labels_is_rejected(tmp_path, write_dataset, relative_path, content, message):
    write_dataset(tmp_path, rotated=False)
    write_file(tmp_path / relative_path, content)
    with pytest.raises(UserError, match=message):
        Dataset(tmp_path).read_annotations("val")


def test_darknet_image_lists_and_subsets_are_splits_and_doubled_line_ends_add_no_class(tmp_path):
    write_yolo(tmp_path, ["a", "b"]).unlink()
    shutil.copytree(tmp_path / "images", tmp_path / "obj_flight2_data")
    write_file(tmp_path / "obj.names", "car\r\r\nbus\r\r\n\n")
    write_file(tmp_path / "train.txt", "data/images/a.jpg")
    write_file(tmp_path / "valid.txt", "images/b.jpg")
    dataset = Dataset(tmp_path)
    assert set(dataset.split_names) == {"train", "val", "flight2"}
    val_split = dataset.read_annotations("val")
    assert val_split.class_names == ("car", "bus")
    assert [record.name for record in val_split] == ["b.jpg"]


def test_non_utf8_file_name_is_prepared_into_an_empty_working_directory(tmp_path, monkeypatch):
    yaml_path = write_yolo(tmp_path / "data", [os.fsdecode(b"caf\xe9")])
    (tmp_path / "records").mkdir()
    monkeypatch.chdir(tmp_path / "records")
    (split,) = Dataset(yaml_path).prepare(".")
    assert split[0].name == "caf\\udce9.jpg"
