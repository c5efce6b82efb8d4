"""Types for the code that accepts both NumPy and PyTorch arrays."""

import sys
from typing import Any, NamedTuple

Array = Any  # a numpy.ndarray or a torch.Tensor
Detections = tuple[Array, Array, Array]  # boxes (n, 4 or 5), scores (n,) and class IDs (n,)


class ImageSize(NamedTuple):
    """An image's size in pixels."""

    width: int
    height: int


def get_array_namespace(array: Array) -> Any:
    """Returns the module `numpy` or `torch` that `array` belongs to, without importing the other one."""
    package_name, _, _ = type(array).__module__.partition(".")
    return sys.modules[package_name]


def get_image_size(image: Array) -> ImageSize:
    """Returns the size of an array of shape (height, width, channels)."""
    return ImageSize(width=image.shape[1], height=image.shape[0])
