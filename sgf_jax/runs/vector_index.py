"""The index that names the contents of a training state's flat vectors.

The training state has one vector per parameter group, because Orbax is slow on thousands of small arrays. A checkpoint
stores this index beside the vectors, and loading looks each variable up by its path. A reordered variable therefore
keeps its values, and a renamed one is reported.
"""

import math
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from jaxtyping import Float, UInt8

from sgf_jax.runs.trees import KeyPath, Shape, check_shapes_match

INDEX_KEY = "index"  # of the encoded index, in the stored state


class IndexEntry(msgspec.Struct, frozen=True):
    """The location of one variable in its group's vector."""

    path: KeyPath  # including the Flax collection
    shape: Shape
    offset: int  # of its first element; the others follow in row-major order


VectorIndex = dict[str, list[IndexEntry]]  # by parameter group


def build_vector_index(shapes_by_group: Mapping[str, Mapping[KeyPath, Shape]]) -> VectorIndex:
    """Returns the index of vectors that concatenate each group's variables in the order of `shapes_by_group`."""
    index: VectorIndex = {}
    for group, shapes in shapes_by_group.items():
        index[group] = []
        offset = 0
        for path, shape in shapes.items():
            index[group].append(IndexEntry(path=path, shape=shape, offset=offset))
            offset += math.prod(shape)
    return index


def encode_index(index: VectorIndex) -> UInt8[np.ndarray, " bytes"]:
    """Returns `index` as JSON in an array, so that the checksum of the state's arrays covers it too."""
    return np.frombuffer(msgspec.json.encode(index), np.uint8)


def decode_index(encoded_index: UInt8[np.ndarray, " bytes"]) -> VectorIndex:
    """Returns the index that `encode_index` encoded."""
    return msgspec.json.decode(encoded_index.tobytes(), type=VectorIndex)


def check_same_variables(stored: VectorIndex, expected: VectorIndex) -> None:
    """Raises a `TreeMismatchError` unless each group has the same paths and shapes in both indices, in any order."""
    for group in sorted(stored.keys() | expected.keys()):
        check_shapes_match(
            stored={entry.path: entry.shape for entry in stored.get(group, [])},
            expected={entry.path: entry.shape for entry in expected.get(group, [])},
        )


def reorder_vector(
    vector: Float[np.ndarray, " n"], stored_entries: Sequence[IndexEntry], expected_entries: Sequence[IndexEntry]
) -> Float[np.ndarray, " n"]:
    """Returns `vector`, which `stored_entries` describe, in the layout of `expected_entries`."""
    if stored_entries == expected_entries:
        return vector
    segments = {entry.path: vector[entry.offset : entry.offset + math.prod(entry.shape)] for entry in stored_entries}
    return np.concatenate([segments[entry.path] for entry in expected_entries])
