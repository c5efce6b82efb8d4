"""Converts an image or an RGB-infrared pair to network inputs as sgf-jax does, for NumPy or PyTorch arrays."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from .arrays import Array, ImageSize, get_array_namespace, get_image_size
from .resizing import resize_image, warp_to_reference
from .settings import MAX_STRIDE, Settings
from .tiles import Tile, compute_tile_grid

_CHANNELS = {"rgb": 3, "infrared": 1}
_BORDER_SAMPLING_STEP = 4  # in pixels


class PreparedImage(NamedTuple):
    """A network's inputs, and the geometry that maps its boxes back to the source image.

    Attributes:
        inputs: One float32 batch per modality, of shape (tiles, channels, height, width), with values in 0..1.
        padding_offset: The x and y at which the resized tile starts inside an input.
        resized_size: The size of a resized tile, without padding.
        scale_factor: Input pixels per source pixel, along x and y.
        tiles: The source region of each batch element. An image that is not tiled has one.
    """

    inputs: tuple[Array, ...]
    padding_offset: tuple[int, int]
    resized_size: ImageSize
    scale_factor: tuple[float, float]
    tiles: list[Tile]


def prepare(
    settings: Settings, rgb: Array = None, infrared: Array = None, canvas: tuple[int, int] | None = None
) -> PreparedImage:
    """Returns the aligned, resized and letterboxed inputs for one image or pair.

    An image that would be downscaled to less than half the training scale becomes a batch of overlapping tiles.

    Args:
        settings: The content of export.json, which a loaded network has as `settings`.
        rgb: A uint8 array on the CPU, of shape (height, width, 3).
        infrared: A uint8 array on the CPU, of shape (height, width) or (height, width, 1).
        canvas: A fixed width and height for the inputs, as an ONNX model needs. By default, they follow the image.

    Raises:
        ValueError: If the images' modalities, dtypes or shapes are not those that the network takes.
    """
    preprocessing = settings["preprocessing"]
    alignment = settings["alignment"]
    images = _collect_images(settings, rgb, infrared)
    xp = get_array_namespace(next(iter(images.values())))

    long_side_padding = _round_up(preprocessing["min_padding"], multiple=MAX_STRIDE)
    if canvas:
        max_size = ImageSize(*(side_length - long_side_padding for side_length in canvas))
    else:
        max_size = ImageSize(width=preprocessing["image_size"], height=preprocessing["image_size"])
    tiles = _choose_tiles(settings, images, max_size)
    tile_size = tiles[0].size
    resized_size = max_size if preprocessing["stretch"] else _scale_to_fit(tile_size, max_size)
    input_size = ImageSize(*canvas) if canvas else _compute_padded_size(resized_size, preprocessing, long_side_padding)
    left = (input_size.width - resized_size.width) // 2
    top = (input_size.height - resized_size.height) // 2
    scale_factor = (resized_size.width / tile_size.width, resized_size.height / tile_size.height)

    def resize_tile(modality: str, tile: Tile) -> Array:
        if alignment and modality != alignment["frame"]:
            image = xp.asarray(images[modality], dtype=xp.float32)
            origin = (tile.left, tile.top)
            return warp_to_reference(image, alignment, origin=origin, scale_factor=scale_factor, size=resized_size)
        crop = images[modality][tile.top : tile.bottom, tile.left : tile.right]
        return resize_image(xp.asarray(crop, dtype=xp.float32), resized_size)

    inputs = []
    for modality in settings["cameras"]:
        batch_shape = (len(tiles), input_size.height, input_size.width, _CHANNELS[modality])
        batch = xp.full(batch_shape, preprocessing["fill"], dtype=xp.float32)
        for index, tile in enumerate(tiles):
            # Training resizes in uint8, and modality dropout sets a missing modality to 0.
            pixels = resize_tile(modality, tile).round() if modality in images else 0
            batch[index, top : top + resized_size.height, left : left + resized_size.width] = pixels
        batch /= 255
        inputs.append(xp.moveaxis(batch, 3, 1))
    return PreparedImage(
        inputs=tuple(inputs),
        padding_offset=(left, top),
        resized_size=resized_size,
        scale_factor=scale_factor,
        tiles=tiles,
    )


def _collect_images(settings: Settings, rgb: Array, infrared: Array) -> dict[str, Array]:
    """Validates the provided images, and returns them by modality with the shape (height, width, channels)."""
    arguments = {"rgb": rgb, "infrared": infrared}
    images = {modality: image for modality, image in arguments.items() if image is not None}
    modalities = settings["cameras"]
    has_unknown_modality = any(modality not in modalities for modality in images)
    lacks_required_modality = len(images) < len(modalities) and not settings["takes_one_camera"]
    if not images or has_unknown_modality or lacks_required_modality:
        provided = " and ".join(images) or "no image"
        raise ValueError(f"This network takes {' and '.join(modalities)}, but got {provided}.")

    xp = get_array_namespace(next(iter(images.values())))
    for modality, image in images.items():
        channel_count = _CHANNELS[modality]
        has_channel_axis = image.ndim == 3 and image.shape[2] == channel_count
        is_single_channel = image.ndim == 2 and channel_count == 1
        if image.dtype != xp.uint8 or not (has_channel_axis or is_single_channel):
            raise ValueError(
                f"The {modality} image has dtype {image.dtype} and shape {tuple(image.shape)}, but must be uint8 of "
                f"shape (height, width, {channel_count})."
            )
    return {modality: image.reshape(*image.shape[:2], -1) for modality, image in images.items()}


def _get_reference_size(images: Mapping[str, Array], alignment: Settings | None) -> ImageSize:
    """Validates the images' sizes, and returns the size of the image whose pixels the detections are in."""
    sizes = {modality: get_image_size(image) for modality, image in images.items()}
    if not alignment:
        if len(set(sizes.values())) > 1:
            raise ValueError(f"The image sizes are {sizes}, but must be equal, because the export has no alignment.")
        return next(iter(sizes.values()))
    expected_sizes = {modality: ImageSize(*size) for modality, size in alignment["sizes"].items()} or sizes
    reference_modality = alignment["frame"]
    if reference_modality not in expected_sizes:
        raise ValueError(f"The export's alignment stores no image sizes, so it needs the {reference_modality} image.")
    if any(size != expected_sizes[modality] for modality, size in sizes.items()):
        raise ValueError(f"The image sizes are {sizes}, but the export's alignment is for {expected_sizes}.")
    return expected_sizes[reference_modality]


def _choose_tiles(settings: Settings, images: Mapping[str, Array], max_size: ImageSize) -> list[Tile]:
    """Returns the source regions to run the network on. Each will be resized to fit `max_size`."""
    preprocessing = settings["preprocessing"]
    tiling = settings["tiling"]
    width, height = _get_reference_size(images, settings["alignment"])
    border_width = 0
    if preprocessing["border"] and not settings["alignment"]:
        border_width = min(_detect_border_width(image, preprocessing["border"]) for image in images.values())
    content_size = ImageSize(width=width - 2 * border_width, height=height - 2 * border_width)

    tile_size = content_size
    is_scale_too_small = _compute_fit_scale(content_size, max_size) < tiling["min_scale"]
    if tiling["side"] and (tiling["is_forced"] or is_scale_too_small):
        # `side` is the side length of a tile for a square input of `image_size`. Other inputs keep that scale.
        tile_size = ImageSize(*(round(tiling["side"] * length / preprocessing["image_size"]) for length in max_size))
    return compute_tile_grid(content_size, tile_size, border_width=border_width, min_overlap=tiling["overlap"])


def _detect_border_width(image: Array, border: Settings) -> int:
    """Returns the width of the white border that DroneVehicle's images have, or 0 if `image` has none.

    Args:
        image: An array of shape (height, width, channels).
        border: The border's `width`, the size of an image that has it (`frame`), the width of the strip that is
            `checked`, and the brightness above which a pixel is `white`.
    """
    if get_image_size(image) != ImageSize(*border["frame"]):
        return 0
    strip_width = border["checked"]
    strips = (image[:strip_width], image[-strip_width:], image[:, :strip_width], image[:, -strip_width:])
    step = _BORDER_SAMPLING_STEP
    is_white = all(strip[::step, ::step].min() > border["white"] for strip in strips)
    return border["width"] if is_white else 0


def _compute_fit_scale(size: ImageSize, max_size: ImageSize) -> float:
    """Returns the largest scale factor at which `size` fits inside `max_size`."""
    return min(max_size.width / size.width, max_size.height / size.height)


def _scale_to_fit(size: ImageSize, max_size: ImageSize) -> ImageSize:
    """Returns the largest size inside `max_size` that has the aspect ratio of `size`."""
    scale = _compute_fit_scale(size, max_size)
    return ImageSize(width=max(round(size.width * scale), 1), height=max(round(size.height * scale), 1))


def _compute_padded_size(size: ImageSize, preprocessing: Settings, long_side_padding: int) -> ImageSize:
    """Returns `size` plus `min_padding`, rounded up to a multiple of `pad_step` but not beyond the padded long side."""
    max_length = max(size) + long_side_padding
    lengths = [_round_up(length + preprocessing["min_padding"], multiple=preprocessing["pad_step"]) for length in size]
    return ImageSize(*(min(length, max_length) for length in lengths))


def _round_up(value: int, *, multiple: int) -> int:
    return multiple * math.ceil(value / multiple)
