"""AGC, SGM and FDM, against PyTorch, SciPy and closed-form values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from sgf_jax.models.sgfnet.agc import AGC, RotatedConv, decode_angle, encode_angle
from sgf_jax.models.sgfnet.fdm import LevelFDM, TransformerEncoder, apply_gaussian_blur, compute_orthogonality
from sgf_jax.models.sgfnet.sgm import SGM
from sgf_jax.ops.backend import use_implementation
from sgf_jax.ops.filters import laplacian
from sgf_jax.ops.normalization import group_norm
from sgf_jax.schema.sgfnet import AttentionConfig
from tests.samples import SGFNET

MODEL_CONFIG = SGFNET.load_config().model
INIT_KEY = jax.random.key(0)


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def convert_to_nchw_tensor(x):
    return torch.tensor(np.asarray(x)).permute(0, 3, 1, 2)


@pytest.mark.parametrize("implementation", ["plain", "tuned"])
@pytest.mark.parametrize("degrees", [0, 90, -90])
def test_rotated_conv_at_right_angles_equals_a_convolution_with_a_rotated_kernel(implementation, degrees):
    x = sample_normal(2, 6, 7, 3)
    kernel = sample_normal(3, 3, 3, 3, seed=1)
    angles = jnp.full((2, 6, 7), degrees * np.pi / 180)
    with use_implementation(implementation):
        actual = RotatedConv().apply({"params": {"kernel": kernel}}, x, angles)
    # A positive angle is from +x toward +y, which is clockwise because y points down.
    rotated_kernel = np.rot90(kernel, k=-degrees // 90)
    torch_kernel = torch.tensor(rotated_kernel.transpose(3, 2, 0, 1).copy())
    expected = functional.conv2d(convert_to_nchw_tensor(x), torch_kernel, padding=1)
    np.testing.assert_allclose(convert_to_nchw_tensor(actual), expected, atol=1e-4)


@pytest.mark.parametrize("implementation", ["plain", "tuned"])
def test_angle_gradient_matches_finite_differences(implementation):
    x = sample_normal(1, 5, 6, 4)
    variables = {"params": {"kernel": sample_normal(3, 3, 4, 4, seed=1)}}
    # Bilinear sampling is not differentiable where a point crosses a pixel row or column, so avoid multiples of 45.
    rng = np.random.default_rng(0)
    degrees = rng.uniform(3, 87, size=(1, 5, 6)) + 90 * rng.integers(-2, 2, size=(1, 5, 6))
    angles = np.radians(degrees).astype(np.float32)
    angles[np.abs(degrees % 90 - 45) < 2] += 0.1
    step = 3e-3

    @jax.jit
    def compute_channel_sums(angles):
        return RotatedConv().apply(variables, x, angles).sum(axis=-1)

    with use_implementation(implementation):
        expected = (compute_channel_sums(angles + step) - compute_channel_sums(angles - step)) / (2 * step)
        actual = jax.grad(lambda angles: compute_channel_sums(angles).sum())(angles)
    np.testing.assert_allclose(actual, expected, atol=5e-3)
    assert np.abs(expected).mean() > 1


@pytest.mark.parametrize("angle_code_type", ["double", "single"])
def test_angle_code_round_trips_and_has_a_finite_gradient_at_zero(angle_code_type):
    angles = jnp.linspace(-1.57, 1.57, num=9)
    unnormalized_code = 0.5 * encode_angle(angles, angle_code_type)
    np.testing.assert_allclose(decode_angle(unnormalized_code, angle_code_type), angles, atol=1e-5)
    assert np.isfinite(jax.grad(decode_angle)(jnp.zeros(2), angle_code_type)).all()


def test_sgm_scales_by_one_plus_mask_strength_where_the_mask_is_one():
    pyramid = {4: sample_normal(1, 4, 4, 16, seed=4), 5: sample_normal(1, 2, 2, 16, seed=5)}
    bands = {level: (x, x[..., ::-1]) for level, x in pyramid.items()}
    sgm = SGM(MODEL_CONFIG)
    variables = sgm.init(INIT_KEY, pyramid, bands, train=False)

    def compute_fused_p4(mask_logit):
        variables["params"]["mask"]["conv"]["bias"] = jnp.array([mask_logit])
        return sgm.apply(variables, pyramid, bands, train=False)[4]

    fused_at_mask_zero = compute_fused_p4(mask_logit=-50.0)
    fused_at_mask_one = compute_fused_p4(mask_logit=50.0)
    np.testing.assert_allclose(fused_at_mask_one, 1.1 * fused_at_mask_zero, rtol=1e-5)

    high, low = bands[4]
    weights = jax.nn.sigmoid(np.concatenate([high, low], axis=-1) @ variables["params"]["p4"]["kernel"][0, 0])
    np.testing.assert_allclose(fused_at_mask_zero, weights[..., :16] * high + weights[..., 16:] * low, atol=1e-5)


def test_gaussian_blur_matches_scipy():
    x = sample_normal(2, 4, 17, 3)
    expected = ndimage.gaussian_filter(x, sigma=1.5, mode="nearest", radius=5, axes=(1, 2))
    np.testing.assert_allclose(apply_gaussian_blur(x, sigma=1.5), expected, atol=1e-5)


def test_laplacian_matches_scipy():
    x = sample_normal(2, 4, 17, 3)
    kernel = np.array([[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]])
    expected = ndimage.correlate(x, kernel[None, :, :, None], mode="nearest")
    np.testing.assert_allclose(laplacian(x), expected, atol=1e-4)


def test_group_norm_matches_pytorch():
    x = sample_normal(2, 3, 5, 16) + 2
    scale = sample_normal(16, seed=1)
    bias = sample_normal(16, seed=2)
    actual = group_norm(x, scale, bias, groups=2)
    expected = functional.group_norm(
        convert_to_nchw_tensor(x), num_groups=2, weight=torch.tensor(scale), bias=torch.tensor(bias)
    )
    np.testing.assert_allclose(convert_to_nchw_tensor(actual), expected, atol=1e-5)


def build_torch_encoder_layer(params):
    """Returns PyTorch's encoder layer with the linear layers of `params`. LayerNorm keeps its initial values."""
    layer = torch.nn.TransformerEncoderLayer(
        d_model=16, nhead=4, dim_feedforward=32, dropout=0, activation="gelu", batch_first=True, norm_first=True
    )
    torch_prefixes = {
        "qkv": "self_attn.in_proj_",
        "project": "self_attn.out_proj.",
        "expand": "linear1.",
        "reduce": "linear2.",
    }
    state_dict = {}
    for name, prefix in torch_prefixes.items():
        state_dict[f"{prefix}weight"] = torch.tensor(np.asarray(params[name]["kernel"][0, 0].T))
        state_dict[f"{prefix}bias"] = torch.tensor(np.asarray(params[name]["bias"]))
    layer.load_state_dict(state_dict, strict=False)
    return layer


def test_fdm_low_band_matches_a_pytorch_encoder_and_high_band_has_zero_mean():
    x = sample_normal(2, 8, 12, 16)
    fdm = LevelFDM(MODEL_CONFIG, token_rows=2, token_columns=3)
    variables = jax.jit(functools.partial(fdm.init, train=False))(INIT_KEY, x)
    bands = jax.jit(functools.partial(fdm.apply, train=False))(variables, x)

    encoder_layer = build_torch_encoder_layer(variables["params"]["context"]["layer0"])
    blurred = convert_to_nchw_tensor(apply_gaussian_blur(x, sigma=1.5))
    tokens = functional.avg_pool2d(blurred, kernel_size=4).flatten(start_dim=2).mT
    context = (encoder_layer(tokens) - tokens).mT.reshape(2, 16, 2, 3).detach()
    expected_low = blurred + functional.interpolate(context, size=(8, 12), mode="bilinear")
    np.testing.assert_allclose(convert_to_nchw_tensor(bands.low), expected_low, atol=1e-4)
    np.testing.assert_allclose(bands.high.mean(axis=(1, 2)), 0, atol=1e-5 * bands.high.std())


def test_encoder_can_be_narrower_than_the_pyramid():
    encoder = TransformerEncoder(AttentionConfig(layers=1, heads=2, width=8))
    params = jax.eval_shape(encoder.init, INIT_KEY, sample_normal(1, 2, 2, 16))["params"]
    assert params["layer0"]["qkv"]["kernel"].shape == (1, 1, 8, 24)


def test_orthogonality_is_one_minus_the_absolute_cosine():
    features1 = np.float32([[1, 0], [1, 0], [1, 0]]).reshape(3, 1, 1, 2)
    features2 = np.float32([[0, 2], [-3, 0], [3, 4]]).reshape(3, 1, 1, 2)
    np.testing.assert_allclose(compute_orthogonality(features1, features2), [1, 0, 0.4], atol=1e-6)


def compute_fdm_objective(bands):
    return (bands.high**2).sum() + compute_orthogonality(bands.high, bands.low).sum()


def compute_agc_objective(outputs):
    features, angle_code = outputs
    return (features**2).sum() + (angle_code**2).sum()


@pytest.mark.parametrize(
    ("module", "options", "compute_objective"),
    [
        pytest.param(
            LevelFDM(MODEL_CONFIG, token_rows=2, token_columns=2), {"train": True}, compute_fdm_objective, id="FDM"
        ),
        pytest.param(AGC(angle_code_type="double", rotate_kernel=True), {}, compute_agc_objective, id="AGC"),
    ],
)
def test_constant_inputs_give_finite_gradients(module, options, compute_objective):
    shape = (2, 4, 4, 16)
    variables = jax.jit(functools.partial(module.init, **options))(INIT_KEY, jnp.ones(shape))

    def compute_loss(params, x):
        outputs, _ = module.apply({**variables, "params": params}, x, **options, mutable="batch_stats")
        return compute_objective(outputs)

    compute_gradients = jax.jit(jax.grad(compute_loss, argnums=(0, 1)))
    for value in (0.0, 3.0):
        gradients = compute_gradients(variables["params"], jnp.full(shape, value, jnp.float32))
        assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))
