"""`FrameReader`, which turns images and videos into one ordered stream of frames, decoded ahead in threads."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sgf_jax.errors import UserError
from sgf_jax.inference.detector import Detector
from sgf_jax.inference.frames import InputFrame, InputSource
from sgf_jax.inference.prepared_image import ImageLike
from sgf_jax.inference.sources import InputFiles
from sgf_jax.media.files import compute_relative_names, is_video, remove_image_suffix
from sgf_jax.media.images import read_displayed_size
from sgf_jax.prefetch import prefetch_map
from sgf_jax.structures import ImageSize, Modality

if TYPE_CHECKING:
    from sgf_jax.media.video import DecodedFrame  # imported lazily below, because FFmpeg is slow to load


class _PendingFrame(NamedTuple):
    """A frame without pixels, and the function with which a worker thread gets each modality's path or array."""

    frame: InputFrame
    get_images: Callable[[], Mapping[Modality, ImageLike]]


class FrameReader:
    """Iterates over the still images and video frames of `inputs`, in order.

    An input that cannot be read is recorded in `failures`, and iteration continues with the next one.

    Args:
        inputs: The result of `find_inputs`.
        detector: Its preprocessing runs in the same worker thread that decodes a frame.
        skipped_indices: The indices of inputs that are not read.

    Attributes:
        sources: All inputs, including the skipped ones.
        failures: The first error of each failed input, by input index.
    """

    def __init__(self, inputs: Sequence[InputFiles], detector: Detector, skipped_indices: Collection[int] = ()) -> None:
        annotated_modality = detector.alignment.reference_modality if detector.alignment else "rgb"
        self.sources = _create_sources(inputs, annotated_modality)
        self.failures: dict[int, UserError] = {}
        self._detector = detector
        self._remaining_sources = [source for source in self.sources if source.input_index not in skipped_indices]
        self._rejected_indices: set[int] = set()  # the inputs whose preprocessing has failed

    def __iter__(self) -> Iterator[InputFrame]:
        frames = prefetch_map(
            self._prepare_frame, self._iterate_pending_frames(), pixels=lambda pending: math.prod(pending.frame.size)
        )
        return filter(None, frames)

    def count_frames(self) -> int:
        """Returns the expected number of frames, from the videos' headers."""
        return sum(_count_file_frames(source.path) for source in self._remaining_sources)

    def _iterate_pending_frames(self) -> Iterator[_PendingFrame]:
        for source in self._remaining_sources:
            try:
                _check_same_media_type(source)
                if is_video(source.path):
                    yield from self._iterate_video_frames(source)
                else:
                    frame = InputFrame(source, size=read_displayed_size(source.path))
                    yield _PendingFrame(frame, get_images=functools.partial(dict, source.files))
            except UserError as error:
                self.failures.setdefault(source.input_index, error)

    def _iterate_video_frames(self, source: InputSource) -> Iterator[_PendingFrame]:
        from sgf_jax.media import video

        frame_rate = video.read_video_info(source.path).frame_rate
        for decoded_frames in video.iterate_synchronized_frames(source.files, source.reference_modality):
            if source.input_index in self._rejected_indices:
                return  # the other frames would fail in the same way
            reference = decoded_frames[source.reference_modality]
            frame = InputFrame(
                source,
                size=ImageSize(width=reference.frame.width, height=reference.frame.height),
                frame_index=reference.frame_index,
                seconds=reference.seconds,
                frame_rate=frame_rate,
            )
            yield _PendingFrame(frame, get_images=functools.partial(_convert_to_arrays, decoded_frames))

    def _prepare_frame(self, pending: _PendingFrame) -> InputFrame | None:
        """Returns the frame with its pixels and final size, or None after recording a failure. Runs in a worker."""
        source = pending.frame.source
        try:
            prepared_image = self._detector.prepare_image(pending.get_images(), name=source.path)
        except UserError as error:
            self._rejected_indices.add(source.input_index)
            self.failures.setdefault(source.input_index, error)
            return None
        is_tiled = len(prepared_image.tiles) > 1
        return pending.frame._replace(size=prepared_image.size, is_tiled=is_tiled, prepared_image=prepared_image)


def _create_sources(inputs: Sequence[InputFiles], annotated_modality: Modality) -> list[InputSource]:
    """Returns the inputs with their names. Results refer to `annotated_modality` wherever an input has it."""
    reference_modalities = [
        annotated_modality if annotated_modality in files else next(iter(files)) for files in inputs
    ]
    paths = [files[modality] for files, modality in zip(inputs, reference_modalities, strict=True)]
    names = compute_relative_names(paths)
    # Stems become file names, and the file system may ignore case.
    stem_counts = collections.Counter(remove_image_suffix(name).casefold() for name in set(names))
    sources = []
    for index, name in enumerate(names):
        stem = remove_image_suffix(name)
        if stem_counts[stem.casefold()] > 1:
            stem = name
        sources.append(InputSource(index, inputs[index], reference_modalities[index], name=name, stem=stem))
    return sources


def _check_same_media_type(source: InputSource) -> None:
    paths = source.files.values()
    if len({is_video(path) for path in paths}) > 1:
        raise UserError(f"{' and '.join(map(str, paths))} must be two images or two videos.")


def _convert_to_arrays(decoded_frames: Mapping[Modality, "DecodedFrame"]) -> dict[Modality, ImageLike]:
    return {modality: decoded_frame.to_array() for modality, decoded_frame in decoded_frames.items()}


def _count_file_frames(path: Path) -> int:
    if is_video(path):
        from sgf_jax.media.video import read_video_info

        with contextlib.suppress(UserError):  # the error is recorded when the file is read
            return read_video_info(path).frame_count
    return 1
