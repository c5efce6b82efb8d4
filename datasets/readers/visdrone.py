"""Reads VisDrone-DET as it is distributed: VisDrone2019-DET-{train,val,test-dev}/{images,annotations}."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sgf_jax.boxes.corners import boxes_to_corners, xywh_to_xyxy
from sgf_jax.datasets.source import (
    DatasetInfo,
    DatasetSource,
    SkipCounter,
    create_unlabeled_record,
    list_archive_directories,
)
from sgf_jax.media.files import TEXT_SUFFIXES, FileIndex, find_images, group_by_split
from sgf_jax.media.text_tables import TextTable
from sgf_jax.schema.sections import DataConfig
from sgf_jax.structures import ANY_CLASS, Annotations, Record

LAYOUT = "VisDrone2019-DET-train/images and annotations (VisDrone)"
COLUMNS = "left,top,width,height,score,category,truncation,occlusion"
# The names of categories 1 to 10.
CLASS_NAMES = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")

_IGNORED_REGION_CATEGORY = 0
_OTHERS_CATEGORY = 11
_SPLIT_DIRECTORY_NAME = re.compile(r"VisDrone\d*-DET-(?P<split>.+)")


def detect_dataset(path: Path, config: DataConfig) -> DatasetSource | None:
    """Returns the VisDrone splits in the directory `path`, which may itself be a split, or None if there are none."""
    named_directories = []
    for directory in (path.resolve(), *list_archive_directories(path)):
        match = _SPLIT_DIRECTORY_NAME.fullmatch(directory.name)
        if match and (directory / "images").is_dir() and (directory / "annotations").is_dir():
            named_directories.append((match["split"], directory))
    split_directories = group_by_split(named_directories)
    if not split_directories:
        return None
    return DatasetSource(
        info=DatasetInfo(format="visdrone", class_names=CLASS_NAMES),
        splits={name: functools.partial(_read_split, directory) for name, directory in split_directories.items()},
        categories={name: dict(enumerate(CLASS_NAMES, start=1)) for name in split_directories},
    )


def read_annotations(path: Path, skipped: SkipCounter) -> Annotations:
    """Returns the objects and ignored regions in one image's annotation file. Boxes of class "others" are skipped."""
    table = TextTable.read(path)
    values = table.parse_numbers(COLUMNS)
    boxes = xywh_to_xyxy(values[:, :4])
    box_sizes = values[:, 2:4]
    scores = values[:, 4]
    categories = values[:, 5]
    is_valid_category = np.isin(categories, range(_OTHERS_CATEGORY + 1))
    table.check_rows(is_valid_category, f"needs an integer from 0 to {_OTHERS_CATEGORY} as its category")
    table.check_rows(box_sizes.min(axis=1) >= 0, f"has a width or height below 0. The columns must be {COLUMNS}")
    table.check_thousands_dots(slice(4))

    is_others = categories == _OTHERS_CATEGORY
    has_class = (categories != _IGNORED_REGION_CATEGORY) & ~is_others
    is_object = has_class & (scores != 0)
    # An object with score 0 is an ignored region for its class: the VisDrone toolkit treats it as COCO does a crowd.
    is_region = ~is_others & ~is_object
    skipped['boxes of class "others"'] += int(is_others.sum())
    class_ids = np.where(has_class, categories - 1, ANY_CLASS)
    return Annotations.from_arrays(
        corners=boxes_to_corners(boxes[is_object]),
        class_ids=class_ids[is_object],
        ignored_regions=boxes[is_region],
        region_class_ids=class_ids[is_region],
    )


def _read_split(split_directory: Path, skipped: SkipCounter) -> Iterator[Record]:
    label_directory = split_directory / "annotations"
    label_index = FileIndex(TEXT_SUFFIXES)
    for image_path in find_images(split_directory / "images"):
        if label_path := label_index.find(label_directory, image_path.stem):
            yield Record(image_path.name, {"rgb": image_path}, read_annotations(label_path, skipped))
        else:
            yield create_unlabeled_record(image_path, label_directory / f"{image_path.stem}.txt")
    skipped["label files with no image"] += len(label_index.list_unmatched())
