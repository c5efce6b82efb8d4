"""Reads COCO JSON, in the layouts of the COCO release, CVAT, Roboflow, Label Studio and FiftyOne.

The structs declare only the keys that are used. Others, such as segmentation masks, are skipped without being decoded.
"""

import codecs
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec
import numpy as np
from jaxtyping import Float, Int

from sgf_jax.boxes.corners import Corners, boxes_to_corners, corners_to_xyxy, xywh_to_xyxy
from sgf_jax.datasets.readers.coco_layout import find_annotation_files, resolve_image_paths
from sgf_jax.datasets.source import DatasetInfo, DatasetSource, SkipCounter, SplitReader
from sgf_jax.errors import UserError
from sgf_jax.media.files import compute_relative_names, normalize_unicode
from sgf_jax.media.text_tables import MAX_NUMBER, MAX_SPLIT_FILE_MEGABYTES, read_bytes
from sgf_jax.schema.sections import DataConfig
from sgf_jax.structures import UNKNOWN_SIZE, Annotations, ImageSize, Record

LAYOUT = "annotations/instances_train.json or train/_annotations.coco.json (COCO)"

_INVALID_BOX = (-1, -1, -1, -1)  # replaces a `bbox` of the wrong length, and fails the size check
_MAX_QUOTED_VALUES = 9  # of a `bbox` in an error message


class Attributes(msgspec.Struct, gc=False):
    """The attributes that CVAT adds to an annotation."""

    rotation: float = 0.0  # in degrees from +x toward +y, about the box's center


class Annotation(msgspec.Struct, gc=False):
    """A ground-truth object, or a detection if it has a score."""

    image_id: int | str
    category_id: int
    bbox: tuple[float, ...] = ()  # left, top, width, height
    poly: tuple[float, float, float, float, float, float, float, float] | None = None  # in Ultralytics' rotated results
    area: float | None = None
    iscrowd: bool | float | None = None
    score: float | None = None
    attributes: Attributes | list[msgspec.Raw] | None = None


class CocoImage(msgspec.Struct, gc=False):
    """An element of `images`."""

    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class Category(msgspec.Struct):
    """An element of `categories`."""

    id: int
    name: str | int
    supercategory: str | None = None


class Document(msgspec.Struct):
    """A COCO annotation file."""

    images: list[CocoImage]
    categories: list[Category]
    annotations: list[Annotation] = []


def detect_dataset(path: Path, config: DataConfig) -> DatasetSource | None:
    """Returns the COCO splits in the directory or JSON file `path`, or None if there are none."""
    json_paths = find_annotation_files(path)
    if not json_paths:
        return None
    documents = {name: read_json(json_path, Document) for name, json_path in json_paths.items()}
    categories = {name: _get_categories(document) for name, document in documents.items()}
    # Classes are matched by name, because the splits' category IDs may differ.
    all_names = [name for split_categories in categories.values() for name in split_categories.values()]
    class_names = tuple(dict.fromkeys(all_names))
    splits: dict[str, SplitReader] = {
        name: functools.partial(_read_split, json_path, documents[name], class_names)
        for name, json_path in json_paths.items()
    }
    return DatasetSource(DatasetInfo(format="coco", class_names=class_names), splits, categories=categories)


def read_json[Value](path: Path, document_type: type[Value]) -> Value:
    """Returns a JSON file decoded as `document_type`, or raises a `UserError` that names the line or the key."""
    content = read_bytes(path, MAX_SPLIT_FILE_MEGABYTES).removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(content, type=document_type, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        location = str(path)
        if match := re.search(r"\(byte (\d+)\)", str(error)):
            line_number = content.count(b"\n", 0, int(match[1])) + 1
            location += f", line {line_number}"
        raise UserError(f"{location}: this is not COCO JSON in UTF-8: {error}.") from error


def get_class_name(category: Category) -> str:
    """Returns a category's name as a Unicode-normalized string."""
    return normalize_unicode(str(category.name))


def raise_annotation_error(path: Path, index: int, problem: str) -> NoReturn:
    """Raises a `UserError` for the annotation at `index` in the file `path`."""
    raise UserError(f"{path}, annotations[{index}]: {problem}.")


def resolve_ids(
    path: Path, annotations: Sequence[Annotation], field: str, index_by_id: Mapping[str, int]
) -> Int[np.ndarray, " n"]:
    """Returns the index that each annotation's ID refers to, or raises a `UserError` for an unknown ID.

    Args:
        path: The file, for error messages.
        annotations: The file's annotations.
        field: `image_id` or `category_id`.
        index_by_id: The indices by ID. The keys are strings, so that 7 and "7" are the same ID.
    """
    indices = [index_by_id.get(str(getattr(annotation, field))) for annotation in annotations]
    if None in indices:
        invalid_index = indices.index(None)
        unknown_id = getattr(annotations[invalid_index], field)
        raise_annotation_error(path, invalid_index, f"its {field}, {unknown_id!r}, is not listed")
    return np.array(indices, int)


def compute_corners(path: Path, annotations: Sequence[Annotation]) -> Corners:
    """Returns each annotation's corners: its `poly`, or else its `bbox`, rotated by any `attributes.rotation`."""
    box_values = [annotation.bbox if len(annotation.bbox) == 4 else _INVALID_BOX for annotation in annotations]
    xywh_boxes: Float[np.ndarray, "n 4"] = np.reshape(box_values, (-1, 4)).astype(float)
    box_sizes = xywh_boxes[:, 2:]
    degrees = np.array([getattr(annotation.attributes, "rotation", 0.0) for annotation in annotations])
    has_polygon = np.array([annotation.poly is not None for annotation in annotations], bool)

    is_in_range = np.abs(np.column_stack([xywh_boxes, degrees])).max(axis=1) < MAX_NUMBER
    is_valid = has_polygon | ((box_sizes.min(axis=1) >= 0) & is_in_range)
    if not is_valid.all():
        invalid_index = int(is_valid.argmin())
        quoted_values = annotations[invalid_index].bbox[:_MAX_QUOTED_VALUES]
        raise_annotation_error(path, invalid_index, f"its bbox, {quoted_values}, should be left, top, width, height")

    corners = boxes_to_corners(xywh_to_xyxy(xywh_boxes))
    centers = xywh_boxes[:, :2] + box_sizes / 2
    rotated_boxes = np.column_stack([centers, box_sizes, np.radians(degrees)])
    is_rotated = degrees != 0
    corners[is_rotated] = boxes_to_corners(rotated_boxes[is_rotated])
    polygons = [annotation.poly for annotation in annotations if annotation.poly]
    corners[has_polygon] = np.reshape(polygons, (-1, 4, 2))
    return corners


def _get_categories(document: Document) -> dict[int, str]:
    """Returns the class names by ascending category ID, without the unused parent category that Roboflow adds."""
    used_ids = {annotation.category_id for annotation in document.annotations}

    def is_parent(category: Category) -> bool:
        return any(other.supercategory == category.name and other is not category for other in document.categories)

    return {
        category.id: get_class_name(category)
        for category in sorted(document.categories, key=lambda category: category.id)
        if category.id in used_ids or not is_parent(category)
    }


def _read_split(
    json_path: Path, document: Document, class_names: Sequence[str], _skipped: SkipCounter
) -> Iterator[Record]:
    # pycocotools processes images in the order of their IDs, and that order breaks ties between equal scores.
    images = sorted(document.images, key=lambda image: (isinstance(image.id, str), image.id))
    class_ids_by_category = {
        str(category.id): class_names.index(get_class_name(category))
        for category in document.categories
        if get_class_name(category) in class_names
    }
    annotations = document.annotations
    image_indices = resolve_ids(json_path, annotations, "image_id", _index_images(json_path, images))
    class_ids = resolve_ids(json_path, annotations, "category_id", class_ids_by_category)
    corners = compute_corners(json_path, annotations)
    is_crowd = np.array([bool(annotation.iscrowd) for annotation in annotations], bool)
    areas = np.array([annotation.area or 0.0 for annotation in annotations])

    image_paths = resolve_image_paths(json_path, [image.file_name for image in images])
    names = compute_relative_names(image_paths)
    order = np.argsort(image_indices, kind="stable")
    rows_by_image = np.split(order, np.searchsorted(image_indices[order], range(1, len(images))))
    for index, image in enumerate(images):
        rows = rows_by_image[index]
        object_rows = rows[~is_crowd[rows]]
        crowd_rows = rows[is_crowd[rows]]
        image_annotations = Annotations.from_arrays(
            corners[object_rows],
            class_ids[object_rows],
            areas=areas[object_rows],
            ignored_regions=corners_to_xyxy(corners[crowd_rows]) if len(crowd_rows) else (),
            region_class_ids=class_ids[crowd_rows],
        )
        size = ImageSize(image.width, image.height) if image.width and image.height else UNKNOWN_SIZE
        yield Record(names[index], {"rgb": image_paths[index]}, image_annotations, size, id=str(image.id))


def _index_images(json_path: Path, images: Sequence[CocoImage]) -> dict[str, int]:
    """Returns each image's index by its ID as a string, or raises a `UserError` for a repeated ID."""
    index_by_id: dict[str, int] = {}
    for index, image in enumerate(images):
        if str(image.id) in index_by_id:
            raise UserError(f"{json_path}: two images have the id {image.id!r}. Image IDs must be unique.")
        index_by_id[str(image.id)] = index
    return index_by_id
