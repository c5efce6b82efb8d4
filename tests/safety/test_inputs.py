"""Input files that are easy to misread are either read correctly, or rejected with a message that names the cause."""

import json
import shutil

import av
import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

import sgf_jax
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.errors import UserError
from sgf_jax.media.images import read_image
from sgf_jax.media.video import iterate_synchronized_frames
from sgf_jax.visualization.drawing import draw_objects
from tests.layouts import write_file

BLACK_IMAGE = np.zeros((50, 100, 3), np.uint8)
# Evenly spaced RGB colors, from cold to hot.
IRON_PALETTE = [(0, 0, 0), (32, 0, 140), (145, 0, 155), (215, 50, 100), (245, 120, 0), (255, 200, 10), (255, 255, 245)]
RAINBOW_PALETTE = [(120, 0, 160), (0, 40, 200), (0, 190, 190), (0, 170, 0), (230, 230, 0), (220, 0, 0), (255, 255, 255)]


def write_yolo_image(root_directory, label_rows="0 0.5 0.5 0.2 0.2"):
    write_file(root_directory / "images/train/a.png", BLACK_IMAGE)
    write_file(root_directory / "labels/train/a.txt", label_rows)


def read_first_record(dataset_path, split_name):
    return Dataset(dataset_path).read_annotations(split_name)[0]


@pytest.mark.parametrize(
    "yaml_template",
    [
        "path: {root}\ntrain: images/train",
        "train: {root}/images/train",
        "path: {root}/images\ntrain: train",
        "train: train.txt",
    ],
)
def test_absolute_paths_in_a_copied_yolo_dataset_resolve_to_the_copy(tmp_path, yaml_template):
    original_directory = tmp_path / "original"
    write_yolo_image(original_directory)
    write_file(original_directory / "train.txt", f"{original_directory}/images/train/a.png\n")
    write_file(original_directory / "data.yaml", yaml_template.format(root=original_directory) + "\nnames: [car]")
    copy_directory = shutil.copytree(original_directory, tmp_path / "copy")
    for directory in (original_directory, copy_directory):
        assert read_first_record(directory, "train").images["rgb"] == directory / "images/train/a.png"


def test_an_absolute_path_into_an_unrelated_dataset_is_kept(tmp_path):
    dataset_directory = tmp_path / "dataset"
    external_directory = tmp_path / "external"
    write_yolo_image(dataset_directory)
    write_yolo_image(external_directory)
    write_file(external_directory / "data.yaml", "train: images/train\nnames: [car]")
    yaml_text = f"train: images/train\nval: {external_directory}/images/train\nnames: [car]"
    write_file(dataset_directory / "data.yaml", yaml_text)
    assert read_first_record(dataset_directory, "val").images["rgb"] == external_directory / "images/train/a.png"


def test_absolute_paths_in_a_copied_coco_dataset_resolve_to_the_copy(tmp_path):
    image_path = write_file(tmp_path / "original/images/a.png", BLACK_IMAGE)
    document = {"images": [{"id": 1, "file_name": str(image_path)}], "categories": [{"id": 1, "name": "car"}]}
    write_file(tmp_path / "original/train.json", json.dumps(document))
    copy_directory = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    assert read_first_record(copy_directory, "train").images["rgb"] == copy_directory / "images/a.png"


def test_a_class_list_may_have_blank_lines_only_at_its_end(tmp_path):
    write_yolo_image(tmp_path)
    write_file(tmp_path / "classes.txt", "car\nbus\n\n\n")
    assert Dataset(tmp_path).read_annotations("train").class_names == ("car", "bus")
    write_file(tmp_path / "classes.txt", "car\n\nbus\n")
    with pytest.raises(UserError, match=r"classes\.txt, line 2: this line is blank"):
        Dataset(tmp_path)


@pytest.mark.parametrize(
    ("train_entry", "angles"), [("images/train", [45]), ("train.txt", [30, 30]), ("train.txt", [-20])]
)
def test_a_sixth_yolo_column_of_integer_degrees_is_rejected(tmp_path, train_entry, angles):
    write_yolo_image(tmp_path, label_rows="".join(f"0 0.5 0.5 0.2 0.1 {angle}\n" for angle in angles))
    write_file(tmp_path / "train.txt", "images/train/a.png")
    write_file(tmp_path / "data.yaml", f"train: {train_entry}\nnames: [car]")
    with pytest.raises(UserError, match=r"line 1: .* may be an angle in degrees"):
        Dataset(tmp_path).read_annotations("train")


def write_visdrone_image(root_directory, annotation_rows):
    write_file(root_directory / "VisDrone2019-DET-val/images/a.jpg", BLACK_IMAGE)
    write_file(root_directory / "VisDrone2019-DET-val/annotations/a.txt", annotation_rows)


@pytest.mark.parametrize("rows", ["3.105;200;30;40;1;4;0;0\n900;10;30;40;1;4;0;0", "3.105,200,30,40,1,4,0,0"])
def test_a_dot_that_may_separate_thousands_is_rejected(tmp_path, rows):
    write_visdrone_image(tmp_path, rows)
    with pytest.raises(UserError, match=r"a\.txt, line 1: .* thousands or decimals"):
        Dataset(tmp_path).read_annotations("val")


def test_a_thousands_dot_in_a_file_with_decimal_commas_is_rejected(tmp_path):
    write_visdrone_image(tmp_path, "10,5;20;30;40;1;4;0;0\n10;20;1.130;40;1;4;0;0")
    with pytest.raises(UserError, match=r"a\.txt, line 2: .* without a thousands separator"):
        Dataset(tmp_path).read_annotations("val")


@pytest.mark.parametrize(
    ("row", "expected_left"),
    [
        ("3.105,200.5,30,40,1,4,0,0", 3.105),
        ("3.105,20.000,30.000,40.000,1,4,0,0", 3.105),
        ("3105,200,30,40,1.000,4,0,0", 3105),
    ],
)
def test_an_unambiguous_dot_is_a_decimal_point(tmp_path, row, expected_left):
    write_visdrone_image(tmp_path, row)
    assert read_first_record(tmp_path, "val").annotations.corners[0, 0, 0] == expected_left


def test_predict_reports_heic_and_dng_files(nonsaturated_run, tmp_path, run_failing_cli, capsys):
    output_directory = tmp_path / "output"
    Image.fromarray(BLACK_IMAGE).resize((96, 96)).save(tmp_path / "a.jpg")
    dng_tags = {ExifTags.Base.NewSubfileType: 1, ExifTags.Base.DNGVersion: b"\1\4\0\0"}
    for file_name in ("a.dng", "b.DNG"):
        Image.fromarray(BLACK_IMAGE).save(tmp_path / file_name, "TIFF", tiffinfo=dng_tags)
    write_file(tmp_path / "c.heic", b"\0\0\0\x18ftypheic")

    # a.dng is not one of the 3 files, because a.jpg is the same photo.
    message = run_failing_cli("predict", nonsaturated_run, tmp_path, "--out", output_directory)
    assert "b.DNG is a camera raw file" in message
    assert "c.heic is not a readable image" in message
    assert "2 of 3 files failed" in message

    message = run_failing_cli("predict", nonsaturated_run, tmp_path / "a.dng", "--out", output_directory)
    assert "camera raw file" in message

    sgf_jax.predict(nonsaturated_run, tmp_path / "a.*", out=output_directory)
    assert "a.dng" in capsys.readouterr().err


def test_an_unsupported_image_in_a_dataset_logs_a_warning(tmp_path, capsys):
    write_yolo_image(tmp_path)
    write_file(tmp_path / "images/train/b.heic", b"")
    yaml_path = write_file(tmp_path / "data.yaml", "train: images/train\nnames: [car]")
    Dataset(yaml_path).read_annotations("train")
    assert "b.heic" in capsys.readouterr().err


def create_intensities():
    """Returns a smooth random uint8 image that spans 0 to 255."""
    noise = np.random.default_rng(0).normal(size=(256, 320))
    smoothed_noise = cv2.GaussianBlur(noise, ksize=(0, 0), sigmaX=10)
    return cv2.normalize(smoothed_noise, None, alpha=0, beta=255, norm_type=cv2.NORM_MINMAX, dtype=cv2.CV_8U)


def write_false_color_image(path, palette):
    intensities = create_intensities()
    positions = np.linspace(0, 255, len(palette))
    channels = [np.interp(intensities, positions, channel_values) for channel_values in np.transpose(palette)]
    return write_file(path, np.dstack(channels).astype(np.uint8))


@pytest.mark.parametrize("colormap", [cv2.COLORMAP_JET, cv2.COLORMAP_TURBO, cv2.COLORMAP_INFERNO])
def test_a_known_palette_is_inverted(tmp_path, colormap):
    expected = create_intensities()
    cv2.imwrite(tmp_path / "a.jpg", cv2.applyColorMap(expected, colormap))
    actual = read_image(tmp_path / "a.jpg", "infrared")[..., 0]
    assert np.abs(actual - expected.astype(int)).mean() < 2


def test_luma_of_an_iron_palette_correlates_with_intensity(tmp_path):
    actual = read_image(write_false_color_image(tmp_path / "a.jpg", IRON_PALETTE), "infrared")
    assert np.corrcoef(actual.ravel(), create_intensities().ravel())[0, 1] > 0.99


def test_an_unknown_rainbow_palette_is_rejected_with_a_remedy(tmp_path):
    path = write_false_color_image(tmp_path / "a.jpg", RAINBOW_PALETTE)
    with pytest.raises(UserError, match=r"a\.jpg has a false-color palette.*white-hot"):
        read_image(path, "infrared")


def convert_to_ycbcr(rgb_color, red_weight, blue_weight):
    """Returns limited-range Y, Cb and Cr for a standard's luma weights."""
    red, green, blue = rgb_color
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    return (
        16 + 219 * luma / 255,
        128 + 112 * (blue - luma) / (1 - blue_weight) / 255,
        128 + 112 * (red - luma) / (1 - red_weight) / 255,
    )


@pytest.mark.parametrize(
    ("width", "height", "red_weight", "blue_weight"),
    [(1280, 720, 0.2126, 0.0722), (640, 480, 0.299, 0.114)],
    ids=["HD is BT.709", "SD is BT.601"],
)
def test_untagged_video_uses_the_color_matrix_that_players_assume(tmp_path, width, height, red_weight, blue_weight):
    path = tmp_path / "a.mp4"
    expected_color = (200, 60, 30)
    ycbcr_color = convert_to_ycbcr(expected_color, red_weight, blue_weight)
    planes = np.stack([np.full((height, width), round(value), np.uint8) for value in ycbcr_color])
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, {"crf": "0"}, width=width, height=height, pix_fmt="yuv444p")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")))
        container.mux(stream.encode())
    frames = next(iterate_synchronized_frames({"rgb": path}, "rgb"))
    np.testing.assert_allclose(frames["rgb"].to_array()[100, 100], expected_color, atol=3)


@pytest.mark.parametrize("characters", ["äöß", "łżő", "车人船", "くるま", "자동차", "ЖЯф", "รถย"])
def test_non_ascii_class_names_are_rendered_distinctly(characters):
    """A font that lacks these characters renders the same placeholder glyph for each."""
    corners = np.array([[[200.0, 200], [210, 200], [210, 210], [200, 210]]])
    rendered_images = set()
    for class_name in characters:
        image = draw_objects(np.zeros((300, 300, 3), np.uint8), corners, np.array([0]), [class_name])
        rendered_images.add(image.tobytes())
    assert len(rendered_images) == 3
