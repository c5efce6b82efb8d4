"""Pairing and alignment of RGB and infrared images that differ in size and field of view."""

import numpy as np
import pytest

from sgf_jax.datasets.dataset import Dataset
from sgf_jax.errors import UserError
from sgf_jax.inference.sources import find_inputs
from sgf_jax.media.alignment import Alignment, align_images, transform_points
from sgf_jax.schema.sections import DataConfig
from sgf_jax.structures import ImageSize
from tests.layouts import format_table, write_file

RGB_SIZE = ImageSize(width=400, height=300)
INFRARED_SIZE = ImageSize(width=64, height=48)
HOMOGRAPHY = np.array([(4, 0.2, 60), (-0.1, 4.1, 40), (1e-4, 0, 1)])  # from infrared pixels to RGB pixels
INFRARED_POINTS = np.array([(5.0, 5), (60, 4), (58, 44), (3, 40), (30, 20)])
# The columns are RGB x, RGB y, infrared x and infrared y.
CORRESPONDENCES = np.column_stack([transform_points(INFRARED_POINTS, HOMOGRAPHY), INFRARED_POINTS])
SWAPPED_CORRESPONDENCES = np.roll(CORRESPONDENCES, 2, axis=1)  # the infrared columns come first
INFRARED_BLOB_CENTER = np.array([40.0, 12.0])
RGB_BLOB_CENTER = transform_points(INFRARED_BLOB_CENTER, HOMOGRAPHY)


def render_gaussian_blob(size, center, radius):
    y, x = np.mgrid[: size.height, : size.width] + 0.5
    squared_distances = (x - center[0]) ** 2 + (y - center[1]) ** 2
    return (255 * np.exp(-squared_distances / radius**2)).round().astype(np.uint8)


def compute_centroid(image):
    height, width, _ = image.shape
    y, x = np.mgrid[:height, :width] + 0.5
    weights = image[..., 0]
    return np.array([np.average(x, weights=weights), np.average(y, weights=weights)])


def write_paired_dataset(
    root,
    rgb_name="images/DJI_0001_W.PNG",
    infrared_name="images/DJI_0001_T.PNG",
    label_name="labels/DJI_0001_W.txt",
):
    """Writes a YOLO data set of one pair that shows one blob, and returns the value for `data.alignment`."""
    write_file(root / rgb_name, np.dstack([render_gaussian_blob(RGB_SIZE, RGB_BLOB_CENTER, radius=8)] * 3))
    write_file(root / infrared_name, render_gaussian_blob(INFRARED_SIZE, INFRARED_BLOB_CENTER, radius=2))
    write_file(root / label_name, "0 0.5 0.5 0.25 0.25")
    write_file(root / "data.yaml", "train: images\nnames: [car]")
    points_text = "rgb_x,rgb_y,ir_x,ir_y\n" + format_table(CORRESPONDENCES, separator=",")
    return str(write_file(root / "points.csv", points_text))


@pytest.mark.parametrize(
    ("labeled_marker", "expected_size", "expected_center"),
    [("W", RGB_SIZE, RGB_BLOB_CENTER), ("T", INFRARED_SIZE, INFRARED_BLOB_CENTER)],
)
def test_both_images_are_aligned_to_the_labeled_modality(tmp_path, labeled_marker, expected_size, expected_center):
    points_path = write_paired_dataset(tmp_path, label_name=f"labels/DJI_0001_{labeled_marker}.txt")
    write_file(tmp_path / "images/DJI_0001_Z.PNG", np.zeros((9, 9), np.uint8))
    split = Dataset(tmp_path, DataConfig(pairing="_W,_T", alignment=points_path)).open_split("train")
    (record,) = split
    assert record.size == expected_size
    assert split.summary.skipped == {"images of no pair": 1}
    np.testing.assert_allclose(record.annotations.corners[0].mean(axis=0), np.divide(expected_size, 2))
    for image in split.decode_images(record, split.modalities).values():
        assert ImageSize.from_shape(image.shape) == expected_size
        np.testing.assert_allclose(compute_centroid(image), expected_center, atol=0.1)


@pytest.mark.parametrize(
    ("rgb_stem", "infrared_name", "settings"),
    [
        ("a", "thermal/a.tif", {"infrared_folder": "thermal"}),
        ("a", "images/a_ir.png", {"pairing": ",_ir"}),
        ("day/rgb_1", "ir/day/ir_1.png", {"pairing": "rgb_,ir_", "infrared_folder": "ir"}),
        ("site_Two_1_V", "images/site_Two_1_t.png", {"pairing": "_V,_T"}),
        ("DJI_20240101115959_0001_W", "images/DJI_20240101120000_0001_T.png", {"pairing": "_W,_T"}),
    ],
)
def test_paired_infrared_file_is_found(tmp_path, rgb_stem, infrared_name, settings):
    rgb_name = f"images/{rgb_stem}.png"
    points_path = write_paired_dataset(tmp_path, rgb_name, infrared_name, label_name=f"labels/{rgb_stem}.txt")
    (record,) = Dataset(tmp_path, DataConfig(alignment=points_path, **settings)).read_annotations("train")
    assert record.images == {"rgb": tmp_path / rgb_name, "infrared": tmp_path / infrared_name}


def test_infrared_image_is_not_background_without_data_pairing(tmp_path):
    write_paired_dataset(tmp_path)
    assert [record.name for record in Dataset(tmp_path).read_annotations("train")] == ["DJI_0001_W.PNG"]


@pytest.mark.parametrize(
    "text",
    [
        format_table(CORRESPONDENCES),
        format_table(HOMOGRAPHY, separator=", "),
        "y_ir,x_ir,W_y,W_x\n" + format_table(CORRESPONDENCES[:, ::-1], separator=","),
        "thermal x;thermal y;rgb x;rgb y\n" + format_table(SWAPPED_CORRESPONDENCES, separator=";").replace(".", ","),
    ],
)
def test_correspondences_and_a_matrix_give_the_same_homography(tmp_path, text):
    alignment = Alignment.read(write_file(tmp_path / "alignment", text), reference_modality="rgb")
    np.testing.assert_allclose(alignment.homography, HOMOGRAPHY, atol=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, r"rgb is 400 x 300 and infrared is 64 x 48.*--config\.data\.alignment"),
        ("x1,y1,x2,y2\n" + format_table(CORRESPONDENCES, separator=","), "name each column's camera"),
        (format_table(CORRESPONDENCES[:, [1, 0, 2, 3]]), "would mirror"),
        (format_table(CORRESPONDENCES[:3]), "four or more"),
        (format_table(np.arange(5)[:, None] * (4, 4, 1, 1)), "on one line"),
        (format_table(SWAPPED_CORRESPONDENCES), "hardly overlap"),
        (format_table(np.linalg.inv(HOMOGRAPHY)), "hardly overlap"),
        (format_table(CORRESPONDENCES + np.eye(5, 4)[::-1] * 60), "misses the best fit"),
    ],
)
def test_missing_or_invalid_alignment_is_reported(tmp_path, text, message):
    write_paired_dataset(tmp_path)
    alignment_path = str(write_file(tmp_path / "alignment", text)) if text else ""
    with pytest.raises(UserError, match=message):
        Dataset(tmp_path, DataConfig(pairing="_W,_T", alignment=alignment_path)).open_split("train")


def test_alignment_rejects_other_image_sizes():
    alignment = Alignment(tuple(map(tuple, HOMOGRAPHY))).bind_to_sizes({"rgb": RGB_SIZE, "infrared": INFRARED_SIZE})
    with pytest.raises(UserError, match="rgb is 192 x 108, but the alignment is for cameras where rgb is 400 x 300"):
        align_images({"rgb": np.zeros((108, 192, 3), np.uint8)}, alignment, "a video frame")


def test_prediction_inputs_are_paired_by_their_markers(tmp_path):
    def find_input_stems(source, infrared_sources=(), modalities=("rgb", "infrared")):
        inputs = find_inputs([source], infrared_sources, "_W,_T", modalities)
        return [{modality: path.stem for modality, path in input_paths.items()} for input_paths in inputs]

    paths = {stem: write_file(tmp_path / f"{stem}.JPG", "") for stem in ("1_W", "1_T", "1_Z", "2_W", "3_T")}
    # The missing files 2_T and 3_W are listed too, and are reported when they are read.
    pairs = [{"rgb": f"{index}_W", "infrared": f"{index}_T"} for index in (1, 2, 3)]
    assert find_input_stems(tmp_path) == pairs
    assert find_input_stems(tmp_path, infrared_sources=[tmp_path]) == pairs[:2]
    assert find_input_stems(paths["1_W"]) == pairs[:1]
    assert find_input_stems(paths["1_T"]) == pairs[:1]
    assert find_input_stems(paths["2_W"]) == [{"rgb": "2_W"}]
    assert find_input_stems(paths["3_T"]) == [{"infrared": "3_T"}]
    assert find_input_stems(tmp_path, modalities=("rgb",)) == [{"rgb": "1_W"}, {"rgb": "2_W"}]
