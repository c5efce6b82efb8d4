"""Converts SFFNet's variables to and from the state dict of its authors' PyTorch model.

Each of their tensors is mapped to indices into one Flax array. Gathering at those indices converts in one direction,
and scattering in the other. No value is computed, so a round trip is bit-identical.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Int

from sgf_jax.console import truncate_list
from sgf_jax.errors import UserError
from sgf_jax.models.detection_model import Variables
from sgf_jax.models.sffnet.ldconv import BASE_POINTS
from sgf_jax.schema.sffnet import BINS, POOL_SIZES

StateDict = dict[str, np.ndarray]

BATCH_COUNTER = "num_batches_tracked"  # a buffer of PyTorch's BatchNorm that Flax does not have
TORCH_KERNEL_AXES = (3, 2, 0, 1)  # transposes a kernel from Flax's HWIO to PyTorch's OIHW

_MAX_LISTED_MISMATCHES = 4

# The index of each top-level module in the authors' `nn.Sequential`.
_LAYER_INDICES = {
    "backbone/stem": 0,
    "backbone/down2": 1,
    "backbone/c2": 2,
    "backbone/down3": 3,
    "backbone/c3": 4,
    "backbone/down4": 5,
    "backbone/c4": 6,
    "backbone/down5": 7,
    "backbone/c5": 8,
    "backbone/sppf": 9,
    "backbone/psa": 10,
    "neck/l3": 11,
    "neck/l4": 12,
    "neck/l5": 13,
    "neck/t4": 16,
    "neck/t3": 19,
    "neck/ldconv": 20,
    "neck/wpm": 22,
    "neck/p3": 23,
    "neck/down4": 24,
    "neck/p4": 26,
    "neck/down5": 27,
    "neck/p5": 29,
}
_HEAD_LAYER = "model.30"
_HEAD_PREFIXES = {"one_to_many": "", "one_to_one": "one2one_"}
_HEAD_LEVELS = ("p3", "p4", "p5")

# Patterns of our module paths inside a top-level module, and their replacements. The first match applies.
_MODULE_RULES = [
    (r"ldconv/offsets", "p_conv"),
    (r"ldconv/merge/conv", "conv.0"),
    (r"ldconv/merge/norm", "conv.1"),
    (r"wpm/prepare", "m.in_conv.0"),
    (r"wpm/mix", "m.out_conv"),
    (r"wpm/point", "m.dw_1x1"),
    (r"wpm/row", "m.dw_1x31"),
    (r"wpm/column", "m.dw_31x1"),
    (r"wpm/square", "m.dw_31x31"),
    (r"psa/attention/qkv", "attn.qkv"),
    (r"psa/attention/project", "attn.proj"),
    (r"psa/attention/position", "attn.pe"),
    (r"psa/expand", "ffn.0"),
    (r"psa/reduce", "ffn.1"),
    (r"\w+/inner(\d+)/first", r"m.\1.cv1"),
    (r"\w+/inner(\d+)/second", r"m.\1.cv2"),
    (r"\w+/inner(\d+)/local", r"m.\1.local_conv"),
    (r"\w+/inner(\d+)/merge", r"m.\1.final_conv"),
    *((rf"\w+/inner(\d+)/reduce{size}", rf"m.\1.features.{index}.1") for index, size in enumerate(POOL_SIZES)),
    *((rf"\w+/inner(\d+)/mix{size}", rf"m.\1.features.{index}.2") for index, size in enumerate(POOL_SIZES)),
    (r"\w+/inner(\d+)/deie/high", r"m.\1.ees.{branch}.out_conv"),
    (r"\w+/inner(\d+)/deie", r"m.\1.ees.{branch}"),
    (r"\w+/inner(\d+)", r"m.\1"),
    (r"\w+/(split|widen|reduce)", "cv1"),
    (r"\w+/(merge|shrink)", "cv2"),
    (r"\w+", ""),
]
# Maps the modules of one pyramid level of a head to the authors' branch, and to their index in that branch.
_HEAD_MODULES = {
    "box0": ("cv2", "0"),
    "box1": ("cv2", "1"),
    "box": ("cv2", "2"),
    "class0_depthwise": ("cv3", "0.0"),
    "class0": ("cv3", "0.1"),
    "class1_depthwise": ("cv3", "1.0"),
    "class1": ("cv3", "1.1"),
    "class": ("cv3", "2"),
}
_CONV_BN_LAYER_NAMES = {"conv": "conv", "norm": "bn"}  # of the two layers of a ConvBNAct
_LEAF_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
    "branch_weights": "scale_weights.{branch}",
}
_DEIE_WEIGHT_NAMES = ("weight_x", "weight_edge", "weight_enhanced_edge")  # of its terms, in order
# Their state dict also holds two constants: LDConv's base points, and the values of the box distribution's bins.
_CONSTANT_TENSORS: StateDict = {
    "model.20.p_n": BASE_POINTS.T.reshape(1, -1, 1, 1).astype(np.int64),
    f"{_HEAD_LAYER}.dfl.conv.weight": np.arange(BINS, dtype=np.float32).reshape(1, BINS, 1, 1),
}


class _TensorMapping(NamedTuple):
    """One tensor of the state dict, as a selection of one Flax array's elements."""

    name: str  # the key in the state dict
    path: tuple[str, ...]  # of the array in the Flax variables
    indices: Int[np.ndarray, "*shape"]  # into the flattened Flax array, in the tensor's shape


def convert_to_state_dict(variables: Variables) -> StateDict:
    """Returns the authors' state dict, with its constant buffers and with BatchNorm's counters at 0."""
    arrays = flatten_dict(variables)
    state_dict = dict(_CONSTANT_TENSORS)
    for mapping in _iterate_mappings(variables):
        array = np.asarray(arrays[mapping.path])
        state_dict[mapping.name] = np.ascontiguousarray(np.take(array, mapping.indices))
        if mapping.path[-1] == "mean":  # one per BatchNorm layer
            state_dict[mapping.name.replace("running_mean", BATCH_COUNTER)] = np.zeros((), np.int64)
    return state_dict


def convert_from_state_dict(
    state_dict: Mapping[str, np.ndarray], abstract_variables: Variables, source: str
) -> Variables:
    """Returns the authors' state dict as float32 variables with the shapes of `abstract_variables`.

    Raises:
        UserError: If a tensor is missing, unexpected or of another shape. The message names the file as `source`.
    """
    arrays = {path: np.empty(leaf.shape, np.float32) for path, leaf in flatten_dict(abstract_variables).items()}
    unused_names = {name for name in state_dict if name not in _CONSTANT_TENSORS and not name.endswith(BATCH_COUNTER)}
    mismatches = []
    for name, path, indices in _iterate_mappings(abstract_variables):
        unused_names.discard(name)
        if name not in state_dict:
            mismatches.append(f"{name} is missing")
        elif state_dict[name].shape != indices.shape:
            mismatches.append(f"{name} has shape {state_dict[name].shape}, expected {indices.shape}")
        else:
            np.put(arrays[path], indices, state_dict[name].astype(np.float32))
    mismatches += [f"{name} is unexpected" for name in sorted(unused_names)]
    if mismatches:
        details = "; ".join(truncate_list(mismatches, max_count=_MAX_LISTED_MISMATCHES))
        raise UserError(
            f"{source} does not match the released SFFNet: {details}. "
            "Save the complete model before fusing its BatchNorm layers."
        )
    return unflatten_dict(arrays)


def _iterate_mappings(variables: Variables) -> Iterator[_TensorMapping]:
    """Yields the mapping of each tensor that has a counterpart in `variables`, of which only the shapes are read."""
    for path, leaf in flatten_dict(variables).items():
        _, component, *module_path, leaf_name = path
        module_name = _convert_module_path(component, module_path)
        indices = np.arange(leaf.size).reshape(leaf.shape)
        if leaf_name == "weights":
            # DEIE's weights are one array of shape (terms, branches) here, and one tensor per element there.
            for (term, branch), index in np.ndenumerate(indices):
                name = f"{module_name.format(branch=branch)}.{_DEIE_WEIGHT_NAMES[term]}"
                yield _TensorMapping(name, path, indices=np.array([index]))
            continue
        name_template = f"{module_name}.{_LEAF_NAMES[leaf_name]}"
        relative_path = "/".join([*module_path, leaf_name])
        # We store the four pooled branches in one array, concatenated along the output channels.
        branch_count = len(POOL_SIZES) if "{branch}" in name_template else 1
        for branch, branch_indices in enumerate(np.split(indices, branch_count, axis=-1)):
            name = name_template.format(branch=branch)
            yield _TensorMapping(name, path, indices=_convert_layout(branch_indices, relative_path))


def _convert_layout(array: np.ndarray, relative_path: str) -> np.ndarray:
    """Returns a Flax array with the authors' axes. `relative_path` starts below the backbone, the neck or a head."""
    point_count = len(BASE_POINTS)
    if relative_path.startswith("ldconv/offsets"):
        # Our offsets are (dy, dx) per point. Theirs are all dy and then all dx.
        array = array.reshape(*array.shape[:-1], point_count, 2).swapaxes(-1, -2).reshape(array.shape)
    if relative_path == "ldconv/merge/conv/kernel":
        # We concatenate the points along the input channels. They put the points on the kernel's rows.
        array = array.reshape(point_count, 1, -1, array.shape[-1])
    if relative_path.endswith("branch_weights"):
        return array.reshape(1, -1, 1, 1)
    return array.transpose(TORCH_KERNEL_AXES) if array.ndim == 4 else array


def _convert_module_path(component: str, module_path: Sequence[str]) -> str:
    """Returns the authors' dotted name of a module. It contains `{branch}` where ours holds all pooled branches.

    Args:
        component: `backbone`, `neck` or the name of a head.
        module_path: The names of the nested modules inside that component.
    """
    top_module = module_path[0]
    layer_name = ""
    # LDConv's convolution and BatchNorm are numbered instead, so _MODULE_RULES has rules for them.
    if module_path[-1] in _CONV_BN_LAYER_NAMES and top_module != "ldconv":
        layer_name = _CONV_BN_LAYER_NAMES[module_path[-1]]
        module_path = module_path[:-1]
    if component in _HEAD_PREFIXES:
        level_name, _, head_module = top_module.partition("_")
        level_index = _HEAD_LEVELS.index(level_name)
        branch_name, layer_index = _HEAD_MODULES[head_module]
        names = [_HEAD_LAYER, _HEAD_PREFIXES[component] + branch_name, str(level_index), layer_index]
    else:
        top_module_index = _LAYER_INDICES[f"{component}/{top_module}"]
        names = [f"model.{top_module_index}", _apply_module_rules("/".join(module_path))]
    return ".".join(name for name in [*names, layer_name] if name)


def _apply_module_rules(module_path: str) -> str:
    """Returns the authors' name of a module relative to its top-level module, which is empty for that module itself."""
    for pattern, replacement in _MODULE_RULES:
        match = re.fullmatch(pattern, module_path)
        if match:
            return match.expand(replacement)
    raise ValueError(f"The module {module_path} has no counterpart in the authors' model.")
