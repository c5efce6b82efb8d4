"""Converts a model's variables to and from one flat vector per parameter group.

The optimizer and the EMA then need a few operations, where a thousand separate arrays would need thousands of small
ones to be compiled and launched. Each vector concatenates its group's variables in the sorted order of their paths.
"""

import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from sgf_jax.models.detection_model import DetectionModel, Variables, get_abstract_variables
from sgf_jax.runs.trees import KeyPath, Shape
from sgf_jax.runs.vector_index import VectorIndex, build_vector_index

FlatVariables = dict[str, Float[Array, " _n"]]  # by parameter group

STATISTICS = "statistics"  # the group of the variables that are not parameters: BatchNorm's running statistics


def flatten_variables(model: DetectionModel, variables: Variables) -> FlatVariables:
    """Returns one vector for each group that `variables` has. They may be a subset of the model's collections."""
    vectors = {}
    for group, arrays in _group_variables(model, variables).items():
        vectors[group] = jnp.concatenate([jnp.ravel(array) for array in arrays.values()])
    # Without the barrier, XLA copies each concatenation into all of its consumers.
    return jax.lax.optimization_barrier(vectors)


def unflatten_variables(model: DetectionModel, vectors: Mapping[str, Array]) -> Variables:
    """Returns the nested variables that `flatten_variables` flattened. NumPy vectors give NumPy arrays."""
    arrays: dict[KeyPath, Array] = {}
    for group, abstract_arrays in _group_variables(model, get_abstract_variables(model)).items():
        vector = vectors[group]
        end_offsets = list(itertools.accumulate(array.size for array in abstract_arrays.values()))
        # NumPy vectors stay on the host. JAX splits in one operation, whose gradient is one concatenation.
        array_module = np if isinstance(vector, np.ndarray) else jnp
        segments = array_module.split(vector, end_offsets[:-1])
        for (path, abstract_array), segment in zip(abstract_arrays.items(), segments, strict=True):
            arrays[path] = segment.reshape(abstract_array.shape)
    return unflatten_dict(arrays)


def build_model_index(model: DetectionModel) -> VectorIndex:
    """Returns the path, shape and offset of each variable in the vectors of `flatten_variables`."""
    shapes_by_group = {}
    for group, abstract_arrays in _group_variables(model, get_abstract_variables(model)).items():
        shapes_by_group[group] = {path: array.shape for path, array in abstract_arrays.items()}
    return build_vector_index(shapes_by_group)


def list_kernel_shapes(model: DetectionModel) -> list[Shape]:
    """Returns the shapes of the variables in the vector `kernel`, in their order."""
    return [entry.shape for entry in build_model_index(model)["kernel"]]


def _group_variables(model: DetectionModel, variables: Variables) -> dict[str, dict[KeyPath, Array]]:
    """Returns the arrays of `variables` by group, and within a group by sorted path."""
    groups: dict[str, dict[KeyPath, Array]] = {}
    for path, array in sorted(flatten_dict(variables).items()):
        collection = path[0]
        group = model.get_parameter_group(path[1:]) if collection == "params" else STATISTICS
        groups.setdefault(group, {})[path] = array
    return groups
