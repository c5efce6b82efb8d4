"""Writes and reads one Orbax checkpoint, without involving other hosts.

Both directions use Orbax's v0 API. Its v1 API identifies a host by its distributed ID, which differs from
`jax.process_index()` on a TPU pod, and waits for all hosts when it saves.
"""

import contextlib
import json
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from sgf_jax.runs.directory import CHECKPOINT_METADATA, write_text_atomically
from sgf_jax.runs.trees import Tree

_OCDBT_MANIFEST = "manifest.ocdbt"


class _BlockingCompositeHandler(ocp.handlers.CompositeCheckpointHandler):
    """Waits for the writes of all items before it raises the error of one.

    The base class raises at the first failure. The other items' threads would then write into a directory that the
    caller is deleting, and print tracebacks at exit.
    """

    async def async_save(self, directory: epath.Path, args: ocp.args.Composite) -> list[Any]:
        futures = await super().async_save(directory, args)
        with contextlib.ExitStack() as stack:  # it calls every callback, even after one has raised
            for future in futures or []:
                stack.callback(future.result)
        return []


@ocp.args.register_with_handler(_BlockingCompositeHandler, for_save=True, for_restore=True)
class _BlockingCompositeArgs(ocp.args.Composite):
    """Orbax requires each handler class to have a registered class of arguments."""


def write_checkpoint(path: Path, items: dict[str, Tree], metadata: dict[str, Any]) -> None:
    """Writes a checkpoint, and reads it back. Raises an exception if an item does not read back as written.

    Args:
        path: The checkpoint's directory, which must not exist.
        items: Trees of NumPy arrays, by the name of their subdirectory.
        metadata: JSON values. The key `checksums` is added, with the checksum of each item.
    """
    options = _get_single_host_options()
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for name in items:
        registry.add(name, ocp.args.PyTreeSave, _create_item_handler())
    handler = _BlockingCompositeHandler(
        handler_registry=registry, composite_options=ocp.CompositeOptions(multiprocessing_options=options)
    )
    save_args = _BlockingCompositeArgs(**{name: ocp.args.PyTreeSave(tree) for name, tree in items.items()})
    checksums = {name: compute_checksum(tree) for name, tree in items.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        _create_glob_safe_link(path.parent) as parent,
        ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer,
    ):
        checkpointer.save(parent / path.name, save_args, custom_metadata=metadata | {"checksums": checksums})
    for name, checksum in read_metadata(path)["checksums"].items():
        read_item(path, name, expected_checksum=checksum)


def read_item(path: Path, name: str, *, expected_checksum: int | None) -> Tree:
    """Returns an item of the checkpoint at `path`, as NumPy arrays in the structure in which they were saved.

    Raises:
        ValueError: If `expected_checksum` is not None, and the arrays have another checksum.
    """
    with _create_merged_view(path / name) as directory, contextlib.closing(_create_item_handler()) as handler:
        tree = handler.restore(epath.Path(directory), args=ocp.args.PyTreeRestore())
    if expected_checksum is not None and compute_checksum(tree) != expected_checksum:
        raise ValueError("checksum mismatch")
    return tree


def read_metadata(path: Path) -> dict[str, Any]:
    """Returns the custom metadata of the checkpoint at `path`."""
    return json.loads((path / CHECKPOINT_METADATA).read_bytes()).get("custom_metadata") or {}


def update_metadata(path: Path, changes: dict[str, Any]) -> None:
    """Merges `changes` into the custom metadata of the checkpoint at `path`, atomically."""
    content = json.loads((path / CHECKPOINT_METADATA).read_bytes())
    content["custom_metadata"] = read_metadata(path) | changes
    write_text_atomically(path / CHECKPOINT_METADATA, json.dumps(content))


def compute_checksum(tree: Tree) -> int:
    """Returns the CRC-32 of all arrays, in the order of sorted keys. TensorStore verifies only its own index."""
    checksum = 0
    for array in jax.tree.leaves(tree):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def _get_single_host_options() -> ocp.options.MultiprocessingOptions:
    """Returns options under which Orbax does not wait for other hosts. Every host holds the complete state."""
    process_index = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=process_index, active_processes={process_index})


def _create_item_handler() -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(use_zarr3=True, multiprocessing_options=_get_single_host_options())


@contextlib.contextmanager
def _create_glob_safe_link(directory: Path) -> Iterator[Path]:
    """Yields a symbolic link to `directory`. Orbax uses its path as a glob pattern, in which brackets are special."""
    with tempfile.TemporaryDirectory(prefix="sgf-checkpoint-") as temporary_directory:
        link = Path(temporary_directory, "link")
        link.symlink_to(directory.absolute())
        yield link


@contextlib.contextmanager
def _create_merged_view(item_directory: Path) -> Iterator[Path]:
    """Yields a directory of links to an item's files, including its per-process database if that was never merged.

    Under a path with brackets, release 0.1.0 left each item without its top-level manifest.
    """
    paths_by_name = {path.name: path for path in item_directory.iterdir()}
    process_directories = [path for name, path in paths_by_name.items() if name.startswith("ocdbt.process_")]
    if _OCDBT_MANIFEST not in paths_by_name and len(process_directories) == 1:
        paths_by_name |= {path.name: path for path in process_directories[0].iterdir()}
    with tempfile.TemporaryDirectory(prefix="sgf-checkpoint-") as temporary_directory:
        for name, path in paths_by_name.items():
            Path(temporary_directory, name).symlink_to(path.absolute())
        yield Path(temporary_directory)
