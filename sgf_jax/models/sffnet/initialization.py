"""The near-identity (Dirac) initialization of `model.kernel_init=identity`."""

from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict


def add_identity_to_kernels(params: dict[str, Any]) -> dict[str, Any]:
    """Returns `params` with the kernel of each 3 x 3 `ConvBNAct` replaced by its mean with the identity kernel.

    MDDC, the neck and the head have no residual connections. With random kernels, each of their layers blurs the
    position of a small object, which the first training steps must undo. The stem stays random, so that it produces
    diverse features.
    """
    arrays = flatten_dict(params)
    for path, kernel in arrays.items():
        is_3x3_conv_bn_kernel = path[-2:] == ("conv", "kernel") and kernel.shape[:2] == (3, 3)
        if not is_3x3_conv_bn_kernel or "stem" in path:
            continue
        input_channels, output_channels = kernel.shape[2:]
        is_depthwise = input_channels == 1
        identity = np.zeros(kernel.shape, np.float32)
        identity[1, 1] = 1 if is_depthwise else np.eye(input_channels, output_channels)
        arrays[path] = (np.asarray(kernel) + identity) / 2
    return unflatten_dict(arrays)
