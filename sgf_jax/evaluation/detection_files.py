"""Evaluates detections that are stored in files, and reads the file that assigns images to groups."""

import collections
import contextlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sgf_jax.boxes.tables import UNKNOWN_CLASS, DetectionTable, EvaluationInputs
from sgf_jax.console import get_logger, truncate_list
from sgf_jax.datasets.index import DatasetIndex, split_image_name
from sgf_jax.datasets.split import Split
from sgf_jax.errors import UserError
from sgf_jax.evaluation.protocols import choose_default_protocol, compute_detailed_scores
from sgf_jax.evaluation.scores import Scores
from sgf_jax.formats.registry import read_detections
from sgf_jax.formats.spreadsheet import read_cells
from sgf_jax.media.files import normalize_unicode
from sgf_jax.outputs import PARTIAL_MARKER, list_results
from sgf_jax.schema.defaults import SUBMISSION_THRESHOLD

logger = get_logger(__name__)

_MAX_EXPECTED_MIN_SCORE = 0.02  # if all scores are higher, a score threshold has probably removed detections


def score_file(path: Path, split: Split, protocol: str | None = None, groups: Path | None = None) -> Scores:
    """Returns the metrics of stored detections against the ground truth of `split`, with all breakdowns.

    Args:
        path: A file or directory of detections, in any format that has scores.
        split: The annotated split.
        protocol: The protocol's name, or None for the data set's default.
        groups: A CSV file that assigns images to groups, as described in `read_groups`.
    """
    check_has_annotations(split)
    dataset_index = DatasetIndex(split)
    image_indices_by_group = read_groups(groups, dataset_index) if groups else {}
    _check_prediction_finished(path)
    detections, is_rotated, is_visdrone_file = read_detections(path, dataset_index)
    _check_class_names(path, detections, dataset_index)
    _log_detection_summary(detections, image_count=len(split))

    if protocol == "visdrone":
        _load_image_sizes(dataset_index)  # this protocol clips ignored regions to the image
    inputs = EvaluationInputs.from_annotations(
        split.class_names, dataset_index.annotations, dataset_index.known_sizes, detections
    )
    if protocol == "visdrone" and is_visdrone_file:
        # The toolkit keeps each file's first 500 rows, so restore the files' order in place of the order by score.
        inputs = inputs._replace(detections=detections[np.argsort(detections.image_indices, kind="stable")])
    if not protocol:
        protocol = choose_default_protocol(dataset_index.info, inputs.ground_truth, rotated_detections=is_rotated)
    return compute_detailed_scores(inputs, protocol, image_indices_by_group)


def check_has_annotations(split: Split) -> None:
    """Raises a `UserError` if `split` has no ground-truth objects."""
    if not split.summary.object_count:
        raise UserError(f"The {split.name} split has no labeled objects to score against. Check its label files.")


def _check_prediction_finished(path: Path) -> None:
    """Raises a `UserError` if `path` is output of an interrupted `sgf predict`.

    `path` may be that command's output directory, a format's subdirectory of it, or a file in either.
    """
    absolute_path = path.absolute()
    for directory in (absolute_path, *absolute_path.parents[:2]):
        if not (directory / PARTIAL_MARKER).is_file():
            continue
        result_paths = [directory / name for name in list_results(directory, "predict")]
        if any(result_path.is_relative_to(absolute_path) for result_path in result_paths):
            raise UserError(f"{path} lacks some of its images. Repeat the `sgf predict` command to finish it.")


def _check_class_names(path: Path, detections: DetectionTable, dataset_index: DatasetIndex) -> None:
    """Warns about detected classes that the data set lacks, or raises a `UserError` if it has none of them."""
    unknown_names = ", ".join(truncate_list(sorted(dataset_index.class_index.unknown_names)))
    if not unknown_names:
        return
    if (detections.class_ids == UNKNOWN_CLASS).all():
        known_names = ", ".join(truncate_list(dataset_index.split.class_names))
        raise UserError(f"{path} has only the classes {unknown_names}, but the data set's classes are {known_names}.")
    logger.warning("These classes are not scored, because the data set lacks them: %s.", unknown_names)


def _log_detection_summary(detections: DetectionTable, image_count: int) -> None:
    detected_image_count = len(np.unique(detections.image_indices))
    logger.info("%d detections, in %d of the %d images", len(detections), detected_image_count, image_count)
    if len(detections) and detections.scores.min() > _MAX_EXPECTED_MIN_SCORE:
        logger.warning(
            f"The lowest score is {detections.scores.min():.3g}, so these detections were probably filtered by a score "
            f"threshold, which lowers AP. For scoring, predict with --threshold {SUBMISSION_THRESHOLD}."
        )


def _load_image_sizes(dataset_index: DatasetIndex) -> None:
    """Fills `dataset_index.known_sizes` for all images that are readable. Scoring does not require the image files."""
    for image_index in range(len(dataset_index.split)):
        with contextlib.suppress(UserError):
            dataset_index.get_image_size(image_index)


def read_groups(path: Path, dataset_index: DatasetIndex) -> dict[str, list[int]]:
    """Returns the image indices of each group in a CSV file.

    A row has the name of an image or a directory, followed by one or more group names, which are case-insensitive. The
    first row may be a header. Names that the split lacks only cause a warning, so that one file can serve all splits.
    """
    split = dataset_index.split
    image_indices_by_directory = _index_images_by_directory(dataset_index)
    image_indices_by_group = collections.defaultdict[str, list[int]](list)
    first_spellings: dict[str, str] = {}  # by case-folded group name
    missing_names = []
    for row, (line_number, (name, *group_cells)) in enumerate(read_cells(path)):
        location = f"{path}, line {line_number}"
        may_be_header = row == 0
        group_names = [normalize_unicode(cell) for cell in group_cells if cell]
        if not name and may_be_header:
            continue  # pandas leaves the header of its index column empty
        if not name or not group_names:
            raise UserError(f"{location}: expected an image or a directory, a comma, and a group name.")
        if dataset_index.find_image_indices(name):
            image_indices = [dataset_index.get_image_index(name, location)]
        else:
            image_indices = _find_images_in_directory(name, image_indices_by_directory)
        if not image_indices:
            if not may_be_header:
                missing_names.append(name)
            continue
        for group_name in group_names:
            first_spelling = first_spellings.setdefault(group_name.casefold(), group_name)
            image_indices_by_group[first_spelling] += image_indices
    if not image_indices_by_group:
        raise UserError(f"{path} names no image of the {split.name} split, such as {split[0].name}.")
    if missing_names:
        examples = ", ".join(truncate_list(missing_names, 3))
        logger.warning("%s names images or directories that are not in the %s split: %s.", path, split.name, examples)
    return dict(image_indices_by_group)


def _index_images_by_directory(dataset_index: DatasetIndex) -> dict[str, list[int]]:
    """Returns image indices by directory. An image is listed under its directories both on disk and in its split."""
    image_indices_by_directory = collections.defaultdict[str, list[int]](list)
    for image_index, entry in enumerate(dataset_index.split.summary.entries):
        files = dataset_index.files[image_index]
        file_path = str(files[0]) if files else ""  # prepared records have no files
        directories = {_join_directory_parts(split_image_name(name)[:-1]) for name in (file_path, entry.name)}
        for directory in directories:
            image_indices_by_directory[directory].append(image_index)
    return image_indices_by_directory


def _find_images_in_directory(name: str, image_indices_by_directory: dict[str, list[int]]) -> list[int]:
    """Returns the images whose directory has `name` as one component, or as several consecutive ones."""
    substring = _join_directory_parts(part for part in split_image_name(name) if part)
    matching_indices = []
    for directory, image_indices in image_indices_by_directory.items():
        if substring in directory:
            matching_indices += image_indices
    return matching_indices


def _join_directory_parts(parts: Iterable[str]) -> str:
    """Returns "/a/b/". With the outer slashes, a substring test matches only entire components."""
    return "/".join(["", *parts, ""])
