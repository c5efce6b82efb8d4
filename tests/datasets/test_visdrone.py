"""The VisDrone reader."""

import shutil

import numpy as np
import pytest

from sgf_jax.boxes.corners import corners_to_xyxy
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.readers.visdrone import CLASS_NAMES, read_annotations
from sgf_jax.datasets.source import SkipCounter
from sgf_jax.errors import UserError
from tests.layouts import write_file
from tests.samples import read_file_contents

ROW_WITH_TRAILING_COMMA = "5,6,7,8,1,1,0,0,"
ROWS = [
    "1,2,30,40,0,0,0,0",  # an ignored region
    ROW_WITH_TRAILING_COMMA,
    "5,6,7,8,1,1,0,0",  # a duplicate
    "9,9,2,3,1,10,0,1",
    "4,4,4,4,0,11,0,0",  # class "others"
    "3,3,5,0,1,4,0,0",  # zero height
]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(ROWS),
        "\ufeff" + "\r\n".join(ROWS).replace(",", ", ") + "\r\n\r\n",
        *("\n".join(ROWS).replace(",", separator) for separator in (";", "\t", " ")),
    ],
)
def test_rows_are_read_as_objects_or_regions_or_counted_as_skipped(tmp_path, text):
    skipped = SkipCounter()
    annotations = read_annotations(write_file(tmp_path / "a.txt", text), skipped)
    expected_boxes = [[5, 6, 12, 14], [5, 6, 12, 14], [9, 9, 11, 12], [3, 3, 8, 3]]
    assert corners_to_xyxy(annotations.corners).tolist() == expected_boxes
    assert [CLASS_NAMES[class_id] for class_id in annotations.class_ids] == ["pedestrian", "pedestrian", "motor", "car"]
    assert annotations.ignored_regions.tolist() == [[1, 2, 31, 42]]
    assert skipped == {'boxes of class "others"': 1}


@pytest.mark.parametrize("seed", range(20))
def test_invalid_cell_is_reported_with_its_line(tmp_path, seed):
    rng = np.random.default_rng(seed)
    box = rng.integers(1, 99, size=4)
    category = rng.integers(1, 11)
    cells = [str(value) for value in (*box, 1, category, 0, 0)]
    cells[rng.integers(6)] = rng.choice(["", "nan", "inf", "1;2", "car", "1,2", "1 2", "0x1"])
    path = write_file(tmp_path / "a.txt", f"{ROW_WITH_TRAILING_COMMA}\n{','.join(cells)}\n")
    with pytest.raises(UserError, match=r"a\.txt, line 2: "):
        read_annotations(path, SkipCounter())


@pytest.mark.parametrize(
    ("row", "message"), [("1,1,1,1,1,12,0,0", "0 to 11 as its category"), ("1,1,-4,1,1,1,0,0", "below 0")]
)
def test_value_out_of_range_is_reported(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read_annotations(write_file(tmp_path / "a.txt", row), SkipCounter())


def test_cached_records_keep_the_image_bytes_and_follow_label_changes(visdrone, tmp_path):
    root = shutil.copytree(visdrone / "VisDrone2019-DET-val", tmp_path / "VisDrone2019-DET-val/VisDrone2019-DET-val")
    (root / "images/._00000.jpg").write_bytes(b"macOS metadata")
    original_contents = read_file_contents(tmp_path)
    split = Dataset(tmp_path).open_split("val")
    assert len(split) == 5
    assert split[3].images["rgb"] == (root / "images/00003.jpg").read_bytes()
    assert read_file_contents(tmp_path) == original_contents

    label_path = root / "annotations/00003.txt"
    label_path.write_text("")
    assert Dataset(root).open_split("val")[3].annotations.corners.shape == (0, 4, 2)
    label_path.unlink()
    with pytest.raises(UserError, match=r"00003\.txt is missing"):
        Dataset(root).open_split("val")


def test_comma_that_may_be_a_thousands_separator_is_rejected(tmp_path):
    path = write_file(tmp_path / "a.txt", "5\t6\t7\t8\t1\t1\t0\t0\n1,204\t6\t7\t8\t1\t1\t0\t0")
    with pytest.raises(UserError, match=r"line 2: .*thousands or decimals"):
        read_annotations(path, SkipCounter())
