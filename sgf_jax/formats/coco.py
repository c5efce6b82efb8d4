"""COCO JSON with scores.

The writer produces a complete document, which lists its images and categories. The reader also accepts pycocotools'
results format, which is a bare list of annotations that refer to the data set's IDs.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sgf_jax.boxes.corners import xyxy_to_xywh
from sgf_jax.boxes.tables import DetectionTable
from sgf_jax.datasets.index import DatasetIndex
from sgf_jax.datasets.readers import coco
from sgf_jax.errors import UserError
from sgf_jax.formats.interface import (
    ImageDetections,
    ParsedDetections,
    ReservePath,
    WriteDetections,
    has_rotated_layout,
)

_MAX_PADDED_NAME_LENGTH = 19  # the digits of a 64-bit integer


@contextlib.contextmanager
def open_writer(reserve_path: ReservePath, class_names: Sequence[str]) -> Iterator[WriteDetections]:
    """Yields a function that streams detections into detections.json. All IDs count from 1.

    If the `with` block raises an exception, the file is still valid JSON, and has `info.partial` set.
    """
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(class_names, start=1)]
    images: list[dict[str, Any]] = []
    annotation_count = 0

    def write_detections(detections: ImageDetections) -> None:
        nonlocal annotation_count
        image_id = len(images) + 1
        width, height = detections.size
        images.append({"id": image_id, "file_name": detections.name, "width": width, "height": height})
        for annotation in _encode_annotations(detections, image_id, first_annotation_id=annotation_count + 1):
            separator = ",\n" if annotation_count else "\n"
            file.write(separator + json.dumps(annotation))
            annotation_count += 1

    with reserve_path("detections.json").open("w", encoding="utf-8") as file:
        file.write(f'{{"categories": {json.dumps(categories)}, "annotations": [')
        info = {"partial": True}
        try:
            yield write_detections
            info = {}
        finally:
            file.write(f'\n], "images": {json.dumps(images)}, "info": {json.dumps(info)}}}\n')


def _encode_annotations(
    detections: ImageDetections, image_id: int, first_annotation_id: int
) -> Iterator[dict[str, Any]]:
    """Yields COCO annotations. As in CVAT, a rotated box is its unrotated `bbox` plus `attributes.rotation`."""
    boxes = detections.boxes.astype(np.float64)
    is_rotated = has_rotated_layout(boxes)
    if is_rotated:
        side_lengths = boxes[:, 2:4]
        xywh_boxes = np.column_stack([boxes[:, :2] - side_lengths / 2, side_lengths])
    else:
        xywh_boxes = xyxy_to_xywh(boxes)
    rows = zip(xywh_boxes.round(4).tolist(), detections.scores, detections.labels, strict=True)
    for index, (bbox, score, class_id) in enumerate(rows):
        _, _, width, height = bbox
        annotation = {
            "id": first_annotation_id + index,
            "image_id": image_id,
            "category_id": int(class_id) + 1,
            "bbox": bbox,
            "score": float(f"{score:.7g}"),
            "area": round(width * height, 4),
            "iscrowd": 0,
        }
        if is_rotated:
            annotation["attributes"] = {"rotation": round(np.degrees(boxes[index, 4]) % 360, 5)}
        yield annotation


def read_detections(path: Path, dataset_index: DatasetIndex) -> Iterator[ParsedDetections]:
    """Yields the detections in a complete COCO document or in a results list, as one table."""
    content: Any = coco.read_json(path, coco.Document | list[coco.Annotation])  # type: ignore[arg-type]
    annotations: list[coco.Annotation] = content if isinstance(content, list) else content.annotations
    used_category_ids = {annotation.category_id for annotation in annotations}
    if isinstance(content, list):
        image_ids = {str(annotation.image_id) for annotation in annotations}
        image_index_by_id = {image_id: _resolve_image_id(image_id, path, dataset_index) for image_id in image_ids}
        category_names = _infer_category_names(path, used_category_ids, dataset_index)
    else:
        image_index_by_id = {
            str(image.id): dataset_index.get_image_index(image.file_name, path) for image in content.images
        }
        category_names = {category.id: coco.get_class_name(category) for category in content.categories}
    class_id_by_category_id = {
        str(category_id): dataset_index.class_index.get_class_id(name)
        for category_id, name in category_names.items()
        if category_id in used_category_ids
    }

    scores = np.array([annotation.score for annotation in annotations], float)  # None becomes NaN
    has_score = np.isfinite(scores)
    if not has_score.all():
        coco.raise_annotation_error(path, int(has_score.argmin()), "it has no score")
    image_indices = coco.resolve_ids(path, annotations, "image_id", image_index_by_id)
    class_ids = coco.resolve_ids(path, annotations, "category_id", class_id_by_category_id)
    corners = coco.compute_corners(path, annotations)
    is_rotated = any(annotation.poly or getattr(annotation.attributes, "rotation", 0) for annotation in annotations)
    yield ParsedDetections(DetectionTable.from_arrays(image_indices, class_ids, corners, scores), rotated=is_rotated)


def _resolve_image_id(image_id: str, path: Path, dataset_index: DatasetIndex) -> int:
    """Returns the image index for an ID in a results list: a COCO data set's own ID, or else the image's name."""
    if image_id in dataset_index.ids:
        return dataset_index.ids[image_id]
    if image_id.isdecimal() and not dataset_index.ids:
        # A numeric name that was stored as a JSON number has lost its leading zeros.
        for length in range(len(image_id), _MAX_PADDED_NAME_LENGTH + 1):
            padded_name = image_id.zfill(length)
            if dataset_index.find_image_indices(padded_name):
                return dataset_index.get_image_index(padded_name, path)
    return dataset_index.get_image_index(image_id, path)


def _infer_category_names(path: Path, used_category_ids: set[int], dataset_index: DatasetIndex) -> dict[int, str]:
    """Returns the class names by category ID for a results list.

    If the data set has no category IDs, its classes are numbered from 0 if ID 0 is used, and from 1 if the ID that
    equals the class count is used. Any other case is ambiguous.
    """
    split = dataset_index.split
    if split.summary.categories:
        return split.summary.categories
    if 0 in used_category_ids:
        return dict(enumerate(split.class_names))
    if used_category_ids and len(split.class_names) not in used_category_ids:
        raise UserError(
            f"{path}: its category IDs may count from 0 or from 1, and the data set defines no category IDs. Make it a "
            'complete COCO document, with "images" and "categories" in addition to "annotations".'
        )
    return dict(enumerate(split.class_names, start=1))
