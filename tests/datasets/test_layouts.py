"""Every format and layout gives the same objects, however its files were saved."""

import functools
import re
import unicodedata

import numpy as np
import pytest

from sgf_jax.datasets.dataset import Dataset
from sgf_jax.errors import UserError
from tests import layouts
from tests.layouts import generate_samples, write_file
from tests.samples import read_file_contents

LAYOUT_CASES = [
    *((write_dataset, False) for write_dataset in layouts.AXIS_ALIGNED_WRITERS),
    *((write_dataset, rotated) for write_dataset in layouts.ROTATED_WRITERS for rotated in (False, True)),
]
FORMAT_WRITERS = [
    layouts.write_visdrone,
    layouts.write_uavdt,
    layouts.write_dronevehicle,
    layouts.write_dota,
    layouts.write_yolo,
    layouts.write_cvat_coco,
]
ALL_TEXT_FILES = ("*.txt", "*.yaml", "*.json", "*.xml")


def assert_dataset_matches_samples(root, rotated=False):
    dataset = Dataset(root)
    assert len(dataset.split_names) == 2
    for split_name in dataset.split_names:
        split = dataset.read_annotations(split_name)
        info = split.summary.info
        assert "drones" not in split.class_names  # the parent category in the COCO files
        assert info.rotated == (rotated or info.format in ("dota", "dronevehicle"))
        samples = generate_samples("train" if split_name == "train" else "val", rotated)
        for record, sample in zip(split, samples, strict=True):
            assert [split.class_names[class_id] for class_id in record.annotations.class_ids] == sample.names
            np.testing.assert_allclose(record.annotations.corners, sample.corners, atol=1e-6)
            assert record.images["rgb"].is_file()


def edit_text_files(root, transform, patterns=ALL_TEXT_FILES):
    for pattern in patterns:
        for path in root.rglob(pattern):
            path.write_bytes(transform(path.read_text()).encode())


def convert_suffixes_to_uppercase(root):
    for path in list(root.rglob("*.*")):
        if path.is_file():
            path.rename(path.with_suffix(path.suffix.upper()))


def add_system_files(root):
    """Adds the metadata files that Windows and macOS create."""
    for path in list(root.rglob("*")):
        write_file(path / "Thumbs.db" if path.is_dir() else path.with_name(f"._{path.name}"), b"\0\5\26\7")
    write_file(root / "__MACOSX/train/images/._a.jpg", b"\0")


def create_text_edit(transform, patterns=ALL_TEXT_FILES):
    return functools.partial(edit_text_files, transform=transform, patterns=patterns)


# Edits of a data set's directory that must not change what is read.
FILE_VARIANTS = {
    "byte-order mark": create_text_edit(lambda text: "\ufeff" + text),
    "CRLF": create_text_edit(lambda text: text.replace("\n", "\r\n")),
    "blank rows": create_text_edit(lambda text: "\n" + text.replace("\n", "\n \n"), ["*.txt", "*.json"]),
    "tabs": create_text_edit(lambda text: re.sub("[ ,]", "\t", text), ["*.txt"]),
    "extra spaces": create_text_edit(lambda text: text.replace(" ", "   ").replace(",", " , "), ["*.txt"]),
    "12.0 for 12": create_text_edit(
        lambda text: re.sub(r"(?<![\w.])(\d+)(?![\w.])", r"\1.0", text), ["*.txt", "*.json"]
    ),
    "uppercase suffixes": convert_suffixes_to_uppercase,
    "system files": add_system_files,
}


@pytest.mark.parametrize(("write_dataset", "rotated"), LAYOUT_CASES)
def test_layout_is_read_back_as_the_written_objects(tmp_path, write_dataset, rotated):
    write_dataset(tmp_path, rotated)
    assert_dataset_matches_samples(tmp_path, rotated)


@pytest.mark.parametrize("variant", FILE_VARIANTS)
@pytest.mark.parametrize("write_dataset", FORMAT_WRITERS)
def test_file_variant_gives_the_same_objects(tmp_path, write_dataset, variant):
    enclosing_directory = tmp_path / "vols d'été [2] (copie)"
    root = enclosing_directory / "export"
    write_dataset(root, rotated=False)
    FILE_VARIANTS[variant](root)
    assert_dataset_matches_samples(enclosing_directory)


@pytest.mark.parametrize(
    "write_dataset",
    [layouts.write_visdrone, layouts.write_dronevehicle, layouts.write_dota, layouts.write_yolo, layouts.write_coco],
)
def test_file_names_match_across_unicode_normalization_forms(tmp_path, write_dataset):
    write_dataset(tmp_path, rotated=False)
    for path in list(tmp_path.rglob("img0*")):
        form = "NFD" if path.suffix in (".jpg", ".png") else "NFC"
        path.rename(path.with_name(unicodedata.normalize(form, f"é[1] {path.name}")))
    edit_text_files(tmp_path, lambda text: text.replace("img0", "é[1] img0"), patterns=["*.json"])
    assert_dataset_matches_samples(tmp_path)


@pytest.mark.parametrize("write_dataset", FORMAT_WRITERS)
def test_cached_records_match_the_source_and_do_not_modify_it(tmp_path, write_dataset):
    write_dataset(tmp_path, rotated=True)
    original_contents = read_file_contents(tmp_path)
    original_paths = set(tmp_path.rglob("*"))
    dataset = Dataset(tmp_path)
    for stored, source in zip(dataset.open_split("train"), dataset.read_annotations("train"), strict=True):
        assert (stored.name, stored.size, stored.id) == (source.name, layouts.SIZE, source.id)
        assert stored.images == {modality: path.read_bytes() for modality, path in source.images.items()}
        np.testing.assert_equal(stored.annotations, source.annotations)
    assert read_file_contents(tmp_path) == original_contents
    assert set(tmp_path.rglob("*")) == original_paths


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("write_dataset", "relative_path", "separator"),
    [
        (layouts.write_uavdt, "UAV-benchmark-MOTD_v1.0/GT/M0101_gt_whole.txt", ","),
        (layouts.write_dota, "train/labelTxt/img000001.txt", " "),
        (layouts.write_yolo, "labels/train/img000001.txt", " "),
    ],
)
def test_invalid_number_is_reported_with_its_line(tmp_path, write_dataset, relative_path, separator, seed):
    write_dataset(tmp_path, rotated=False)
    rng = np.random.default_rng(seed)
    path = tmp_path / relative_path
    lines = path.read_text().splitlines()
    cells = lines[3].split(separator)
    cells[rng.integers(1, 5)] = rng.choice(["", "nan", "inf", "1;2", "car", "0x1", "1e99", "--1"])
    lines[3] = separator.join(cells)
    write_file(path, "\n".join(lines))
    with pytest.raises(UserError, match=rf"{path.name}, line 4: "):
        Dataset(tmp_path).read_annotations("train")


def test_two_datasets_in_one_directory_are_rejected(tmp_path):
    layouts.write_visdrone(tmp_path / "one", rotated=False)
    layouts.write_yolo(tmp_path / "other", rotated=False)
    with pytest.raises(UserError, match=r"several data sets: .*one, .*other"):
        Dataset(tmp_path)
