"""Data augmentation: mosaic, crop, scale, rotation, flips, color jitter and modality dropout.

The geometric augmentations are composed into one affine transform per source image, so that each source is warped
once, with all its modalities, directly into the output.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int

from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy
from sgf_jax.input_pipeline.color import apply_color_jitter, apply_infrared_gamma, sample_modality_mask
from sgf_jax.media.images import PAD_VALUE, ImageArray
from sgf_jax.schema.sections import AugmentConfig
from sgf_jax.structures import ImageSize

_AffineMatrix = Float[np.ndarray, "2 3"]
_Vector = Float[np.ndarray, "2"]  # x, y

# For each source of a mosaic, the corner that touches the other three, as a fraction of its width and height.
_MOSAIC_INNER_CORNERS = ((1, 1), (0, 1), (1, 0), (0, 0))


class Example(NamedTuple):
    """An image with its objects and ignored regions, in its own pixel coordinates."""

    pixels: ImageArray  # RGB, infrared, or RGB followed by infrared
    corners: Float[np.ndarray, "n 4 2"]
    class_ids: Int[np.ndarray, " n"]
    region_corners: Float[np.ndarray, "regions 4 2"]

    @property
    def size(self) -> ImageSize:
        """The image's width and height."""
        return ImageSize.from_shape(self.pixels.shape)


def augment_example(
    sources: Sequence[Example],
    output_size: ImageSize,
    config: AugmentConfig,
    rng: np.random.Generator,
    *,
    anchor_object_index: int | None = None,
    scale_factor: float = 1.0,
) -> Example:
    """Returns a randomly augmented crop. Its labels are transformed, but neither clipped nor filtered.

    Args:
        sources: One example, or four for a mosaic.
        output_size: The size of the crop.
        config: The strength of each augmentation.
        rng: The source of all random choices.
        anchor_object_index: The object of a single source that the crop must show. None crops at a random position.
        scale_factor: Multiplies the random scale factor.
    """
    scale_factor *= rng.uniform(1 - config.scale, 1 + config.scale)
    angle = _sample_angle(config, rng)
    flip_signs = np.where(rng.random(2) < (config.flip, config.flip_vertical), -1, 1)
    rotation = np.array([(np.cos(angle), -np.sin(angle)), (np.sin(angle), np.cos(angle))])
    linear_map = scale_factor * rotation * flip_signs

    # The sources are laid out in a plane. `linear_map` acts around the plane's origin, which lands on `pivot` in the
    # output. `source_offsets` holds the position of each source's top left corner in that plane.
    pivot = np.multiply(output_size, rng.uniform(0.5 - config.translate, 0.5 + config.translate, 2))
    is_mosaic = len(sources) > 1
    if anchor_object_index is not None:
        # The random translation moves the crop's center away from the object, so that it can be clipped to the source.
        output_center = np.divide(output_size, 2)
        object_center = sources[0].corners[anchor_object_index].mean(axis=0)
        crop_center = object_center + np.linalg.solve(linear_map, output_center - pivot)
        crop_center = _clip_crop_center(crop_center, np.divide(output_size, scale_factor), sources[0].size)
        source_offsets = -crop_center[None]
        pivot = output_center
    elif is_mosaic:
        source_offsets = _sample_mosaic_offsets(sources, output_size, rng)
    else:
        source_offsets = -_sample_crop_center(sources[0].size, output_size, rng)[None]

    modality_mask = sample_modality_mask(sources[0].pixels.shape[2], config, rng)
    border_mode = _choose_border_mode(is_rotated=angle != 0, is_mosaic=is_mosaic)
    pixels = np.full((output_size.height, output_size.width, sources[0].pixels.shape[2]), PAD_VALUE, np.uint8)
    corners = []
    region_corners = []
    for source, source_offset in zip(sources, source_offsets, strict=True):
        affine_matrix = np.column_stack([linear_map, pivot + linear_map @ source_offset])
        source_pixels = source.pixels if modality_mask is None else source.pixels * modality_mask
        _warp_image(source_pixels, affine_matrix, border_mode, destination=pixels)
        corners.append(_transform_points(source.corners, affine_matrix))
        region_corners.append(_transform_points(source.region_corners, affine_matrix))

    pixels = apply_color_jitter(pixels, config, rng)
    apply_infrared_gamma(pixels, config, rng)
    return Example(
        pixels=pixels,
        corners=np.concatenate(corners),
        class_ids=np.concatenate([source.class_ids for source in sources]),
        region_corners=np.concatenate(region_corners),
    )


def _sample_angle(config: AugmentConfig, rng: np.random.Generator) -> float:
    """Returns a rotation angle in radians."""
    angle = np.radians(config.rotate) * rng.uniform(-1, 1)
    if config.any_heading > 0 and rng.random() < config.any_heading:
        angle = rng.uniform(-np.pi, np.pi)
    return angle


def _sample_mosaic_offsets(
    sources: Sequence[Example], output_size: ImageSize, rng: np.random.Generator
) -> Float[np.ndarray, "4 2"]:
    """Returns the top left corners of four sources that form a 2 x 2 grid around a random point near the origin."""
    mosaic_center = np.multiply(output_size, rng.uniform(-0.5, 0.5, 2))
    source_sizes = np.array([source.size for source in sources])
    return mosaic_center - source_sizes * _MOSAIC_INNER_CORNERS


def _sample_crop_center(source_size: ImageSize, crop_size: ImageSize, rng: np.random.Generator) -> _Vector:
    """Returns a uniformly random center for a crop inside the source. A source smaller than the crop is centered."""
    source_center = np.divide(source_size, 2)
    max_shift = np.maximum(source_center - np.divide(crop_size, 2), 0)
    return source_center + max_shift * rng.uniform(-1, 1, 2)


def _clip_crop_center(crop_center: _Vector, crop_size: _Vector, source_size: ImageSize) -> _Vector:
    """Returns `crop_center`, clipped so that the crop stays inside the source. Padding carries no training signal."""
    source_center = np.divide(source_size, 2)
    max_shift = np.maximum(source_center - crop_size / 2, 0)
    return crop_center.clip(source_center - max_shift, source_center + max_shift)


def _choose_border_mode(*, is_rotated: bool, is_mosaic: bool) -> int:
    """Returns OpenCV's mode for the pixels that are inside a warped source's bounding box, but outside the source."""
    if not is_rotated:
        return cv2.BORDER_REPLICATE
    # BORDER_TRANSPARENT is 5 times slower, so it is used only for rotated mosaics, whose bounding boxes overlap.
    return cv2.BORDER_TRANSPARENT if is_mosaic else cv2.BORDER_CONSTANT


def _transform_points(points: Float[np.ndarray, "*n 2"], affine_matrix: _AffineMatrix) -> Float[np.ndarray, "*n 2"]:
    return points @ affine_matrix[:, :2].T + affine_matrix[:, 2]


def _warp_image(source: ImageArray, affine_matrix: _AffineMatrix, border_mode: int, *, destination: ImageArray) -> None:
    """Draws `source` into `destination` in place. Only the pixels inside the warped source's bounding box change."""
    source_corners = boxes_to_corners(np.array([[0, 0, *ImageSize.from_shape(source.shape)]]))
    (bounds,) = corners_to_xyxy(_transform_points(source_corners, affine_matrix))
    width, height = ImageSize.from_shape(destination.shape)
    left, top, right, bottom = bounds.round().clip(0, (width, height, width, height)).astype(int).tolist()
    if left >= right or top >= bottom:
        return
    # Label coordinates start at the first pixel's corner, and OpenCV's coordinates at its center.
    translation = _transform_points(np.full(2, 0.5), affine_matrix) - 0.5 - (left, top)
    cv2.warpAffine(
        source,
        np.column_stack([affine_matrix[:, :2], translation]),
        dsize=(right - left, bottom - top),
        dst=destination[top:bottom, left:right],
        flags=cv2.INTER_LINEAR,
        borderMode=border_mode,
        borderValue=(PAD_VALUE,) * 4,
    )
