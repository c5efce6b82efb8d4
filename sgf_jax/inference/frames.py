"""`InputFrame`, the item that flows from `FrameReader` through `Detector.detect_stream` to the sinks."""

import fractions
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sgf_jax.inference.prepared_image import PreparedImage
from sgf_jax.structures import ImageSize, Modality


class InputSource(NamedTuple):
    """One input of `predict`: an image, a video, or an RGB-infrared pair of either.

    Attributes:
        input_index: Its position among all inputs.
        files: Each modality's file.
        reference_modality: The modality whose coordinates, timing and file name the results have.
        name: `path` relative to the common directory of all inputs, with forward slashes.
        stem: `name` without an image's suffix, unless another input would then have the same stem.
    """

    input_index: int
    files: Mapping[Modality, Path]
    reference_modality: Modality
    name: str
    stem: str

    @property
    def path(self) -> Path:
        """The reference modality's file."""
        return self.files[self.reference_modality]


class InputFrame(NamedTuple):
    """A still image, or one frame of a video.

    Attributes:
        source: The input that it belongs to.
        size: Its size as displayed.
        frame_index: Its index in the video, from 0, or None for a still image.
        seconds: Its time since the video's first frame.
        frame_rate: The video's frames per second.
        is_tiled: Whether the network receives it as several tiles.
        prepared_image: Its pixels, or None for a frame that is replayed from the journal of an interrupted run.
    """

    source: InputSource
    size: ImageSize
    frame_index: int | None = None
    seconds: float = 0.0
    frame_rate: fractions.Fraction = fractions.Fraction(0)
    is_tiled: bool = False
    prepared_image: PreparedImage | None = None

    @property
    def is_video_frame(self) -> bool:
        """Whether it is a frame of a video, and not a still image."""
        return self.frame_index is not None

    def get_prepared_image(self) -> PreparedImage:
        """Returns `prepared_image`, which must not be None."""
        if self.prepared_image is None:
            raise ValueError(f"This frame of {self.source.path} has no pixels. Only a FrameReader's frames have them.")
        return self.prepared_image
