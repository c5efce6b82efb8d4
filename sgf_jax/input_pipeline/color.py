"""Photometric augmentations of an image whose channels are RGB, infrared, or RGB followed by infrared.

The color jitter and the gamma map black to black, so a modality that was dropped stays black.
"""

import cv2
import numpy as np
from jaxtyping import UInt8

from sgf_jax.media.images import ImageArray
from sgf_jax.schema.sections import AugmentConfig
from sgf_jax.structures import CHANNELS

_RGB_CHANNEL_COUNT = CHANNELS["rgb"]
_RGB_ONLY_MASK = (1, 1, 1, 0)
_INFRARED_ONLY_MASK = (0, 0, 0, 1)

# For Rodrigues' rotation formula around the gray axis of RGB space: the projection onto that axis, and the matrix of
# the cross product with it.
_GRAY_PROJECTION = np.full((3, 3), 1 / 3)
_GRAY_CROSS_PRODUCT = np.cross(np.eye(3), np.full(3, 3**-0.5))


def sample_modality_mask(
    channel_count: int, config: AugmentConfig, rng: np.random.Generator
) -> UInt8[np.ndarray, "4"] | None:
    """Returns factors for the channels that set one modality of a pair to black, or None to drop no modality."""
    is_pair = channel_count == len(_RGB_ONLY_MASK)
    if not is_pair or rng.random() >= config.modality_dropout:
        return None
    return np.array(_RGB_ONLY_MASK if rng.random() < 0.5 else _INFRARED_ONLY_MASK, np.uint8)


def apply_color_jitter(pixels: ImageArray, config: AugmentConfig, rng: np.random.Generator) -> ImageArray:
    """Returns `pixels` with a random change of the RGB channels' hue, saturation and brightness.

    One matrix rotates and scales the colors around the gray axis, which is several times faster than converting to HSV.
    """
    channel_count = pixels.shape[2]
    max_changes = np.array([config.hue, config.saturation, config.value])
    if channel_count < _RGB_CHANNEL_COUNT or not max_changes.any():
        return pixels
    hue_change, saturation_change, brightness_change = max_changes * rng.uniform(-1, 1, 3)
    hue_angle = hue_change * (2 * np.pi)
    chroma_rotation = np.cos(hue_angle) * (np.eye(3) - _GRAY_PROJECTION) + np.sin(hue_angle) * _GRAY_CROSS_PRODUCT
    color_matrix = np.eye(channel_count)
    color_matrix[:3, :3] = (1 + brightness_change) * (_GRAY_PROJECTION + (1 + saturation_change) * chroma_rotation)
    return cv2.transform(pixels, color_matrix)


def apply_infrared_gamma(pixels: ImageArray, config: AugmentConfig, rng: np.random.Generator) -> None:
    """Applies a random gamma correction in place to the infrared channel, if `pixels` has one."""
    has_infrared = pixels.shape[2] != _RGB_CHANNEL_COUNT
    if not has_infrared or config.infrared_gamma == 0:
        return
    gamma = np.exp(config.infrared_gamma * rng.uniform(-1, 1))
    lookup_table = (255 * np.linspace(0, 1, 256) ** gamma).round().astype(np.uint8)
    pixels[..., -1] = cv2.LUT(pixels[..., -1], lookup_table)
