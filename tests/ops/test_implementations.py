"""Compares the outputs and gradients of each operator's tuned implementation with those of its reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgf_jax.ops.attention import dot_product_attention
from sgf_jax.ops.backend import get_compiler_options, get_implementation, use_implementation
from sgf_jax.ops.bins import compute_softmax_moments
from sgf_jax.ops.convolution import WeightedGroupInputs, conv2d
from sgf_jax.ops.filters import box_mean, max_pool
from sgf_jax.ops.normalization import batch_norm
from sgf_jax.ops.resampling import LazyUpsampledMaps
from sgf_jax.ops.rotated_sampling import sample_rotated_grid
from sgf_jax.ops.sampling import sample_bilinear
from sgf_jax.ops.spectral import scale_spectrum

EVEN_SHAPE = (2, 8, 12, 6)
ODD_SHAPE = (2, 7, 5, 6)

strided_conv2d = functools.partial(conv2d, stride=2)


def convolve_tiled_input(x, kernel, *, repeats):
    """Tiles `x` to a size at which an implementation takes another code path."""
    return conv2d(jnp.tile(x, repeats), kernel)


def convolve_weighted_groups(x, weights, kernel):
    return conv2d(WeightedGroupInputs([x, x * x], weights), kernel)


def apply_batch_norm(x, scale, bias, *, activation):
    y, _, _ = batch_norm(x, scale, bias, activation=activation)
    return y


def sample_with_cropped_angles(x, angles):
    _, height, width, _ = x.shape
    return sample_rotated_grid(x, angles[:, :height, :width])


def upsample_to_size_of(x, small_map):
    """Returns two maps of different sizes, lazily upsampled to the size of `x`."""
    _, height, width, _ = x.shape
    return LazyUpsampledMaps([small_map, small_map[:, :2, :3] ** 2], height, width)


# Each case is a function of a feature map with six channels, and the shapes of its further arguments.
CASES = {
    "pointwise": (conv2d, [(1, 1, 6, 4)]),
    "grouped pointwise": (conv2d, [(1, 1, 2, 9)]),
    "weighted group inputs": (convolve_weighted_groups, [(2, 3), (1, 1, 4, 6)]),
    "winograd": (functools.partial(convolve_tiled_input, repeats=(1, 2, 3, 11)), [(3, 3, 66, 64)]),
    "strided 1x1": (strided_conv2d, [(1, 1, 6, 4)]),
    "strided 3x3": (strided_conv2d, [(3, 3, 6, 4)]),
    "strided 7x7": (strided_conv2d, [(7, 7, 6, 4)]),
    "strided RGB stem": (lambda x, kernel: strided_conv2d(x[..., :3], kernel), [(3, 3, 3, 5)]),
    "depthwise 1x1": (conv2d, [(1, 1, 1, 6)]),
    "depthwise 3x3": (conv2d, [(3, 3, 1, 6)]),
    "depthwise 3x3 on a large map": (functools.partial(convolve_tiled_input, repeats=(1, 40, 40, 1)), [(3, 3, 1, 6)]),
    "strided depthwise 3x3": (strided_conv2d, [(3, 3, 1, 6)]),
    "depthwise 1x31": (conv2d, [(1, 31, 1, 6)]),
    "depthwise 15x1": (conv2d, [(15, 1, 1, 6)]),
    "depthwise 7x7": (conv2d, [(7, 7, 1, 6)]),
    "depthwise kernel larger than the map": (conv2d, [(31, 31, 1, 6)]),
    "box mean": (box_mean, []),
    "max pool": (functools.partial(max_pool, size=5), []),
    "strided max pool": (functools.partial(max_pool, size=3, stride=2), []),
    "chained max pools with ties": (lambda x: max_pool(max_pool(x, size=5), size=5), []),
    "batch norm": (functools.partial(apply_batch_norm, activation=False), [(6,), (6,)]),
    "batch norm with SiLU": (functools.partial(apply_batch_norm, activation=True), [(6,), (6,)]),
    "spectrum scaling": (
        lambda gain, small_map: scale_spectrum(upsample_to_size_of(gain, small_map), gain, threshold=3.0),
        [(2, 9, 4, 3)],
    ),
    "upsampled minus box mean": (
        lambda x, small_map: upsample_to_size_of(x, small_map).subtract_box_mean(),
        [(2, 9, 4, 3)],
    ),
    "attention": (lambda x: dot_product_attention(query=3 * x, key=x[:, ::-1], value=x * x), []),
    "softmax moments": (lambda x: jnp.stack(compute_softmax_moments(40 * x)), []),
    "bilinear sampling": (
        lambda x, rows, columns: sample_bilinear(x, 4 * rows + 3, 4 * columns + 3),
        [(2, 50), (2, 50)],
    ),
    "rotated sampling": (sample_with_cropped_angles, [EVEN_SHAPE[:3]]),
}


def compute_output_and_gradients(function, arguments, implementation):
    def run_forward_and_backward(*arrays):
        output, vjp_function = jax.vjp(function, *arrays)
        cotangent = jnp.sin(jnp.arange(output.size, dtype=output.dtype)).reshape(output.shape)
        return output, *vjp_function(cotangent)

    with use_implementation(implementation):
        return jax.jit(run_forward_and_backward)(*arguments)


@pytest.mark.parametrize("input_shape", [EVEN_SHAPE, ODD_SHAPE], ids=["even", "odd"])
@pytest.mark.parametrize("case_name", CASES)
def test_tuned_implementation_matches_reference(case_name, input_shape):
    function, argument_shapes = CASES[case_name]
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape, np.float32) for shape in (input_shape, *argument_shapes)]
    expected_arrays = compute_output_and_gradients(function, arguments, "plain")
    actual_arrays = compute_output_and_gradients(function, arguments, "tuned")
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


def test_implementations_trace_to_different_programs():
    def trace_conv2d(implementation):
        with use_implementation(implementation):
            return str(jax.make_jaxpr(conv2d)(jnp.ones(EVEN_SHAPE), jnp.ones((31, 31, 1, 6))))

    assert "conv_general" in trace_conv2d("plain")
    assert "conv_general" not in trace_conv2d("tuned")


@pytest.mark.parametrize(
    ("platform", "override", "expected"),
    [("cpu", None, "cpu"), ("gpu", None, "reference"), ("cpu", "plain", "reference"), ("gpu", "tuned", "cpu")],
)
def test_dispatch_follows_the_platform_unless_overridden(monkeypatch, platform, override, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    with use_implementation(override):
        implementation = get_implementation("max_pool", reference=lambda: "reference", cpu=lambda: "cpu")
    assert implementation() == expected


def test_strided_convolution_pads_symmetrically():
    image = jnp.arange(16.0).reshape(1, 4, 4, 1)
    window_sums = conv2d(image, jnp.ones((3, 3, 1, 2)), stride=2)[0, :, :, 0]
    np.testing.assert_array_equal(window_sums, [[0 + 1 + 4 + 5, 1 + 2 + 3 + 5 + 6 + 7], [51, 90]])


@pytest.mark.parametrize("implementation", ["plain", "tuned"])
def test_bilinear_weights_sum_to_one_at_and_beyond_the_border(implementation):
    coordinates = jnp.array([[-3.0, -0.5, 0, 0.25, 3, 3.5, 4, 40]])
    with use_implementation(implementation):
        samples = sample_bilinear(jnp.ones((1, 4, 4, 2)), rows=coordinates, columns=coordinates[:, ::-1])
    np.testing.assert_allclose(samples, 1, atol=1e-6)


def test_attention_does_not_overflow_on_large_features():
    """A barely trained model has features of this magnitude. Each token then attends only to itself."""
    x = 1e5 * np.random.default_rng(0).standard_normal((1, 50, 2, 24), np.float32)
    compiler_options = get_compiler_options() | {"xla_backend_optimization_level": 3}
    output = jax.jit(dot_product_attention, compiler_options=compiler_options)(x, x, x)
    np.testing.assert_allclose(output, x, rtol=1e-5)
