"""The training loader: determinism, sampling and scale."""

import jax
import numpy as np
import pytest
from PIL import Image

from sgf_jax.datasets.dataset import Dataset
from sgf_jax.errors import UserError
from sgf_jax.input_pipeline.loader import TrainLoader
from sgf_jax.models.build import build_model
from sgf_jax.training.messages import describe_scale_problem
from tests.samples import SFFNET, SGFNET

VISDRONE_CLASS_COUNT = 10
# VisDrone's files count categories from 1, and class IDs count from 0.
CAR_CATEGORY = 4
BUS_CATEGORY = 9


def create_loader(data_directory, config, cache_bytes=1e9):
    split = Dataset(data_directory).open_split("train")
    return TrainLoader(split, config, build_model(config, VISDRONE_CLASS_COUNT), cache_bytes)


def write_visdrone_image(data_directory, name, *, side_length, objects, color=(0, 0, 0)):
    """Writes a square image of one color. Each object is (left, top, width, height, category)."""
    image_path = data_directory / "VisDrone2019-DET-train" / "images" / f"{name}.png"
    annotation_path = data_directory / "VisDrone2019-DET-train" / "annotations" / f"{name}.txt"
    image_path.parent.mkdir(parents=True, exist_ok=True)
    annotation_path.parent.mkdir(exist_ok=True)
    Image.new("RGB", (side_length, side_length), color).save(image_path)
    lines = [f"{left},{top},{width},{height},1,{category},0,0\n" for left, top, width, height, category in objects]
    annotation_path.write_text("".join(lines))


@pytest.mark.parametrize(
    "overrides", [{}, {"augment__mosaic": 0, "augment__object_crops": 0.8}], ids=["mosaics", "object crops"]
)
def test_batch_depends_only_on_the_seed_and_the_step(visdrone, overrides):
    config = SFFNET.load_config(**overrides)
    expected_batches = list(create_loader(visdrone, config).iterate_batches(start=0, stop=6, mosaic_until=4))

    uncached_loader = create_loader(visdrone, config, cache_bytes=0)
    resumed_batches = list(uncached_loader.iterate_batches(start=3, stop=6, mosaic_until=4))
    jax.tree.map(np.testing.assert_array_equal, resumed_batches, expected_batches[3:])

    reseeded_loader = create_loader(visdrone, SFFNET.load_config(seed=1, **overrides))
    (reseeded_batch,) = reseeded_loader.iterate_batches(start=0, stop=1, mosaic_until=4)
    assert (reseeded_batch.images != expected_batches[0].images).mean() > 0.5


def test_each_epoch_contains_each_image_once_in_a_new_order(visdrone):
    disabled_fields = ("mosaic", "scale", "translate", "flip", "hue", "saturation", "value")
    config = SFFNET.load_config(**{f"augment__{name}": 0 for name in disabled_fields})
    batches = create_loader(visdrone, config).iterate_batches(start=0, stop=4, mosaic_until=0)
    images = np.concatenate([batch.images for batch in batches])
    first_epoch, second_epoch = np.split(images, 2)
    assert len(np.unique(first_epoch, axis=0)) == 8
    assert len(np.unique(images, axis=0)) == 8
    assert (first_epoch != second_epoch).any()


def test_targets_hold_all_objects_of_the_fullest_mosaic(tmp_path):
    object_count = 902
    write_visdrone_image(tmp_path, "a", side_length=64, objects=[(20, 20, 24, 24, CAR_CATEGORY)] * object_count)
    config = SFFNET.load_config(train__image_size=256, train__source_size=64)
    batches = create_loader(tmp_path, config).iterate_batches(start=0, stop=4, mosaic_until=4)
    target_counts = [batch.targets.valid.sum(axis=1) for batch in batches]
    assert np.max(target_counts) == 4 * object_count


def test_data_without_a_required_modality_is_rejected(visdrone):
    with pytest.raises(UserError, match=r"--config\.data\.pairing"):
        create_loader(visdrone, SGFNET.load_config())


def test_crops_at_native_scale_preserve_object_sizes(visdrone):
    config = SFFNET.load_config(train__zoom=1, augment__scale=0, augment__mosaic=0, augment__object_crops=1)
    loader = create_loader(visdrone, config)
    (batch,) = loader.iterate_batches(start=0, stop=1, mosaic_until=0)
    boxes = batch.targets.boxes[batch.targets.valid]
    unclipped_boxes = boxes[(boxes.min(axis=1) > 0) & (boxes.max(axis=1) < config.train.image_size)]
    target_sizes = unclipped_boxes[:, 2:] - unclipped_boxes[:, :2]
    records = Dataset(visdrone).open_split("train")
    annotated_sizes = np.concatenate([np.ptp(record.annotations.corners, axis=1) for record in records])
    pairwise_differences = np.abs(target_sizes[:, None] - annotated_sizes).max(axis=-1)
    assert loader.scale == 1
    assert len(unclipped_boxes) > 3
    assert pairwise_differences.min(axis=1).max() < 1e-3
    assert not describe_scale_problem(loader.scale, loader.median_object_size)


def test_downscaling_to_tiny_objects_is_reported(visdrone):
    loader = create_loader(visdrone, SFFNET.load_config(train__zoom=0.25))
    assert "eval.image_size" in describe_scale_problem(loader.scale, loader.median_object_size)


def test_object_crops_sample_a_rare_class_as_often_as_a_common_one(tmp_path):
    car = (20, 20, 9, 9, CAR_CATEGORY)
    bus = (200, 200, 9, 9, BUS_CATEGORY)
    objects_by_image = [[car, bus], []] + [[car] * 5] * 6
    for index, objects in enumerate(objects_by_image):
        write_visdrone_image(tmp_path, str(index), side_length=256, objects=objects, color=(index, 0, 0))
    config = SFFNET.load_config(train__zoom=1, augment__mosaic=0, augment__object_crops=1)
    batches = list(create_loader(tmp_path, config).iterate_batches(start=0, stop=50, mosaic_until=0))
    assert all(batch.targets.valid[:, 0].all() for batch in batches)
    bus_fraction = np.mean([batch.targets.labels[:, 0] == BUS_CATEGORY - 1 for batch in batches])
    assert 0.4 < bus_fraction < 0.6


def test_objects_grow_to_their_full_size_over_the_scale_ramp(tmp_path):
    write_visdrone_image(tmp_path, "a", side_length=256, objects=[(120, 120, 20, 20, CAR_CATEGORY)])
    config = SFFNET.load_config(
        train__zoom=1,
        augment__mosaic=0,
        augment__object_crops=1,
        augment__scale=0,
        augment__translate=0,
        augment__initial_scale=0.5,
    )
    batches = create_loader(tmp_path, config).iterate_batches(start=0, stop=4, mosaic_until=0, scale_ramp_steps=2)
    boxes = [batch.targets.boxes[0, 0] for batch in batches]
    widths = [right - left for left, _, right, _ in boxes]
    assert widths == pytest.approx([10, 15, 20, 20])
