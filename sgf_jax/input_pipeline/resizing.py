"""Resizes an image or an RGB-infrared pair to a network's scale, in the same way for training and for prediction."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int

from sgf_jax.boxes.corners import RotatedBoxes, canonicalize_rotated_boxes, compute_box_axes
from sgf_jax.datasets.readers.dronevehicle import detect_border_width
from sgf_jax.media.images import PAD_VALUE, ImageArray
from sgf_jax.schema.sections import DataConfig
from sgf_jax.structures import CHANNELS, ImageSize, Modality

Window = Int[np.ndarray, "4"]  # left, top, right, bottom, in source pixels

_MAX_STRIDE = 32  # of the networks' feature maps; it must divide both sides of an input


class ResizedImage(NamedTuple):
    """A resized window of a source image, with the transform from the source's coordinates."""

    pixels: ImageArray  # the concatenated channels of all modalities
    scale_factor: Float[np.ndarray, "2"]  # resized pixels per source pixel, along x and y
    origin: Int[np.ndarray, "2"]  # the window's top left corner, in source pixels

    def transform_source_points(self, points: Float[np.ndarray, "*n 2"]) -> Float[np.ndarray, "*n 2"]:
        """Converts points (x, y) from source pixels to resized pixels."""
        return (points - self.origin) * self.scale_factor

    def degrade_quality(self, quality: float) -> "ResizedImage":
        """Returns the image after downsampling by the factor `quality`, which is at most 1, and upsampling again."""
        if quality == 1:
            return self
        size = ImageSize.from_shape(self.pixels.shape)
        reduced_size = (math.ceil(size.width * quality), math.ceil(size.height * quality))
        downsampled = cv2.resize(self.pixels, reduced_size, interpolation=cv2.INTER_AREA)
        return self._replace(pixels=np.atleast_3d(cv2.resize(downsampled, size)))

    def letterbox(self, step: int, min_padding: int = 0) -> "LetterboxedImage":
        """Returns the image centered in padding, as in training.

        The padded size depends only on this image and not on its batch, because the networks' global context includes
        the padding. The long side is padded to a multiple of 32.

        Args:
            step: The short side is padded to a multiple of this, but at most to the padded long side.
            min_padding: The pixels that are added to the width and to the height before they are rounded up.
        """
        size = np.array(ImageSize.from_shape(self.pixels.shape))
        min_size = size + min_padding
        padded_long_side = _round_up(min_size, _MAX_STRIDE).max()
        padding = np.minimum(_round_up(min_size, step), padded_long_side) - size
        padding_offset = padding // 2
        left, top = padding_offset.tolist()
        right, bottom = (padding - padding_offset).tolist()
        pixels = cv2.copyMakeBorder(self.pixels, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 4)
        return LetterboxedImage(
            pixels=np.atleast_3d(pixels),
            padding_offset=padding_offset,
            size=size,
            scale_factor=self.scale_factor,
            origin=self.origin,
        )


class LetterboxedImage(NamedTuple):
    """A network's input for prediction, with the transform back to the source's coordinates."""

    pixels: ImageArray
    padding_offset: Int[np.ndarray, "2"]  # the padding on the left and at the top
    size: Int[np.ndarray, "2"]  # the width and the height without the padding
    scale_factor: Float[np.ndarray, "2"]  # input pixels per source pixel, along x and y
    origin: Int[np.ndarray, "2"]  # the top left corner of the unpadded image, in source pixels

    def map_boxes_to_source(
        self, boxes: Float[np.ndarray, "n box"]
    ) -> tuple[Float[np.ndarray, "n box"], Bool[np.ndarray, " n"]]:
        """Returns `boxes` in source pixels, and whether each overlaps the image and not only the padding.

        Axis-aligned boxes (4 columns) are clipped to the image. Rotated boxes (5 columns) are not, because clipping
        would change their angle.
        """
        if boxes.shape[1] == 4:
            return self._map_axis_aligned_boxes(boxes)
        return self._map_rotated_boxes(boxes)

    def _map_axis_aligned_boxes(
        self, boxes: Float[np.ndarray, "n 4"]
    ) -> tuple[Float[np.ndarray, "n 4"], Bool[np.ndarray, " n"]]:
        clipped_points = (boxes.reshape(-1, 2, 2) - self.padding_offset).clip(0, self.size)
        source_boxes = (clipped_points / self.scale_factor + self.origin).reshape(-1, 4)
        visible_mask = np.diff(clipped_points, axis=1).min(axis=(1, 2)) > 0
        return source_boxes, visible_mask

    def _map_rotated_boxes(self, boxes: RotatedBoxes) -> tuple[RotatedBoxes, Bool[np.ndarray, " n"]]:
        # Different scale factors along x and y make a box a parallelogram. The result has its long side and its area.
        centers = boxes[:, :2] - self.padding_offset
        dx, dy = (compute_box_axes(boxes)[:, 0] / self.scale_factor).T
        long_side_factors = np.hypot(dx, dy)
        long_sides = boxes[:, 2] * long_side_factors
        short_sides = boxes[:, 3] / long_side_factors / self.scale_factor.prod()
        source_centers = centers / self.scale_factor + self.origin
        source_boxes = np.column_stack([source_centers, long_sides, short_sides, np.arctan2(dy, dx)])
        distances_to_image = np.abs(centers - centers.clip(0, self.size)).max(axis=1)
        visible_mask = distances_to_image <= boxes[:, 3] / 2
        return canonicalize_rotated_boxes(source_boxes), visible_mask


def find_content_window(images: Mapping[Modality, ImageArray], config: DataConfig) -> Window:
    """Returns the bounds of the image, without DroneVehicle's white border if `config.crop_border` is true."""
    border_width = 0
    if config.crop_border:
        border_width = min(detect_border_width(image) for image in images.values())
    height, width, _ = next(iter(images.values())).shape
    return np.array([border_width, border_width, width - border_width, height - border_width])


def resize_images(
    images: Mapping[Modality, ImageArray],
    window: Window,
    modalities: Sequence[Modality],
    side_length: int,
    *,
    stretch: bool,
) -> ResizedImage:
    """Crops `window` from each image, resizes it, and concatenates the channels.

    Args:
        images: Aligned images of one size.
        window: The part to crop.
        modalities: The order of the channels. A modality that is not in `images` is black, as after modality dropout.
        side_length: The length of the long side after resizing.
        stretch: Whether the short side is also resized to `side_length`, which changes the aspect ratio.
    """
    left, top, right, bottom = window
    window_size = window[2:] - window[:2]
    if stretch:
        size = np.array([side_length, side_length])
    else:
        size = np.maximum(np.round(window_size * side_length / window_size.max()), 1)
    width, height = size.astype(int).tolist()
    interpolation = cv2.INTER_AREA if side_length < window_size.max() else cv2.INTER_LINEAR
    resized_images = []
    for modality in modalities:
        if modality in images:
            crop = images[modality][top:bottom, left:right]
            resized_images.append(cv2.resize(crop, (width, height), interpolation=interpolation))
        else:
            resized_images.append(np.zeros((height, width, CHANNELS[modality]), np.uint8))
    # `dstack` would copy a single image.
    pixels = np.dstack(resized_images) if len(resized_images) > 1 else np.atleast_3d(resized_images[0])
    return ResizedImage(pixels, scale_factor=size / window_size, origin=window[:2])


def _round_up(lengths: Int[np.ndarray, " n"], multiple: int) -> Int[np.ndarray, " n"]:
    return (lengths + multiple - 1) // multiple * multiple
