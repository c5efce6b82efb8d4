"""The conversion that gives the accuracy benchmark's peer the same training data."""

import numpy as np

from benchmarks.yolo_data import write_yolo_split
from sgf_jax.datasets.dataset import Dataset
from tests.layouts import write_file


def test_conversion_to_the_yolo_layout_preserves_annotations(visdrone, tmp_path):
    source_split = Dataset(visdrone).read_annotations("train")
    write_yolo_split(source_split, tmp_path / "train")
    write_file(tmp_path / "data.yaml", f"train: train/images\nnames: {list(source_split.class_names)}\n")
    converted_split = Dataset(tmp_path).read_annotations("train")
    for expected, actual in zip(source_split, converted_split, strict=True):
        np.testing.assert_array_equal(actual.annotations.class_ids, expected.annotations.class_ids)
        np.testing.assert_allclose(actual.annotations.corners, expected.annotations.corners, atol=0.01)
