"""`sgf inspect`: a data set's statistics, its problems, and grids of samples.

The field names of the dataclasses here are the keys of `inspect --json`.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sgf_jax.boxes.corners import compute_signed_areas
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.split import Split, check_images, find_cross_split_duplicates
from sgf_jax.evaluation.coco import MAX_AREA_BY_SIZE
from sgf_jax.outputs import OutputDirectory
from sgf_jax.visualization.grids import draw_label_grid, draw_overlay_grid

_PERCENTILES = {"smallest": 0, "tenth": 10, "median": 50, "ninetieth": 90, "largest": 100}
_JPEG_QUALITY = 90


@dataclasses.dataclass(frozen=True)
class SplitStatistics:
    """The counts of one split.

    Attributes:
        images: The number of usable images.
        objects: The number of objects.
        ignored_regions: The number of ignored regions.
        difficult: The number of objects that are marked difficult.
        images_without_objects: The number of background images.
        most_objects: The largest number of objects in one image.
        per_class: The number of objects by class name.
        per_size: The number of objects in each of COCO's size ranges.
        sides: Percentiles of the square root of an object's area, in pixels.
        skipped: The number of annotations or files that were left out, by reason.
        unreadable: An error message for each image that could not be read.
        has_images: False if the split has only annotations.
    """

    images: int
    objects: int
    ignored_regions: int
    difficult: int
    images_without_objects: int
    most_objects: int
    per_class: dict[str, int]
    per_size: dict[str, int]
    sides: dict[str, float]
    skipped: dict[str, int]
    unreadable: list[str]
    has_images: bool


@dataclasses.dataclass(frozen=True)
class Inspection:
    """The result of `inspect_dataset`.

    Attributes:
        format: The name of the annotation format.
        classes: The class names.
        modalities: The modalities of each record.
        rotated: Whether any split has rotated boxes.
        splits: The statistics by split name.
        in_two_splits: A message for each image that appears in two splits.
        notes: The reader's warnings.
        pictures: The paths of the sample grids that were written.
    """

    format: str
    classes: tuple[str, ...]
    modalities: tuple[str, ...]
    rotated: bool
    splits: dict[str, SplitStatistics]
    in_two_splits: list[str]
    notes: list[str]
    pictures: list[str]

    def as_json(self) -> dict[str, Any]:
        """Returns the object that `inspect --json` prints."""
        return dataclasses.asdict(self)


def inspect_dataset(dataset: Dataset, output_directory: Path) -> Inspection:
    """Checks every annotation and image, writes grids of samples into `output_directory`, and returns the statistics.

    A split without any image file is counted from its annotations alone.
    """
    dataset.check_output_outside(output_directory)
    splits = [dataset.read_annotations(name) for name in dataset.split_names]
    info = max((split.summary.info for split in splits), key=lambda split_info: split_info.rotated)
    checked_splits = []
    statistics = {}
    for split in splits:
        has_images = _has_images(split)
        if has_images:
            is_checked = bool(split.summary.entries[0].digest)  # as prepared records are
            checked_splits.append(split if is_checked else check_images(split, "Checking"))
        statistics[split.name] = _compute_statistics(checked_splits[-1] if has_images else split, has_images=has_images)
    grid_paths = []
    if checked_splits:
        grid_paths = _write_grids(checked_splits, output_directory, is_paired=len(info.modalities) > 1)
    return Inspection(
        format=info.format,
        classes=info.class_names,
        modalities=info.modalities,
        rotated=info.rotated,
        splits=statistics,
        in_two_splits=find_cross_split_duplicates(checked_splits),
        notes=list(dataset.notes),
        pictures=[str(path) for path in grid_paths],
    )


def _has_images(split: Split) -> bool:
    return any(isinstance(file, bytes) or file.exists() for record in split for file in record.images.values())


def _write_grids(splits: Sequence[Split], output_directory: Path, *, is_paired: bool) -> list[Path]:
    """Writes labels.jpg, and for pairs also overlay.jpg, and returns their paths."""
    grid_by_stem = {"labels": draw_label_grid(splits)}
    if is_paired:
        grid_by_stem["overlay"] = draw_overlay_grid(splits)
    paths = []
    with OutputDirectory(output_directory, command="inspect") as output:
        output.archive_results()
        for stem, grid in grid_by_stem.items():
            path = output.reserve_unique_path(stem, ".jpg")
            grid.save(path, quality=_JPEG_QUALITY)
            paths.append(path)
    return paths


def _compute_statistics(split: Split, *, has_images: bool) -> SplitStatistics:
    summary = split.summary
    all_annotations = [record.annotations for record in split]
    corners = np.concatenate([annotations.corners for annotations in all_annotations])
    class_ids = np.concatenate([annotations.class_ids for annotations in all_annotations])
    object_counts = [entry.object_count for entry in summary.entries]
    class_counts = np.bincount(class_ids, minlength=len(split.class_names))
    areas = np.abs(compute_signed_areas(corners))
    size_indices = np.searchsorted(list(MAX_AREA_BY_SIZE.values()), areas)
    size_counts = np.bincount(size_indices, minlength=len(MAX_AREA_BY_SIZE))
    side_lengths = {}
    if len(areas) > 0:
        side_lengths = {name: float(np.percentile(areas**0.5, percentile)) for name, percentile in _PERCENTILES.items()}
    return SplitStatistics(
        images=len(split),
        objects=summary.object_count,
        ignored_regions=summary.ignored_region_count,
        difficult=sum(int(annotations.difficult.sum()) for annotations in all_annotations),
        images_without_objects=object_counts.count(0),
        most_objects=max(object_counts),
        per_class=dict(zip(split.class_names, class_counts.tolist(), strict=True)),
        per_size=dict(zip(MAX_AREA_BY_SIZE, size_counts.tolist(), strict=True)),
        sides=side_lengths,
        skipped=summary.skipped,
        unreadable=summary.unreadable,
        has_images=has_images,
    )
