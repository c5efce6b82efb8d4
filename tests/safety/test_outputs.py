"""No command deletes or overwrites a user's file or an earlier result."""

import collections
import json
import shutil
import signal

import numpy as np
import pytest

import sgf_jax
from sgf_jax.cli.main import run
from sgf_jax.inference.prepared_image import PreparedImage
from sgf_jax.media.video import read_video_info
from tests.layouts import write_file
from tests.samples import read_file_contents
from tests.videos import generate_gray_frames, write_video

INTERRUPTED_STATUS = 130
# Names that collide with those of the commands' outputs.
USER_FILE_NAMES = [
    "photo.jpg",
    "photo_boxes.jpg",
    "labels.jpg",
    "photo.txt",
    "classes.txt",
    "detections.jsonl",
    "detections.json",
    "report.html",
    "model.py",
    "metadata.json",
    "PARTIAL.txt",
    ".partial/download",
]


def write_photo(path, seed=0):
    return write_file(path, np.random.default_rng(seed).integers(0, 256, (96, 96, 3), np.uint8))


def read_entries(directory):
    return [json.loads(line) for line in (directory / "detections.jsonl").read_text().splitlines()]


def list_image_names(directory):
    return [entry["image"].rpartition("/")[2] for entry in read_entries(directory)]


def test_user_files_in_a_format_directory_are_not_moved(nonsaturated_run, tmp_path):
    output_directory = tmp_path / "results"
    yolo_directory = output_directory / "yolo"
    sgf_jax.predict(nonsaturated_run, write_photo(tmp_path / "a.jpg"), out=output_directory, formats="yolo")
    user_paths = [write_file(yolo_directory / "notes.txt", "x"), write_photo(yolo_directory / "b.jpg")]
    expected_contents = [path.read_bytes() for path in user_paths]
    sgf_jax.predict(nonsaturated_run, yolo_directory, out=output_directory, formats="yolo")
    assert [path.read_bytes() for path in user_paths] == expected_contents
    assert sorted(path.name for path in yolo_directory.iterdir()) == ["b.jpg", "b.txt", "classes.txt", "notes.txt"]


def test_user_directory_that_replaces_a_format_directory_is_rejected(nonsaturated_run, tmp_path, run_failing_cli):
    photo_path = write_photo(tmp_path / "a.jpg")
    sgf_jax.predict(nonsaturated_run, photo_path, out=tmp_path, formats="coco")
    shutil.rmtree(tmp_path / "coco")
    annotation_path = write_file(tmp_path / "coco/instances_train.json", "{}")
    message = run_failing_cli("predict", nonsaturated_run, photo_path, "--out", tmp_path, "--format=coco")
    assert "was not written by" in message
    assert annotation_path.read_text() == "{}"


def test_earlier_results_are_archived_in_one_directory(nonsaturated_run, tmp_path):
    output_directory = tmp_path / "results"
    photo_path = write_photo(tmp_path / "a.jpg")
    sgf_jax.predict(nonsaturated_run, photo_path, out=output_directory, formats=["yolo", "csv"], threshold=0)
    write_file(output_directory / "yolo/a.txt", "labels that the user has corrected")
    earlier_results = read_file_contents(output_directory)
    sgf_jax.predict(nonsaturated_run, write_photo(tmp_path / "b.jpg"), out=output_directory, formats="yolo")
    assert read_file_contents(output_directory / "previous-1") == earlier_results
    visible_names = sorted(path.name for path in output_directory.glob("[!.]*"))
    assert visible_names == ["b_boxes.jpg", "detections.jsonl", "previous-1", "yolo"]
    assert list_image_names(output_directory) == ["b.jpg"]


def test_results_of_release_0_1_are_recognized_without_a_manifest(nonsaturated_run, tmp_path):
    write_file(tmp_path / "detections.jsonl", '{"image": "photos/a-1.jpg", "detections": []}\n')
    write_photo(tmp_path / "a-1_boxes.jpg")
    write_photo(tmp_path / "cargo_boxes.jpg")  # the user's own photo
    write_file(tmp_path / ".yolo-written-by-sgf", "")
    write_file(tmp_path / "yolo/a-1.txt", "")
    sgf_jax.predict(nonsaturated_run, tmp_path, out=tmp_path, formats="yolo")
    assert list_image_names(tmp_path) == ["cargo_boxes.jpg"]
    archived_names = {str(path) for path in read_file_contents(tmp_path / "previous-1")}
    assert archived_names == {"detections.jsonl", "a-1_boxes.jpg", "yolo/a-1.txt"}


def test_generated_pictures_in_the_source_directory_are_not_inputs(nonsaturated_run, tmp_path):
    write_photo(tmp_path / "cargo.jpg")
    user_content = write_photo(tmp_path / "cargo_boxes.jpg", seed=1).read_bytes()
    for output_directory in (tmp_path, tmp_path / "results1", tmp_path, tmp_path / "results2"):
        sgf_jax.predict(nonsaturated_run, tmp_path, out=output_directory)
        assert list_image_names(output_directory) == ["cargo.jpg", "cargo_boxes.jpg"]
    shell_expansion = sorted(tmp_path.glob("*.jpg"))
    sgf_jax.predict(nonsaturated_run, shell_expansion, out=tmp_path)
    assert list_image_names(tmp_path) == ["cargo.jpg", "cargo_boxes.jpg"]
    assert (tmp_path / "cargo_boxes.jpg").read_bytes() == user_content


def test_generated_pictures_in_a_dataset_are_not_its_images(nonsaturated_run, tmp_path, run_json_cli):
    write_photo(tmp_path / "data/images/a.jpg")
    write_file(tmp_path / "data/labels/a.txt", "0 0.5 0.5 0.2 0.2")
    write_file(tmp_path / "data/data.yaml", "train: images\nnames: [car]")
    sgf_jax.predict(nonsaturated_run, tmp_path / "data/images", out=tmp_path / "data/images/results")
    assert run_json_cli("inspect", tmp_path / "data")["splits"]["train"]["images"] == 1


def test_inspect_does_not_overwrite_a_user_file_named_like_its_output(visdrone, tmp_path, run_json_cli):
    write_file(tmp_path / "labels.jpg", "user content")
    assert run_json_cli("inspect", visdrone, "--out", tmp_path)["pictures"] == [str(tmp_path / "labels-2.jpg")]
    assert (tmp_path / "labels.jpg").read_text() == "user content"


@pytest.fixture
def fail_on_unhandled_sigterm():
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("SIGTERM would have killed the process"))
    yield
    signal.signal(signal.SIGTERM, previous_handler)


@pytest.mark.usefixtures("fail_on_unhandled_sigterm")
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_interrupted_prediction_leaves_valid_files_and_resumes(
    nonsaturated_run, visdrone, tmp_path, run_failing_cli, monkeypatch, signal_number
):
    source_directory = tmp_path / "card"
    for index in range(3):
        write_photo(source_directory / f"{index}.jpg", seed=index)
    write_video(source_directory / "3.mp4", generate_gray_frames(30, size=(96, 96)))
    write_photo(source_directory / "4.jpg", seed=4)
    formats = ["coco", "csv", "dota", "yolo"]
    output_directory = tmp_path / "results"
    argv = ["predict", str(nonsaturated_run), str(source_directory), f"--out={output_directory}"]
    argv += [f"--format={name}" for name in formats]
    merges_per_frame = 2  # at the default threshold, and at the lower one for `dota`
    merge_count = 0
    merge_detections = PreparedImage.merge_detections

    def merge_and_signal_once(*args, **kwargs):
        nonlocal merge_count
        merge_count += 1
        if merge_count == 14 * merges_per_frame:  # within the video
            signal.raise_signal(signal_number)
        return merge_detections(*args, **kwargs)

    monkeypatch.setattr(PreparedImage, "merge_detections", merge_and_signal_once)
    assert run(argv) == INTERRUPTED_STATUS
    entry_count = len(read_entries(output_directory))
    assert 3 < entry_count < 33
    assert (output_directory / "PARTIAL.txt").is_file()
    assert read_video_info(output_directory / "3_boxes.mp4").frame_count == entry_count - 3
    coco_document = json.loads((output_directory / "coco/detections.json").read_text())
    assert len(coco_document["images"]) == entry_count
    assert coco_document["info"] == {"partial": True}
    assert "lacks some of its images" in run_failing_cli("score", output_directory / "dota", "--data", visdrone)

    merge_count_before_resume = merge_count
    assert run(argv) == 0
    assert merge_count - merge_count_before_resume == 31 * merges_per_frame  # the entire video, and the last photo
    (output_directory / "previous-1").rename(tmp_path / "partial")
    sgf_jax.predict(nonsaturated_run, source_directory, out=tmp_path / "uninterrupted", formats=formats)
    assert read_file_contents(output_directory) == read_file_contents(tmp_path / "uninterrupted")


def run_random_commands(trained_run, visdrone, root_directory, seed, command_count):
    """Runs random commands on overlapping directories, and asserts after each that no file's content has been lost.

    Between the commands, it adds user files with colliding names. It returns the number of successes by command.
    """
    rng = np.random.default_rng(seed)
    directory_names = ("", "a", "a/yolo", "a/b", "coco", "a/previous-1", "records")
    user_directories = [root_directory / name for name in directory_names]
    data = shutil.copytree(visdrone, root_directory / "a/data")
    photo_path = write_photo(root_directory / "a/photo.jpg")
    expected_contents = set(read_file_contents(root_directory).values())
    success_counts = collections.Counter()

    def choose_item(items):
        return items[rng.integers(len(items))]

    for index in range(command_count):
        user_path = choose_item(user_directories) / choose_item(USER_FILE_NAMES)
        if not user_path.exists():
            if user_path.suffix == ".jpg":
                write_photo(user_path, seed=1000 + index)
            else:
                write_file(user_path, f"the user's file {index}")
            expected_contents.add(user_path.read_bytes())

        new_directory = root_directory / f"new/{index}"
        output_directory = choose_item([*user_directories, root_directory / "new", new_directory])
        format_names = [choose_item(["yolo", "yolo-labels", "coco", "csv", "visdrone", "dota"]) for _ in range(2)]
        predict_flags = ["--out", output_directory, *(f"--format={name}" for name in format_names)]
        source = choose_item([photo_path, output_directory, root_directory / "a/yolo"])
        commands = [
            ["predict", trained_run, source, *predict_flags],
            ["predict", trained_run, data / "VisDrone2019-DET-val/images", *predict_flags],
            ["export", trained_run, "--to=pytorch", "--out", choose_item([output_directory, new_directory])],
            ["report", trained_run, "--data", data, "--out", output_directory],
            ["prepare", data, "--out", choose_item([output_directory, new_directory])],
            ["inspect", data, "--out", output_directory],
        ]
        argv = [str(argument) for argument in choose_item(commands)]
        status = run(argv)
        assert status in (0, 2)
        if status == 0:
            success_counts[argv[0]] += 1

        paths = [path for path in root_directory.rglob("*") if path.is_file() and not path.name.startswith(".")]
        content_by_path = {path: path.read_bytes() for path in paths}
        assert not expected_contents - set(content_by_path.values()), argv
        # Results must survive later commands too. Only a report may be regenerated.
        expected_contents |= {content for path, content in content_by_path.items() if path.name != "report.html"}
        assert read_file_contents(visdrone).items() <= read_file_contents(data).items()
    return success_counts


def test_random_commands_lose_no_file(nonsaturated_run, visdrone, tmp_path):
    success_counts = run_random_commands(nonsaturated_run, visdrone, tmp_path, seed=0, command_count=10)
    assert success_counts["predict"] > 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_long_sequences_of_random_commands_lose_no_file(nonsaturated_run, visdrone, tmp_path, seed):
    success_counts = run_random_commands(nonsaturated_run, visdrone, tmp_path, seed, command_count=50)
    assert set(success_counts) == {"predict", "export", "report", "prepare", "inspect"}
