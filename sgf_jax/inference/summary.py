"""The counts that `predict` returns and prints, and the sink that accumulates them."""

import dataclasses
from pathlib import Path

from sgf_jax.inference.detections import Detections
from sgf_jax.inference.frames import InputFrame
from sgf_jax.structures import Modality


@dataclasses.dataclass
class PredictionSummary:
    """The result of `predict`. After a resume, the counts include the inputs that the interrupted run completed.

    Attributes:
        output_directory: The directory that holds the results.
        modalities: The modalities of the inputs.
        missing_modalities: The model's other modalities, which it received as black images.
        images: The number of still images and video frames.
        objects: The number of detections.
        tiled_images: The number of images that were tiled.
        capped_images: The number of untiled images with `eval.max_detections` detections, which may have more objects.
    """

    output_directory: Path
    modalities: tuple[Modality, ...]
    missing_modalities: tuple[Modality, ...]
    images: int = 0
    objects: int = 0
    tiled_images: int = 0
    capped_images: int = 0

    def __str__(self) -> str:
        noun = "image" if self.images == 1 else "images"
        text = f"Found {self.objects} objects in {self.images} {noun}"
        if self.tiled_images:
            text += f", {self.tiled_images} of them in tiles"
        if self.missing_modalities:
            text += f", from {self.modalities[0]} alone, without {self.missing_modalities[0]}"
        elif len(self.modalities) > 1:
            text += f", from {' and '.join(self.modalities)}"
        if self.capped_images:
            text += f" ({self.capped_images} reached eval.max_detections, and may have more)"
        return f"{text}: see {self.output_directory}"


class SummarySink:
    """Adds each frame to the counts of `summary`. `max_detections` is the model's limit per tile."""

    def __init__(self, summary: PredictionSummary, max_detections: int) -> None:
        self._summary = summary
        self._max_detections = max_detections

    def write(self, frame: InputFrame, detections: Detections) -> None:
        """Counts `frame` and its detections."""
        self._summary.images += 1
        self._summary.objects += len(detections)
        if frame.is_tiled:
            self._summary.tiled_images += 1
        elif len(detections) >= self._max_detections:
            self._summary.capped_images += 1
