"""Reads a file that `torch.save` wrote, without PyTorch and without importing or executing anything that it names.

The file is a zip archive of one pickle and the tensors' storages. Tensors become NumPy arrays. An instance of any other
class becomes a `PickledObject`, which only holds attributes. A pickle that calls a function is refused, unless that
function is one of the constructors of plain data that are replaced here.
"""

import collections
import math
import pickle
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from sgf_jax.errors import UserError

MAX_GIGABYTES = 4  # of uncompressed content; SFFNet-X with its optimizer state takes 0.5 GB

_STORAGE_DTYPES: dict[str, Any] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
# Constructors of values that trainers store beside the weights. They are not called, and their values are discarded.
_DISCARDED_CONSTRUCTORS = {
    "_codecs.encode",
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
    "torch.Size",
    "torch.device",
    "types.SimpleNamespace",
    "ultralytics.utils.IterableSimpleNamespace",
    "builtins.set",
    "__builtin__.set",
}


class PickledObject:
    """The attributes of a pickled instance, whose class is never imported."""

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def read_torch_archive(path: Path) -> Any:
    """Returns the saved object, with arrays for tensors and a `PickledObject` for each module."""
    try:
        with zipfile.ZipFile(path) as archive:
            gigabytes = sum(member.file_size for member in archive.infolist()) / 1e9
            if gigabytes > MAX_GIGABYTES:
                raise UserError(
                    f"{path} has {gigabytes:.1f} GB of uncompressed content, which exceeds the limit of "
                    f"{MAX_GIGABYTES} GB for a checkpoint. Save only the model's state_dict()."
                )
            return _DataUnpickler(archive, path).load()
    except (UserError, OSError):
        raise
    except Exception as error:  # a corrupt pickle can raise any type
        raise UserError(
            f"{path} is corrupt, or was not written by torch.save in PyTorch 1.6 or later ({error!r})."
        ) from error


def list_module_tensors(module: PickledObject, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yields the names and tensors that the pickled `nn.Module` would have in its state dict."""
    attributes = vars(module)
    tensors = attributes["_parameters"] | attributes["_buffers"]
    for name, tensor in tensors.items():
        if tensor is not None:
            yield prefix + name, tensor
    for name, child in attributes["_modules"].items():
        if child is not None:
            yield from list_module_tensors(child, prefix=f"{prefix}{name}.")


class _DataUnpickler(pickle.Unpickler):
    """Unpickles an archive's data.pkl, with an inert substitute for every class and function that it names."""

    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        (pickle_name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        super().__init__(archive.open(pickle_name))
        self._archive = archive
        self._path = path
        self._storage_prefix = pickle_name.removesuffix(".pkl")
        self._storages: dict[str, np.ndarray] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Returns the substitute for the global `module.name`.

        Each substitute is immutable or newly created, so that a pickle cannot modify an object that outlives the load.
        """
        qualified_name = f"{module}.{name}"
        if module == "torch" and name in _STORAGE_DTYPES:
            return name
        if qualified_name == "collections.OrderedDict":
            return collections.OrderedDict
        if qualified_name == "torch._utils._rebuild_tensor_v2":
            return lambda storage, offset, shape, strides, *_: _view_storage(storage, offset, shape, strides)
        if qualified_name in ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor

        # Pickle creates an ordinary instance with `__new__` alone, so `__init__` runs only for a function call.
        def reject_function_call(*_: object) -> None:
            if qualified_name not in _DISCARDED_CONSTRUCTORS:
                raise UserError(
                    f"{self._path} was refused, because loading it would call {qualified_name}. Nothing was executed. "
                    "If you trust the file, save the model's state_dict() with torch.save or safetensors."
                )

        return type("PickledInstance", (PickledObject,), {"__init__": reject_function_call})

    def persistent_load(self, persistent_id: Any) -> np.ndarray:
        """Returns a storage as a flat array. PyTorch's ID is ("storage", storage type, key, device, element count)."""
        _, storage_type, key, *_ = persistent_id
        if key not in self._storages:
            content = self._archive.read(f"{self._storage_prefix}/{key}")
            self._storages[key] = np.frombuffer(content, dtype=_STORAGE_DTYPES[storage_type])
        return self._storages[key]


def _view_storage(storage: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """Returns a tensor as a view of `storage`. `offset` and `strides` count elements.

    NumPy raises a `ValueError` if the view extends beyond the storage.
    """
    if math.prod(shape) > storage.size:  # a stride of 0 could describe a tensor of any size
        raise ValueError(f"a tensor of shape {shape} is larger than its storage of {storage.size} elements")
    byte_strides = [stride * storage.itemsize for stride in strides]
    byte_offset = offset * storage.itemsize
    return np.ndarray(shape, storage.dtype, buffer=storage.view(np.uint8), offset=byte_offset, strides=byte_strides)
