"""Compares pooling and upsampling with PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from sgf_jax.ops.resampling import LazyUpsampledMaps, average_pool_to_sizes, upsample_nearest

POOL_SIZES = (3, 12)


def apply_torch_function(function, x, **options):
    """Applies a function of an NCHW tensor to an NHWC array."""
    output = function(torch.tensor(x).permute(0, 3, 1, 2), **options)
    return output.permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(("height", "width"), [(20, 32), (2, 5), (1, 1)])
def test_pooling_and_upsampling_match_pytorch(height, width):
    x = np.random.default_rng(0).standard_normal((2, height, width, 3), np.float32)

    pooled_maps = [apply_torch_function(functional.adaptive_avg_pool2d, x, output_size=size) for size in POOL_SIZES]
    for actual, expected in zip(average_pool_to_sizes(x, POOL_SIZES), pooled_maps, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    expected_bilinear = [
        apply_torch_function(functional.interpolate, pooled, size=(height, width), mode="bilinear", align_corners=True)
        for pooled in pooled_maps
    ]
    actual_bilinear = LazyUpsampledMaps(pooled_maps, height, width).materialize()
    np.testing.assert_allclose(actual_bilinear, np.concatenate(expected_bilinear, axis=-1), atol=1e-5)

    expected_nearest = apply_torch_function(functional.interpolate, x, scale_factor=2)
    np.testing.assert_array_equal(upsample_nearest(x), expected_nearest)
