"""A user's reader module, named by `data.reader`."""

import importlib
import sys

import numpy as np
import pytest

from sgf_jax.cli.main import run
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.errors import UserError
from sgf_jax.schema.sections import DataConfig
from tests import layouts
from tests.layouts import write_file

READER_CODE = """
from sgf_jax.datasets.readers import (
    Annotations, DatasetInfo, DatasetSource, Record, TextTable, boxes_to_corners, find_images,
)

LAYOUT = "herd/NAME.png and herd/NAME.csv"


def detect_dataset(path, config):
    def read_records(skipped):
        for image_path in find_images(path / "herd"):
            boxes = TextTable.read(image_path.with_suffix(".csv")).parse_numbers("x1,y1,x2,y2")
            annotations = Annotations.from_arrays(boxes_to_corners(boxes), class_ids=[0] * len(boxes))
            yield Record(image_path.name, {"rgb": image_path}, annotations)

    if not (path / "herd").is_dir():
        return None
    return DatasetSource(DatasetInfo("herd", ["sheep"]), {"train": read_records})
"""


@pytest.fixture
def install_reader(tmp_path, monkeypatch):
    """A function that writes an importable module, and returns a config that names it."""
    module_directory = tmp_path / "modules"
    monkeypatch.syspath_prepend(module_directory)

    def write_module(code=READER_CODE, name="herd_reader"):
        write_file(module_directory / f"{name}.py", code)
        importlib.invalidate_caches()
        return DataConfig(reader=name)

    yield write_module
    for path in module_directory.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def data_directory(tmp_path):
    write_file(tmp_path / "data/herd/a.png", np.zeros((50, 100, 3), np.uint8))
    write_file(tmp_path / "data/herd/a.csv", "1,2,11,12\n20,20,30,40\n")
    return tmp_path / "data"


def test_reader_is_used_by_commands(install_reader, data_directory, run_json_cli):
    install_reader()
    inspection = run_json_cli("inspect", data_directory, "--config.data.reader=herd_reader")
    assert inspection["format"] == "herd"
    assert inspection["splits"]["train"]["per_class"] == {"sheep": 2}


def test_reader_is_searched_below_enclosing_directories(install_reader, data_directory):
    split = Dataset(data_directory.parent, install_reader()).read_annotations("train")
    assert split.class_names == ("sheep",)
    assert split[0].annotations.corners[0].tolist() == [[1, 2], [11, 2], [11, 12], [1, 12]]


def test_reader_replaces_the_built_in_readers(install_reader, tmp_path):
    layouts.write_yolo(tmp_path / "yolo", rotated=False)
    with pytest.raises(UserError, match=r"data\.reader=herd_reader detected no data set\. It expects herd/NAME\.png"):
        Dataset(tmp_path / "yolo", install_reader())


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import missing_dependency", r"cannot be imported .*No module named 'missing_dependency'"),
        ("def detect_dataset(:", r"cannot be imported \(SyntaxError: .*herd_reader\.py, line 1"),
        ("1 / 0", r"cannot be imported \(ZeroDivisionError"),
        ("LAYOUT = ''", r"herd_reader\.py must define detect_dataset\(path, config\)"),
        ("def detect_dataset(path, config): return None", r"data\.reader=herd_reader detected no data set\.$"),
        ("def detect_dataset(path, config): return []", "must return a DatasetSource or None, but returned list"),
        (READER_CODE.replace("[0] *", "[1] *"), "gave a.png the class ID 1, but class_names has IDs from 0 to 0"),
        (READER_CODE.replace("[0] * len(boxes)", "[0]"), "gave a.png 2 boxes, but 1 class IDs"),
    ],
    ids=["dependency", "syntax", "exception", "no function", "no data set", "result type", "class ID", "class count"],
)
def test_invalid_reader_is_reported(install_reader, data_directory, code, message):
    with pytest.raises(UserError, match=message):
        Dataset(data_directory, install_reader(code)).read_annotations("train")


@pytest.mark.parametrize("name", ["missing_reader", "missing_reader.py", "./missing_reader"])
def test_missing_reader_is_reported(data_directory, name):
    with pytest.raises(UserError, match=rf"data\.reader={name} cannot be imported .* PYTHONPATH"):
        Dataset(data_directory, DataConfig(reader=name))


def test_prepared_records_import_no_reader(install_reader, data_directory, tmp_path, run_json_cli):
    install_reader()
    reader_flag = "--config.data.reader=herd_reader"
    assert run(["prepare", str(data_directory), f"--out={tmp_path / 'records'}", reader_flag]) == 0
    del sys.modules["herd_reader"]
    assert run_json_cli("inspect", tmp_path / "records", reader_flag)["format"] == "herd"
    assert "herd_reader" not in sys.modules


def test_readers_never_share_cached_records(install_reader, data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("SGF_CACHE", str(tmp_path / "cache"))
    configs = [
        install_reader(),
        install_reader(name="identical_reader"),
        install_reader(READER_CODE.replace("(boxes),", "(boxes + 1),"), name="shifting_reader"),
    ]
    left_edges = []
    for config in configs:
        (record,) = Dataset(data_directory, config).open_split("train")
        left_edges.append(record.annotations.corners[0, 0, 0])
    assert left_edges == [1, 1, 2]
    assert len(list((tmp_path / "cache").rglob("dataset_info.json"))) == 3


def test_cache_follows_changes_of_images_that_a_reader_gives_as_bytes(install_reader, data_directory):
    config = install_reader(READER_CODE.replace('{"rgb": image_path}', '{"rgb": image_path.read_bytes()}'))
    Dataset(data_directory, config).open_split("train")
    image_path = write_file(data_directory / "herd/a.png", np.ones((50, 100, 3), np.uint8))
    assert Dataset(data_directory, config).open_split("train")[0].images["rgb"] == image_path.read_bytes()
