"""The box mean and max pooling, as elementwise operations on shifted copies of the input, with custom gradients."""

import functools
import operator

import jax
import jax.numpy as jnp

from sgf_jax.ops.array_types import FeatureMap
from sgf_jax.ops.cpu.shifts import create_shifted_copies


@jax.custom_vjp
def box_mean(x: FeatureMap) -> FeatureMap:
    """Returns the mean of each 3 x 3 window, with zero padding."""
    return functools.reduce(operator.add, create_shifted_copies(x, (3, 3))) / 9


def _box_mean_forward(x: FeatureMap) -> tuple[FeatureMap, None]:
    return box_mean(x), None


def _box_mean_backward(_residuals: None, gradient: FeatureMap) -> tuple[FeatureMap]:
    return (box_mean(gradient),)  # a symmetric filter is its own transpose


box_mean.defvjp(_box_mean_forward, _box_mean_backward)


def max_pool(x: FeatureMap, size: int, stride: int) -> FeatureMap:
    """Returns the maximum of each centered `size` x `size` window, by a horizontal and then a vertical pass."""
    row_maxima = _window_max(x, (1, size))[:, :, ::stride]
    return _window_max(row_maxima, (size, 1))[:, ::stride]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _window_max(x: FeatureMap, window_shape: tuple[int, int]) -> FeatureMap:
    return functools.reduce(jnp.maximum, create_shifted_copies(x, window_shape, pad_value=-jnp.inf))


def _window_max_forward(x: FeatureMap, window_shape: tuple[int, int]) -> tuple[FeatureMap, FeatureMap]:
    """Returns the maxima, and as the residual the index of the tap that holds each maximum."""
    shifted_inputs = create_shifted_copies(x, window_shape, pad_value=-jnp.inf)
    maxima = functools.reduce(jnp.maximum, shifted_inputs)
    argmax = jnp.zeros_like(x)
    for tap_index in reversed(range(len(shifted_inputs))):  # a tie goes to the first tap, as in reduce_window
        argmax = jnp.where(shifted_inputs[tap_index] == maxima, tap_index, argmax)
    return maxima, argmax


def _window_max_backward(window_shape: tuple[int, int], argmax: FeatureMap, gradient: FeatureMap) -> tuple[FeatureMap]:
    # The output that reads a pixel through a tap is at the opposite shift, so the order of the copies is reversed.
    argmax_by_tap = create_shifted_copies(argmax, window_shape)[::-1]
    gradient_by_tap = create_shifted_copies(gradient, window_shape)[::-1]
    terms = [
        jnp.where(argmax_by_tap[tap_index] == tap_index, tap_gradient, 0)
        for tap_index, tap_gradient in enumerate(gradient_by_tap)
    ]
    return (functools.reduce(operator.add, terms),)


_window_max.defvjp(_window_max_forward, _window_max_backward)
