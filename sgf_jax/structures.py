"""The data structures that all packages share: image sizes, annotations, and the record of one image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

Modality = Literal["rgb", "infrared"]


class ImageSize(NamedTuple):
    """An image's size in pixels, in Pillow's order."""

    width: int
    height: int

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> Self:
        """Returns the size of an array whose last three axes are height, width and channels."""
        return cls(width=shape[-2], height=shape[-3])


CHANNELS: dict[Modality, int] = {"rgb": 3, "infrared": 1}
ANY_CLASS = -1  # the class ID of an ignored region that applies to all classes
UNKNOWN_SIZE = ImageSize(width=0, height=0)


class Annotations(NamedTuple):
    """One image's ground truth, in pixels of the image as displayed, that is, after EXIF rotation.

    Attributes:
        corners: Each object's four (x, y) corners, which represent axis-aligned and rotated boxes alike.
        class_ids: Each object's index into the data set's class names.
        difficult: Whether each object is marked difficult, as in DOTA.
        areas: Each object's area as stated in a COCO file, or 0 if none is stated.
        ignored_regions: Boxes as x1, y1, x2, y2 that count as neither object nor background.
        region_class_ids: The class of each region that is a crowd or an ignored object, and otherwise `ANY_CLASS`.
    """

    corners: Float[np.ndarray, "n 4 2"]
    class_ids: Int[np.ndarray, " n"]
    difficult: Bool[np.ndarray, " n"]
    areas: Float[np.ndarray, " n"]
    ignored_regions: Float[np.ndarray, "regions 4"]
    region_class_ids: Int[np.ndarray, " regions"]

    @classmethod
    def from_arrays(
        cls,
        corners: Any = (),
        class_ids: Any = (),
        *,
        difficult: Any = False,
        areas: Any = 0.0,
        ignored_regions: Any = (),
        region_class_ids: Any = ANY_CLASS,
    ) -> Self:
        """Returns annotations from array-likes. A scalar `difficult`, `areas` or `region_class_ids` is broadcast."""
        class_ids = np.asarray(class_ids, np.int32)
        ignored_regions = np.asarray(ignored_regions, float).reshape(-1, 4)
        return cls(
            corners=np.asarray(corners, float).reshape(-1, 4, 2),
            class_ids=class_ids,
            difficult=np.full(len(class_ids), difficult, bool),
            areas=np.full(len(class_ids), areas, float),
            ignored_regions=ignored_regions,
            region_class_ids=np.full(len(ignored_regions), region_class_ids, np.int32),
        )

    def select(self, keep_mask: Bool[np.ndarray, " n"]) -> "Annotations":
        """Returns the objects for which `keep_mask` is true, with all ignored regions."""
        return self._replace(
            corners=self.corners[keep_mask],
            class_ids=self.class_ids[keep_mask],
            difficult=self.difficult[keep_mask],
            areas=self.areas[keep_mask],
        )


@dataclass(frozen=True)
class Record:
    """One annotated image, or one RGB-infrared pair. Every data set format is read into these.

    Attributes:
        name: The image's path relative to its split, with forward slashes.
        images: For each modality, the path of an image file or its encoded content.
        annotations: The ground truth.
        size: The size of the image that was annotated, or `UNKNOWN_SIZE`.
        id: The image's ID in a COCO file, and otherwise empty.
        error_message: Why the annotations could not be read, or empty if they were.
    """

    name: str
    images: Mapping[Modality, Path | bytes]
    annotations: Annotations
    size: ImageSize = UNKNOWN_SIZE
    id: str = ""
    error_message: str = ""
