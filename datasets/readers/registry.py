"""Chooses the reader for a data set: the module that `data.reader` names, or else a built-in one."""

import importlib
from pathlib import Path
from types import ModuleType

from sgf_jax.datasets.readers import coco, dota, dronevehicle, uavdt, visdrone, yolo
from sgf_jax.datasets.source import DatasetSource
from sgf_jax.errors import UserError
from sgf_jax.media.files import list_subdirectories
from sgf_jax.schema.sections import DataConfig

# If a directory is in two formats, the earlier reader is used.
_FILE_READERS = (yolo, coco)  # these also accept the path of a file
_BUILT_IN_READERS = (visdrone, dronevehicle, uavdt, dota, *_FILE_READERS)
_MAX_SEARCH_DEPTH = 2  # a download or an export may be nested in this many directories


def find_dataset(path: Path, config: DataConfig) -> DatasetSource:
    """Returns the data set at `path`, or in the nearest directory below it that holds one.

    Raises:
        UserError: If `config.reader` is not a valid reader, or if there is no data set, or several at the same depth.
    """
    custom_reader = _import_reader(config.reader) if config.reader else None
    candidate_paths = [path]
    for _ in range(_MAX_SEARCH_DEPTH + 1):
        sources = {}
        for candidate_path in candidate_paths:
            if custom_reader:
                source = _detect_custom_format(custom_reader, candidate_path, config)
            else:
                source = _detect_built_in_format(candidate_path, config)
            if source:
                sources[candidate_path] = source
        if len(sources) > 1:
            raise UserError(f"{path} holds several data sets: {', '.join(map(str, sources))}. Give one of them.")
        if sources:
            return next(iter(sources.values()))
        candidate_paths = [child for parent in candidate_paths for child in list_subdirectories(parent)]
    raise UserError(_describe_detection_failure(path, custom_reader))


def _import_reader(module_name: str) -> ModuleType:
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise UserError(
            f"data.reader={module_name} cannot be imported ({type(error).__name__}: {error}). It must be the name of a "
            "working Python module on PYTHONPATH, such as my_reader for my_reader.py."
        ) from error
    if not callable(getattr(module, "detect_dataset", None)):
        location = getattr(module, "__file__", None) or "the module"
        raise UserError(
            f"data.reader={module_name} is not a reader: {location} must define detect_dataset(path, config)."
        )
    return module


def _detect_built_in_format(path: Path, config: DataConfig) -> DatasetSource | None:
    readers = _BUILT_IN_READERS if path.is_dir() else _FILE_READERS
    for reader in readers:
        if source := reader.detect_dataset(path, config):
            return source
    return None


def _detect_custom_format(reader: ModuleType, path: Path, config: DataConfig) -> DatasetSource | None:
    source = reader.detect_dataset(path, config)
    if source is None:
        return None
    if not isinstance(source, DatasetSource):
        raise UserError(
            f"data.reader={config.reader}: detect_dataset must return a DatasetSource or None, but returned "
            f"{type(source).__name__} for {path}."
        )
    return source if source.splits else None


def _describe_detection_failure(path: Path, custom_reader: ModuleType | None) -> str:
    if custom_reader is None:
        layouts = "".join(f"\n  {reader.LAYOUT}" for reader in _BUILT_IN_READERS)
        return (
            f"{path}: no labeled data set was detected. For a custom format, set --config.data.reader. The built-in "
            f"formats are:{layouts}"
        )
    message = f"{path}: data.reader={custom_reader.__name__} detected no data set."
    if layout := getattr(custom_reader, "LAYOUT", ""):
        message += f" It expects {layout}."
    return message
