"""Counts a model's trainable parameters, and the FLOPs and activations of its learned convolutions.

Linear layers are 1 x 1 convolutions here, so they are included. Normalization, attention products, fixed filters and
FFTs are not. The counts come from tracing the model with abstract shapes, so nothing is compiled or run.
"""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.core import ShapedArray

from sgf_jax.models.detection_model import DetectionModel, get_abstract_variables
from sgf_jax.ops.backend import use_implementation
from sgf_jax.structures import ImageSize


class Cost(NamedTuple):
    """A module's number of trainable parameters, and its FLOPs, which are twice its multiply-adds."""

    parameters: int
    flops: int


class _TracedConvolution(NamedTuple):
    module_path: list[str]
    kernel_shape: tuple[int, ...]  # height, width, input channels per group, output channels
    output_element_count: int


def count_training_parameters(model: DetectionModel) -> int:
    """Returns the number of trainable parameters, including those of the modules that only training uses."""
    return sum(leaf.size for leaf in jax.tree.leaves(get_abstract_variables(model)["params"]))


def count_modules(model: DetectionModel, size: int, depth: int = 1) -> dict[str, Cost]:
    """Returns the cost of each module that inference uses, by module path and in execution order.

    Args:
        model: The model to trace.
        size: The side length of the one square input image, in pixels.
        depth: The number of path components to group by: 1 gives `backbone`, and 2 gives `backbone/c2`.
    """
    flop_counts = collections.Counter[str]()
    for convolution in _trace_convolutions(model, ImageSize(width=size, height=size)):
        if set(convolution.module_path).isdisjoint(model.training_only_modules):
            module_name = "/".join(convolution.module_path[:depth])
            multiply_adds_per_output = math.prod(convolution.kernel_shape[:-1])
            flop_counts[module_name] += 2 * multiply_adds_per_output * convolution.output_element_count

    parameter_counts = collections.Counter[str]()
    for path, parameter in flatten_dict(get_abstract_variables(model)["params"]).items():
        if set(path).isdisjoint(model.training_only_modules):
            parameter_counts["/".join(path[:depth])] += parameter.size

    module_names = flop_counts | parameter_counts  # modules without a convolution come last
    return {name: Cost(parameters=parameter_counts[name], flops=flop_counts[name]) for name in module_names}


def count_activations(model: DetectionModel, size: ImageSize) -> int:
    """Returns the number of elements that the convolutions output for one image, to estimate a step's memory."""
    return sum(convolution.output_element_count for convolution in _trace_convolutions(model, size))


def _trace_convolutions(model: DetectionModel, size: ImageSize) -> Iterator[_TracedConvolution]:
    """Yields the convolutions of inference on one image, in execution order."""
    width, height = size
    images = jax.ShapeDtypeStruct((1, height, width, model.input_channels), jnp.uint8)
    variables = get_abstract_variables(model)
    # The plain implementation traces each convolution as one primitive, and named calls record its module's path.
    with use_implementation("plain"), nn.override_named_call(enable=True):
        jaxpr = jax.make_jaxpr(model.module.apply)(variables, images)
    for equation in jaxpr.eqns:
        if equation.primitive is not jax.lax.conv_general_dilated_p:
            continue
        _, kernel = equation.invars
        (output,) = equation.outvars
        _root_name, *module_path = str(equation.source_info.name_stack).split("/")
        yield _TracedConvolution(
            module_path=module_path,
            kernel_shape=cast(ShapedArray, kernel.aval).shape,
            output_element_count=math.prod(cast(ShapedArray, output.aval).shape),
        )
