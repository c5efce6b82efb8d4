"""Rasterizes the shapes of a synthetic scene into an RGB image and an aligned infrared image."""

import cv2
import numpy as np
from jaxtyping import Float

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.media.images import ImageArray

Color = tuple[float, float, float] | np.ndarray  # RGB, from 0 to 255
RotatedBox = Float[np.ndarray, "5"]  # cx, cy, length, width, and the angle in radians
_OpenCVRectangle = tuple[list[float], list[float], float]  # the center, the side lengths, and the angle in degrees

_SUPERSAMPLING_FACTOR = 3  # for antialiased edges
_SUBPIXEL_BITS = 4  # of the fixed-point vertices that OpenCV takes
_GROUND_GRID_SIZE = 6  # the ground is random noise of this resolution, upsampled
_RESERVED_MARGIN = 3  # in pixels, added to each side length of a reserved box
_SHADOW_COLOR = (45, 48, 50)
_SENSOR_NOISE_STD = 3


class SceneRenderer:
    """Draws shapes on random ground, and tracks which areas are occupied.

    Each shape has an RGB `color` and an infrared `intensity`. If one is None, that image is not drawn on.

    Attributes:
        size: The side length of the square images, in pixels.
        shadow_direction: The (x, y) offset of a shadow per unit of height.
    """

    def __init__(self, rng: np.random.Generator, size: int) -> None:
        self.size = size
        self.shadow_direction = rng.uniform(-1, 1, size=2)
        self._rng = rng
        self._reserved_rectangles: list[_OpenCVRectangle] = []
        grid_shape = (_GROUND_GRID_SIZE, _GROUND_GRID_SIZE)
        ground_color = rng.uniform((70, 85, 55), (140, 140, 105))
        self._rgb = self._upsample_ground(ground_color + rng.normal(0, 9, size=(*grid_shape, 1)))
        self._infrared = self._upsample_ground(rng.normal(75, 7, size=grid_shape))

    def draw_box(self, box: RotatedBox, color: Color | None, intensity: float | None) -> None:
        """Fills a rotated box."""
        # OpenCV's coordinates refer to pixel centers.
        corners = boxes_to_corners(box[None])[0] * _SUPERSAMPLING_FACTOR - 0.5
        vertices = np.round(corners * 2**_SUBPIXEL_BITS).astype(np.int32)
        for image, value in ((self._rgb, color), (self._infrared, intensity)):
            if value is not None:
                cv2.fillConvexPoly(image, vertices, np.atleast_1d(value).tolist(), shift=_SUBPIXEL_BITS)

    def draw_shadow(self, box: RotatedBox, height: float) -> None:
        """Draws the shadow of a box that is `height` pixels above the ground, in the RGB image only."""
        shadow = box.copy()
        shadow[:2] += self.shadow_direction * height
        self.draw_box(shadow, color=_SHADOW_COLOR, intensity=None)

    def draw_circle(self, center: Float[np.ndarray, "2"], radius: float, color: np.ndarray, intensity: float) -> None:
        """Fills a circle."""
        scaled_center = np.round(center * _SUPERSAMPLING_FACTOR).astype(int).tolist()
        scaled_radius = round(radius * _SUPERSAMPLING_FACTOR)
        cv2.circle(self._rgb, scaled_center, scaled_radius, color.tolist(), cv2.FILLED)
        cv2.circle(self._infrared, scaled_center, scaled_radius, [intensity], cv2.FILLED)

    def reserve_area(self, box: RotatedBox, *, must_be_inside: bool) -> bool:
        """Marks the area of `box` as occupied and returns True, unless it overlaps an occupied area.

        With `must_be_inside`, a box that crosses the image's edge is rejected too.
        """
        corners = boxes_to_corners(box[None])
        if must_be_inside and (corners.min() < 0 or corners.max() > self.size):
            return False
        rectangle = _convert_to_opencv_rectangle(box, margin=_RESERVED_MARGIN)
        if any(_is_rectangle_intersecting(rectangle, reserved) for reserved in self._reserved_rectangles):
            return False
        self._reserved_rectangles.append(rectangle)
        return True

    def render_images(self, brightness: float) -> tuple[ImageArray, ImageArray]:
        """Returns the RGB image, scaled by `brightness`, and the slightly blurred infrared image. Both get noise."""
        output_size = (self.size, self.size)
        rgb = cv2.resize(self._rgb, output_size, interpolation=cv2.INTER_AREA) * brightness
        infrared = cv2.resize(self._infrared, output_size, interpolation=cv2.INTER_AREA)
        infrared = cv2.GaussianBlur(infrared, ksize=(3, 3), sigmaX=0.6)[..., None]
        return self._add_sensor_noise(rgb), self._add_sensor_noise(infrared)

    def _upsample_ground(self, grid: np.ndarray) -> np.ndarray:
        side_length = self.size * _SUPERSAMPLING_FACTOR
        return cv2.resize(grid.clip(0, 255).astype(np.uint8), (side_length, side_length), interpolation=cv2.INTER_CUBIC)

    def _add_sensor_noise(self, image: np.ndarray) -> ImageArray:
        noise = self._rng.normal(0, _SENSOR_NOISE_STD, size=image.shape)
        return (image + noise).clip(0, 255).astype(np.uint8)


def is_intersecting(box1: RotatedBox, box2: RotatedBox) -> bool:
    """Returns whether two rotated boxes intersect."""
    return _is_rectangle_intersecting(_convert_to_opencv_rectangle(box1), _convert_to_opencv_rectangle(box2))


def _is_rectangle_intersecting(rectangle1: _OpenCVRectangle, rectangle2: _OpenCVRectangle) -> bool:
    intersection_type, _ = cv2.rotatedRectangleIntersection(rectangle1, rectangle2)
    return intersection_type != cv2.INTERSECT_NONE


def _convert_to_opencv_rectangle(box: RotatedBox, margin: float = 0) -> _OpenCVRectangle:
    return box[:2].tolist(), (box[2:4] + margin).tolist(), np.degrees(box[4])
