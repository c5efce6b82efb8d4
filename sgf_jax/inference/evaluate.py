"""Runs a detector on a labeled split, on one or several hosts, and scores its detections."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.boxes.tables import UNKNOWN_CLASS, BoxTable, DetectionTable, EvaluationInputs
from sgf_jax.console import ProgressBar, truncate_list
from sgf_jax.datasets.dataset import Dataset, is_prepared_records
from sgf_jax.datasets.index import ClassIndex, DatasetIndex
from sgf_jax.datasets.partition import open_scored_split
from sgf_jax.datasets.settings import check_data_settings, check_no_holdout
from sgf_jax.datasets.split import Split
from sgf_jax.distributed import hosts
from sgf_jax.errors import UserError
from sgf_jax.evaluation.detection_files import check_has_annotations, read_groups
from sgf_jax.evaluation.protocols import choose_default_protocol, compute_detailed_scores, compute_scores
from sgf_jax.evaluation.scores import Scores
from sgf_jax.inference.detector import DecodeMode, Detector, NonFiniteScoresError
from sgf_jax.inference.prepared_image import PreparedImage
from sgf_jax.prefetch import prefetch_map
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.schema.trust import check_code_trusted
from sgf_jax.structures import Annotations, ImageSize, Modality, Record

_READER_FIELD = "data.reader"


class _IndexedRecord(NamedTuple):
    image_index: int  # in the split
    record: Record


class _GroundTruth(NamedTuple):
    """What scoring needs of a record. It omits the encoded images, so that they are freed after decoding."""

    image_index: int
    annotations: Annotations
    size: ImageSize


def open_split_for_run(
    run: str | Path, detector: Detector, data: str | Path, name: str, overridden_fields: Collection[str]
) -> tuple[Split, list[str]]:
    """Returns the split on which to score a run, and the names of the split's images that the run trained on.

    The data set is opened with the run's `data` config. A reader module that this names is imported only if the user
    has named it too, because a run may come from someone else.

    Args:
        run: The location that `detector` was loaded from.
        detector: The run's model, with the user's overrides in its config.
        data: The data set's location.
        name: The split's name.
        overridden_fields: The dotted names of the config fields that the user set.
    """
    run_directory = RunDirectory(run)
    if not is_prepared_records(data):
        requested = {_READER_FIELD: detector.config.data.reader} if _READER_FIELD in overridden_fields else {}
        check_code_trusted(detector.config, _READER_FIELD, requested=requested, run=run_directory)
    dataset = Dataset(data, config=detector.config.data, alignment=detector.alignment)
    check_data_settings(dataset, overridden_fields, split_name=name)
    check_no_holdout(dataset, overridden_fields, reason="a run is scored on the images that it held out")
    return open_scored_split(dataset, name, run_directory.read_manifest(), detector.metadata.training_images)


def validate(detector: Detector, split: Split) -> Scores:
    """Returns the scores under the default protocol, without the breakdowns of `evaluate`."""
    (inputs,) = detect_split(detector, split)
    return compute_scores(inputs, choose_protocol(detector, split, inputs))


def evaluate(detector: Detector, split: Split, protocol: str | None = None, groups: Path | None = None) -> Scores:
    """Returns the scores with all their breakdowns.

    Args:
        detector: The trained model.
        split: The labeled images.
        protocol: The scoring protocol. By default, it follows from the data.
        groups: A CSV file that assigns images to groups, which are also scored separately.
    """
    hosts.check_equal_across_hosts((split.summary.entries, detector.config), "images, labels or settings")
    images_by_group = read_groups(groups, DatasetIndex(split)) if groups else {}
    (inputs,) = detect_split(detector, split)
    scores = compute_detailed_scores(inputs, protocol or choose_protocol(detector, split, inputs), images_by_group)
    return dataclasses.replace(scores, modalities=list_shared_modalities(detector, split))


def detect_split(
    detector: Detector, split: Split, multi_label_modes: Sequence[bool] = (True,)
) -> list[EvaluationInputs]:
    """Returns the split's ground truth and detections, once for each value of `multi_label` in `multi_label_modes`.

    All hosts must call it. Each runs the network on its shard of the images, and all get the complete result.
    """
    dataset_class_ids = check_scorable(detector.classes, split)
    detector.check_modalities(list_shared_modalities(detector, split) or split.modalities)
    image_indices = hosts.get_host_shard(len(split))
    modes = [DecodeMode(detector.config.eval.min_score, multi_label=value) for value in multi_label_modes]
    local_inputs: list[EvaluationInputs] = []
    local_error = None
    try:
        local_inputs = _detect_shard(detector, split, image_indices, modes, dataset_class_ids)
    except Exception as error:
        local_error = error
    _raise_on_all_hosts(local_error)
    return [_gather_inputs(inputs) for inputs in local_inputs]


def check_scorable(class_names: Sequence[str], split: Split) -> Int[np.ndarray, " classes"]:
    """Returns the data set's class ID for each of a model's `class_names`, or `UNKNOWN_CLASS` if it lacks that name.

    Raises:
        UserError: If `split` has no annotations, or none of the classes.
    """
    check_has_annotations(split)
    class_index = ClassIndex(split.class_names)
    dataset_class_ids = np.array([class_index.get_class_id(name) for name in class_names])
    if (dataset_class_ids == UNKNOWN_CLASS).all():
        model_classes = ", ".join(truncate_list(class_names))
        dataset_classes = ", ".join(truncate_list(split.class_names))
        raise UserError(f"The model detects {model_classes}, but the data has only {dataset_classes}.")
    return dataset_class_ids


def list_shared_modalities(detector: Detector, split: Split) -> list[Modality]:
    """Returns the modalities of `split` that the model takes."""
    return [modality for modality in split.modalities if modality in detector.model.modalities]


def choose_protocol(detector: Detector, split: Split, inputs: EvaluationInputs) -> str:
    """Returns the name of the default scoring protocol for this model and data."""
    return choose_default_protocol(split.summary.info, inputs.ground_truth, rotated_detections=detector.model.rotated)


def _detect_shard(
    detector: Detector,
    split: Split,
    image_indices: range,
    modes: Sequence[DecodeMode],
    dataset_class_ids: Int[np.ndarray, " classes"],
) -> list[EvaluationInputs]:
    """Returns the ground truth and the detections of the images at `image_indices`, once for each of `modes`."""
    modalities = list_shared_modalities(detector, split)

    def prepare_record(item: _IndexedRecord) -> tuple[_GroundTruth, PreparedImage]:
        images = split.decode_images(item.record, modalities)
        ground_truth = _GroundTruth(item.image_index, item.record.annotations, item.record.size)
        return ground_truth, PreparedImage(images, detector.model.modalities, detector.metadata)

    records = (_IndexedRecord(index, split[index]) for index in image_indices)
    tagged_images = prefetch_map(prepare_record, records, pixels=lambda item: math.prod(item.record.size))
    annotations = []
    image_sizes = []
    tables_by_mode: list[list[DetectionTable]] = [[] for _ in modes]
    with ProgressBar(f"Scoring {split.name}", total=len(image_indices), unit="images") as progress:
        for ground_truth, detections_by_mode in detector.detect_in_modes(tagged_images, modes, progress.advance):
            annotations.append(ground_truth.annotations)
            image_sizes.append(ground_truth.size)
            for tables, detections in zip(tables_by_mode, detections_by_mode, strict=True):
                table = DetectionTable.from_arrays(
                    image_indices=ground_truth.image_index,
                    class_ids=dataset_class_ids[detections.labels],
                    corners=boxes_to_corners(detections.boxes.astype(float)),
                    scores=detections.scores,
                )
                tables.append(table)
    return [
        EvaluationInputs.from_annotations(
            split.class_names,
            annotations,
            image_sizes,
            detections=DetectionTable.concatenate(tables),
            first_image_index=image_indices.start,
        )
        for tables in tables_by_mode
    ]


def _raise_on_all_hosts(local_error: Exception | None) -> None:
    """Raises an exception on every host if any host has a `local_error`.

    All hosts must take the same branch, so that the primary host can save a checkpoint before training ends. Other
    errors take precedence over `NonFiniteScoresError`, which the trainer handles separately.
    """
    has_nan_scores = isinstance(local_error, NonFiniteScoresError)
    has_other_error = local_error is not None and not has_nan_scores
    nan_flags, other_error_flags = hosts.all_gather(np.array([[has_nan_scores, has_other_error]])).T
    if local_error is not None and has_other_error:
        raise local_error
    if other_error_flags.any():
        raise UserError("Scoring failed on another host: see its output.")
    if nan_flags.any():
        raise NonFiniteScoresError


def _gather_inputs(local_inputs: EvaluationInputs) -> EvaluationInputs:
    """Returns the concatenation of all hosts' `local_inputs`."""
    size_array = hosts.all_gather(np.array(local_inputs.image_sizes, int).reshape(-1, 2))
    return EvaluationInputs(
        class_names=local_inputs.class_names,
        image_sizes=[ImageSize(width, height) for width, height in size_array.tolist()],
        ground_truth=_gather_table(local_inputs.ground_truth),
        ignored_regions=_gather_table(local_inputs.ignored_regions),
        detections=_gather_table(local_inputs.detections),
    )


def _gather_table[Table: BoxTable](local_table: Table) -> Table:
    column_names = [field.name for field in dataclasses.fields(local_table)]
    return type(local_table)(**{name: hosts.all_gather(getattr(local_table, name)) for name in column_names})
