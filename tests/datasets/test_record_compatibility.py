"""Records that release 0.1.0 wrote, and the digests that stored runs and records depend on."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.digests import hash_annotations, hash_split_content
from sgf_jax.datasets.source import DatasetInfo, DatasetSource
from sgf_jax.datasets.split import read_split
from sgf_jax.errors import UserError
from sgf_jax.schema.sections import DataConfig
from sgf_jax.structures import Annotations, Record
from tests.layouts import write_file
from tests.samples import format_polygon, format_xml, read_file_contents

RECORDS_ARCHIVE = Path(__file__).parents[1] / "runs/stored/1/records.tar.xz"


@pytest.fixture
def old_records(tmp_path):
    """The directory of the DroneVehicle records that release 0.1.0 wrote."""
    with tarfile.open(RECORDS_ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "records"


@pytest.fixture
def source_directory(old_records, tmp_path):
    """The source of `old_records`. It is rebuilt from them, because JPEG encoders differ between versions."""
    root = tmp_path / "source"
    dataset = Dataset(old_records)
    for split_name in dataset.split_names:
        split = dataset.open_split(split_name)
        for record in split:
            class_names = [split.class_names[class_id] for class_id in record.annotations.class_ids]
            xml = format_xml(*map(format_polygon, class_names, record.annotations.corners), size=record.size)
            prefix = f"{split_name}/{split_name}"
            write_file(root / f"{prefix}img/{record.name}", record.images["rgb"])
            write_file(root / f"{prefix}imgr/{record.name}", record.images["infrared"])
            write_file(root / f"{prefix}labelr/{Path(record.name).stem}.xml", xml)
    return root


@pytest.fixture(params=["directory", "url"])
def output_location(request, old_records):
    return old_records if request.param == "directory" else old_records.as_uri()


def replace_rgb_image(root):
    shutil.copy(root / "val/valimg/00000.jpg", root / "val/valimg/00004.jpg")


def replace_infrared_image(root):
    shutil.copy(root / "val/valimgr/00000.jpg", root / "val/valimgr/00004.jpg")


def move_one_corner(root):
    path = root / "val/vallabelr/00004.xml"
    prefix, _, remainder = path.read_text().partition("<x1>")
    x, _, suffix = remainder.partition("</x1>")
    path.write_text(f"{prefix}<x1>{float(x) + 0.001}</x1>{suffix}")


def mark_one_object_difficult(root):
    path = root / "val/vallabelr/00004.xml"
    path.write_text(path.read_text().replace("</name>", "</name><difficult>1</difficult>", 1))


def corrupt_one_image(root):
    (root / "train/trainimg/00001.jpg").write_bytes(b"")


def remove_one_pair(root):
    for path in root.rglob("00007.*"):
        path.unlink()


def remove_val_split(root):
    shutil.rmtree(root / "val")


def test_old_records_open_with_all_their_metadata(old_records):
    dataset = Dataset(old_records)
    assert [len(list(dataset.open_split(name))) for name in dataset.split_names] == [8, 5]
    assert dataset.open_split("train").summary.info == DatasetInfo(
        format="dronevehicle",
        class_names=("car", "truck", "bus", "van", "freight car"),
        modalities=("rgb", "infrared"),
        rotated=True,
        allows_unreadable_images=True,
    )


def test_unchanged_data_is_accepted_onto_old_records(source_directory, old_records, output_location):
    original_contents = read_file_contents(old_records)
    assert [len(split) for split in Dataset(source_directory).prepare(output_location)] == [8, 5]
    assert read_file_contents(old_records) == original_contents


@pytest.mark.parametrize(
    "change_data",
    [
        replace_rgb_image,
        replace_infrared_image,
        move_one_corner,
        mark_one_object_difficult,
        corrupt_one_image,
        remove_one_pair,
        remove_val_split,
    ],
)
def test_changed_data_is_rejected_by_old_records(source_directory, old_records, output_location, change_data):
    original_contents = read_file_contents(old_records)
    change_data(source_directory)
    with pytest.raises(UserError, match="records of other data"):
        Dataset(source_directory).prepare(output_location)
    assert read_file_contents(old_records) == original_contents


def test_new_records_keep_the_stored_keys(source_directory, old_records, tmp_path):
    new_records = tmp_path / "new"
    Dataset(source_directory).prepare(new_records)
    old_features = json.loads((old_records / "features.json").read_text())
    assert json.loads((new_records / "features.json").read_text()) == old_features
    old_summary = json.loads((old_records / "metadata.json").read_text())["splits"]["train"]["summary"]
    new_summary = json.loads((new_records / "metadata.json").read_text())["splits"]["train"]["summary"]
    assert {key: new_summary[key] for key in old_summary} == old_summary


def test_digests_are_stable():
    """A renamed class or field must not change them, or stored runs and cached records would no longer match."""
    annotations = Annotations.from_arrays([[(0, 0), (4, 0), (4, 2), (0, 2)]], class_ids=[0])
    record = Record("a.jpg", {"rgb": b"the image's bytes"}, annotations)
    source = DatasetSource(DatasetInfo(format="test", class_names=("car",)), splits={"train": lambda _: [record]})
    split = read_split(source, "train", DataConfig())
    assert split.summary.names_digest == "509b0d4641a7c3ba088ffa28559d1f57207ea980447bc1773b1d406d788386ee"
    assert hash_annotations(record) == "76d6a1655a7d4ae1"
    assert hash_split_content(split) == "df289a6aa8ab1e07"
