"""The COCO reader."""

import json

import numpy as np
import pytest

from sgf_jax.datasets.dataset import Dataset
from sgf_jax.errors import UserError
from tests import layouts


@pytest.fixture
def document():
    return layouts.create_coco_document("train", rotated=False)


def open_train_split(root, document):
    """Writes a CVAT export whose train split is `document`, and returns that split."""
    layouts.write_cvat_coco(root, rotated=False)
    layouts.write_file(root / "annotations/instances_Train.json", json.dumps(document))
    return Dataset(root).open_split("train")


def test_cvat_rotation_is_from_x_toward_y_about_the_center(tmp_path, document):
    document["annotations"][0].update(bbox=[10, 20, 40, 10], attributes={"rotation": np.degrees(np.arctan2(3, 4))})
    corners = open_train_split(tmp_path, document)[0].annotations.corners[0]
    np.testing.assert_allclose(corners, [(17, 9), (49, 33), (43, 41), (11, 17)])


def test_crowd_is_an_ignored_region_of_its_class(tmp_path, document):
    document["annotations"][1].update(iscrowd=1, bbox=[1, 2, 3, 4])
    split = open_train_split(tmp_path, document)
    annotations = split[0].annotations
    assert len(annotations.class_ids) == 3
    assert annotations.ignored_regions.tolist() == [[1, 2, 4, 6]]
    assert split.class_names[annotations.region_class_ids[0]] == "truck"


def test_parent_category_with_the_name_of_a_child_is_dropped(tmp_path, document):
    for category in document["categories"]:
        category["supercategory"] = "car"
    document["categories"].append({"id": 0, "name": "car", "supercategory": "none"})
    assert open_train_split(tmp_path, document).summary.categories == {3: "truck", 7: "car", 90: "bus"}


@pytest.mark.parametrize(
    ("key", "changes", "message"),
    [
        ("annotations", {"image_id": 44}, r"annotations\[1\]: its image_id, 44, is not listed"),
        ("annotations", {"category_id": 1}, r"annotations\[1\]: its category_id, 1, is not listed"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, r"annotations\[1\]: its bbox"),
        ("annotations", {"bbox": [1, 2, 3, 4, 0.5]}, r"annotations\[1\]: its bbox"),
        ("annotations", {"bbox": None}, r"annotations\[1\]\.bbox"),
        ("images", {"file_name": "other/img000001.jpg"}, "would both be"),
        ("images", {"id": 0}, "two images have the id 0"),
        ("images", {"file_name": "missing.jpg"}, r"images/Train/missing\.jpg: no such file"),
        ("images", {"width": 100, "height": 160}, "is 160 x 100 as displayed.*ignored its EXIF orientation"),
        ("images", {"width": 320, "height": 200}, "a resized copy"),
    ],
)
def test_invalid_element_is_reported(tmp_path, document, key, changes, message):
    document[key][1].update(changes)
    with pytest.raises(UserError, match=message):
        open_train_split(tmp_path, document)


def test_json_syntax_error_is_reported_with_its_line(tmp_path):
    layouts.write_file(tmp_path / "train.json", '{"images": [{"id": 1, "file_name": "a.jpg"}],\n"categories": [,]}')
    with pytest.raises(UserError, match=r"train\.json, line 2: "):
        Dataset(tmp_path)
