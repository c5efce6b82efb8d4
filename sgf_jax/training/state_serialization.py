"""Converts the training state to and from a checkpoint's item `state`, in which everything is stored by name.

The item has the fields of `TrainState` as its keys, and an index that locates each variable in the flat vectors:

    index                                       see `sgf_jax.runs.vector_index`
    variables/kernel                            one vector per parameter group
    opt_state/first_stage/moments/mu/kernel     the names are those in `build_optimizer`, and Optax's field names
    update_count
"""

import jax

from sgf_jax.runs.trees import KeyPath, Tree, TreeMismatchError, check_shapes_match, flatten_tree, unflatten_tree
from sgf_jax.runs.vector_index import (
    INDEX_KEY,
    VectorIndex,
    check_same_variables,
    decode_index,
    encode_index,
    reorder_vector,
)
from sgf_jax.training.step import TrainState

_OPTAX_WRAPPER_FIELD = "inner_state"  # left out of the names, so that they do not depend on how masks are nested


def encode_state(state: TrainState, index: VectorIndex) -> Tree:
    """Returns `state`, whose vectors `index` describes, as nested dictionaries of arrays."""
    return unflatten_tree(_get_named_arrays(state)) | {INDEX_KEY: encode_index(index)}


def decode_state(stored: Tree, abstract_state: TrainState, index: VectorIndex) -> TrainState:
    """Returns the state that `encode_state` encoded, with its vectors in the layout of `index`.

    Raises:
        TreeMismatchError: If a variable or a part of the optimizer is missing, is unexpected or has another shape.
    """
    stored_arrays = flatten_tree(stored)
    encoded_index = stored_arrays.pop((INDEX_KEY,), None)
    if encoded_index is None:
        raise TreeMismatchError(f"{INDEX_KEY} is missing")
    stored_index = decode_index(encoded_index)
    check_same_variables(stored=stored_index, expected=index)
    abstract_arrays = _get_named_arrays(abstract_state)
    check_shapes_match(
        stored={path: array.shape for path, array in stored_arrays.items()},
        expected={path: array.shape for path, array in abstract_arrays.items()},
    )
    arrays = []
    for path in abstract_arrays:
        array = stored_arrays[path]
        group = path[-1]
        if group in index:  # the other arrays are counters
            array = reorder_vector(array, stored_entries=stored_index[group], expected_entries=index[group])
        arrays.append(array)
    return jax.tree.unflatten(jax.tree.structure(abstract_state), arrays)


def _get_named_arrays(state: TrainState) -> dict[KeyPath, jax.Array]:
    """Returns the leaves of `state` by their stored paths, in the order of `jax.tree.leaves`."""
    arrays = {}
    for jax_path, array in jax.tree.leaves_with_path(state):
        names = [jax.tree_util.keystr((key,), simple=True) for key in jax_path]
        path = tuple(name for name in names if name != _OPTAX_WRAPPER_FIELD)
        arrays[path] = array
    return arrays
