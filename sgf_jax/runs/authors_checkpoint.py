"""Reads a checkpoint of the SFFNet authors' implementation: a `.pt` file, or a state dict as `.safetensors`."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors

from sgf_jax.console import get_logger
from sgf_jax.datasets.readers import visdrone
from sgf_jax.errors import UserError
from sgf_jax.media.text_tables import read_text
from sgf_jax.runs.authors_layout import StateDict
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.runs.torch_archive import PickledObject, list_module_tensors, read_torch_archive
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.sffnet import NOMINAL_REPEATS, SFFNetConfig

logger = get_logger(__name__)

STATE_DICT_FILE = "state_dict.safetensors"
METADATA_KEY = "sgf_jax"  # the entry of a safetensors header that holds the content of run.json

_FILE_SUFFIXES = (".pt", ".pth", ".safetensors")
_WRAPPER_PREFIX_PATTERN = re.compile(r"^(module\.|_orig_mod\.)+")
# The entries of a trainer's checkpoint that can hold the model, by priority. The authors' trainer validates the EMA
# weights, and moves them to `model` when it finishes.
_MODEL_KEYS = ("ema", "model", "state_dict")
# The output channels of these kernels are C3's width, C5's width and the number of classes.
_C3_KERNEL = "model.3.conv.weight"
_C5_KERNEL = "model.8.cv2.conv.weight"
_CLASS_KERNEL = "model.30.cv3.0.2.weight"
_C3_BLOCK_KERNEL_PATTERN = re.compile(r"model\.4\.m\.\d+\.local_conv\.conv\.weight")  # one per MDDC block of C3
_NOMINAL_C3_WIDTH = 256  # at model.width=1
_NOMINAL_C3_REPEATS = NOMINAL_REPEATS[1]  # at model.depth=1
_TRAINING_SCALE = 640 / 1360  # the authors train at 640 pixels, and a typical VisDrone image is 1360 pixels wide


class AuthorsCheckpoint(NamedTuple):
    """The content of a checkpoint file.

    Attributes:
        path: The local file.
        state_dict: Its tensors, under the authors' names.
        class_names: Empty if the file has none.
        run_metadata: That of the source run if `sgf export` wrote the file, and otherwise None.
    """

    path: Path
    state_dict: StateDict
    class_names: tuple[str, ...]
    run_metadata: RunMetadata | None


def is_authors_checkpoint(location: str | Path) -> bool:
    """Returns whether `location` names a checkpoint file, or a directory that `sgf export --to authors` wrote."""
    directory = RunDirectory(location)
    if directory.exists():  # it has a run.json
        return False
    if directory.exists(STATE_DICT_FILE):
        return True
    return str(location).lower().endswith(_FILE_SUFFIXES) and not directory.path.is_dir()


def read_authors_checkpoint(location: str | Path) -> AuthorsCheckpoint:
    """Returns the checkpoint at a location that `is_authors_checkpoint` accepts.

    Raises:
        UserError: If the file is missing, is corrupt, would execute code or holds another model.
    """
    directory = RunDirectory(location)
    file_name = STATE_DICT_FILE
    if not directory.exists(file_name):
        parent_location, file_name = os.path.split(location)  # `Path` would collapse a URL's double slash
        directory = RunDirectory(parent_location)
    path = directory.fetch(file_name)
    if not path.is_file():
        raise UserError(f"{location}: no such file.")
    checkpoint = _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_pickle(path)
    state_dict = {remove_wrapper_prefixes(name): tensor for name, tensor in checkpoint.state_dict.items()}
    for name in (_C3_KERNEL, _C5_KERNEL, _CLASS_KERNEL):
        if name not in state_dict or state_dict[name].ndim != 4 or state_dict[name].size == 0:
            raise UserError(
                f"{location} is not a checkpoint of the SFFNet authors' model: it has no kernel {name}. "
                "For a run or a PyTorch export, pass its directory."
            )
    return checkpoint._replace(state_dict=state_dict)


def remove_wrapper_prefixes(name: str) -> str:
    """Returns a state dict key without the prefixes that DistributedDataParallel and torch.compile add."""
    return _WRAPPER_PREFIX_PATTERN.sub("", name)


def infer_run_metadata(checkpoint: AuthorsCheckpoint) -> RunMetadata:
    """Returns the metadata with which `checkpoint` predicts.

    A file that `sgf export` wrote has its run's metadata. Any other gets the `paper` recipe, with the depth, the width
    and the number of classes that its tensors imply.
    """
    state_dict = checkpoint.state_dict
    class_names = _choose_class_names(checkpoint, class_count=len(state_dict[_CLASS_KERNEL]))
    stored_metadata = checkpoint.run_metadata
    if stored_metadata and isinstance(stored_metadata.config.model, SFFNetConfig):
        # Only the scale is taken from the stored `model` section, because its `block` could name any module to import.
        stored_model = stored_metadata.config.model
        paper_config = _load_paper_config(
            depth=stored_model.depth, width=stored_model.width, max_channels=stored_model.max_channels
        )
        config = msgspec.structs.replace(stored_metadata.config, model=paper_config.model)
        return dataclasses.replace(stored_metadata, config=config, class_names=class_names)

    c3_block_kernels = [name for name in state_dict if _C3_BLOCK_KERNEL_PATTERN.fullmatch(name)]
    depth = round(max(len(c3_block_kernels), 1) / _NOMINAL_C3_REPEATS, ndigits=2)
    width = len(state_dict[_C3_KERNEL]) / _NOMINAL_C3_WIDTH
    max_channels = round(len(state_dict[_C5_KERNEL]) / width)
    return RunMetadata(
        config=_load_paper_config(depth=depth, width=width, max_channels=max_channels),
        class_names=class_names,
        training_scale=_TRAINING_SCALE,
        training_images="",
        second_stage_from=0,
    )


def _load_paper_config(*, depth: float, width: float, max_channels: int) -> ExperimentConfig:
    overrides = {"model.depth": depth, "model.width": width, "model.max_channels": max_channels}
    return load_config("sffnet:n,paper", overrides)


def _choose_class_names(checkpoint: AuthorsCheckpoint, class_count: int) -> tuple[str, ...]:
    """Returns the names in a `.names` file beside the checkpoint, or else the checkpoint's, or else default names."""
    names_path = checkpoint.path.with_suffix(".names")
    class_names = checkpoint.class_names
    if names_path.is_file():
        class_names = tuple(line.strip() for line in read_text(names_path).strip().splitlines())
    if not class_names:
        if class_count == len(visdrone.CLASS_NAMES):
            class_names = visdrone.CLASS_NAMES
            fallback_description = "assumed to be those of VisDrone"
        else:
            class_names = tuple(str(class_id) for class_id in range(class_count))
            fallback_description = "numbered"
        logger.warning(
            f"{checkpoint.path} has no class names, so its {class_count} classes are {fallback_description}. "
            f"To name them, write one name per line in {names_path}."
        )
    distinct_names = set(class_names) - {""}
    if len(class_names) != class_count or len(distinct_names) != class_count:
        raise UserError(
            f"{checkpoint.path} has {class_count} classes, but its class names are {list(class_names)}. Write "
            f"{class_count} distinct names in {names_path}, one per line."
        )
    return class_names


def _read_safetensors(path: Path) -> AuthorsCheckpoint:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            state_dict = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
            header = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is corrupt ({error}). Restore it from a copy.") from error
    if METADATA_KEY not in header:
        return AuthorsCheckpoint(path, state_dict, class_names=(), run_metadata=None)
    run_metadata = RunMetadata.parse(header[METADATA_KEY].encode(), str(path))
    return AuthorsCheckpoint(path, state_dict, class_names=run_metadata.class_names, run_metadata=run_metadata)


def _read_pickle(path: Path) -> AuthorsCheckpoint:
    model = _select_model(read_torch_archive(path))
    try:
        tensors = dict(list_module_tensors(model)) if isinstance(model, PickledObject) else model
        state_dict = {str(name): tensor for name, tensor in tensors.items() if isinstance(tensor, np.ndarray)}
        stored_names = getattr(model, "names", ())  # a list, or a dict by class ID
        class_names = tuple(str(stored_names[class_id]) for class_id in range(len(stored_names)))
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} holds neither a PyTorch module nor a state dict ({error!r}).") from error
    return AuthorsCheckpoint(path, state_dict, class_names=class_names, run_metadata=None)


def _select_model(saved_object: Any) -> Any:
    """Returns the module or state dict in a trainer's checkpoint, or `saved_object` if it is not such a checkpoint."""
    if isinstance(saved_object, Mapping):
        for key in _MODEL_KEYS:
            if saved_object.get(key) is not None:
                return saved_object[key]
    return saved_object
