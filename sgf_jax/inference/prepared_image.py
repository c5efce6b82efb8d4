"""The preprocessing of one image or RGB-infrared pair, and its inverse for the resulting boxes."""

import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image

from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy, fit_min_area_rectangles
from sgf_jax.boxes.overlap import find_overlapping_pairs
from sgf_jax.formats.interface import has_rotated_layout
from sgf_jax.inference.tiles import choose_tile_side, compute_tile_grid, merge_tiles
from sgf_jax.input_pipeline.resizing import LetterboxedImage, find_content_window, resize_images
from sgf_jax.media.alignment import Homography, transform_points
from sgf_jax.media.images import ImageArray
from sgf_jax.models.detection_model import BoxPredictions
from sgf_jax.prefetch import prefetch_map
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.structures import ImageSize, Modality

ImageLike = str | os.PathLike[str] | np.ndarray | Image.Image


class PreparedImage:
    """An image or a pair, divided into tiles that are resized and letterboxed for the network.

    An image that needs no tiling has one tile. Results are in the coordinates of the reference modality, which is the
    one that was annotated for training. If only the other modality is given, the network still receives it warped to
    the reference coordinates, but the results are mapped back to the unwarped image.

    Args:
        aligned_images: The images in the reference modality's coordinates.
        modalities: The model's modalities, in the order of its input channels.
        metadata: The run, whose config and training scale determine the resizing and the tiling.
        unwarped_images: The images before alignment, if the results are to be in their coordinates.
        transform_to_unwarped: The homography from the reference coordinates to those of `unwarped_images`.

    Attributes:
        images: The images in whose coordinates `merge_detections` returns boxes.
        size: The size of those images.
        tiles: Each tile's left, top, right and bottom, in pixels of `aligned_images`.
    """

    def __init__(
        self,
        aligned_images: Mapping[Modality, ImageArray],
        modalities: Sequence[Modality],
        metadata: RunMetadata,
        *,
        unwarped_images: Mapping[Modality, ImageArray] | None = None,
        transform_to_unwarped: Homography | None = None,
    ) -> None:
        self._aligned_images = aligned_images
        self._modalities = modalities
        self._config = metadata.config
        self._transform_to_unwarped = transform_to_unwarped
        self.images = unwarped_images or aligned_images
        self.size = ImageSize.from_shape(next(iter(self.images.values())).shape)

        left, top, right, bottom = find_content_window(aligned_images, metadata.config.data).tolist()
        content_size = ImageSize(width=right - left, height=bottom - top)
        tile_side = choose_tile_side(content_size, metadata.config, metadata.training_scale)
        self.tiles = compute_tile_grid(content_size, tile_side) + np.array([left, top, left, top])
        # Most images have only this tile, which is thus resized in the thread that decoded the image.
        self._first_tile = self._letterbox_tile(0)

    def get_letterboxed_tile(self, tile_index: int = 0) -> LetterboxedImage:
        """Returns the network's input for one tile."""
        return self._first_tile if tile_index == 0 else self._letterbox_tile(tile_index)

    def iterate_letterboxed_tiles(self) -> Iterator[LetterboxedImage]:
        """Yields the network's input for each tile. Only a few are computed ahead, to bound memory."""
        yield self._first_tile
        if len(self.tiles) > 1:
            yield from prefetch_map(self._letterbox_tile, range(1, len(self.tiles)))

    def find_densest_tile(self, boxes: Float[np.ndarray, "n box"]) -> int:
        """Returns the index of the tile that overlaps the most `boxes`, which are in pixels of `images`."""
        corners = boxes_to_corners(boxes)
        if self._transform_to_unwarped is not None:
            corners = transform_points(corners, np.linalg.inv(self._transform_to_unwarped))
        tile_indices, _ = find_overlapping_pairs(self.tiles, corners_to_xyxy(corners))
        return int(np.bincount(tile_indices, minlength=1).argmax())

    def merge_detections(self, tile_detections: Sequence[BoxPredictions], *, multi_label: bool) -> BoxPredictions:
        """Returns the detections of all tiles without duplicates, in pixels of `images`.

        Args:
            tile_detections: Each tile's detections, in pixels of the aligned images.
            multi_label: Whether an object may be detected under several classes.
        """
        detections = merge_tiles(tile_detections, self.tiles, multi_label=multi_label)
        if self._transform_to_unwarped is None:
            return detections
        aligned_boxes = np.asarray(detections.boxes)
        corners = transform_points(boxes_to_corners(aligned_boxes), self._transform_to_unwarped)
        boxes = fit_min_area_rectangles(corners) if has_rotated_layout(aligned_boxes) else corners_to_xyxy(corners)
        centers = corners.mean(axis=1)
        visible_mask = ((centers >= 0) & (centers <= self.size)).all(axis=1)
        return detections._replace(boxes=boxes).select(visible_mask)

    def _letterbox_tile(self, tile_index: int) -> LetterboxedImage:
        eval_config = self._config.eval
        resized_image = resize_images(
            self._aligned_images,
            window=self.tiles[tile_index],
            modalities=self._modalities,
            side_length=eval_config.image_size,
            stretch=self._config.data.stretch,
        )
        degraded_image = resized_image.degrade_quality(eval_config.quality)
        return degraded_image.letterbox(step=eval_config.pad_step, min_padding=eval_config.min_padding)
