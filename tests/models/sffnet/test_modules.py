"""DEIE, MDDC, LDConv and WPM, against NumPy implementations of the SFFNet paper's equations."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, signal, special

from sgf_jax.models.sffnet.deie import DEIE
from sgf_jax.models.sffnet.ldconv import LDConv
from sgf_jax.models.sffnet.mddc import MDDC
from sgf_jax.models.sffnet.text_variant import TextDEIE, TextWPM
from sgf_jax.models.sffnet.wpm import WPM
from sgf_jax.ops.backend import use_implementation
from sgf_jax.ops.resampling import LazyUpsampledMaps
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.sffnet import DEIEConfig

FULL_DEIE_CONFIG = DEIEConfig(frequency=True, spatial=True, edge_strength=True)
DEIE_CONFIGS = {
    "full": FULL_DEIE_CONFIG,
    "no_frequency": DEIEConfig(frequency=False, spatial=True, edge_strength=True),
    "no_spatial": DEIEConfig(frequency=True, spatial=False, edge_strength=True),
    "no_edge_strength": DEIEConfig(frequency=True, spatial=True, edge_strength=False),
}
PAPER_CONFIG = load_config("sffnet:n,paper").model


@pytest.fixture(params=["plain", "tuned"], autouse=True)
def implementation(request):
    with use_implementation(request.param):
        yield


class FullResolutionDEIE(nn.Module):
    """DEIE on `map_count` channel slices of an array, for which upsampling is the identity."""

    config: DEIEConfig
    variant: str
    map_count: int = 1

    @nn.compact
    def __call__(self, x, *, train):
        deie_class = DEIE if self.variant == "released" else TextDEIE
        deie = deie_class(self.config)
        nn.share_scope(self, deie)
        _, height, width, _ = x.shape
        return deie(LazyUpsampledMaps(jnp.split(x, self.map_count, axis=-1), height=height, width=width), train=train)


def apply_with_random_params(module, x):
    """Returns random parameters, and the output for one image with BatchNorm's statistics at mean 0 and variance 1."""
    rng = np.random.default_rng(1)

    def create_param(abstract_array):
        return rng.normal(0, 0.5, abstract_array.shape).astype(np.float32)

    def create_statistic(path, abstract_array):
        return np.full(abstract_array.shape, 1.0 if path[-1].key == "var" else 0.0)

    abstract_variables = jax.eval_shape(functools.partial(module.init, train=False), jax.random.key(0), x[None])
    params = jax.tree.map(create_param, abstract_variables["params"])
    batch_stats = jax.tree.map_with_path(create_statistic, abstract_variables["batch_stats"])
    outputs = jax.jit(functools.partial(module.apply, train=False))(
        {"params": params, "batch_stats": batch_stats}, x[None]
    )
    return params, outputs[0]


def create_feature_map(height, width, channel_count):
    return np.random.default_rng(0).standard_normal((height, width, channel_count), np.float32)


def apply_pointwise_conv(params, x):
    return x @ params["kernel"][0, 0] + params["bias"]


def apply_conv_bn(params, x):
    """Applies a 1 x 1 `ConvBNAct` without its activation, at mean 0 and variance 1."""
    normalized = x @ params["conv"]["kernel"][0, 0] / np.sqrt(1 + 1e-3)
    return normalized * params["norm"]["scale"] + params["norm"]["bias"]


def apply_conv_bn_silu(params, x):
    y = apply_conv_bn(params, x)
    return y * special.expit(y)


def subtract_box_mean(x):
    return x - ndimage.uniform_filter(x, size=(3, 3, 1), mode="constant")


def compute_reference_deie(params, x, config, variant):
    terms = [x]
    edge_strength = 0
    if "high" in params:
        if variant == "released":
            high_pass = special.expit(apply_conv_bn(params["high"], subtract_box_mean(x)))
        else:
            high_pass = apply_conv_bn_silu(params["high"], subtract_box_mean(x))
        if config.edge_strength:
            edge_strength = np.abs(subtract_box_mean(high_pass))
    if config.spatial:
        terms.append(high_pass)
    if config.frequency:
        spectrum = np.fft.fft2(x, axes=(0, 1))
        magnitude = np.where(np.abs(spectrum) >= 0.1, np.abs(spectrum), 0)  # equation 8
        magnitude = magnitude * (1 + 1.5 * edge_strength) * 1.2  # equations 11 and 13
        terms.append(np.fft.ifft2(magnitude * np.exp(1j * np.angle(spectrum)), axes=(0, 1)).real)
    weighted_terms = [weight * term for weight, term in zip(params["weights"], terms, strict=True)]
    if variant == "released":
        return sum(weighted_terms)
    return apply_conv_bn_silu(params["merge"], np.concatenate(weighted_terms, axis=-1))


def select_channel_half(tree, half_index):
    return jax.tree.map(lambda array: np.split(array, 2, axis=-1)[half_index], tree)


@pytest.mark.parametrize("variant", ["released", "text"])
@pytest.mark.parametrize("config", DEIE_CONFIGS.values(), ids=DEIE_CONFIGS)
def test_deie_matches_the_equations_on_each_map(config, variant):
    # The spectra of the two scaled-down channels have magnitudes on both sides of the threshold.
    x = create_feature_map(height=6, width=9, channel_count=4) * np.float32([1, 0.02, 0.02, 1])
    params, output = apply_with_random_params(FullResolutionDEIE(config, variant, map_count=2), x)
    for map_index in range(2):
        map_params, map_input, actual = select_channel_half((params, x, output), map_index)
        np.testing.assert_allclose(actual, compute_reference_deie(map_params, map_input, config, variant), atol=1e-5)


def test_text_deie_starts_at_zero_and_grows_linearly_with_large_inputs():
    module = FullResolutionDEIE(FULL_DEIE_CONFIG, variant="text")
    x = create_feature_map(height=6, width=9, channel_count=4)[None]
    variables = module.init(jax.random.key(0), x, train=False)
    assert not module.apply(variables, x, train=False).any()

    def set_scale_to_one(path, array):
        return jnp.ones_like(array) if path[-1].key == "scale" else array

    variables = jax.tree.map_with_path(set_scale_to_one, variables)
    max_output_at_1e4 = np.abs(module.apply(variables, 1e4 * x, train=False)).max()
    max_output_at_1e7 = np.abs(module.apply(variables, 1e7 * x, train=False)).max()
    assert max_output_at_1e7 < 2e3 * max_output_at_1e4


def test_paper_recipe_has_the_released_initial_weights():
    params = jax.jit(functools.partial(MDDC(PAPER_CONFIG).init, train=False))(
        jax.random.key(0), jnp.ones((1, 4, 4, 8))
    )["params"]
    assert params["branch_weights"].tolist() == [1, 1, 1, 1, 0, 0, 0, 0]
    assert params["deie"]["weights"].tolist() == [[1] * 4, [1] * 4, [0] * 4]


def interpolate_bilinearly(x, point):
    """Returns the channels of `x` at a (row, column) point, which is clamped to the map."""
    height, width, _ = x.shape
    row, column = np.clip(point, 0, (height - 1, width - 1))
    row_weights = (1 - np.abs(np.arange(height) - row)).clip(min=0)
    column_weights = (1 - np.abs(np.arange(width) - column)).clip(min=0)
    return np.einsum("h,w,hwc->c", row_weights, column_weights, x)


@pytest.mark.parametrize("variant", ["released", "text"])
def test_ldconv_samples_three_offset_points(variant):
    x = create_feature_map(height=8, width=6, channel_count=2)
    last_indices = (7, 5)
    base_points = np.array([(0, 0), (0, 1), (1, 0)])
    params, actual = apply_with_random_params(LDConv(features=5, variant=variant), x)

    padded = np.pad(x, [(1, 1), (1, 1), (0, 0)])
    samples = np.zeros((4, 3, 3, 2))  # rows, columns, points, channels
    border_gains = set()
    for row, column in itertools.product(range(4), range(3)):
        window = padded[2 * row : 2 * row + 3, 2 * column : 2 * column + 3]
        offsets = np.tensordot(window, params["offsets"]["kernel"], axes=3) + params["offsets"]["bias"]
        points = offsets.reshape(3, 2) + base_points + (2 * row, 2 * column)
        for point_index, point in enumerate(points):
            border_gain = 2 ** np.count_nonzero((point < 0) | (point >= last_indices))
            border_gains.add(border_gain)
            sample = interpolate_bilinearly(x, point)
            samples[row, column, point_index] = border_gain * sample if variant == "released" else sample

    assert border_gains == {1, 2, 4}
    np.testing.assert_allclose(actual, apply_conv_bn_silu(params["merge"], samples.reshape(4, 3, 6)), atol=1e-5)


def correlate_depthwise(params, x):
    channels = [
        signal.correlate(x[..., index], params["kernel"][..., 0, index], mode="same") for index in range(x.shape[-1])
    ]
    return np.stack(channels, axis=-1) + params["bias"]


@pytest.mark.parametrize("wpm_class", [WPM, TextWPM])
def test_wpm_matches_four_separate_convolutions(wpm_class):
    x = create_feature_map(height=20, width=12, channel_count=8)
    params, actual = apply_with_random_params(wpm_class(kernel_size=31), x)

    branch_input, bypass = np.split(apply_conv_bn_silu(params["split"], x), [2], axis=-1)
    projected = apply_pointwise_conv(params["prepare"], branch_input)
    activated = projected * special.ndtr(projected)  # exact GELU
    branches = [correlate_depthwise(params[name], activated) for name in ("point", "row", "column", "square")]
    if wpm_class is WPM:
        context = np.maximum(branch_input + sum(branches), 0)
    else:
        context = np.concatenate([activated, *branches], axis=-1)
    mixed = apply_pointwise_conv(params["mix"], context)
    expected = apply_conv_bn_silu(params["merge"], np.concatenate([mixed, bypass], axis=-1))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "module", [FullResolutionDEIE(FULL_DEIE_CONFIG, variant="released"), MDDC(PAPER_CONFIG)], ids=["DEIE", "MDDC"]
)
def test_constant_inputs_give_finite_gradients(module):
    shape = (2, 8, 8, 8)
    variables = jax.jit(functools.partial(module.init, train=False))(jax.random.key(0), jnp.ones(shape))

    def compute_squared_sum(params, x):
        output, _ = module.apply({**variables, "params": params}, x, train=True, mutable="batch_stats")
        return (output**2).sum()

    compute_gradients = jax.jit(jax.grad(compute_squared_sum, argnums=(0, 1)))
    for value in (0.0, 3.0):
        gradients = compute_gradients(variables["params"], jnp.full(shape, value, jnp.float32))
        assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))
