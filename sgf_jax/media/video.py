"""Decodes video as a player displays it, pairs RGB and infrared frames by timestamp, and encodes H.264."""

import contextlib
import fractions
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from jaxtyping import Float

from sgf_jax.errors import UserError
from sgf_jax.media.images import ImageArray
from sgf_jax.prefetch import get_thread_count
from sgf_jax.structures import Modality

# Without these allowlists, a playlist with a video's suffix would make FFmpeg open other files or network addresses.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,asf", "protocol_whitelist": "file"}
_DEFAULT_FRAME_RATE = 30
_MAX_DURATION_DIFFERENCE_SECONDS = 1.0  # between the two videos of a pair
_TIMESTAMP_TOLERANCE_SECONDS = 0.25  # in addition to one frame period
_OUTPUT_TICKS_PER_SECOND = 90_000  # MPEG's clock rate
_OUTPUT_TIME_BASE = fractions.Fraction(1, _OUTPUT_TICKS_PER_SECOND)

# FFmpeg's codes for the color matrix, the primaries and the transfer function.
_COLOR_BT709 = 1
_COLOR_UNSPECIFIED = 2
_MIN_HD_WIDTH = 1280
_MAX_SD_HEIGHT = 576


def _build_rgb_to_yuv_matrix() -> Float[np.ndarray, "3 4"]:
    """Returns BT.709's affine transform from 8-bit RGB to limited-range Y, Cb and Cr."""
    luma_weights = np.array([0.2126, 0.7152, 0.0722])
    red, _, blue = np.eye(3)
    red_weight, _, blue_weight = luma_weights
    blue_difference = (blue - luma_weights) / (1 - blue_weight)
    red_difference = (red - luma_weights) / (1 - red_weight)
    linear_part = np.vstack([219 * luma_weights, 112 * blue_difference, 112 * red_difference]) / 255
    return np.column_stack([linear_part, (16, 128, 128)])


_RGB_TO_YUV = _build_rgb_to_yuv_matrix()


class DecodedFrame(NamedTuple):
    """A frame in its codec's pixel format. Decoding is sequential, but `to_array` can run in any thread."""

    frame: av.VideoFrame
    frame_index: int
    seconds: float  # since the first frame
    pixel_aspect: float  # a pixel's width divided by its height

    def to_array(self) -> np.ndarray:
        """Returns the frame as displayed, with square pixels: uint8 RGB, or 2-D uint16 for gray of over 8 bits."""
        frame = self.frame
        components = frame.format.components
        is_high_bit_depth_gray = len(components) == 1 and components[0].bits > 8
        # FFmpeg assumes BT.601 for untagged video, but players assume BT.709 if it is larger than standard definition.
        is_high_definition = frame.width >= _MIN_HD_WIDTH or frame.height > _MAX_SD_HEIGHT
        is_untagged_hd = frame.colorspace == _COLOR_UNSPECIFIED and is_high_definition
        converted_frame = VideoReformatter().reformat(
            frame,
            width=round(frame.width * self.pixel_aspect),
            height=frame.height,
            format="gray16le" if is_high_bit_depth_gray else "rgb24",
            src_colorspace=Colorspace.ITU709 if is_untagged_hd else None,
            threads=1,  # starting more threads takes longer than they save
        )
        return _apply_display_matrix(converted_frame.to_ndarray(), frame.side_data.get("DISPLAYMATRIX"))


class VideoInfo(NamedTuple):
    """The timing that a video's header states."""

    frame_count: int  # estimated from the duration and the frame rate
    frame_rate: fractions.Fraction
    seconds: float  # the video stream's duration, or 0 if the file does not state it


def read_video_info(path: Path) -> VideoInfo:
    """Returns a video's frame count, frame rate and duration, from its header."""
    with _open_video(path) as (container, stream):
        stated_rate = stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE
        frame_rate = fractions.Fraction(stated_rate.numerator, stated_rate.denominator)
        stream_seconds = _read_stream_duration(container, stream)
        container_seconds = (container.duration or 0) / av.time_base
        frame_count = round((stream_seconds or container_seconds) * frame_rate)
        return VideoInfo(frame_count, frame_rate, stream_seconds)


def iterate_synchronized_frames(
    files: Mapping[Modality, Path], reference_modality: Modality
) -> Iterator[dict[Modality, DecodedFrame]]:
    """Yields each frame of the reference modality's video, with the other video's nearest frame in time, if any.

    Raises:
        UserError: At the start, if the durations differ. After the last usable frame, if a video is corrupt or if
            frames were skipped because the other video has no frame near their timestamp.
    """
    reference_path = files[reference_modality]
    paired_modality = next((modality for modality in files if modality != reference_modality), None)
    if paired_modality is None:
        for frame in _decode_frames(reference_path):
            yield {reference_modality: frame}
        return

    info_by_modality = {modality: read_video_info(path) for modality, path in files.items()}
    durations = [info.seconds for info in info_by_modality.values()]
    if all(durations) and np.ptp(durations) > _MAX_DURATION_DIFFERENCE_SECONDS:
        raise UserError(
            f"{' and '.join(map(str, files.values()))} last {durations[0]:.1f} and {durations[1]:.1f} seconds, so "
            "their frames cannot be paired. Trim both to the same time span."
        )

    max_offset_seconds = _TIMESTAMP_TOLERANCE_SECONDS + 1 / info_by_modality[paired_modality].frame_rate
    paired_frames = _decode_frames(files[paired_modality])
    nearest_frame = next(paired_frames)
    next_frame = next(paired_frames, None)
    skipped_count = 0
    for frame in _decode_frames(reference_path):
        while next_frame is not None and _compute_offset(next_frame, frame) <= _compute_offset(nearest_frame, frame):
            nearest_frame = next_frame
            next_frame = next(paired_frames, None)
        if _compute_offset(nearest_frame, frame) > max_offset_seconds:
            skipped_count += 1
        else:
            yield {modality: frame if modality == reference_modality else nearest_frame for modality in files}
    if skipped_count:
        raise UserError(
            f"{skipped_count} frames of {reference_path} were skipped, because {files[paired_modality]} has no frame "
            f"within {max_offset_seconds:.2f} seconds of them."
        )


def _compute_offset(frame1: DecodedFrame, frame2: DecodedFrame) -> float:
    """Returns the absolute time difference in seconds."""
    return abs(frame1.seconds - frame2.seconds)


def _apply_display_matrix(pixels: np.ndarray, side_data: Any) -> np.ndarray:
    """Returns `pixels` with the flips and the rotation by a multiple of 90 degrees that FFmpeg's side data specify."""
    if not side_data:
        return pixels
    (xx, xy, _), (yx, yy, _), _ = np.frombuffer(side_data, np.int32).reshape(3, 3)
    if abs(xx) < abs(xy):
        pixels = pixels.swapaxes(0, 1)
        row_sign, column_sign = xy, yx
    else:
        row_sign, column_sign = yy, xx
    if row_sign < 0:
        pixels = pixels[::-1]
    if column_sign < 0:
        pixels = pixels[:, ::-1]
    return pixels


def _read_stream_duration(container: av.container.InputContainer, stream: av.VideoStream) -> float:
    """Returns the stream's duration in seconds, or 0 if the file does not state it."""
    seconds_per_tick = float(stream.time_base or 0)
    matroska_end_time = re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", ""))
    if matroska_end_time:
        hours, minutes, seconds = matroska_end_time.groups()
        return 3600 * int(hours) + 60 * int(minutes) + float(seconds) - seconds_per_tick * (stream.start_time or 0)
    if container.format.name == "avi":
        return seconds_per_tick * stream.frames
    return seconds_per_tick * (stream.duration or 0)


def _decode_frames(path: Path) -> Iterator[DecodedFrame]:
    """Yields all decodable frames with increasing timestamps, then raises a `UserError` if any data were corrupt."""
    info = read_video_info(path)
    frame_period = float(1 / info.frame_rate)
    frame_count = 0
    is_corrupt = False
    end_ticks = 0  # the end of the latest packet, relative to the stream's start
    # These initial values make the first frame reset the time origin.
    time_origin = math.inf
    seconds = -math.inf
    with _open_video(path) as (container, stream):
        stream.codec_context.thread_type = "SLICE"  # frame-level threading would hide which packets fail
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        is_avi = container.format.name == "avi"  # which has no presentation timestamps
        for packet, frames in _decode_packets(container, stream):
            is_corrupt |= frames is None or any(frame.is_corrupt for frame in frames)
            if packet is not None:
                packet_ticks = packet.dts if packet.pts is None else packet.pts
                if packet_ticks is not None:
                    end_ticks = max(end_ticks, packet_ticks + (packet.duration or 0) - (stream.start_time or 0))
            for frame in frames or ():
                timestamp = frame_count * frame_period if is_avi or frame.time is None else frame.time
                if timestamp - time_origin <= seconds:  # timestamps restart in concatenated streams
                    time_origin = timestamp - max(seconds + frame_period, 0)
                seconds = timestamp - time_origin
                yield DecodedFrame(frame, frame_count, seconds, pixel_aspect)
                frame_count += 1
        end_seconds = end_ticks * float(stream.time_base or 0)
    is_truncated = end_seconds < info.seconds - _TIMESTAMP_TOLERANCE_SECONDS - frame_period
    if is_corrupt or is_truncated or frame_count == 0:
        raise UserError(f"{path} is corrupt or truncated: {frame_count} of about {info.frame_count} frames were read.")


def _decode_packets(
    container: av.container.InputContainer, stream: av.VideoStream
) -> Iterator[tuple[av.Packet | None, list[av.VideoFrame] | None]]:
    """Yields each packet with its frames. The frames are None if decoding fails, and both are None if demuxing does."""
    try:
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                frames = None
            yield packet, frames
    except av.FFmpegError:
        yield None, None


@contextlib.contextmanager
def _open_video(path: Path) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    """Opens a file's main video stream. FFmpeg's errors, also those in the `with` block, become a `UserError`."""
    try:
        with av.open(f"file:{path}", container_options=_CONTAINER_OPTIONS) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise UserError(f"{path} has no video stream that FFmpeg can decode. Replace or remove it.")
            yield container, stream
    except FileNotFoundError as error:
        raise UserError(f"{path}: no such file.") from error
    except av.FFmpegError as error:
        raise UserError(f"{path} is not a readable video ({error.strerror}). Replace or remove it.") from error


class VideoWriter:
    """Encodes H.264 into an MP4 file, with a timestamp per frame. The first frame determines the video's size."""

    def __init__(self, path: Path, frame_rate: fractions.Fraction) -> None:
        self._container = av.open(f"file:{path}", "w", format="mp4", container_options={"movflags": "+faststart"})
        # The fastest preset and a constant quantizer leave the CPU to the model, at the cost of a larger file.
        self._stream = self._container.add_stream("libx264", frame_rate, {"preset": "ultrafast", "qp": "23"})
        self._last_ticks = -1  # the latest frame's timestamp; negative before the first frame
        self._has_write_failed = False
        codec = self._stream.codec_context
        codec.pix_fmt = "yuv420p"
        codec.time_base = _OUTPUT_TIME_BASE
        codec.colorspace = _COLOR_BT709
        codec.color_primaries = _COLOR_BT709
        codec.color_trc = _COLOR_BT709
        codec.thread_count = max(get_thread_count() // 4, 1)

    @staticmethod
    def convert_image(image: ImageArray) -> av.VideoFrame:
        """Returns an RGB image as a YUV 4:2:0 frame for `write`. Unlike `write`, this can run in any thread."""
        height, width, _ = image.shape
        if height % 2 or width % 2:  # players require even dimensions
            image = cv2.copyMakeBorder(
                image, top=0, bottom=height % 2, left=0, right=width % 2, borderType=cv2.BORDER_REPLICATE
            )
        yuv_image = cv2.transform(image, _RGB_TO_YUV)  # over twice as fast as FFmpeg's conversion
        luma_plane = cv2.extractChannel(yuv_image, 0)
        _, *chroma_planes = cv2.split(cv2.resize(yuv_image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))
        planes = np.concatenate([luma_plane, *chroma_planes], axis=None, dtype=np.uint8)
        return av.VideoFrame.from_numpy_buffer(planes.reshape(-1, yuv_image.shape[1]), "yuv420p")

    def write(self, frame: av.VideoFrame, seconds: float) -> None:
        """Encodes a frame from `convert_image`, to be displayed `seconds` after the video's start."""
        if self._last_ticks < 0:
            self._stream.codec_context.width = frame.width
            self._stream.codec_context.height = frame.height
        # The encoder requires strictly increasing timestamps.
        self._last_ticks = max(round(seconds * _OUTPUT_TICKS_PER_SECOND), self._last_ticks + 1)
        frame.pts = self._last_ticks
        frame.time_base = _OUTPUT_TIME_BASE
        self._has_write_failed = True  # stays true if the next line raises an error
        self._container.mux(self._stream.encode(frame))
        self._has_write_failed = False

    def close(self) -> None:
        """Flushes the encoder and closes the file. After a failed `write`, it raises no error that would mask that."""
        suppressed_errors = (OSError, RuntimeError) if self._has_write_failed else ()
        with contextlib.suppress(*suppressed_errors), self._container:
            self._container.mux(self._stream.encode())
