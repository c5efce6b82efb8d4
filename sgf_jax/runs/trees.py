"""Nested dictionaries of arrays, as checkpoints store them. The launchers import this module, so it avoids JAX."""

from collections.abc import Mapping
from typing import Any

from sgf_jax.console import truncate_list

Tree = dict[str, Any]
KeyPath = tuple[str, ...]
Shape = tuple[int, ...]

_MAX_LISTED_MISMATCHES = 3


class TreeMismatchError(ValueError):
    """The stored arrays do not have the names or the shapes that the model needs."""


def flatten_tree(tree: Mapping[str, Any], prefix: KeyPath = ()) -> dict[KeyPath, Any]:
    """Returns the leaves of `tree` by their paths, each preceded by `prefix`. Empty dictionaries are dropped."""
    leaves = {}
    for key, value in tree.items():
        path = (*prefix, key)
        if isinstance(value, Mapping):
            leaves.update(flatten_tree(value, prefix=path))
        else:
            leaves[path] = value
    return leaves


def unflatten_tree(leaves: Mapping[KeyPath, Any]) -> Tree:
    """Returns the nested dictionaries that have these `leaves` at their paths."""
    tree: Tree = {}
    for (*parent_keys, key), value in leaves.items():
        subtree = tree
        for parent_key in parent_keys:
            subtree = subtree.setdefault(parent_key, {})
        subtree[key] = value
    return tree


def collect_shapes(tree: Tree) -> dict[KeyPath, Shape]:
    """Returns the shape of each array of `tree`, by path."""
    return {path: array.shape for path, array in flatten_tree(tree).items()}


def check_shapes_match(stored: Mapping[KeyPath, Shape], expected: Mapping[KeyPath, Shape]) -> None:
    """Raises a `TreeMismatchError` that names the differences, unless both have the same paths and shapes."""
    mismatches = []
    for path, expected_shape in expected.items():
        if path not in stored:
            mismatches.append(f"{'/'.join(path)} is missing")
        elif stored[path] != expected_shape:
            mismatches.append(f"{'/'.join(path)} has shape {stored[path]}, expected {expected_shape}")
    mismatches += [f"{'/'.join(path)} is unexpected" for path in stored if path not in expected]
    if mismatches:
        raise TreeMismatchError("; ".join(truncate_list(mismatches, max_count=_MAX_LISTED_MISMATCHES)))
