"""The commands as Python functions, whose keywords are the commands' flags.

In every function, `overrides` holds config values by dotted field name, such as `{"train.epochs": 15}`, and a user's
mistake raises `UserError`. Each function imports only what it needs, so that its command starts sooner.
"""

import dataclasses
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from sgf_jax.cache import get_cache_directory
from sgf_jax.console import get_logger, truncate_list
from sgf_jax.errors import UserError
from sgf_jax.schema.defaults import Format, Protocol, Target
from sgf_jax.schema.loading import load_config, load_data_config
from sgf_jax.structures import ImageSize

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from sgf_jax.datasets.dataset import Dataset
    from sgf_jax.evaluation.scores import Scores
    from sgf_jax.exports.parity import ParityError
    from sgf_jax.inference.summary import PredictionSummary
    from sgf_jax.reports.inspection import Inspection
    from sgf_jax.reports.model_info import ModelInfo

logger = get_logger(__name__)

Location = str | Path  # runs and records may also be URLs
Overrides = Mapping[str, Any] | None

# Prefixes of the fields that concern annotations and scores, and not prediction.
_SCORING_ONLY_FIELDS = (
    "eval.min_score",
    "data.reader",
    "data.labels",
    "data.holdout",
    "data.infrared_folder",
    "data.skip_unreadable",
)


def inspect(data: Location, *, out: Location | None = None, overrides: Overrides = None) -> "Inspection":
    """Checks every annotation and image of a data set, and returns its statistics.

    Pictures of some samples are written into the directory `out`, or by default into the cache.
    """
    from sgf_jax.reports.inspection import inspect_dataset

    dataset = _open_dataset(data, overrides)
    if out is None:
        output_directory = get_cache_directory() / "sheets" / f"{dataset.path.resolve().stem}-sheets"
        shutil.rmtree(output_directory, ignore_errors=True)
    else:
        output_directory = _expand_path(out)
    return inspect_dataset(dataset, output_directory)


def prepare(data: Location, *, out: Location, overrides: Overrides = None) -> dict[str, int]:
    """Writes a data set as TFDS records into the directory or URL `out`, and returns each split's number of images."""
    from sgf_jax.datasets.split import find_cross_split_duplicates

    splits = _open_dataset(data, overrides).prepare(out)
    for split in splits:
        logger.info("%s", split)
    for message in truncate_list(find_cross_split_duplicates(splits)):
        logger.warning("%s", message)
    return {split.name: len(split) for split in splits}


def info(
    config: "str | ConfigDict", *, classes: int = 10, depth: int = 1, size: int = 640, overrides: Overrides = None
) -> "ModelInfo":
    """Returns the parameters and the FLOPs of the model that `config` describes.

    Args:
        config: A shipped config such as "sffnet:n", a file's name, or a ConfigDict.
        classes: The number of classes.
        depth: The levels of nested modules that are listed.
        size: The side of the square input image, a multiple of 32.
        overrides: Config values by dotted field name.
    """
    from sgf_jax.models.build import build_model
    from sgf_jax.reports.model_info import measure_model

    if min(classes, depth, size) < 1 or size % 32 != 0:
        raise UserError(
            f"classes={classes}, depth={depth} and size={size} must be positive, and size a multiple of 32."
        )
    model = build_model(load_config(config, overrides), num_classes=classes)
    return measure_model(model, side_length=size, depth=depth)


def train(
    config: "str | ConfigDict",
    data: Location,
    workdir: Location,
    *,
    init: Location | None = None,
    overrides: Overrides = None,
) -> None:
    """Trains a model in `workdir`, or resumes the run that is there.

    Args:
        config: A shipped config such as "sffnet:n", a file's name, or a ConfigDict.
        data: A data set's directory, its data.yaml or COCO JSON, or prepared records.
        workdir: The run's directory or URL.
        init: A trained model to fine-tune.
        overrides: Config values by dotted field name.
    """
    # A mistake in the config is reported before the seconds that importing JAX takes.
    validated_config = load_config(config, overrides)
    from sgf_jax.training import loop

    loop.train(validated_config, data=data, workdir=workdir, init=init, overridden_fields=tuple(overrides or ()))


def evaluate(
    run: Location,
    data: Location,
    *,
    split: str = "val",
    protocol: Protocol | None = None,
    groups: Location | None = None,
    tile: int | None = None,
    overrides: Overrides = None,
) -> "Scores":
    """Runs a trained model on a labeled split, and returns its scores.

    Args:
        run: A run, a PyTorch export, or a checkpoint of the SFFNet authors.
        data: The data set.
        split: The split's name.
        protocol: The scoring protocol. By default, it follows from the data.
        groups: A CSV file of images or directories and their groups, which are also scored separately.
        tile: A tile's side in the image's pixels, or 0 for no tiles. By default, large images are tiled.
        overrides: Values of the `eval` and `data` fields, and of `precision`.
    """
    from sgf_jax.inference import evaluate as evaluation
    from sgf_jax.inference.detector import Detector

    _check_choice("protocol", protocol, choices=Protocol)
    detector = Detector.load(run, overrides, tile=tile)
    labeled_split, trained_images = evaluation.open_split_for_run(
        run, detector, data, split, overridden_fields=overrides or ()
    )
    logger.info("%s", labeled_split)
    groups_path = _expand_path(groups) if groups else None
    scores = evaluation.evaluate(detector, labeled_split, protocol=protocol, groups=groups_path)
    return dataclasses.replace(scores, trained_images=trained_images)


def score(
    detections: Location,
    data: Location,
    *,
    split: str | None = None,
    protocol: Protocol | None = None,
    groups: Location | None = None,
    overrides: Overrides = None,
) -> "Scores":
    """Returns the scores of any detector's output, which is a file or a directory in a format that `predict` writes.

    The default split is val, or else test, or else the first one. The other arguments are those of `evaluate`.
    """
    from sgf_jax.datasets.partition import open_labels_for_scoring
    from sgf_jax.evaluation.detection_files import score_file

    _check_choice("protocol", protocol, choices=Protocol)
    dataset = _open_dataset(data, overrides)
    if not split:
        split = next(name for name in ("val", "test", *dataset.split_names) if name in dataset.split_names)
    labeled_split = open_labels_for_scoring(dataset, split)
    logger.info("%s", labeled_split)
    groups_path = _expand_path(groups) if groups else None
    return score_file(_expand_path(detections), labeled_split, protocol=protocol, groups=groups_path)


def predict(
    run: Location,
    sources: Location | Sequence[Location] = (),
    *,
    out: Location,
    infrared: Location | Sequence[Location] = (),
    formats: Format | Sequence[Format] = (),
    threshold: float | None = None,
    tile: int | None = None,
    pictures: bool = True,
    explain: bool = False,
    overrides: Overrides = None,
) -> "PredictionSummary":
    """Detects objects in images and videos, writes detections.jsonl and pictures into `out`, and returns a summary.

    Args:
        run: A run, a PyTorch export, or a checkpoint of the SFFNet authors.
        sources: RGB images, videos, directories or glob patterns.
        out: The output directory.
        infrared: The infrared files, which are paired with the RGB files by name.
        formats: Further result formats, each of which is written into `out`/FORMAT.
        threshold: The minimum score. The default is 0.25, and 0.001 in the formats `visdrone` and `dota`.
        tile: A tile's side in the image's pixels, or 0 for no tiles. By default, large images are tiled.
        pictures: Whether to write each image and video with its boxes drawn.
        explain: Whether to write heat maps of the network's features too.
        overrides: Values of the `eval` and `data` fields, and of `precision`.
    """
    from sgf_jax.inference import predict as prediction
    from sgf_jax.inference.detector import Detector
    from sgf_jax.inference.sources import find_inputs

    format_names = [formats] if isinstance(formats, str) else formats
    for format_name in format_names:
        _check_choice("format", format_name, choices=Format)
    for field_name in overrides or ():
        if field_name.startswith(_SCORING_ONLY_FIELDS):
            raise UserError(f"{field_name} has no effect on prediction. It is for `sgf eval`.")
    detector = Detector.load(run, overrides, tile=tile)
    inputs = find_inputs(
        sources=[_expand_path(source) for source in _list_locations(sources)],
        infrared=[_expand_path(source) for source in _list_locations(infrared)],
        name_parts=detector.config.data.pairing,
        modalities=detector.model.modalities,
    )
    return prediction.predict(
        detector,
        inputs,
        output_directory=_expand_path(out),
        threshold=threshold,
        formats=format_names,
        pictures=pictures,
        explain=explain,
    )


def export(
    run: Location, *, to: Target, out: Location, size: tuple[int, int] | None = None, overrides: Overrides = None
) -> "ParityError":
    """Writes a PyTorch module, an ONNX file or the SFFNet authors' state dict into the directory `out`.

    `size` is the ONNX input's width and height. The result holds the largest differences from the JAX model's outputs.
    """
    from sgf_jax.exports import directory

    _check_choice("to", to, choices=Target)
    input_size = ImageSize(*size) if size else None
    return directory.export(run, target=to, output_directory=out, size=input_size, overrides=overrides)


def report(
    runs: Location | Sequence[Location],
    *,
    data: Location | None = None,
    out: Location | None = None,
    split: str = "val",
    protocol: Protocol | None = None,
    tile: int | None = None,
    overrides: Overrides = None,
) -> Path:
    """Writes an HTML page about the runs to the file `out`, and returns its path.

    By default, each run is scored on the data that it was trained on. The other arguments are those of `evaluate`.
    """
    from sgf_jax.reports.report import write_report

    _check_choice("protocol", protocol, choices=Protocol)
    return write_report(
        [str(run) for run in _list_locations(runs)],
        data=data,
        output_path=_expand_path(out) if out else None,
        split=split,
        protocol=protocol,
        tile=tile,
        overrides=overrides,
    )


def _open_dataset(data: Location, overrides: Overrides) -> "Dataset":
    """Opens a data set for the commands that take `data` fields and no config."""
    from sgf_jax.datasets.dataset import Dataset
    from sgf_jax.datasets.settings import check_data_settings

    dataset = Dataset(data, config=load_data_config(overrides or {}))
    check_data_settings(dataset, field_names=overrides or ())
    return dataset


def _list_locations(locations: Location | Sequence[Location]) -> Sequence[Location]:
    return [locations] if isinstance(locations, str | os.PathLike) else locations


def _expand_path(location: Location) -> Path:
    return Path(location).expanduser()


def _check_choice(parameter_name: str, value: str | None, choices: Any) -> None:
    """Raises a `UserError` unless `value` is None or a member of the `Literal` type `choices`."""
    if value is not None and value not in get_args(choices):
        raise UserError(f"{parameter_name}={value!r} is not one of {', '.join(get_args(choices))}.")
