"""Resizes and warps float32 images of shape (height, width, channels), in NumPy or PyTorch and without OpenCV."""

from .arrays import Array, ImageSize, get_array_namespace, get_image_size
from .settings import Settings

_MAX_SAMPLING_STEP = 1.5  # in source pixels per output pixel; bilinear sampling aliases above it


def resize_image(image: Array, size: ImageSize) -> Array:
    """Returns `image` at `size`. An axis is downscaled by area averaging, and upscaled by linear interpolation."""
    xp = get_array_namespace(image)
    for row_count in (size.height, size.width):
        image = xp.moveaxis(_resize_rows(image, row_count), 0, 1)
    return image


def _resize_rows(image: Array, row_count: int) -> Array:
    xp = get_array_namespace(image)
    step = len(image) / row_count
    row_edges = xp.arange(row_count + 1, dtype=xp.float64)
    if step > 1:
        # The mean over an interval is the difference of the cumulative sums at its ends, over its length.
        cumulative_sums = xp.concatenate([xp.zeros_like(image[:1]), image.cumsum(axis=0)])
        edge_sums = _interpolate_rows(cumulative_sums, row_edges * step)
        return (edge_sums[1:] - edge_sums[:-1]) / step
    if step < 1:
        row_centers = (row_edges[:-1] + 0.5) * step - 0.5
        return _interpolate_rows(image, row_centers.clip(0, len(image) - 1))
    return image


def _interpolate_rows(image: Array, positions: Array) -> Array:
    """Returns the rows of `image` at fractional, non-negative indices."""
    xp = get_array_namespace(image)
    lower_indices = xp.asarray(positions, dtype=xp.int64)
    upper_indices = (lower_indices + 1).clip(max=len(image) - 1)
    fractions = xp.asarray(positions - lower_indices, dtype=xp.float32)[:, None, None]
    lower_rows = image[lower_indices]
    return lower_rows + fractions * (image[upper_indices] - lower_rows)


def warp_to_reference(
    image: Array, alignment: Settings, *, origin: tuple[int, int], scale_factor: tuple[float, float], size: ImageSize
) -> Array:
    """Returns `image` warped onto a region of the reference modality, with zeros outside its field of view.

    Args:
        image: The image of the modality that is not the reference.
        alignment: The `alignment` section of export.json.
        origin: The x and y of the region's top left corner, in the reference image's pixels.
        scale_factor: Output pixels per reference pixel, along x and y.
        size: The size of the output.
    """
    xp = get_array_namespace(image)
    matrix = xp.asarray(alignment["homography"], dtype=xp.float64)  # from infrared pixels to RGB pixels
    if alignment["frame"] == "rgb":
        matrix = xp.linalg.inv(matrix)
    left, top = origin
    scale_x, scale_y = scale_factor
    reference_x = left + (xp.arange(size.width) + 0.5)[None] / scale_x
    reference_y = top + (xp.arange(size.height) + 0.5)[:, None] / scale_y
    x, y, w = (a * reference_x + b * reference_y + c for a, b, c in matrix.tolist())  # homogeneous coordinates
    x = x / w
    y = y / w

    middle_row = x[size.height // 2]
    step = float(abs(middle_row[-1] - middle_row[0])) / size.width
    if step > _MAX_SAMPLING_STEP:
        width, height = get_image_size(image)
        reduced_size = ImageSize(width=max(round(width / step), 1), height=max(round(height / step), 1))
        image = resize_image(image, reduced_size)
        x = x * reduced_size.width / width
        y = y * reduced_size.height / height
    return _sample_bilinear(image, x, y)


def _sample_bilinear(image: Array, x: Array, y: Array) -> Array:
    """Returns `image` at the coordinates `x` and `y`, with zero padding. The first pixel's center is (0.5, 0.5)."""
    xp = get_array_namespace(image)
    width, height = get_image_size(image)
    samples = 0
    for rows in (xp.floor(y - 0.5), xp.floor(y + 0.5)):
        for columns in (xp.floor(x - 0.5), xp.floor(x + 0.5)):
            clipped_rows = rows.clip(0, height - 1)
            clipped_columns = columns.clip(0, width - 1)
            is_inside = (clipped_rows == rows) & (clipped_columns == columns)
            row_weights = (1 - abs(y - 0.5 - clipped_rows)).clip(min=0)
            column_weights = (1 - abs(x - 0.5 - clipped_columns)).clip(min=0)
            weights = row_weights * column_weights * is_inside
            pixels = image[xp.asarray(clipped_rows, dtype=xp.int64), xp.asarray(clipped_columns, dtype=xp.int64)]
            samples = samples + weights[..., None] * pixels
    return samples
