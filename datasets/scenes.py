"""Generates synthetic aerial scenes with roads, roofs, trees, shadows and small vehicles, in RGB and infrared.

A scene is determined by its random generator. Stored test fixtures depend on the order of the random draws. Colors,
intensities and sizes were chosen by eye.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.datasets.scene_renderer import Color, RotatedBox, SceneRenderer, is_intersecting
from sgf_jax.datasets.source import DatasetInfo, DatasetSource, SkipCounter
from sgf_jax.media.images import ImageArray
from sgf_jax.structures import Annotations, Modality, Record


class _VehiclePart(NamedTuple):
    """A rectangle on a vehicle's long axis. Its geometry is in fractions of the vehicle's length and width."""

    offset: float  # from the center toward the front
    length: float
    width: float
    color: Color
    intensity_factor: float  # its infrared intensity relative to the body's


class _VehicleType(NamedTuple):
    size: tuple[float, float]  # length and width in pixels
    probability: float
    parts: tuple[_VehiclePart, ...]


_GLASS_COLOR = (25, 35, 50)
_VEHICLE_TYPES = {
    "car": _VehicleType(
        size=(15, 7.5),
        probability=0.45,
        parts=(
            _VehiclePart(offset=0.2, length=0.16, width=0.8, color=_GLASS_COLOR, intensity_factor=0.7),
            _VehiclePart(offset=-0.27, length=0.12, width=0.8, color=_GLASS_COLOR, intensity_factor=0.7),
        ),
    ),
    "van": _VehicleType(
        size=(20, 9),
        probability=0.2,
        parts=(
            _VehiclePart(offset=0.3, length=0.12, width=0.85, color=_GLASS_COLOR, intensity_factor=0.7),
            _VehiclePart(offset=-0.13, length=0.66, width=0.6, color=(240, 240, 240), intensity_factor=1.1),
        ),
    ),
    "truck": _VehicleType(
        size=(27, 10),
        probability=0.2,
        parts=(
            _VehiclePart(offset=0.25, length=0.07, width=1, color=_GLASS_COLOR, intensity_factor=0.5),
            _VehiclePart(offset=-0.14, length=0.66, width=0.8, color=(125, 95, 60), intensity_factor=0.75),
        ),
    ),
    "bus": _VehicleType(
        size=(34, 10),
        probability=0.15,
        parts=(
            _VehiclePart(offset=0.45, length=0.06, width=0.9, color=_GLASS_COLOR, intensity_factor=0.7),
            _VehiclePart(offset=-0.28, length=0.1, width=0.5, color=(235, 235, 235), intensity_factor=0.6),
            _VehiclePart(offset=0, length=0.1, width=0.5, color=(235, 235, 235), intensity_factor=0.6),
            _VehiclePart(offset=0.25, length=0.1, width=0.5, color=(235, 235, 235), intensity_factor=0.6),
        ),
    ),
}
CLASS_NAMES = tuple(_VEHICLE_TYPES)
_CLASS_PROBABILITIES = tuple(vehicle_type.probability for vehicle_type in _VEHICLE_TYPES.values())

# The image area per placement attempt. An attempt fails if its box overlaps an earlier one.
_PIXELS_PER_OBSTACLE = 5000
_PIXELS_PER_VEHICLE = 900
_TREE_PROBABILITY = 0.5  # other obstacles are roofs
_PARKED_PROBABILITY = 0.5  # other vehicles are in a lane
_LANE_OFFSET = 0.27  # from the center line, as a fraction of the road's width
_DASH_PERIOD = 16  # of the center line, in pixels
_DASH_LENGTH = 7

# These apply to paired scenes only.
_NIGHT_PROBABILITY = 0.35
_SINGLE_MODALITY_PROBABILITY = 0.4  # that a vehicle is visible in only one modality
_DAYTIME_INFRARED_ONLY_PROBABILITY = 0.3  # that this modality is infrared; at night it always is


class Scene(NamedTuple):
    """A scene's images and its vehicles."""

    rgb: ImageArray
    infrared: ImageArray
    boxes: Float[np.ndarray, "n 5"]  # cx, cy, length, width, and the heading in radians
    class_ids: Int[np.ndarray, " n"]


def create_generated_source(counts: Mapping[str, int], size: int, *, paired: bool) -> DatasetSource:
    """Returns a data set of scenes as JPEG images. It is deterministic, and no two splits share a scene.

    Args:
        counts: The number of scenes by split name.
        size: The side length of the square images, in pixels.
        paired: Whether the records have an infrared image too.
    """
    modalities: tuple[Modality, ...] = ("rgb", "infrared") if paired else ("rgb",)

    def generate_records(split_name: str, _skipped: SkipCounter) -> Iterator[Record]:
        for index in range(counts[split_name]):
            rng = np.random.default_rng([index, *split_name.encode()])
            scene = generate_scene(rng, size, paired=paired)
            opencv_images = {"rgb": scene.rgb[..., ::-1], "infrared": scene.infrared}  # OpenCV encodes BGR
            images = {modality: _encode_jpeg(opencv_images[modality]) for modality in modalities}
            annotations = Annotations.from_arrays(boxes_to_corners(scene.boxes), scene.class_ids)
            yield Record(f"{split_name}{index:04}.jpg", images, annotations)

    info = DatasetInfo(format="generated", class_names=CLASS_NAMES, modalities=modalities, rotated=True)
    return DatasetSource(info, splits={name: functools.partial(generate_records, name) for name in counts})


def generate_scene(rng: np.random.Generator, size: int, *, paired: bool) -> Scene:
    """Returns a scene of `size` x `size` pixels whose vehicles do not overlap.

    A `paired` scene may be at night, and some of its vehicles are visible in only one modality, so a detector needs
    both modalities to find them all.
    """
    renderer = SceneRenderer(rng, size)
    road_count = rng.integers(1, 3)
    roads = [_draw_road(renderer, rng) for _ in range(road_count)]
    for _ in range(size**2 // _PIXELS_PER_OBSTACLE):
        _draw_obstacle(renderer, rng, roads)
    is_night = paired and rng.random() < _NIGHT_PROBABILITY
    boxes = []
    class_ids = []
    for _ in range(size**2 // _PIXELS_PER_VEHICLE):
        class_id = rng.choice(len(CLASS_NAMES), p=_CLASS_PROBABILITIES)
        vehicle_type = _VEHICLE_TYPES[CLASS_NAMES[class_id]]
        box = _sample_vehicle_box(rng, vehicle_type, roads, scene_size=size)
        if not renderer.reserve_area(box, must_be_inside=True):
            continue
        modalities: tuple[Modality, ...] = ("rgb", "infrared")
        if paired and rng.random() < _SINGLE_MODALITY_PROBABILITY:
            is_infrared_only = is_night or rng.random() < _DAYTIME_INFRARED_ONLY_PROBABILITY
            modalities = ("infrared",) if is_infrared_only else ("rgb",)
        _draw_vehicle(renderer, rng, box, vehicle_type, modalities)
        boxes.append(box)
        class_ids.append(class_id)
    brightness = rng.uniform(0.2, 0.35) if is_night else rng.uniform(0.85, 1.15)
    rgb, infrared = renderer.render_images(brightness)
    return Scene(rgb, infrared, boxes=np.reshape(boxes, (-1, 5)), class_ids=np.array(class_ids, int))


def _encode_jpeg(image: ImageArray) -> bytes:
    _, buffer = cv2.imencode(".jpg", image)
    return buffer.tobytes()


def _compute_relative_box(
    box: RotatedBox, *, length_offset: float = 0, width_offset: float = 0, length: float = 1, width: float = 1
) -> RotatedBox:
    """Returns a box parallel to `box`, whose center offsets and sides are fractions of the sides of `box`."""
    center_x, center_y, box_length, box_width, angle = box
    dx = length_offset * box_length
    dy = width_offset * box_width
    cos = np.cos(angle)
    sin = np.sin(angle)
    new_center = (center_x + dx * cos - dy * sin, center_y + dx * sin + dy * cos)
    return np.array([*new_center, length * box_length, width * box_width, angle])


def _draw_road(renderer: SceneRenderer, rng: np.random.Generator) -> RotatedBox:
    """Draws a straight road across the scene, with shoulders and a dashed center line, and returns its box."""
    center = rng.uniform(0.2, 0.8, size=2) * renderer.size
    length = 3 * renderer.size
    width = rng.uniform(30, 48)
    angle = rng.uniform(0, np.pi)
    road = np.array([*center, length, width, angle])
    shoulders = _compute_relative_box(road, width=1.12)
    renderer.draw_box(shoulders, color=(165, 160, 150), intensity=90)
    renderer.draw_box(road, color=np.full(3, rng.uniform(75, 110)), intensity=rng.uniform(95, 115))
    for offset in np.arange(-0.4, 0.4, _DASH_PERIOD / length):
        dash = _compute_relative_box(road, length_offset=offset, length=_DASH_LENGTH / length, width=0.02)
        renderer.draw_box(dash, color=(215, 215, 205), intensity=None)
    return road


def _draw_obstacle(renderer: SceneRenderer, rng: np.random.Generator, roads: Sequence[RotatedBox]) -> None:
    """Draws a tree, or a roof parallel to the first road, at a random position unless that position is occupied."""
    is_tree = rng.random() < _TREE_PROBABILITY
    side_lengths = np.full(2, rng.uniform(10, 20)) if is_tree else rng.uniform(22, 50, size=2)
    center = rng.uniform(0, renderer.size, size=2)
    *_, road_angle = roads[0]
    box = np.array([*center, *side_lengths, road_angle])
    is_on_road = any(is_intersecting(box, road) for road in roads)
    if is_on_road or not renderer.reserve_area(box, must_be_inside=False):
        return
    if is_tree:
        radius = side_lengths[0] / 2
        shadow_center = center + 3 * renderer.shadow_direction
        renderer.draw_circle(shadow_center, radius, color=np.array([40, 50, 42]), intensity=65)
        renderer.draw_circle(center, radius, color=rng.uniform((35, 80, 30), (70, 120, 60)), intensity=55)
    else:
        color = rng.uniform((110, 80, 70), (200, 170, 170))
        intensity = rng.uniform(90, 150)
        renderer.draw_shadow(box, height=5)
        renderer.draw_box(box, color, intensity)
        shaded_half = _compute_relative_box(box, width_offset=0.25, width=0.5)
        renderer.draw_box(shaded_half, color=0.8 * color, intensity=0.9 * intensity)


def _sample_vehicle_box(
    rng: np.random.Generator, vehicle_type: _VehicleType, roads: Sequence[RotatedBox], scene_size: int
) -> RotatedBox:
    """Returns the box of a vehicle that is parked at any position and heading, or that follows a lane."""
    side_lengths = np.array(vehicle_type.size) * rng.uniform(0.92, 1.08)
    if rng.random() < _PARKED_PROBABILITY:
        center = rng.uniform(0, scene_size, size=2)
        return np.array([*center, *side_lengths, rng.uniform(-np.pi, np.pi)])
    road = roads[int(rng.integers(len(roads)))]
    lane_offset = rng.choice([-_LANE_OFFSET, _LANE_OFFSET])
    center = _compute_relative_box(road, length_offset=rng.uniform(-0.2, 0.2), width_offset=lane_offset)[:2]
    *_, road_angle = road
    lane_heading = road_angle + np.pi if lane_offset < 0 else road_angle
    return np.array([*center, *side_lengths, lane_heading + rng.normal(0, 0.05)])


def _draw_vehicle(
    renderer: SceneRenderer,
    rng: np.random.Generator,
    box: RotatedBox,
    vehicle_type: _VehicleType,
    modalities: Sequence[Modality],
) -> None:
    """Draws a vehicle with a random body color into the images of `modalities`."""
    body_color = rng.permutation([rng.uniform(170, 255), rng.uniform(20, 255), rng.uniform(20, 200)])
    body_intensity = rng.uniform(185, 230)
    body = _VehiclePart(offset=0, length=1, width=1, color=body_color, intensity_factor=1)
    if "rgb" in modalities:
        renderer.draw_shadow(box, height=1.5)
    for part in (body, *vehicle_type.parts):
        renderer.draw_box(
            _compute_relative_box(box, length_offset=part.offset, length=part.length, width=part.width),
            color=part.color if "rgb" in modalities else None,
            intensity=body_intensity * part.intensity_factor if "infrared" in modalities else None,
        )
