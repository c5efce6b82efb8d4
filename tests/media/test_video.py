"""Video decoding, pairing of RGB and infrared frames, and encoding."""

import fractions

import av
import cv2
import numpy as np
import pytest

from sgf_jax.errors import UserError
from sgf_jax.media.video import VideoWriter, iterate_synchronized_frames, read_video_info
from tests.videos import generate_gray_frames, write_video

# Red, with a blue block in the top left corner that reveals the orientation.
IMAGE = np.full((48, 64, 3), (200, 60, 30), np.uint8)
IMAGE[:16, :16] = 20, 90, 220
GRAY_STEP = 8  # between consecutive frames of `generate_gray_frames`


def read_frames(path):
    return [frames["rgb"] for frames in iterate_synchronized_frames({"rgb": path}, "rgb")]


def read_first_frame_with_opencv(path):
    _, bgr_image = cv2.VideoCapture(str(path)).read()
    return bgr_image[..., ::-1]


def infer_frame_index(gray_frame):
    return round(gray_frame.to_array().mean() / GRAY_STEP)


@pytest.mark.parametrize(
    ("file_name", "codec"),
    [("a: é.MP4", "libx264"), ("a.mov", "libx265"), ("a.mkv", "libvpx-vp9"), ("a.avi", "mpeg4"), ("a.ts", "libx264")],
)
def test_all_frames_of_common_formats_are_decoded(tmp_path, file_name, codec):
    path = write_video(tmp_path / file_name, [IMAGE] * 7, frame_rate=25, codec=codec, layout="yuv420p")
    frames = read_frames(path)
    np.testing.assert_allclose([frame.seconds for frame in frames], np.arange(7) / 25, atol=1e-3)
    assert np.abs(frames[-1].to_array() - IMAGE.astype(int)).mean() < 4
    assert read_video_info(path).frame_count == 7


@pytest.mark.parametrize("degrees", [90, -90, 180])
def test_display_rotation_matches_opencv(tmp_path, degrees):
    path = write_video(tmp_path / "a.mp4", [IMAGE], rotation=degrees)
    expected = read_first_frame_with_opencv(path)
    assert np.abs(read_frames(path)[0].to_array() - expected.astype(int)).mean() < 2
    if degrees != 180:
        assert expected.shape != IMAGE.shape


def test_a_thermal_video_keeps_its_16_bits(tmp_path):
    sensor_values = np.linspace(7000, 7400, 48 * 64).reshape(48, 64).astype(np.uint16)
    path = write_video(tmp_path / "a.mkv", [sensor_values], codec="ffv1", layout="gray16le")
    np.testing.assert_array_equal(read_frames(path)[0].to_array(), sensor_values)


def test_videos_with_different_frame_rates_are_paired_by_timestamp(tmp_path):
    files = {
        "rgb": write_video(tmp_path / "a.mp4", generate_gray_frames(9), frame_rate=30),
        "infrared": write_video(tmp_path / "b.mp4", generate_gray_frames(3), frame_rate=10),
    }
    infrared_indices = [infer_frame_index(frames["infrared"]) for frames in iterate_synchronized_frames(files, "rgb")]
    assert infrared_indices == [0, 0, 1, 1, 1, 2, 2, 2, 2]
    rgb_indices = [infer_frame_index(frames["rgb"]) for frames in iterate_synchronized_frames(files, "infrared")]
    assert rgb_indices == [0, 3, 6]


def test_videos_with_different_durations_are_rejected(tmp_path):
    files = {
        "rgb": write_video(tmp_path / "a.mp4", generate_gray_frames(9), frame_rate=30),
        "infrared": write_video(tmp_path / "b.mp4", generate_gray_frames(20), frame_rate=10),
    }
    with pytest.raises(UserError, match=r"last 0.3 and 2.0 seconds"):
        next(iterate_synchronized_frames(files, "rgb"))


def test_frames_without_a_nearby_paired_frame_are_reported(tmp_path):
    files = {
        "rgb": write_video(tmp_path / "a.mp4", generate_gray_frames(9)),
        "infrared": write_video(tmp_path / "b.mp4", generate_gray_frames(2)),
    }
    with pytest.raises(UserError, match="4 frames of"):
        list(iterate_synchronized_frames(files, "rgb"))


@pytest.mark.parametrize(
    ("suffix", "container_options"), [("mp4", {}), ("mp4", {"movflags": "+faststart"}), ("mkv", {}), ("avi", {})]
)
def test_a_truncated_video_raises_an_error_with_its_name(tmp_path, suffix, container_options):
    noise_frames = np.random.default_rng(0).integers(0, 256, (20, 48, 64, 3), np.uint8)
    path = write_video(tmp_path / f"clip.{suffix}", noise_frames, options=container_options)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(UserError, match=rf"clip\.{suffix} is (corrupt or truncated|not a readable video)"):
        read_frames(path)


def test_a_playlist_with_a_video_suffix_is_rejected(tmp_path):
    write_video(tmp_path / "other.mp4", generate_gray_frames(2))
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UserError, match="not a readable video"):
        read_frames(tmp_path / "playlist.mp4")


def test_timestamps_increase_across_concatenated_streams(tmp_path):
    segment = write_video(tmp_path / "segment.ts", generate_gray_frames(5)).read_bytes()
    path = tmp_path / "concatenated.ts"
    path.write_bytes(segment + segment)
    np.testing.assert_allclose([frame.seconds for frame in read_frames(path)], np.arange(10) / 10)


def test_writer_produces_streamable_h264_with_the_given_timestamps(tmp_path):
    path = tmp_path / "a.mp4"
    timestamps = [0, 0.04, 0.1, 0.5]
    odd_sized_image = IMAGE[:47, :63].copy()
    writer = VideoWriter(path, frame_rate=fractions.Fraction(30000, 1001))
    for seconds in timestamps:
        writer.write(writer.convert_image(odd_sized_image), seconds)
    writer.close()

    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 64, 48)
    content = path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")  # the index precedes the data
    np.testing.assert_allclose([frame.seconds for frame in read_frames(path)], timestamps, atol=1e-4)
    np.testing.assert_allclose(read_first_frame_with_opencv(path)[30, 40], IMAGE[30, 40], atol=5)
