"""The automatic scale, crop, batch size and length, on splits that have annotations and sizes but no pixels."""

import types
from typing import NamedTuple

import jax
import numpy as np
import pytest

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.datasets.source import DatasetInfo
from sgf_jax.datasets.split import RecordSummary, Split, SplitSummary
from sgf_jax.distributed.mesh import create_mesh
from sgf_jax.inference.tiles import choose_tile_side
from sgf_jax.schema.loading import load_config
from sgf_jax.structures import Annotations, ImageSize, Record
from sgf_jax.training import autoconfig
from sgf_jax.training.autoconfig import resolve_config
from sgf_jax.training.schedule import Schedule

# The expected values below are derived from these, so that they do not depend on the shipped defaults.
AUTO_FIELDS = {"auto.object_size": 16.0, "auto.epochs": 100, "auto.min_steps": 1000}
OBJECTS_PER_IMAGE = 3


class ScaleFields(NamedTuple):
    eval_size: int
    source_size: int
    crop_size: int
    scale_factor: float = 0.0


def get_scale_fields(config):
    return ScaleFields(
        eval_size=config.eval.image_size,
        source_size=config.train.source_size,
        crop_size=config.train.image_size,
        scale_factor=config.train.zoom,
    )


def create_split(image_sizes, *, object_size, background_count=0):
    """Returns a split with square objects in one image of each size, and `background_count` images without objects."""
    boxes = np.tile([0.0, 0.0, object_size, object_size], (OBJECTS_PER_IMAGE, 1))
    annotations = Annotations.from_arrays(boxes_to_corners(boxes), class_ids=[0] * OBJECTS_PER_IMAGE)
    records = [Record(f"{index}.jpg", {}, annotations, ImageSize(*size)) for index, size in enumerate(image_sizes)]
    background_record = Record("background.jpg", {}, Annotations.from_arrays(), records[0].size)
    records += [background_record] * background_count
    entries = [RecordSummary(record.name, len(record.annotations.class_ids), 0) for record in records]
    return Split("train", SplitSummary(DatasetInfo("test", ("tree",)), entries), load_record=records.__getitem__)


def resolve_preset(split, overrides=None, preset="sffnet:n"):
    config, _ = resolve_config(load_config(preset, AUTO_FIELDS | (overrides or {})), split, create_mesh())
    return config


@pytest.mark.parametrize(
    ("image_sizes", "object_size", "expected"),
    [
        # Resized so that the objects have 16 pixels.
        ([(2048, 1152)], 32, ScaleFields(eval_size=1024, source_size=1024, crop_size=256)),
        # Upscaled by a factor of at most 2.
        ([(640, 512)], 4, ScaleFields(eval_size=1280, source_size=1280, crop_size=256)),
        # Small images are not downscaled.
        ([(400, 400)], 38, ScaleFields(eval_size=416, source_size=416, crop_size=256)),
        # The crop fits in the image.
        ([(96, 64)], 20, ScaleFields(eval_size=96, source_size=96, crop_size=64)),
        # The crop contains an object of 234 pixels with a margin.
        ([(5472, 3648)], 2000, ScaleFields(eval_size=640, source_size=640, crop_size=352)),
        # Photos of 20 megapixels are tiled.
        ([(5472, 3648)], 20, ScaleFields(eval_size=1024, source_size=0, crop_size=256, scale_factor=0.8)),
        # Maps of different sizes get one scale factor.
        ([(416, 416), (2000, 2000)], 30, ScaleFields(eval_size=416, source_size=0, crop_size=256, scale_factor=1.0)),
    ],
)
def test_scale_and_crop_depend_on_the_object_size(image_sizes, object_size, expected):
    config = resolve_preset(create_split(image_sizes, object_size=object_size))
    assert get_scale_fields(config) == expected


def test_large_photos_are_predicted_at_their_training_scale():
    image_size = ImageSize(width=5472, height=3648)
    config = resolve_preset(create_split([image_size], object_size=20))
    assert choose_tile_side(image_size, config, training_scale=config.train.zoom) == 1024 / 0.8


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"eval.image_size": 640}, ScaleFields(eval_size=640, source_size=640, crop_size=256)),
        ({"train.source_size": 800}, ScaleFields(eval_size=800, source_size=800, crop_size=256)),
        ({"train.zoom": 1.0}, ScaleFields(eval_size=1024, source_size=0, crop_size=256, scale_factor=1.0)),
        ({"train.image_size": 512}, ScaleFields(eval_size=1024, source_size=1024, crop_size=512)),
        ({"train.image_size": 704, "train.source_size": 0}, ScaleFields(eval_size=704, source_size=0, crop_size=704)),
    ],
)
def test_explicit_values_are_not_changed(overrides, expected):
    config = resolve_preset(create_split([(2048, 1152)], object_size=32), overrides)
    assert get_scale_fields(config) == expected


@pytest.mark.parametrize("background_count", [0, 40])
def test_length_is_proportional_to_the_labeled_area(background_count):
    split = create_split([(2048, 1152)] * 40, object_size=32, background_count=background_count)
    # Each image is resized to 1024 x 576, which is 9 crops, and a batch has 8.
    assert resolve_preset(split).train.steps == 100 * 40 * 9 / 8


def test_length_is_at_least_min_steps():
    assert resolve_preset(create_split([(400, 400)], object_size=38)).train.steps == 1000


def test_epoch_covers_all_crops_of_large_maps():
    config = resolve_preset(create_split([(4096, 4096)] * 2, object_size=16), {"train.epochs": 10})
    assert Schedule(config, image_count=2).step_count == 10 * 2 * 256 / 8


@pytest.mark.parametrize(
    ("scale", "gigabytes", "device_batch_size"),
    [("n", 60, 32), ("n", 12, 16), pytest.param("x", 12, 2, marks=pytest.mark.slow)],
)
def test_accelerator_gets_a_larger_crop_and_the_largest_batch_that_fits(
    scale, gigabytes, device_batch_size, monkeypatch
):
    fake_device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": gigabytes * 1e9})
    fake_jax = types.SimpleNamespace(default_backend=lambda: "gpu", local_devices=lambda: [fake_device])
    monkeypatch.setattr(autoconfig, "jax", fake_jax)
    config = resolve_preset(create_split([(2048, 1152)], object_size=32), preset=f"sffnet:{scale}")
    assert config.train.image_size == 512
    assert config.train.batch_size == device_batch_size * jax.device_count()
    assert config.optimizer.effective_batch_size == config.train.batch_size


def test_resolved_config_is_unchanged_by_other_data():
    config = resolve_preset(create_split([(2048, 1152)], object_size=32))
    other_split = create_split([(96, 96)], object_size=5)
    assert resolve_config(config, other_split, create_mesh()) == (config, [])
