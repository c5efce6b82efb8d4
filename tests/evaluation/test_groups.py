"""The CSV file that assigns images to groups."""

import pytest

from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.index import DatasetIndex
from sgf_jax.errors import UserError
from sgf_jax.evaluation.detection_files import read_groups
from tests.layouts import write_file, write_yolo


@pytest.fixture
def dataset_index(tmp_path):
    write_yolo(tmp_path / "data", rotated=False)
    return DatasetIndex(Dataset(tmp_path / "data").read_annotations("val"))


def test_a_header_with_an_empty_first_cell_is_skipped(tmp_path, dataset_index):
    path = write_file(tmp_path / "groups.csv", ",scene\nimg000001.jpg,Night\nimg000003.jpg,night\n")
    assert read_groups(path, dataset_index) == {"Night": [0, 2]}


def test_a_row_without_an_image_name_is_rejected(tmp_path, dataset_index):
    path = write_file(tmp_path / "groups.csv", "img000001.jpg,night\n,day\n")
    with pytest.raises(UserError, match=r"groups\.csv, line 2: expected an image or a directory"):
        read_groups(path, dataset_index)
