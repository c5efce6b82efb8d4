"""`PictureSink`, which writes the annotated images and videos of `predict`, and their heat maps."""

import collections
import contextlib
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import cv2
import numpy as np

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.inference.detections import Detections
from sgf_jax.inference.frames import InputFrame
from sgf_jax.inference.prepared_image import PreparedImage
from sgf_jax.media.images import ImageArray
from sgf_jax.outputs import OutputDirectory
from sgf_jax.prefetch import get_thread_count
from sgf_jax.visualization.drawing import convert_to_rgb, draw_objects

if TYPE_CHECKING:
    from sgf_jax.media.video import VideoWriter  # imported lazily below, because FFmpeg is slow to load

_JPEG_QUALITY = 90
_JPEG_MAX_SIDE = 65_500  # libjpeg's limit, in pixels
_BYTES_PER_STRIP = 1 << 20

# The queue has the same bounds as that of `prefetch_map`.
_EXTRA_QUEUE_SLOTS = 2  # beyond one per thread
_PIXELS_PER_QUEUE_SLOT = 12_000_000  # a 4000 x 3000 photo; larger frames occupy several slots


class _FileName(NamedTuple):
    """A file name in two parts, between which a number is inserted if the name is taken."""

    stem: str
    suffix: str  # such as "_boxes.jpg"


_EncodedImages = dict[_FileName, Any]  # JPEG data for a still image, or frames for `VideoWriter.write`


class _QueuedFrame(NamedTuple):
    frame: InputFrame  # without its pixels, which are freed as soon as they have been encoded
    encoded_images: Future[_EncodedImages]
    slot_count: float


class PictureSink:
    """Draws and encodes frames in a thread pool, and writes the results in order from the calling thread.

    Boxes are drawn on the frame's own pixels, which saves a copy of a large image. So this must be the last sink, and
    an earlier stage that needs the pixels later must copy them. Leaving the context writes the queued frames and
    finalizes any open video, also after an interruption.

    Args:
        output: The directory to write into.
        draw_boxes: Whether to write NAME_boxes.jpg or NAME_boxes.mp4 for each modality.
        draw_explanation: Returns the heat maps for NAME_explained.jpg or NAME_explained.mp4, or is None for no maps.
        on_input_written: Called with an input's index and file names, once its files have been closed.
    """

    def __init__(
        self,
        output: OutputDirectory,
        *,
        draw_boxes: bool,
        draw_explanation: Callable[[PreparedImage, Detections], ImageArray] | None,
        on_input_written: Callable[[int, list[str]], None],
    ) -> None:
        self._output = output
        self._draw_boxes = draw_boxes
        self._draw_explanation = draw_explanation
        self._on_input_written = on_input_written
        thread_count = get_thread_count()
        self._pool = ThreadPoolExecutor(thread_count)
        self._queue = collections.deque[_QueuedFrame]()
        self._queue_capacity = thread_count + _EXTRA_QUEUE_SLOTS
        # The state of the input whose files are being written.
        self._current_input_index: int | None = None
        self._file_names: list[str] = []
        self._video_writers: dict[_FileName, VideoWriter] = {}
        self._open_videos = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._open_videos:
            try:
                while self._queue:
                    self._write_oldest_frame()
            finally:
                self._pool.shutdown(cancel_futures=True)

    def write(self, frame: InputFrame, detections: Detections) -> None:
        """Queues `frame`, and writes the frames that are ready. It blocks only while the queue is over capacity."""
        encoded_images = self._pool.submit(self._render_frame, frame, detections)
        slot_count = max(math.prod(frame.size) / _PIXELS_PER_QUEUE_SLOT, 1)
        self._queue.append(_QueuedFrame(frame._replace(prepared_image=None), encoded_images, slot_count))
        while self._queue and (self._queue[0].encoded_images.done() or self._is_over_capacity()):
            self._write_oldest_frame()

    def _is_over_capacity(self) -> bool:
        return sum(queued_frame.slot_count for queued_frame in self._queue) > self._queue_capacity

    def _render_frame(self, frame: InputFrame, detections: Detections) -> _EncodedImages:
        """Draws and encodes all images of one frame. Runs in a worker thread."""
        files = frame.source.files
        extension = ".mp4" if frame.is_video_frame else ".jpg"
        images = {}
        # The heat maps come first, because they are computed from the pixels that the boxes are drawn on.
        if self._draw_explanation:
            file_name = _FileName(stem=next(iter(files.values())).stem, suffix=f"_explained{extension}")
            images[file_name] = self._draw_explanation(frame.get_prepared_image(), detections)
        if self._draw_boxes:
            corners = boxes_to_corners(detections.boxes)
            for modality, image in detections.images.items():
                stem = f"{files[modality].stem}_infrared" if modality == "infrared" else files[modality].stem
                images[_FileName(stem, suffix=f"_boxes{extension}")] = draw_objects(
                    image if image.shape[2] == 3 else convert_to_rgb(image),
                    corners,
                    class_ids=detections.labels,
                    class_names=detections.classes,
                    scores=detections.scores,
                    fixed_legend=frame.is_video_frame,
                )
        if frame.is_video_frame:
            from sgf_jax.media.video import VideoWriter

            return {file_name: VideoWriter.convert_image(image) for file_name, image in images.items()}
        return {file_name: _encode_jpeg(image) for file_name, image in images.items()}

    def _write_oldest_frame(self) -> None:
        frame, encoded_images, _ = self._queue.popleft()
        try:
            self._write_frame(frame, encoded_images.result())
        except BaseException:
            self._queue.clear()  # or `__exit__` would write later frames after a gap, and report the input as written
            raise

    def _write_frame(self, frame: InputFrame, encoded_images: _EncodedImages) -> None:
        if frame.source.input_index != self._current_input_index:
            self._finish_input()
            self._current_input_index = frame.source.input_index
        for file_name, content in encoded_images.items():
            if frame.is_video_frame:
                self._get_video_writer(file_name, frame).write(content, frame.seconds)
            else:
                self._reserve_path(file_name).write_bytes(content)
        if not frame.is_video_frame:
            self._finish_input()

    def _get_video_writer(self, file_name: _FileName, frame: InputFrame) -> "VideoWriter":
        """Returns the current input's writer for `file_name`, which is opened at the first frame."""
        if file_name not in self._video_writers:
            from sgf_jax.media.video import VideoWriter

            writer = VideoWriter(self._reserve_path(file_name), frame.frame_rate)
            self._open_videos.callback(writer.close)
            self._video_writers[file_name] = writer
        return self._video_writers[file_name]

    def _reserve_path(self, file_name: _FileName) -> Path:
        path = self._output.reserve_unique_path(file_name.stem, file_name.suffix)
        self._file_names.append(path.name)
        return path

    def _finish_input(self) -> None:
        """Closes and reports the files of the current input, if there is one."""
        if self._current_input_index is None:
            return
        self._open_videos.close()
        self._on_input_written(self._current_input_index, self._file_names)
        self._current_input_index = None
        self._file_names = []
        self._video_writers = {}


def _encode_jpeg(image: ImageArray) -> memoryview:
    """Returns an RGB image as JPEG data, subsampled if it exceeds the format's size. It overwrites `image`."""
    # OpenCV copies an array that it converts in place, so a large image is converted in strips.
    strip_count = min(len(image), image.size // _BYTES_PER_STRIP + 1)
    for strip in np.array_split(image, strip_count):
        cv2.cvtColor(strip, cv2.COLOR_RGB2BGR, dst=strip)
    stride = math.ceil(max(image.shape) / _JPEG_MAX_SIDE)
    _, jpeg_data = cv2.imencode(".jpg", image[::stride, ::stride], [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return jpeg_data.data
