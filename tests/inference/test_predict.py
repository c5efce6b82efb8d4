"""`sgf predict` on images, videos and pairs, with and without pictures."""

import json
import threading

import numpy as np
import pytest
from PIL import ExifTags, Image

import sgf_jax
from sgf_jax.cli.main import run
from sgf_jax.inference import pictures
from sgf_jax.inference.predict import predict
from sgf_jax.inference.sinks import JsonLinesSink
from sgf_jax.inference.sources import find_inputs
from sgf_jax.media.video import read_video_info
from tests.samples import read_file_contents
from tests.videos import generate_gray_frames, write_video

EXIF_ROTATE_90_CLOCKWISE = 6


@pytest.fixture(scope="module")
def detector(nonsaturated_run):
    return sgf_jax.Detector.load(nonsaturated_run)


def read_entries(output_directory):
    return [json.loads(line) for line in (output_directory / "detections.jsonl").read_text().splitlines()]


def list_file_names(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (64, 48), "teal").save(path)
    return path


def predict_files(detector, paths, output_directory, *, formats=(), explain=False, **options):
    inputs = [{"rgb": path} for path in paths]
    return predict(detector, inputs, output_directory, threshold=0, formats=formats, explain=explain, **options)


def test_unreadable_video_is_reported_after_the_other_inputs_finish(nonsaturated_run, tmp_path, run_failing_cli):
    write_video(tmp_path / "a/clip.mp4", generate_gray_frames(5))
    write_video(tmp_path / "b/clip.MOV", generate_gray_frames(3))
    (tmp_path / "b/broken.mp4").write_bytes(b"no video")
    write_image(tmp_path / "b/clip.jpg")
    output_directory = tmp_path / "results"
    flags = ["--out", output_directory, "--threshold=0", "--format=yolo"]
    for _ in range(2):  # the second command must not read the first one's videos as input
        message = run_failing_cli("predict", nonsaturated_run, tmp_path, *flags)
        assert "broken.mp4 is not a readable video" in message
        assert "1 of 4 files failed" in message
    entries = read_entries(output_directory)
    assert [entry.get("frame") for entry in entries] == [0, 1, 2, 3, 4, 0, 1, 2, None]
    assert entries[4]["seconds"] == 0.4
    assert read_video_info(output_directory / "clip_boxes.mp4").frame_count == 5
    assert read_video_info(output_directory / "clip-2_boxes.mp4").frame_count == 3
    assert len(list((output_directory / "yolo").rglob("*.txt"))) == len(entries) + 1  # with classes.txt
    assert (output_directory / "yolo/a/clip.mp4/000004.txt").is_file()


def test_lossless_video_frames_give_the_same_detections_as_arrays(nonsaturated_run, detector, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (2, 48, 64, 3), np.uint8)
    video_path = write_video(tmp_path / "a.mkv", frames, codec="ffv1", layout="bgr0")
    summary = sgf_jax.predict(nonsaturated_run, video_path, out=tmp_path, threshold=0)
    expected = detector(list(frames), threshold=0)
    assert summary.images == 2
    assert summary.objects == sum(len(detections) for detections in expected)
    for entry, detections in zip(read_entries(tmp_path), expected, strict=True):
        scores = [detection["score"] for detection in entry["detections"]]
        np.testing.assert_allclose(scores, detections.scores, atol=1e-6)


@pytest.mark.slow
def test_sgfnet_processes_and_explains_video_pairs(sgfnet_run, tmp_path, run_failing_cli):
    rgb_path = write_video(tmp_path / "rgb/a.mp4", generate_gray_frames(3, size=(96, 96)))
    infrared_path = write_video(tmp_path / "ir/a.mp4", generate_gray_frames(3, size=(96, 96)))
    output_directory = tmp_path / "results"
    argv = ["predict", sgfnet_run, rgb_path.parent, "--infrared", infrared_path.parent, "--out", output_directory]
    assert run([*map(str, argv), "--explain"]) == 0
    for file_name in ("a_boxes.mp4", "a_infrared_boxes.mp4", "a_explained.mp4"):
        assert read_video_info(output_directory / file_name).frame_count == 3

    write_video(infrared_path, generate_gray_frames(3, size=(48, 48)))
    assert run_failing_cli(*argv).count("is not aligned") == 1
    image_path = write_image(tmp_path / "a.jpg")
    message = run_failing_cli("predict", sgfnet_run, rgb_path, "--infrared", image_path, "--out", output_directory)
    assert "two images or two videos" in message


@pytest.mark.slow
def test_photo_with_exif_rotation_is_tiled_and_explained_as_displayed(nonsaturated_run, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_90_CLOCKWISE
    Image.new("RGB", (400, 160), "teal").save(tmp_path / "a.jpg", exif=exif)
    output_directory = tmp_path / "results"
    summary = sgf_jax.predict(nonsaturated_run, tmp_path / "*.jpg", out=output_directory, threshold=0, explain=True)
    (entry,) = read_entries(output_directory)
    assert summary.tiled_images == 1
    assert (entry["width"], entry["height"]) == (160, 400)
    assert np.max([detection["box"][2:] for detection in entry["detections"]], axis=0).tolist() == [160, 400]
    assert Image.open(output_directory / "a_boxes.jpg").size == (160, 400)
    assert Image.open(output_directory / "a_explained.jpg").size == (3 * 804, 3 * 818)


def test_without_pictures_nothing_is_drawn_and_the_other_results_are_equal(detector, tmp_path, monkeypatch):
    paths = [write_image(tmp_path / "a.jpg"), write_video(tmp_path / "b.mp4", generate_gray_frames(3))]
    predict_files(detector, paths, tmp_path / "with", formats=["csv"])
    monkeypatch.setattr(pictures, "draw_objects", lambda *_, **__: pytest.fail("Boxes were drawn."))
    predict_files(detector, paths, tmp_path / "without", formats=["csv"], pictures=False)
    assert list_file_names(tmp_path / "without") == ["csv", "detections.jsonl"]
    assert read_file_contents(tmp_path / "without").items() < read_file_contents(tmp_path / "with").items()

    predict_files(detector, paths[:1], tmp_path / "explained", pictures=False, explain=True)
    assert list_file_names(tmp_path / "explained") == ["a_explained.jpg", "detections.jsonl"]


@pytest.mark.parametrize("interrupted_pictures", [False, True])
@pytest.mark.parametrize("resumed_pictures", [False, True])
def test_resume_requires_the_same_pictures_setting(
    detector, tmp_path, monkeypatch, capsys, interrupted_pictures, resumed_pictures
):
    paths = [write_image(tmp_path / f"{index}.jpg") for index in range(3)]
    output_directory = tmp_path / "results"
    write_line = JsonLinesSink.write

    def interrupt_at_last_image(sink, frame, detections):
        if frame.source.path == paths[-1]:
            raise KeyboardInterrupt
        write_line(sink, frame, detections)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(JsonLinesSink, "write", interrupt_at_last_image)
        predict_files(detector, paths, output_directory, pictures=interrupted_pictures)
    assert predict_files(detector, paths, output_directory, pictures=resumed_pictures).images == 3
    has_resumed = "finished 2 of the 3 files" in capsys.readouterr().err
    assert has_resumed == (interrupted_pictures == resumed_pictures)
    (output_directory / "previous-1").rename(tmp_path / "partial")
    predict_files(detector, paths, tmp_path / "uninterrupted", pictures=resumed_pictures)
    assert read_file_contents(output_directory) == read_file_contents(tmp_path / "uninterrupted")


def test_command_without_any_result_leaves_earlier_results_in_place(detector, tmp_path):
    output_directory = tmp_path / "results"
    predict_files(detector, [write_image(tmp_path / "a.jpg")], output_directory)
    earlier_results = read_file_contents(output_directory)
    with pytest.raises(sgf_jax.UserError, match=r"missing\.jpg"):
        predict_files(detector, [tmp_path / "missing.jpg"], output_directory)
    assert read_file_contents(output_directory) == earlier_results


def test_drawing_overlaps_the_main_loop_with_a_bounded_queue(detector, tmp_path, monkeypatch):
    thread_count = 2
    max_queued_count = thread_count + 3  # two extra slots, and the frame at which `write` blocks
    paths = [write_image(tmp_path / f"{index}.jpg") for index in range(12)]
    output_directory = tmp_path / "results"
    queue_is_full = threading.Event()
    queued_counts = []
    write_line = JsonLinesSink.write

    def record_queue_length(sink, frame, detections):
        write_line(sink, frame, detections)
        queued_counts.append(frame.source.input_index + 1 - len(list(output_directory.glob("*.jpg"))))
        if queued_counts[-1] == max_queued_count:
            queue_is_full.set()

    def wait_for_full_queue(image, *_, **__):
        assert queue_is_full.wait(timeout=60)
        return image

    monkeypatch.setattr(pictures, "get_thread_count", lambda: thread_count)
    monkeypatch.setattr(pictures, "draw_objects", wait_for_full_queue)
    monkeypatch.setattr(JsonLinesSink, "write", record_queue_length)
    predict_files(detector, paths, output_directory)
    assert max(queued_counts) == max_queued_count
    assert len(list(output_directory.glob("*.jpg"))) == len(paths)


def test_glob_patterns_pair_files_within_each_flight(tmp_path):
    def find_pairs(sources, infrared):
        inputs = find_inputs(sources, infrared, name_parts="", modalities=("rgb", "infrared"))
        return [[path.relative_to(tmp_path).as_posix() for path in files.values()] for files in inputs]

    expected = [[f"{flight}/rgb/1.jpg", f"{flight}/ir/1.png"] for flight in ("a", "b [2]")]
    rgb_paths = [write_image(tmp_path / rgb_name) for rgb_name, _ in expected]
    infrared_paths = [write_image(tmp_path / infrared_name) for _, infrared_name in expected]
    write_image(tmp_path / "a/rgb/._1.jpg")  # a hidden file, which patterns must skip
    assert find_pairs([tmp_path / "*/rgb/*"], [tmp_path / "*/ir/*.png"]) == expected
    assert find_pairs([tmp_path / "**/rgb"], [tmp_path / "*/ir"]) == expected
    # A shell expands patterns into lists of files, which may have duplicates and any order.
    assert find_pairs(rgb_paths, infrared_paths) == expected
    assert find_pairs(rgb_paths * 2, infrared_paths[::-1]) == expected
    with pytest.raises(sgf_jax.UserError, match="would both be paired with"):
        find_pairs(rgb_paths, [tmp_path / "a/ir/*"])
