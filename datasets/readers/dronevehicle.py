"""Reads DroneVehicle, a set of aligned RGB and infrared pairs: {split}/{split}{img,imgr,label,labelr}.

Directories that end in `r` are infrared. The released images are 840 x 712, with a white border of 100 pixels around
640 x 512 of content. Copies whose border has been cropped off are read too.
"""

import contextlib
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from sgf_jax.boxes.corners import fix_corner_order
from sgf_jax.datasets.source import (
    DatasetInfo,
    DatasetSource,
    SkipCounter,
    SplitReader,
    create_unlabeled_record,
    list_archive_directories,
)
from sgf_jax.errors import UserError
from sgf_jax.media.files import find_images, group_by_split, list_files, list_subdirectories, normalize_unicode
from sgf_jax.media.images import ImageArray, read_displayed_size
from sgf_jax.media.text_tables import MAX_IMAGE_FILE_MEGABYTES, MAX_NUMBER, read_bytes
from sgf_jax.schema.sections import DataConfig
from sgf_jax.structures import UNKNOWN_SIZE, Annotations, ImageSize, Modality, Record

LAYOUT = "train/trainimg, trainimgr and trainlabelr (DroneVehicle)"
CLASS_NAMES = ("car", "truck", "bus", "van", "freight car")

BORDER_WIDTH = 100
BORDERED_IMAGE_SIZE = ImageSize(width=840, height=712)
CHECKED_BORDER_WIDTH = BORDER_WIDTH - 8  # the JPEG blocks next to the content have ringing artifacts
MIN_BORDER_BRIGHTNESS = 235

_CROPPED_IMAGE_SIZE = ImageSize(width=640, height=512)
_BORDER_SAMPLING_STRIDE = 4
_CENTER_MARGIN = 20  # in pixels; the center of a vehicle at the edge may be slightly outside the content
_MAX_OUTLIER_RATIO = 0.1  # of the objects that contradict the majority's coordinate system

_MISSPELLINGS = {"feright car": "freight car", "feright": "freight car", "truvk": "truck"}  # all are in the release
_DIRECTORY_SUFFIXES: dict[Modality, str] = {"rgb": "", "infrared": "r"}
_INFRARED_DIRECTORY_NAME = re.compile(r"(?P<split>.+)imgr")
_COORDINATE_TAGS = {
    "polygon": ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"),
    "bndbox": ("xmin", "ymin", "xmax", "ymax"),
}


class LabelFile(NamedTuple):
    """The content of one image's XML file."""

    annotations: Annotations
    declares_border: bool  # whether its `size` element has the width of an image with the border


def detect_dataset(path: Path, config: DataConfig) -> DatasetSource | None:
    """Returns the DroneVehicle splits in the directory `path`, which may itself be a split, or None."""
    infrared_directories = []
    for parent in (path, *list_archive_directories(path)):
        for directory in list_subdirectories(parent):
            if match := _INFRARED_DIRECTORY_NAME.fullmatch(directory.name):
                infrared_directories.append((match["split"], directory))
    if not infrared_directories:
        return None

    labeled_modality = "infrared" if config.labels == "auto" else config.labels
    splits: dict[str, SplitReader] = {}
    for split_name, infrared_directory in group_by_split(infrared_directories).items():
        prefix = infrared_directory.name.removesuffix("imgr")
        rgb_directory = infrared_directory.with_name(f"{prefix}img")
        label_directory = infrared_directory.with_name(f"{prefix}label{_DIRECTORY_SUFFIXES[labeled_modality]}")
        if not rgb_directory.is_dir():
            raise UserError(f"{rgb_directory} is missing. Check that the download was extracted completely.")
        if label_directory.is_dir():
            image_directories: dict[Modality, Path] = {"rgb": rgb_directory, "infrared": infrared_directory}
            splits[split_name] = functools.partial(_read_split, image_directories, label_directory)
    if not splits:
        raise UserError(f"{label_directory} is missing. To use the other modality's labels, set --config.data.labels.")
    info = DatasetInfo(
        format="dronevehicle",
        class_names=CLASS_NAMES,
        modalities=("rgb", "infrared"),
        rotated=True,
        allows_unreadable_images=True,
    )
    return DatasetSource(info, splits)


def detect_border_width(pixels: ImageArray) -> int:
    """Returns `BORDER_WIDTH` if an image has DroneVehicle's size and its near-white border, and otherwise 0."""
    height, width = pixels.shape[:2]
    if (width, height) != BORDERED_IMAGE_SIZE:
        return 0
    border_strips = (
        pixels[:CHECKED_BORDER_WIDTH],
        pixels[-CHECKED_BORDER_WIDTH:],
        pixels[:, :CHECKED_BORDER_WIDTH],
        pixels[:, -CHECKED_BORDER_WIDTH:],
    )
    stride = _BORDER_SAMPLING_STRIDE
    is_white = all(strip[::stride, ::stride].min() > MIN_BORDER_BRIGHTNESS for strip in border_strips)
    return BORDER_WIDTH if is_white else 0


def normalize_class_name(name: str) -> str:
    """Returns `name` case-folded, with single spaces as separators, and with DroneVehicle's misspellings corrected."""
    name = re.sub(r"[\s_-]+", " ", name).strip().casefold()
    return _MISSPELLINGS.get(name, name)


def read_label_file(path: Path, skipped: SkipCounter) -> LabelFile:
    """Returns the objects in one image's XML file. Objects that have no box, or the name `*`, are skipped."""
    root = _parse_xml(path)
    coordinates = []
    class_ids = []
    difficult = []
    for object_number, element in enumerate(root.iter("object"), start=1):
        location = f"{path}, object {object_number}"
        class_name = normalize_class_name(element.findtext("name", default=""))
        object_coordinates = _parse_corner_coordinates(element, location)
        if class_name == "*":
            skipped["objects named *"] += 1
        elif object_coordinates is None:
            skipped["objects with no box"] += 1
        elif class_name not in CLASS_NAMES:
            raise UserError(f"{location}: the class is {class_name!r}, but must be one of {', '.join(CLASS_NAMES)}.")
        else:
            coordinates.append(object_coordinates)
            class_ids.append(CLASS_NAMES.index(class_name))
            difficult.append(element.findtext("difficult", default="").strip() == "1")
    corners = fix_corner_order(np.reshape(coordinates, (-1, 4, 2)))
    declared_width = root.findtext("size/width", default="").strip()
    return LabelFile(
        annotations=Annotations.from_arrays(corners, class_ids, difficult=difficult),
        declares_border=declared_width == str(BORDERED_IMAGE_SIZE.width),
    )


def _read_split(
    image_directories: Mapping[Modality, Path], label_directory: Path, skipped: SkipCounter
) -> Iterator[Record]:
    """Yields a record for each file stem. The XML elements `filename`, `path` and `depth` are unreliable."""
    image_paths: dict[Modality, dict[str, Path]] = {}
    for modality, directory in image_directories.items():
        image_paths[modality] = {normalize_unicode(path.stem): path for path in find_images(directory)}
    label_files = {
        normalize_unicode(path.stem): read_label_file(path, skipped) for path in list_files(label_directory, (".xml",))
    }
    # This is evaluated lazily, because it can fail and is relevant only to cropped images.
    has_border_offset = functools.cache(lambda: _has_border_offset(label_files.values(), label_directory))
    for stem in sorted({*label_files, *image_paths["rgb"], *image_paths["infrared"]}):
        images = {
            modality: image_paths[modality].get(stem) or directory / f"{stem}.jpg"
            for modality, directory in image_directories.items()
        }
        if stem not in label_files:
            yield create_unlabeled_record(images["rgb"], label_directory / f"{stem}.xml")
            continue
        size = UNKNOWN_SIZE
        with contextlib.suppress(UserError):  # an unreadable image is reported when the images are checked
            size = read_displayed_size(images["infrared"])
        annotations = label_files[stem].annotations
        if size == _CROPPED_IMAGE_SIZE and has_border_offset():
            annotations = annotations._replace(corners=annotations.corners - BORDER_WIDTH)
        yield Record(images["rgb"].name, images, annotations, size)


def _has_border_offset(label_files: Collection[LabelFile], label_directory: Path) -> bool:
    """Returns whether a cropped copy's labels are still in the coordinates of the images with the border.

    Some cropped copies shifted their labels and some did not, and either may have left the XML's `size` unchanged. An
    object center beyond the cropped image is evidence for unshifted labels, and one in the top or left border for
    shifted labels. The majority decides, and `size` is used only if there is no evidence.
    """
    centers = np.concatenate([label_file.annotations.corners.mean(axis=1) for label_file in label_files])
    unshifted_count = (centers > np.add(_CROPPED_IMAGE_SIZE, _CENTER_MARGIN)).any(axis=1).sum()
    shifted_count = (centers < BORDER_WIDTH - _CENTER_MARGIN).any(axis=1).sum()
    if not unshifted_count and not shifted_count:
        return any(label_file.declares_border for label_file in label_files)
    if min(unshifted_count, shifted_count) / max(unshifted_count, shifted_count) > _MAX_OUTLIER_RATIO:
        raise UserError(
            f"{label_directory} mixes labels for 840 x 712 images with labels for their 640 x 512 crops. Use the label "
            "files of one copy only."
        )
    return bool(unshifted_count > shifted_count)


def _parse_xml(path: Path) -> ElementTree.Element:
    content = read_bytes(path, MAX_IMAGE_FILE_MEGABYTES)
    # Nested entities can exhaust memory. Removing the NUL bytes also finds them in UTF-16.
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise UserError(f"{path} declares XML entities, which are never expanded. Remove its DOCTYPE.")
    try:
        return ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not readable XML ({error}). Repair it, and save it as UTF-8.") from error


def _parse_corner_coordinates(element: ElementTree.Element, location: str) -> list[float] | None:
    """Returns the eight corner coordinates of an `object` element, or None if it has neither `polygon` nor `bndbox`."""
    for shape_tag, coordinate_tags in _COORDINATE_TAGS.items():
        shape = element.find(shape_tag)
        if shape is None or len(shape) == 0:
            continue
        try:
            values = [float(shape.findtext(tag, default="")) for tag in coordinate_tags]
            is_valid = all(abs(value) < MAX_NUMBER for value in values)  # false for NaN too
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UserError(f"{location}: its {shape_tag} needs a number in each of {', '.join(coordinate_tags)}.")
        if shape_tag == "polygon":
            return values
        x1, y1, x2, y2 = values
        return [x1, y1, x2, y1, x2, y2, x1, y2]
    return None
