"""Registers RGB and infrared images that differ in resolution and field of view, using a homography.

The reference modality is the one whose pixel coordinates annotations and detections use. The other modality's image is
warped into those coordinates. The homography is read from a file, or fitted to point correspondences in a file.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import cv2
import msgspec
import numpy as np
from jaxtyping import Float

from sgf_jax.boxes.corners import Corners, boxes_to_corners
from sgf_jax.boxes.overlap import compute_polygon_iou
from sgf_jax.errors import UserError
from sgf_jax.media.images import ImageArray
from sgf_jax.media.text_tables import TextTable
from sgf_jax.structures import ImageSize, Modality

Homography = Float[np.ndarray, "3 3"]

_DEFAULT_COLUMNS = (("rgb", "x"), ("rgb", "y"), ("infrared", "x"), ("infrared", "y"))
_POINT_COLUMNS = ",".join(f"{modality} {axis}" for modality, axis in _DEFAULT_COLUMNS)
_HEADER_START = re.compile(r'[#"\s]*[A-Za-z]')
# A camera's name in a lowercase header. DJI's file names use V (visible), W (wide) and T (thermal).
_CAMERA_NAME = re.compile(r"(?P<rgb>rgb|vis|wide|(?<![a-z])[vw](?![a-z]))|ir|infra|therm|(?<![a-z])t(?![a-z])")
_AXIS_NAME = re.compile("(?<![a-z])[xy]|[xy](?![a-z])")

_MIN_POINT_COUNT = 4  # a homography has 8 degrees of freedom, and each correspondence fixes 2
_MIN_SINGULAR_VALUE_RATIO = 0.05  # points whose minor axis is a smaller fraction of their major axis are collinear
_MAX_RELATIVE_REPROJECTION_ERROR = 0.02  # as a fraction of the extent of the RGB points
_MIN_FIELD_OF_VIEW_IOU = 0.02
_MIN_SCALE_WITHOUT_ALIASING = 0.75  # for bilinear interpolation
_ORIGIN_AND_UNIT_STEPS = np.array([(0, 0), (1, 0), (0, 1)])
# OpenCV puts the origin at the center of the top left pixel, and this package at that pixel's top left corner.
_FROM_OPENCV_COORDINATES = np.array([(1, 0, 0.5), (0, 1, 0.5), (0, 0, 1)])


class Alignment(msgspec.Struct, frozen=True, rename={"reference_modality": "frame"}):
    """The geometric relation between an RGB camera and an infrared camera.

    Attributes:
        homography: The rows of the 3 x 3 matrix that maps infrared pixel coordinates to RGB pixel coordinates.
        reference_modality: The modality whose coordinates annotations and detections use. Its stored key is `frame`.
        sizes: The image sizes for which the homography is valid. If empty, any sizes are accepted.
    """

    homography: tuple[tuple[float, ...], ...]
    reference_modality: Modality = "rgb"
    sizes: dict[Modality, ImageSize] = msgspec.field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, reference_modality: Modality) -> Self:
        """Returns the alignment in a text file: a 3 x 3 homography, or one point correspondence per row.

        A correspondence is RGB x, RGB y, infrared x, infrared y, unless a header row gives another column order.
        """
        table = TextTable.read(path)
        column_order = [0, 1, 2, 3]
        if table.texts and _HEADER_START.match(table.texts[0]):
            column_order = _parse_column_order(table)
            table = table.select(range(1, len(table.texts)))
        block_shapes = [values.shape for _, values in table.group_by_column_count(_POINT_COLUMNS)]
        if block_shapes == [(3, 3)]:
            matrix = table.parse_numbers("a,b,c")
        else:
            table.check_thousands_dots(slice(4))
            matrix = _fit_homography(table, table.parse_numbers(_POINT_COLUMNS)[:, column_order])
        if np.linalg.matrix_rank(matrix) < 3:
            raise UserError(
                f"{path}: the homography is singular. Give an invertible 3 x 3 matrix, or point correspondences that "
                "are spread over the image."
            )
        homography = tuple(tuple(row) for row in matrix.round(12).tolist())
        return cls(homography, reference_modality)

    def bind_to_sizes(self, sizes: Mapping[Modality, ImageSize]) -> Self:
        """Returns a copy that is valid only for `sizes`, after checking that the two fields of view overlap."""
        rgb_outline = _compute_image_outline(sizes["rgb"])
        infrared_outline = transform_points(_compute_image_outline(sizes["infrared"]), np.array(self.homography))
        iou = compute_polygon_iou(rgb_outline, infrared_outline)[0]
        if np.isnan(iou) or iou < _MIN_FIELD_OF_VIEW_IOU:
            raise UserError(
                f"With data.alignment, the two fields of view hardly overlap ({_format_sizes(sizes)}). A homography "
                f"must map infrared pixels to RGB pixels, and point columns must be in the order {_POINT_COLUMNS}."
            )
        return msgspec.structs.replace(self, sizes={modality: ImageSize(*size) for modality, size in sizes.items()})

    def get_transform_to_reference(self) -> Homography:
        """Returns the matrix that maps the other modality's pixel coordinates to the reference modality's."""
        return np.array(self.homography) if self.reference_modality == "rgb" else np.linalg.inv(self.homography)


def check_sizes(sizes: Mapping[Modality, ImageSize], alignment: Alignment | None, name: object) -> None:
    """Raises a `UserError` that starts with `name` unless `alignment` is valid for images of these sizes.

    Without an alignment, all modalities must have the same size.
    """
    if alignment is None:
        if len(set(sizes.values())) > 1:
            raise UserError(
                f"{name} is not aligned: {_format_sizes(sizes)}. Resizing one image would displace every object. "
                f"Write four or more point correspondences into a file, one row of {_POINT_COLUMNS} each, and set "
                "--config.data.alignment=FILE."
            )
        return
    if any(alignment.sizes.get(modality, size) != size for modality, size in sizes.items()):
        raise UserError(
            f"{name}: {_format_sizes(sizes)}, but the alignment is for cameras where {_format_sizes(alignment.sizes)}. "
            "Set --config.data.alignment to a file for these sizes, or to '' for images that are aligned already."
        )
    if not alignment.sizes and len(sizes) == 2:
        alignment.bind_to_sizes(sizes)  # only for its check that the fields of view overlap


def align_images(
    images: Mapping[Modality, ImageArray], alignment: Alignment | None, name: object
) -> dict[Modality, ImageArray]:
    """Returns `images` in the reference modality's coordinates. `name` identifies them in error messages.

    Pixels outside the warped image's field of view are black, which is also how a missing modality is represented.
    """
    sizes = {modality: ImageSize(width=image.shape[1], height=image.shape[0]) for modality, image in images.items()}
    check_sizes(sizes, alignment, name)
    aligned_images = dict(images)
    if alignment is None:
        return aligned_images
    reference_size = (alignment.sizes | sizes).get(alignment.reference_modality)
    if reference_size is None:
        return aligned_images
    matrix = alignment.get_transform_to_reference()
    for modality, image in images.items():
        if modality != alignment.reference_modality:
            aligned_images[modality] = _warp_image(image, matrix, reference_size)
    return aligned_images


def transform_points(points: Float[np.ndarray, "*n 2"], matrix: Homography) -> Float[np.ndarray, "*n 2"]:
    """Returns the (x, y) `points` mapped by the homography `matrix`."""
    homogeneous_points = points @ matrix[:, :2].T + matrix[:, 2]
    return homogeneous_points[..., :2] / homogeneous_points[..., 2:]


def _warp_image(image: ImageArray, matrix: Homography, output_size: ImageSize) -> ImageArray:
    height, width = image.shape[:2]
    image_center = np.array([width / 2, height / 2])
    scale_factor = np.abs(_compute_jacobian_determinant(matrix, image_center)) ** 0.5
    if scale_factor < _MIN_SCALE_WITHOUT_ALIASING:
        # warpPerspective has no low-pass filter, so downscale by area averaging first.
        image = cv2.resize(image, None, fx=scale_factor, fy=scale_factor, interpolation=cv2.INTER_AREA)
        matrix = matrix @ np.diag([1 / scale_factor, 1 / scale_factor, 1])
    opencv_matrix = np.linalg.inv(_FROM_OPENCV_COORDINATES) @ matrix @ _FROM_OPENCV_COORDINATES
    return np.atleast_3d(cv2.warpPerspective(image, opencv_matrix, output_size))


def _compute_jacobian_determinant(matrix: Homography, point: Float[np.ndarray, " 2"]) -> float:
    """Returns the area of a pixel at `point` after the homography. It is negative if the homography mirrors."""
    mapped_points = transform_points(point + _ORIGIN_AND_UNIT_STEPS, matrix)
    return np.linalg.det(mapped_points[1:] - mapped_points[0])


def _compute_image_outline(size: ImageSize) -> Corners:
    return boxes_to_corners(np.array([[0, 0, *size]], float))


def _parse_column_order(table: TextTable) -> list[int]:
    """Returns the index of each of `_DEFAULT_COLUMNS` in the header, which is the table's first row."""
    header = table.texts[0].lower()
    modalities = ["rgb" if match["rgb"] else "infrared" for match in _CAMERA_NAME.finditer(header)]
    columns = list(zip(modalities, _AXIS_NAME.findall(header), strict=False))
    if len(modalities) != len(_DEFAULT_COLUMNS) or set(columns) != set(_DEFAULT_COLUMNS):
        table.raise_row_error(0, "should name each column's camera and axis, as in rgb_x,rgb_y,infrared_x,infrared_y")
    return [columns.index(column) for column in _DEFAULT_COLUMNS]


def _fit_homography(table: TextTable, correspondences: Float[np.ndarray, "n 4"]) -> Homography:
    """Returns the least-squares homography from the infrared points to the RGB points, which are `table`'s rows."""
    if len(correspondences) < _MIN_POINT_COUNT:
        raise UserError(f"{table.path} needs four or more rows of {_POINT_COLUMNS}, or the three rows of a homography.")
    rgb_points = correspondences[:, :2].copy()  # OpenCV needs contiguous arrays
    infrared_points = correspondences[:, 2:].copy()
    infrared_centroid = infrared_points.mean(axis=0)

    major_spread, minor_spread = np.linalg.svd(infrared_points - infrared_centroid, compute_uv=False)
    is_collinear = minor_spread <= _MIN_SINGULAR_VALUE_RATIO * major_spread
    matrix = None if is_collinear else cv2.findHomography(infrared_points, rgb_points)[0]
    if matrix is None:
        raise UserError(f"{table.path}: the points lie on one line. Choose points that are spread over the image.")

    reprojection_errors = np.linalg.norm(transform_points(infrared_points, matrix) - rgb_points, axis=1)
    max_error = reprojection_errors.max()
    if max_error > _MAX_RELATIVE_REPROJECTION_ERROR * np.ptp(rgb_points, axis=0).max():
        worst_row = int(reprojection_errors.argmax())
        table.raise_row_error(worst_row, f"misses the best fit by {max_error:.0f} pixels. Check the coordinates")
    if _compute_jacobian_determinant(matrix, infrared_centroid) < 0:
        raise UserError(f"{table.path}: the points would mirror the image. Check the column order, {_POINT_COLUMNS}.")
    return matrix


def _format_sizes(sizes: Mapping[Modality, ImageSize]) -> str:
    return " and ".join(f"{modality} is {width} x {height}" for modality, (width, height) in sizes.items())
