"""Ground truth and detections as columnar tables, with one row per box over all images of a split."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from sgf_jax.boxes.corners import Corners, boxes_to_corners, corners_to_xyxy
from sgf_jax.structures import Annotations, ImageSize

UNKNOWN_CLASS = -1  # the class ID of a detection whose class is not in the data set


@dataclasses.dataclass(frozen=True)
class BoxTable:
    """Boxes with their image and class. Indexing with a mask, a slice or indices selects rows of every column."""

    image_indices: Int[np.ndarray, " n"]
    class_ids: Int[np.ndarray, " n"]
    corners: Corners

    def __len__(self) -> int:
        return len(self.image_indices)

    def __getitem__(self, rows: Any) -> Self:
        columns = {field.name: getattr(self, field.name)[rows] for field in dataclasses.fields(self)}
        return type(self)(**columns)

    @functools.cached_property
    def bounds(self) -> Float[np.ndarray, "n 4"]:
        """The enclosing axis-aligned boxes, as x1, y1, x2, y2."""
        return corners_to_xyxy(self.corners)


@dataclasses.dataclass(frozen=True)
class GroundTruthTable(BoxTable):
    """Annotated objects."""

    difficult: Bool[np.ndarray, " n"]
    areas: Float[np.ndarray, " n"]  # as a COCO file states them, or 0


@dataclasses.dataclass(frozen=True)
class DetectionTable(BoxTable):
    """Detected objects."""

    scores: Float[np.ndarray, " n"]

    @classmethod
    def from_arrays(cls, image_indices: Any, class_ids: Any, corners: Corners, scores: Any) -> Self:
        """Returns a table with float64 corners and scores. `image_indices` and `class_ids` may be scalars."""
        row_count = len(corners)
        return cls(
            image_indices=np.full(row_count, image_indices, int),
            class_ids=np.full(row_count, class_ids, int),
            corners=corners.astype(np.float64),
            scores=np.asarray(scores, np.float64),
        )

    @classmethod
    def concatenate(cls, parts: Iterable["DetectionTable"]) -> Self:
        """Returns the rows of all tables in order. `parts` may be empty."""
        empty_table = cls.from_arrays(image_indices=0, class_ids=0, corners=np.zeros((0, 4, 2)), scores=())
        tables = [empty_table, *parts]
        columns = {}
        for field in dataclasses.fields(cls):
            columns[field.name] = np.concatenate([getattr(table, field.name) for table in tables])
        return cls(**columns)


class EvaluationInputs(NamedTuple):
    """Everything that an evaluation protocol needs.

    Each table is sorted by image index, and each image's detections by descending score. Only the `visdrone` protocol
    also accepts an image's detections in another order, which is that of a submitted file.
    """

    class_names: Sequence[str]
    image_sizes: Sequence[ImageSize]  # one per image
    ground_truth: GroundTruthTable
    ignored_regions: BoxTable
    detections: DetectionTable

    @classmethod
    def from_annotations(
        cls,
        class_names: Sequence[str],
        annotations: Sequence[Annotations],
        image_sizes: Sequence[ImageSize],
        detections: DetectionTable,
        first_image_index: int = 0,
    ) -> Self:
        """Builds the ground-truth tables, and sorts the detections.

        Args:
            class_names: The name of each class ID.
            annotations: One entry per image.
            image_sizes: One entry per image.
            detections: The detections of these images, in any order.
            first_image_index: The image index of `annotations[0]`, if this is a shard of a split.
        """
        # The empty entry provides the shapes and dtypes if there are no images.
        arrays_by_field = zip(Annotations.from_arrays(), *annotations, strict=True)
        merged = Annotations(*(np.concatenate(arrays) for arrays in arrays_by_field))
        image_indices = first_image_index + np.arange(len(annotations))
        object_counts = np.array([len(entry.class_ids) for entry in annotations], int)
        region_counts = np.array([len(entry.region_class_ids) for entry in annotations], int)
        ground_truth = GroundTruthTable(
            image_indices=np.repeat(image_indices, object_counts),
            class_ids=merged.class_ids,
            corners=merged.corners,
            difficult=merged.difficult,
            areas=merged.areas,
        )
        ignored_regions = BoxTable(
            image_indices=np.repeat(image_indices, region_counts),
            class_ids=merged.region_class_ids,
            corners=boxes_to_corners(merged.ignored_regions),
        )
        detection_order = np.lexsort((-detections.scores, detections.image_indices))
        return cls(class_names, image_sizes, ground_truth, ignored_regions, detections[detection_order])

    def select(
        self, ground_truth_mask: Bool[np.ndarray, " n"], detection_mask: Bool[np.ndarray, " k"]
    ) -> "EvaluationInputs":
        """Returns a copy with only the objects and the detections for which the masks are true."""
        return self._replace(
            ground_truth=self.ground_truth[ground_truth_mask], detections=self.detections[detection_mask]
        )
