"""The heat maps of `sgf predict --explain`: a network's feature maps over its input, as in the papers' figures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np
from jaxtyping import Float

from sgf_jax.media.images import ImageArray
from sgf_jax.structures import ImageSize, Modality
from sgf_jax.visualization.grids import GridCell, draw_captioned_grid

if TYPE_CHECKING:
    from sgf_jax.input_pipeline.resizing import LetterboxedImage
    from sgf_jax.models.detection_model import Explanation

_CELL_LONG_SIDE = 800  # pixels
_COLUMN_COUNT = 3
_COLOR_RANGE_PERCENTILES = (0.5, 99.95)  # so that a few outliers do not compress the color scale

# The angle field is drawn as a grid of line segments.
_MIN_SEGMENT_SPACING = 8  # pixels
_SEGMENT_HALF_LENGTH = 0.45  # as a fraction of the spacing
_MIN_HIGHLIGHTED_SCORE = 0.2  # as a fraction of the highest score
_DIM_COLOR = (90, 120, 160)
_HIGHLIGHT_COLOR = (255, 230, 0)
_SUBPIXEL_BITS = 4  # of OpenCV's fixed-point coordinates


def draw_heat_map_grid(
    letterboxed_image: "LetterboxedImage", modalities: Sequence[Modality], explanation: "Explanation"
) -> ImageArray:
    """Returns a grid of the input images, each heat map of `explanation`, and its angle field if it has one.

    Each heat map's colors span its own range of values, which its caption states.
    """
    pixels = letterboxed_image.pixels
    scale_factor = _CELL_LONG_SIDE / letterboxed_image.size.max()
    cell_size = (letterboxed_image.size * scale_factor).round().clip(min=1).astype(int).tolist()
    left, top = letterboxed_image.padding_offset
    right, bottom = letterboxed_image.padding_offset + letterboxed_image.size

    def resize_to_cell(values: np.ndarray, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
        """Returns a map of any stride at the cell's size, without the letterbox padding."""
        input_size = ImageSize.from_shape(pixels.shape)
        upsampled = cv2.resize(np.ascontiguousarray(values), input_size, interpolation=interpolation)
        return cv2.resize(upsampled[top:bottom, left:right], cell_size, interpolation=interpolation)

    cells = []
    for modality in modalities:
        channels = [0, 1, 2] if modality == "rgb" else [-1, -1, -1]  # infrared is the last channel
        cells.append(GridCell(resize_to_cell(pixels[..., channels]), caption=modality))
    brightest_image = max((cell.image for cell in cells), key=np.mean)  # a missing modality is black
    background = cv2.cvtColor(cv2.cvtColor(brightest_image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    for title, values in explanation.maps.items():
        cells.append(_draw_heat_map(background, resize_to_cell(np.asarray(values)), title))
    if explanation.angles is not None:
        angles = resize_to_cell(np.asarray(explanation.angles), interpolation=cv2.INTER_NEAREST)
        scores = resize_to_cell(np.asarray(explanation.scores), interpolation=cv2.INTER_NEAREST)
        feature_spacing = round(scale_factor * len(pixels) / len(explanation.angles))
        angle_field = _draw_angle_field(background, angles, scores, spacing=max(feature_spacing, _MIN_SEGMENT_SPACING))
        cells.append(GridCell(angle_field, caption="AGC angles, P3: bright at high scores"))
    return np.array(draw_captioned_grid(cells, _COLUMN_COUNT))


def _draw_heat_map(background: ImageArray, values: Float[np.ndarray, "h w"], title: str) -> GridCell:
    min_value, max_value = np.percentile(values, _COLOR_RANGE_PERCENTILES)
    value_range = (max_value - min_value) or 1
    levels = (255 * (values - min_value) / value_range).clip(0, 255).astype(np.uint8)
    colors = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
    blended = cv2.addWeighted(src1=colors, alpha=0.6, src2=background, beta=0.4, gamma=0)
    return GridCell(blended, caption=f"{title}: {min_value:.3g} to {max_value:.3g}")


def _draw_angle_field(
    background: ImageArray, angles: Float[np.ndarray, "h w"], scores: Float[np.ndarray, "h w"], spacing: int
) -> ImageArray:
    """Returns a darkened `background` with a segment along the predicted angle every `spacing` pixels."""
    height, width = angles.shape
    rows, columns = np.mgrid[spacing // 2 : height : spacing, spacing // 2 : width : spacing].reshape(2, -1)
    centers = np.column_stack([columns, rows])
    directions = np.column_stack([np.cos(angles[rows, columns]), np.sin(angles[rows, columns])])
    offsets = _SEGMENT_HALF_LENGTH * spacing * directions
    end_points = np.stack([centers - offsets, centers + offsets], axis=1)
    segments = (2**_SUBPIXEL_BITS * end_points).astype(np.int32)
    is_highlighted = scores[rows, columns] >= _MIN_HIGHLIGHTED_SCORE * scores.max()
    image = background // 2
    for mask, color, thickness in ((~is_highlighted, _DIM_COLOR, 1), (is_highlighted, _HIGHLIGHT_COLOR, 2)):
        cv2.polylines(
            image,
            list(segments[mask]),
            isClosed=False,
            color=color,
            thickness=thickness,
            lineType=cv2.LINE_AA,
            shift=_SUBPIXEL_BITS,
        )
    return image
