"""Depthwise convolution with a small kernel, as a weighted sum of shifted copies of the input."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax

from sgf_jax.ops.array_types import ChannelVector, DepthwiseKernel, FeatureMap, Kernel
from sgf_jax.ops.backend import insert_fusion_barrier
from sgf_jax.ops.collectives import mark_device_varying
from sgf_jax.ops.cpu.shifts import create_shifted_copies

_MIN_ELEMENTS_FOR_PARTIAL_SUMS = 1 << 19  # each partial sum adds compile time, which smaller maps do not repay
_MAX_COLUMNS_PER_PARTIAL_SUM = 8


def shifted_depthwise_conv2d(x: FeatureMap, kernel: Kernel, stride: int) -> FeatureMap:
    """Returns the convolution of `x` with a depthwise `kernel`. The cost is proportional to the number of taps."""
    return _conv2d(x, mark_device_varying(kernel[:, :, 0]), stride)


def _sum_weighted_shifts(x: FeatureMap, kernel: DepthwiseKernel, stride: int) -> FeatureMap:
    shifted_inputs = create_shifted_copies(x, (kernel.shape[0], kernel.shape[1]), stride=stride)
    tap_weights = kernel.reshape(len(shifted_inputs), -1)
    terms = (shifted * weights for shifted, weights in zip(shifted_inputs, tap_weights, strict=True))
    return functools.reduce(operator.add, terms)


def _convolve_forward(
    x: FeatureMap, kernel: DepthwiseKernel, stride: int
) -> tuple[FeatureMap, tuple[FeatureMap, DepthwiseKernel]]:
    return _sum_weighted_shifts(x, kernel, stride), (x, kernel)


def _convolve_backward(
    stride: int, residuals: tuple[FeatureMap, DepthwiseKernel], gradient: FeatureMap
) -> tuple[FeatureMap, DepthwiseKernel]:
    """Automatic differentiation would write a padded map per tap. Convolving with the flipped kernel takes one pass."""
    x, kernel = residuals
    shifted_inputs = create_shifted_copies(x, (kernel.shape[0], kernel.shape[1]), stride=stride)
    tap_gradients = [_sum_products_per_channel(shifted, gradient) for shifted in shifted_inputs]
    kernel_gradient = jnp.stack(tap_gradients).reshape(kernel.shape).astype(kernel.dtype)
    # Zeros between the gradient's pixels undo the stride. Each entry is the low, high and interior padding of an axis.
    spatial_padding = [(0, (length - 1) % stride, stride - 1) for length in x.shape[1:3]]
    dilated_gradient = lax.pad(gradient, jnp.zeros((), x.dtype), [(0, 0, 0), *spatial_padding, (0, 0, 0)])
    return _sum_weighted_shifts(dilated_gradient, kernel[::-1, ::-1], stride=1), kernel_gradient


def _sum_products_per_channel(shifted_input: FeatureMap, gradient: FeatureMap) -> ChannelVector:
    """Returns the float32 sum of `shifted_input * gradient` over all pixels.

    `shifted_input` is a slice of the padded input, which XLA would write to memory before a reduction. An elementwise
    loop that first adds a few adjacent columns avoids that.
    """
    if shifted_input.size < _MIN_ELEMENTS_FOR_PARTIAL_SUMS:
        return (shifted_input.astype(jnp.float32) * gradient).sum(axis=(0, 1, 2))
    width = shifted_input.shape[2]
    step = max(divisor for divisor in range(1, _MAX_COLUMNS_PER_PARTIAL_SUM + 1) if width % divisor == 0)
    products = [
        shifted_input[:, :, start::step].astype(jnp.float32) * gradient[:, :, start::step] for start in range(step)
    ]
    partial_sums = insert_fusion_barrier(functools.reduce(operator.add, products))
    return partial_sums.sum(axis=(0, 1, 2))


_conv2d = jax.custom_vjp(_sum_weighted_shifts, nondiff_argnums=(2,))
_conv2d.defvjp(_convolve_forward, _convolve_backward)
