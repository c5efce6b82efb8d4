"""Times the plain and the tuned implementation of each operator in `sgf_jax.ops`, at shapes that the networks use."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sgf_jax.benchmark import measure_median_milliseconds
from sgf_jax.ops.attention import dot_product_attention
from sgf_jax.ops.backend import (
    Implementation,
    Operator,
    get_compiler_options,
    get_compute_dtype,
    insert_fusion_barrier,
    use_implementation,
)
from sgf_jax.ops.bins import compute_softmax_moments
from sgf_jax.ops.convolution import conv2d
from sgf_jax.ops.filters import box_mean, max_pool
from sgf_jax.ops.normalization import batch_norm
from sgf_jax.ops.resampling import LazyUpsampledMaps
from sgf_jax.ops.rotated_sampling import sample_rotated_grid
from sgf_jax.ops.sampling import sample_bilinear
from sgf_jax.ops.spectral import scale_spectrum

_CHANNEL_COUNT = 64


class OperatorCase(NamedTuple):
    """A function that calls one operator. Its first argument has the compute dtype, and the others are float32."""

    function: Callable[..., jax.Array]
    argument_shapes: list[tuple[int, ...]]


def list_operator_cases(batch_size: int, side_length: int) -> dict[Operator, OperatorCase]:
    """Returns a case for each operator, for `batch_size` square feature maps."""
    channels = _CHANNEL_COUNT
    map_shape = (batch_size, side_length, side_length, channels)
    points_shape = (batch_size, side_length // 2, side_length // 2, 3)

    def run_dense_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return conv2d(x.repeat(2, axis=3), kernel)  # Winograd's algorithm needs 128 channels in a large batch

    def run_batch_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        y, _, _ = batch_norm(x, scale, bias, activation=True)
        return y

    def run_bilinear_sampling(x: jax.Array, row_logits: jax.Array, column_logits: jax.Array) -> jax.Array:
        return sample_bilinear(x, side_length * jax.nn.sigmoid(row_logits), side_length * jax.nn.sigmoid(column_logits))

    def run_spectrum_scaling(small_map: jax.Array, gain: jax.Array) -> jax.Array:
        upsampled = LazyUpsampledMaps([small_map.astype(jnp.float32)], height=side_length, width=side_length)
        return scale_spectrum(upsampled, gain, threshold=0.1)

    def run_softmax_moments(logits: jax.Array) -> jax.Array:
        return jnp.stack(compute_softmax_moments(logits.astype(jnp.float32)))

    def run_fusion_barrier(x: jax.Array) -> jax.Array:
        return jnp.concatenate([x, insert_fusion_barrier(jax.nn.silu(x))], axis=-1)

    return {
        "pointwise_conv": OperatorCase(conv2d, [map_shape, (1, 1, channels, channels)]),
        "dense_conv": OperatorCase(run_dense_conv, [map_shape, (3, 3, 2 * channels, 2 * channels)]),
        "strided_conv": OperatorCase(functools.partial(conv2d, stride=2), [map_shape, (3, 3, channels, channels)]),
        "depthwise_conv": OperatorCase(conv2d, [map_shape, (3, 3, 1, channels)]),
        "large_kernel_conv": OperatorCase(conv2d, [map_shape, (31, 31, 1, channels)]),
        "batch_norm": OperatorCase(run_batch_norm, [map_shape, (channels,), (channels,)]),
        "max_pool": OperatorCase(functools.partial(max_pool, size=5), [map_shape]),
        "box_mean": OperatorCase(lambda x: box_mean(x.astype(jnp.float32)), [map_shape]),
        "bilinear_sampling": OperatorCase(run_bilinear_sampling, [map_shape, points_shape, points_shape]),
        "rotated_sampling": OperatorCase(sample_rotated_grid, [map_shape, (batch_size, side_length, side_length)]),
        "spectrum_scaling": OperatorCase(run_spectrum_scaling, [(batch_size, 12, 12, channels), map_shape]),
        "softmax_moments": OperatorCase(run_softmax_moments, [(batch_size, side_length * side_length, 4, 16)]),
        "fusion_barrier": OperatorCase(run_fusion_barrier, [map_shape]),
        "attention": OperatorCase(
            lambda x: dot_product_attention(x, x, x), [(batch_size, side_length * side_length // 16, 2, channels)]
        ),
    }


def prepare_operator_comparison(case: OperatorCase) -> Callable[[float], dict[str, Any]]:
    """Compiles both implementations with their gradients, and returns a function that times them for some seconds.

    That function returns both times and "gap", which is the largest relative L2 error of the tuned implementation's
    output or gradients.
    """
    rng = np.random.default_rng(0)
    arguments = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in case.argument_shapes]
    arguments[0] = arguments[0].astype(get_compute_dtype("auto"))

    def compute_output_and_gradients(*arrays: jax.Array) -> list[jax.Array]:
        output, vjp_function = jax.vjp(case.function, *arrays)
        return [output, *vjp_function(jnp.sin(output))]

    def compile_implementation(implementation: Implementation) -> Callable[[], list[jax.Array]]:
        with use_implementation(implementation):
            compiled = jax.jit(compute_output_and_gradients).lower(*arguments).compile(get_compiler_options())
        return functools.partial(compiled, *arguments)

    run_plain = compile_implementation("plain")
    run_tuned = compile_implementation("tuned")
    max_relative_error = max(
        _compute_relative_error(actual, expected) for actual, expected in zip(run_tuned(), run_plain(), strict=True)
    )

    def time_implementations(seconds: float) -> dict[str, Any]:
        plain_milliseconds, tuned_milliseconds = measure_median_milliseconds(run_plain, run_tuned, seconds=seconds)
        return {
            "plain_milliseconds": plain_milliseconds,
            "tuned_milliseconds": tuned_milliseconds,
            "gap": max_relative_error,
        }

    return time_implementations


def _compute_relative_error(actual: jax.Array, expected: jax.Array) -> float:
    actual_values = np.asarray(actual, np.float32)
    expected_values = np.asarray(expected, np.float32)
    return float(np.linalg.norm(actual_values - expected_values) / np.linalg.norm(expected_values))
