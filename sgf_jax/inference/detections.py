"""`Detections`, the result of running a `Detector` on one image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy
from sgf_jax.formats.interface import has_rotated_layout
from sgf_jax.formats.jsonl import encode_detections
from sgf_jax.media.images import ImageArray
from sgf_jax.structures import ImageSize, Modality
from sgf_jax.visualization.drawing import convert_to_rgb, draw_objects

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one image, sorted by descending score, in pixels of the image as displayed.

    Attributes:
        boxes: Axis-aligned boxes as x1, y1, x2, y2, or rotated boxes as cx, cy, long side, short side, radians.
        scores: The confidence scores, from 0 to 1.
        labels: The class IDs, which are indices into `classes`.
        classes: The names of all of the model's classes.
        images: The image of each modality that the network received.
        low_threshold_detections: The same image's detections at the `low_threshold` of `Detector.detect_stream`, if
            one was given. They are not a plain superset, because weak boxes take part in tile merging.
    """

    boxes: Float[np.ndarray, "n box"]
    scores: Float[np.ndarray, " n"]
    labels: Int[np.ndarray, " n"]
    classes: tuple[str, ...]
    images: Mapping[Modality, ImageArray] = field(repr=False)
    low_threshold_detections: "Detections | None" = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[class_id] for class_id in self.labels]

    @property
    def modalities(self) -> tuple[Modality, ...]:
        """The modalities of which the network received an image."""
        return tuple(self.images)

    @property
    def size(self) -> ImageSize:
        """The image's width and height."""
        return ImageSize.from_shape(self.images[self.modalities[0]].shape)

    def draw(self, modality: Modality | None = None) -> Image.Image:
        """Returns a copy of the image with the boxes and a legend drawn on it.

        Args:
            modality: The image to draw on. The default is the RGB image, or the infrared image if there is no other.
        """
        image = convert_to_rgb(self.images[modality or self.modalities[0]])
        draw_objects(image, boxes_to_corners(self.boxes), self.labels, self.classes, scores=self.scores)
        return Image.fromarray(image)

    def to_supervision(self) -> "supervision.Detections":
        """Returns the detections for the supervision package, with the corners of rotated boxes in `data`."""
        import supervision  # an optional dependency

        corners = boxes_to_corners(self.boxes)
        data: dict[str, Any] = {supervision.config.CLASS_NAME_DATA_FIELD: np.array(self.names, str)}
        if has_rotated_layout(self.boxes):
            data[supervision.config.ORIENTED_BOX_COORDINATES] = corners
        return supervision.Detections(
            xyxy=corners_to_xyxy(corners), confidence=self.scores, class_id=self.labels.astype(int), data=data
        )

    def as_json(self) -> dict[str, Any]:
        """Returns the object of a line of detections.jsonl, without the keys that identify the image."""
        return encode_detections(self.size, self.modalities, self.names, self.scores, self.boxes)
