"""The YOLO reader."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from sgf_jax.boxes.corners import corners_to_xyxy
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.errors import UserError
from tests.layouts import write_file

YAML_TEXT = "train: images\nnames: [car, bus]\n"


def write_dataset(root, label_text, yaml_text=YAML_TEXT):
    """Writes a data set of one 100 x 50 image, and returns the path of data.yaml."""
    write_file(root / "images/a.png", np.zeros((50, 100, 3), np.uint8))
    write_file(root / "labels/a.txt", label_text)
    return write_file(root / "data.yaml", yaml_text)


def read_train_split(root, label_text, yaml_text=YAML_TEXT):
    return Dataset(write_dataset(root, label_text, yaml_text)).read_annotations("train")


def list_xyxy_boxes(split):
    return corners_to_xyxy(split[0].annotations.corners).tolist()


def test_corner_outside_the_image_is_not_clipped(tmp_path):
    split = read_train_split(tmp_path, "1 0.9 0.1 1.08 0.3 1.0 0.5 0.82 0.3")
    assert split.summary.info.format == "yolo-obb"
    np.testing.assert_allclose(split[0].annotations.corners, [[(90, 5), (108, 15), (100, 25), (82, 15)]])


def test_coordinates_are_relative_to_the_image_after_exif_rotation(tmp_path):
    write_dataset(tmp_path, "0 0.5 0.5 0.5 0.5")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotated by 90 degrees
    Image.new("RGB", (100, 40)).save(tmp_path / "images/a.png", exif=exif)
    assert list_xyxy_boxes(Dataset(tmp_path).open_split("train")) == [[10, 25, 30, 75]]


def test_decimal_commas_are_not_parsed_as_a_polygon(tmp_path):
    assert list_xyxy_boxes(read_train_split(tmp_path, "0 0,5 0,5 0,2 0,2")) == [[40, 20, 60, 30]]


def test_pose_keypoints_are_ignored(tmp_path):
    split = read_train_split(tmp_path, "0 0.5 0.5 0.2 0.2 0.1 0.1 0.9 0.9", yaml_text=YAML_TEXT + "kpt_shape: [2, 2]")
    assert list_xyxy_boxes(split) == [[40, 20, 60, 30]]


def test_yaml_runs_no_code_and_class_names_stay_strings(tmp_path):
    marker_path = tmp_path / "executed"
    yaml_lines = [
        "train: images",
        "names: [no, 007, =1+1]",
        f"download: |\n  open({str(marker_path)!r}, 'w')",
        f"x: !!python/object/apply:os.mkdir [{str(marker_path)!r}]",
    ]
    split = read_train_split(tmp_path, label_text="", yaml_text="\n".join(yaml_lines))
    assert split.class_names == ("no", "007", "=1+1")
    assert not marker_path.exists()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_yaml_file_with_another_name_is_detected_by_its_names_key(tmp_path, line_end):
    yaml_path = write_dataset(tmp_path, label_text="", yaml_text=YAML_TEXT.replace("\n", line_end))
    yaml_path.rename(tmp_path / "drones.yaml")
    assert Dataset(tmp_path).read_annotations("train").class_names == ("car", "bus")


def test_unmatched_label_files_and_zero_area_boxes_are_counted(tmp_path):
    write_file(tmp_path / "labels/b.txt", "")
    write_file(tmp_path / "labels/classes.txt", "car\nbus\n")
    split = read_train_split(tmp_path, "0 0.5 0.5 0 0.1")
    assert split.summary.skipped == {"label files with no image": 1, "boxes with no area": 1}
    assert list_xyxy_boxes(split) == []


@pytest.mark.parametrize(
    ("label_text", "yaml_text", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", YAML_TEXT, r"a\.txt, line 1: .* needs a class from 0 to 1"),
        ("\n0 50 25 10 10", YAML_TEXT, "line 2: .* not in pixels"),
        ("0 0.5 0.5 0.1 0.1 0.93", YAML_TEXT, "with no score"),
        ("0 0.5 0.5 -0.1 0.1", YAML_TEXT, "below 0"),
        ("0 0.5 0.5", YAML_TEXT, "cx, cy, width and height"),
        ("car 0.5 0.5 0.1 0.1", YAML_TEXT, "should be numbers"),
        ("0 0.5 0.5 0.1 0.1".encode("utf-16"), YAML_TEXT, "Save it as UTF-8"),
        ("", "train: images\nnames: {0: car, 2: bus}", "no gaps"),
        ("", "train: photos\nnames: [car]", "train names photos, which is not in"),
        ("", "train: images\nnames: [car\nval: x", r"data\.yaml, line 3"),
    ],
)
def test_invalid_file_is_reported(tmp_path, label_text, yaml_text, message):
    with pytest.raises(UserError, match=message):
        read_train_split(tmp_path, label_text, yaml_text)
