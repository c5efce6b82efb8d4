"""The DroneVehicle reader."""

import shutil

import numpy as np
import pytest

from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.readers.dronevehicle import CLASS_NAMES, detect_border_width, read_label_file
from sgf_jax.datasets.source import SkipCounter
from sgf_jax.errors import UserError
from sgf_jax.media.images import read_image
from sgf_jax.schema.sections import DataConfig
from tests.layouts import write_file
from tests.samples import format_polygon, format_xml, write_pair

CORNERS = np.array([(0, 0), (30, 2), (31, 14), (-1, 12)])


def read_objects(directory, object_elements):
    """Returns the annotations and the skip counts of an XML file with these `object` elements."""
    path = write_file(directory / "a.xml", format_xml(*object_elements))
    skipped = SkipCounter()
    return read_label_file(path, skipped).annotations, skipped


def write_cropped_pair(root, xml):
    image = np.zeros((512, 640, 3), np.uint8)
    write_pair(root, "val", "1", image, image, xml)


def test_all_class_spellings_and_shapes_of_the_release_are_read(tmp_path):
    names = ["feright_car", "feright car", "feright", "freight_car", "freight-car", "Freight_car", "truvk", "*"]
    shapes = [
        "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>5</xmax><ymax>9</ymax></bndbox><difficult>1</difficult>",
        "<point><x>1</x><y>1</y></point>",
        "",
    ]
    elements = [format_polygon(name, CORNERS) for name in names]
    elements += [f"<object><name>bus</name>{shape}</object>" for shape in shapes]
    annotations, skipped = read_objects(tmp_path, elements)
    assert [CLASS_NAMES[class_id] for class_id in annotations.class_ids] == ["freight car"] * 6 + ["truck", "bus"]
    np.testing.assert_array_equal(annotations.corners[0], CORNERS)
    np.testing.assert_array_equal(annotations.corners[-1], [(1, 2), (5, 2), (5, 9), (1, 9)])
    assert annotations.difficult.tolist() == [False] * 7 + [True]
    assert skipped == {"objects named *": 1, "objects with no box": 2}


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (format_polygon("tank", CORNERS), "object 2: the class is 'tank'"),
        (format_polygon("car", CORNERS[:3]), "object 2: its polygon needs a number"),
        (format_polygon("car", CORNERS * np.nan), "object 2: its polygon needs a number"),
        ("<object>", "not readable XML"),
    ],
)
def test_invalid_object_is_reported(tmp_path, element, message):
    with pytest.raises(UserError, match=message):
        read_objects(tmp_path, [format_polygon("car", CORNERS), element])


@pytest.mark.parametrize("declared_size", [(840, 712), (640, 512)])
@pytest.mark.parametrize("label_offset", [0, 100], ids=["shifted labels", "labels as released"])
def test_labels_of_a_cropped_copy_are_in_cropped_coordinates(tmp_path, label_offset, declared_size):
    expected = np.array([CORNERS - 5, CORNERS + (600, 480)])
    elements = [format_polygon("car", corners + label_offset) for corners in expected]
    write_cropped_pair(tmp_path, format_xml(*elements, size=declared_size))
    np.testing.assert_array_equal(Dataset(tmp_path).open_split("val")[0].annotations.corners, expected)


def test_mix_of_shifted_and_unshifted_labels_is_rejected(tmp_path):
    write_cropped_pair(tmp_path, format_xml(format_polygon("car", CORNERS), format_polygon("car", CORNERS + 590)))
    with pytest.raises(UserError, match="mixes labels"):
        Dataset(tmp_path).open_split("val")


def test_unreadable_pair_is_skipped_in_training_and_is_an_error_in_evaluation(dronevehicle, tmp_path):
    root = shutil.copytree(dronevehicle, tmp_path / "copy")
    for split_name in ("train", "val"):
        (root / f"{split_name}/{split_name}imgr/00001.jpg").write_bytes(b"")
        (root / f"{split_name}/{split_name}img/00002.jpg").unlink()
    train_split = Dataset(root).open_split("train")
    assert len(train_split) == 6
    assert "trainimgr/00001.jpg is not a readable image" in str(train_split)
    assert "trainimg/00002.jpg: no such file" in str(train_split)
    with pytest.raises(UserError, match=r"00001\.jpg.*--config\.data\.skip_unreadable"):
        Dataset(root).open_complete_split("val")
    assert len(Dataset(root, DataConfig(skip_unreadable=True)).open_complete_split("val")) == 3


def test_pair_with_different_image_sizes_is_rejected(tmp_path):
    rgb = np.zeros((30, 40, 3), np.uint8)
    infrared = np.zeros((15, 20), np.uint8)
    write_pair(tmp_path, "train", "1", rgb, infrared, format_xml())
    with pytest.raises(UserError, match=r"rgb is 40 x 30 and infrared is 20 x 15.*data\.alignment"):
        Dataset(tmp_path).open_split("train")


def test_border_is_detected_only_if_it_is_white_and_the_size_matches():
    image = np.full((712, 840, 3), 253, np.uint8)
    image[100:-100, 100:-100] = 0
    assert detect_border_width(image) == 100
    assert detect_border_width(image // 2) == 0
    assert detect_border_width(image[1:]) == 0


def test_real_sample_has_its_published_counts_and_a_border(shared):
    root = shared / "data/dronevehicle"
    splits = [
        Dataset(root).open_split("train"),
        Dataset(root).open_split("val"),
        Dataset(root, DataConfig(labels="rgb")).open_split("train"),
    ]
    assert [(len(split), split.summary.object_count) for split in splits] == [(5, 51), (9, 166), (5, 41)]
    assert {detect_border_width(read_image(path)) for path in root.rglob("*.jpg")} == {100}
