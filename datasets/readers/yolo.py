"""Reads YOLO and YOLO-OBB: a data.yaml or a class list file, and one text file of normalized coordinates per image."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from sgf_jax.boxes.corners import Corners, boxes_to_corners, corners_to_xyxy, fix_corner_order
from sgf_jax.datasets.readers.yolo_yaml import YoloLayout, find_yaml_file, has_images, read_yaml_layout
from sgf_jax.datasets.source import DatasetInfo, DatasetSource, SkipCounter, SplitReader
from sgf_jax.errors import UserError
from sgf_jax.media import files
from sgf_jax.media.images import read_displayed_size
from sgf_jax.media.text_tables import TextTable, read_text
from sgf_jax.schema.sections import DataConfig
from sgf_jax.structures import Annotations, ImageSize, Record

LAYOUT = "data.yaml with images and labels (YOLO, YOLO-OBB)"
CLASS_LIST_FILE = "classes.txt"

_COLUMNS = "the class, then cx, cy, width and height, or a polygon's corners"
_CLASS_LIST_PATHS = ("obj.names", CLASS_LIST_FILE, f"labels/{CLASS_LIST_FILE}", f"labels/train/{CLASS_LIST_FILE}")
_CVAT_SUBSET_DIRECTORY = re.compile(r"obj_(?P<split>.+)_data")
# A box may extend past the image, but a coordinate outside [-1, 2] is taken to be in pixels.
_MAX_DISTANCE_FROM_CENTER = 1.5
_MAX_ANGLE_DEGREES = 360


def detect_dataset(path: Path, config: DataConfig) -> DatasetSource | None:
    """Returns the YOLO splits in the directory or YAML file `path`, or None if there are none."""
    yaml_path = find_yaml_file(path)
    layout = read_yaml_layout(yaml_path) if yaml_path else _detect_class_list_layout(path)
    if layout is None:
        return None
    # Two class numbers with the same name are merged into one class.
    listed_names = [files.normalize_unicode(name) for name in layout.class_names]
    class_names = tuple(dict.fromkeys(listed_names))
    class_id_map = np.array([class_names.index(name) for name in listed_names])
    splits: dict[str, SplitReader] = {
        name: functools.partial(_read_split, layout, name, class_id_map) for name in layout.split_paths
    }
    return DatasetSource(DatasetInfo(format="yolo", class_names=class_names), splits, notes=layout.notes)


def read_class_list(path: Path) -> list[str]:
    """Returns the class names in a file with one name per line. A blank line before the last name is an error."""
    text = read_text(path).rstrip()
    if not text:
        return []
    # Converting CRLF line ends a second time gives CR CR LF, which is still one line end.
    names = [line.strip() for line in re.split(r"\r*\n|\r", text)]
    if "" in names:
        raise UserError(
            f"{path}, line {names.index('') + 1}: this line is blank. Some tools count it as a class and others do "
            "not, which shifts the classes after it. Remove the line, or give that class a name."
        )
    return names


def parse_class_ids(rows: TextTable, column: Float[np.ndarray, " rows"], num_classes: int) -> Int[np.ndarray, " rows"]:
    """Returns the first `column` of `rows` as integers, or raises a `UserError` for a row with an invalid class."""
    is_valid = (column % 1 == 0) & (column >= 0) & (column < num_classes)
    rows.check_rows(is_valid, f"needs a class from 0 to {num_classes - 1} in its first column")
    return column.astype(int)


def parse_corners(rows: TextTable, fractions: Float[np.ndarray, "rows numbers"]) -> Corners:
    """Returns the normalized corners of each row's box.

    Args:
        rows: The rows, for error messages.
        fractions: Their coordinates, normalized by the image size. Four are cx, cy, width and height. More are a
            polygon: four corners are a rotated box, and any other polygon gives its axis-aligned bounding box.
    """
    if fractions.shape[1] < 4:
        rows.raise_row_error(0, f"should be {_COLUMNS}")
    is_normalized = np.abs(fractions - 0.5).max(axis=1) <= _MAX_DISTANCE_FROM_CENTER
    rows.check_rows(is_normalized, "should be in fractions of the image size, not in pixels")
    points = fractions.reshape(len(fractions), -1, 2)
    point_count = points.shape[1]
    if point_count == 2:
        centers = points[:, 0]
        box_sizes = points[:, 1]
        rows.check_rows(box_sizes.min(axis=1) >= 0, "has a width or height below 0")
        return boxes_to_corners(np.column_stack([centers - box_sizes / 2, centers + box_sizes / 2]))
    is_closed_quadrilateral = point_count == 5 and (points[:, 0] == points[:, -1]).all()
    if point_count == 4 or is_closed_quadrilateral:
        return fix_corner_order(points[:, :4])
    return boxes_to_corners(corners_to_xyxy(points))


def _detect_class_list_layout(root: Path) -> YoloLayout | None:
    """Returns the layout of a data set with no YAML file, as LabelImg, Label Studio and CVAT's YOLO 1.1 export it."""
    class_list_paths = [root / name for name in _CLASS_LIST_PATHS if (root / name).is_file()]
    if not class_list_paths:
        return None
    image_lists = files.group_by_split(
        (path.stem, path) for path in files.list_files(root, files.TEXT_SUFFIXES) if _is_split_name(path.stem)
    )
    # A split's image list takes precedence over its directory.
    split_paths = _find_split_directories(root) | image_lists
    if not split_paths:
        split_paths = {"train": root / "images" if (root / "images").is_dir() else root}
    if not has_images(next(iter(split_paths.values()))):
        return None
    return YoloLayout(
        class_names=read_class_list(class_list_paths[0]),
        split_paths={name: [path] for name, path in split_paths.items()},
        base_directories=[root],
    )


def _find_split_directories(root: Path) -> dict[str, Path]:
    """Returns the image directories in `root` and root/images that are named like a split or like obj_NAME_data."""
    named_directories = []
    for directory in (*files.list_subdirectories(root), *files.list_subdirectories(root / "images")):
        subset_match = _CVAT_SUBSET_DIRECTORY.fullmatch(directory.name)
        split_name = subset_match["split"] if subset_match else directory.name
        if (subset_match or _is_split_name(split_name)) and has_images(directory):
            named_directories.append((split_name, directory))
    return files.group_by_split(named_directories)


def _is_split_name(name: str) -> bool:
    return files.normalize_split_name(name) in files.SPLITS


def _read_split(
    layout: YoloLayout, split_name: str, class_id_map: Int[np.ndarray, " listed_classes"], skipped: SkipCounter
) -> Iterator[Record]:
    """Yields a record per image. An image without a label file is background."""
    split_paths = layout.split_paths[split_name]
    listed_paths = [image_path for path in split_paths for image_path in _list_images(path, layout.base_directories)]
    image_paths = list(dict.fromkeys(listed_paths))
    label_index = files.FileIndex(files.TEXT_SUFFIXES)
    get_label_directory = functools.cache(_find_label_directory)
    label_paths = [label_index.find(get_label_directory(path.parent), path.stem) for path in image_paths]
    if image_paths and split_name != "test" and not any(label_paths):
        expected_path = get_label_directory(image_paths[0].parent) / f"{image_paths[0].stem}.txt"
        raise UserError(f"No image of the {split_name} split has a label file, such as {expected_path}.")

    # Only CVAT appends track IDs, and its exports name the images in list files.
    may_have_track_ids = not any(path.is_dir() for path in split_paths)
    names = files.compute_relative_names(image_paths)
    for name, image_path, label_path in zip(names, image_paths, label_paths, strict=True):
        if label_path is None:
            yield Record(name, {"rgb": image_path}, Annotations.from_arrays())
            continue
        size = read_displayed_size(image_path)
        annotations = _read_annotations(
            label_path, size, class_id_map, has_keypoints=layout.has_keypoints, may_have_track_ids=may_have_track_ids
        )
        yield Record(name, {"rgb": image_path}, annotations, size)
    # With a list file, the other label files in a directory may belong to another split.
    if all(path.is_dir() for path in split_paths):
        unmatched_paths = label_index.list_unmatched()
        skipped["label files with no image"] += sum(path.name != CLASS_LIST_FILE for path in unmatched_paths)


def _list_images(path: Path, base_directories: Sequence[Path]) -> list[Path]:
    """Returns the images below the directory `path`, or those that the list file `path` names."""
    if path.is_dir():
        return files.find_images(path)
    table = TextTable.read(path, is_per_image=False)
    image_paths = []
    for row, entry in enumerate(files.relocate_into_copy(table.texts, path)):
        image_path = files.resolve_written_path(entry, [path.parent, *base_directories])
        if image_path is None:
            table.raise_row_error(row, f"is not a file in {path.parent}")
        image_paths.append(image_path)
    return image_paths


def _find_label_directory(image_directory: Path) -> Path:
    """Returns the path with `labels` for its last `images` component, or `image_directory` if there is no `labels`."""
    image_directory = image_directory.absolute()
    images_root = files.find_images_directory(image_directory)
    if images_root is not None:
        for sibling in files.list_subdirectories(images_root.parent):
            if sibling.name.lower() == "labels":
                return sibling / image_directory.relative_to(images_root)
    return image_directory


def _read_annotations(
    path: Path,
    image_size: ImageSize,
    class_id_map: Int[np.ndarray, " listed_classes"],
    *,
    has_keypoints: bool,
    may_have_track_ids: bool,
) -> Annotations:
    """Returns the objects in one image's label file, in pixels. `class_id_map` maps its class numbers to class IDs."""
    corners = [np.zeros((0, 4, 2))]
    class_ids = [np.zeros(0, int)]
    for rows, values in TextTable.read(path).group_by_column_count(_COLUMNS):
        coordinates = values[:, 1:]
        if has_keypoints:
            coordinates = coordinates[:, :4]
        elif coordinates.shape[1] % 2 == 1:  # CVAT ends each row with a track ID
            track_ids = coordinates[:, -1]
            coordinates = coordinates[:, :-1]
            rows.check_rows(track_ids % 1 == 0, f"should be {_COLUMNS}, with no score")
            if coordinates.shape[1] == 4:
                _check_not_angles(rows, track_ids, may_have_track_ids=may_have_track_ids)
        corners.append(parse_corners(rows, coordinates) * image_size)
        class_ids.append(class_id_map[parse_class_ids(rows, values[:, 0], num_classes=len(class_id_map))])
    return Annotations.from_arrays(np.concatenate(corners), np.concatenate(class_ids))


def _check_not_angles(rows: TextTable, column: Float[np.ndarray, " rows"], *, may_have_track_ids: bool) -> None:
    """Raises a `UserError` if the integers after axis-aligned boxes could be rotation angles in degrees.

    They are accepted as track IDs only in CVAT's layout, and only if they are unique in their image.
    """
    if may_have_track_ids and column.min() >= 0 and len(np.unique(column)) == len(column):
        return
    rows.check_rows(
        (column == 0) | (column > _MAX_ANGLE_DEGREES),
        "ends in a number that may be an angle in degrees or a track ID. Write a rotated box as four corners, and "
        "remove track IDs",
    )
