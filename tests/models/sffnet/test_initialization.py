"""The near-identity initialization of `model.kernel_init=identity`."""

import numpy as np

from sgf_jax.models.sffnet.initialization import add_identity_to_kernels
from sgf_jax.ops.convolution import conv2d


def create_conv_bn_params(kernel_shape):
    return {"conv": {"kernel": np.zeros(kernel_shape, np.float32)}}


def test_identity_is_added_only_to_3x3_conv_bn_kernels_after_the_stem():
    params = {
        "stem": create_conv_bn_params((3, 3, 3, 8)),
        "pointwise": create_conv_bn_params((1, 1, 4, 4)),
        "offsets": {"kernel": np.zeros((3, 3, 4, 6), np.float32)},  # a convolution without BatchNorm
        "dense": create_conv_bn_params((3, 3, 4, 6)),
        "depthwise": create_conv_bn_params((3, 3, 1, 4)),
    }
    actual = add_identity_to_kernels(params)

    x = np.random.default_rng(0).standard_normal((1, 5, 5, 4), np.float32)
    np.testing.assert_allclose(conv2d(x, actual["depthwise"]["conv"]["kernel"]), x / 2)
    expected_dense_output = np.pad(x / 2, [(0, 0), (0, 0), (0, 0), (0, 2)])
    np.testing.assert_allclose(conv2d(x, actual["dense"]["conv"]["kernel"]), expected_dense_output)
    for unchanged_params in (actual["stem"]["conv"], actual["pointwise"]["conv"], actual["offsets"]):
        assert not unchanged_params["kernel"].any()
