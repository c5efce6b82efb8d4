"""Writes an export directory. Its files are staged, and moved into place only after they are verified."""

import contextlib
import importlib.util
import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from sgf_jax.datasets.manifest import MANIFEST_FILE, DataManifest
from sgf_jax.errors import UserError
from sgf_jax.exports.parity import ExportRunner, ParityError, check_parity, measure_parity_with_jax
from sgf_jax.exports.settings import build_export_settings
from sgf_jax.exports.sgf_portable.settings import MAX_STRIDE
from sgf_jax.exports.to_authors import check_authors_architecture, write_state_dict
from sgf_jax.inference.prepared_image import PreparedImage
from sgf_jax.models.build import build_model
from sgf_jax.runs.authors_checkpoint import is_authors_checkpoint, read_authors_checkpoint
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.runs.weights import EXPORT_SETTINGS_FILE, load_model
from sgf_jax.schema.defaults import Target
from sgf_jax.structures import ImageSize

# PyTorch and ONNX are optional, so the modules that need them are imported inside functions.
if TYPE_CHECKING:
    from sgf_jax.exports.sgf_portable.detection_model import DetectionModel as TorchModel

_REQUIRED_PACKAGES = {
    "pytorch": ("torch",),
    "onnx": ("torch", "onnx", "onnxscript", "onnxruntime"),
    "authors": (),
}
_SOURCE_DIRECTORY = Path(__file__).parent
_PORTABLE_PACKAGE = "sgf_portable"
# The modules of the portable package that do not import PyTorch, which are all that the ONNX example needs.
_ONNX_EXAMPLE_MODULES = (
    "__init__",
    "arrays",
    "boxes",
    "nms",
    "postprocessing",
    "preprocessing",
    "resizing",
    "settings",
    "tiles",
)
_MODEL_MODULE_SOURCE = f'''"""An exported sgf-jax model. It needs only torch and safetensors.

model = load(directory)
prepared_image = prepare(model.settings, rgb)  # uint8 of shape (height, width, 3); for a pair, also infrared=...
boxes, scores, labels = finish(model.settings, prepared_image, *model(*prepared_image.inputs))
"""

from {_PORTABLE_PACKAGE}.build import load
from {_PORTABLE_PACKAGE}.nms import rotated_nms
from {_PORTABLE_PACKAGE}.postprocessing import finish
from {_PORTABLE_PACKAGE}.preprocessing import prepare

__all__ = ["finish", "load", "prepare", "rotated_nms"]
'''
_VERIFICATION_HEIGHT_RATIO = 0.75  # a non-square input reveals code that confuses height and width


def export(
    run: str | Path,
    target: Target,
    output_directory: str | Path,
    size: tuple[int, int] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> ParityError:
    """Exports a model, and returns the difference between the export's detections and JAX's.

    Args:
        run: A run directory, a PyTorch export or a checkpoint of the SFFNet authors.
        target: The format to write.
        output_directory: A directory that is empty or does not exist.
        size: The width and height of the ONNX input. The default is the input size for a typical training image.
        overrides: Config fields to change, by dotted name.

    Raises:
        UserError: If the model cannot be exported to `target`, or the export fails verification.
    """
    output_directory = Path(output_directory).expanduser()
    _check_arguments(target, output_directory, size)
    run_directory = RunDirectory(run)
    if run_directory.exists():
        # These checks precede loading, so that a user's block is rejected even if its module cannot be imported.
        stored_metadata = run_directory.read_metadata()
        build_export_settings(stored_metadata)
        if target == "authors":
            check_authors_architecture(stored_metadata.config, run)
    metadata, variables = load_model(run, overrides)
    manifest = run_directory.read_manifest()

    if target == "authors":
        check_authors_architecture(metadata.config, run)
        source_state_dict = read_authors_checkpoint(run).state_dict if is_authors_checkpoint(run) else {}
        with _stage_directory(output_directory, manifest) as staging_directory:
            write_state_dict(metadata, variables, staging_directory, source_state_dict)
        return ParityError(score=0.0, pixels=0.0)  # the file holds bit-identical weights

    from sgf_jax.exports.torch_model import build_torch_model

    torch_model = build_torch_model(metadata, variables)
    float32_config = msgspec.structs.replace(metadata.config, precision="float32")
    jax_model = build_model(float32_config, num_classes=len(metadata.class_names))
    # An ONNX export cannot be scored with `sgf eval`, so it needs no manifest.
    with _stage_directory(output_directory, manifest if target == "pytorch" else None) as staging_directory:
        if target == "onnx":
            input_size = ImageSize(*size) if size else compute_default_onnx_size(metadata)
            run_export = _write_onnx_files(torch_model, input_size, staging_directory)
        else:
            input_size = _compute_verification_size(metadata)
            run_export = _write_pytorch_files(torch_model, staging_directory)
        parity_error = measure_parity_with_jax(
            run_export, jax_model, variables, max_detections=metadata.config.eval.max_detections, size=input_size
        )
        check_parity(parity_error)
    return parity_error


def compute_default_onnx_size(metadata: RunMetadata) -> ImageSize:
    """Returns the input size that `predict` uses for a typical training image, or for each of its tiles.

    A run of format 1 does not record its image size, and gets a square that fits `eval.image_size`.
    """
    if metadata.training_image_size is None:
        side_length = _compute_max_input_side(metadata)
        return ImageSize(width=side_length, height=side_length)
    width, height = metadata.training_image_size
    image = np.zeros((height, width, 3), np.uint8)  # its pages are allocated only where the first tile reads them
    letterboxed_image = PreparedImage({"rgb": image}, ("rgb",), metadata).get_letterboxed_tile()
    return ImageSize.from_shape(letterboxed_image.pixels.shape)


def _compute_verification_size(metadata: RunMetadata) -> ImageSize:
    """Returns the input size at which a PyTorch export is compared with JAX."""
    width = _compute_max_input_side(metadata)
    stride_count = max(math.floor(width * _VERIFICATION_HEIGHT_RATIO / MAX_STRIDE), 1)
    return ImageSize(width=width, height=stride_count * MAX_STRIDE)


def _compute_max_input_side(metadata: RunMetadata) -> int:
    """Returns the long side of a network input at prediction, with its padding."""
    eval_config = metadata.config.eval
    return MAX_STRIDE * math.ceil((eval_config.image_size + eval_config.min_padding) / MAX_STRIDE)


def _check_arguments(target: Target, output_directory: Path, size: tuple[int, int] | None) -> None:
    missing_packages = [name for name in _REQUIRED_PACKAGES[target] if importlib.util.find_spec(name) is None]
    if missing_packages:
        raise UserError(
            f"Exporting to {target} needs {', '.join(missing_packages)}. Run: pip install 'sgf-jax[{target}]'"
        )
    if size and target != "onnx":
        raise UserError(f"--size is for --to onnx, but --to is {target}. A PyTorch module takes any input size.")
    # An earlier export is never overwritten, because its weights may have been fine-tuned since.
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise UserError(f"{output_directory} is not empty. Remove it, or choose another --out.")


@contextlib.contextmanager
def _stage_directory(output_directory: Path, manifest: DataManifest | None) -> Iterator[Path]:
    """Yields a temporary directory, whose files move into `output_directory` if no exception is raised.

    `manifest` is stored without its file names, so that scoring the export can recognize training images.
    """
    staging_directory = output_directory / ".partial"
    staging_directory.mkdir(parents=True)
    try:
        if manifest:
            (staging_directory / MANIFEST_FILE).write_text(manifest.remove_names().encode(), encoding="utf-8")
        yield staging_directory
        # export.json identifies a directory as an export, so it moves last.
        for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == EXPORT_SETTINGS_FILE):
            path.rename(output_directory / path.name)
    finally:
        shutil.rmtree(staging_directory)


def _write_pytorch_files(torch_model: "TorchModel", directory: Path) -> ExportRunner:
    """Writes a PyTorch export, and returns a function that runs the weights and settings that were written."""
    from sgf_jax.exports.sgf_portable.build import load
    from sgf_jax.exports.torch_model import create_torch_runner

    torch_model.save(directory)
    _copy_sources((_SOURCE_DIRECTORY / _PORTABLE_PACKAGE).rglob("*.py"), directory)
    (directory / "model.py").write_text(_MODEL_MODULE_SOURCE)
    return create_torch_runner(load(directory))


def _write_onnx_files(torch_model: "TorchModel", size: ImageSize, directory: Path) -> ExportRunner:
    """Writes an ONNX export with its example script, and returns a function that runs the ONNX file."""
    from sgf_jax.exports.to_onnx import create_onnx_runner, write_onnx

    model_path = directory / "model.onnx"
    write_onnx(torch_model, size, model_path)
    module_paths = [_SOURCE_DIRECTORY / _PORTABLE_PACKAGE / f"{name}.py" for name in _ONNX_EXAMPLE_MODULES]
    _copy_sources([_SOURCE_DIRECTORY / "example.py", *module_paths], directory)
    (directory / EXPORT_SETTINGS_FILE).write_text(json.dumps(torch_model.settings, indent=2) + "\n")
    return create_onnx_runner(model_path)


def _copy_sources(source_paths: Iterable[Path], directory: Path) -> None:
    """Copies files of this package into `directory`, and keeps their relative paths."""
    for source_path in source_paths:
        destination_path = directory / source_path.relative_to(_SOURCE_DIRECTORY)
        destination_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_path, destination_path)
