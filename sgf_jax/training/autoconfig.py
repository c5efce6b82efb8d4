"""Chooses the config fields that are set to -1, from the training data and the devices.

The chosen values are stored in the run, so a resume on other hardware continues the same run.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from sgf_jax.boxes.corners import compute_signed_areas
from sgf_jax.datasets.readers.dronevehicle import BORDERED_IMAGE_SIZE
from sgf_jax.datasets.split import Split
from sgf_jax.distributed import hosts
from sgf_jax.input_pipeline.resizing import find_content_window
from sgf_jax.models.build import build_model
from sgf_jax.models.counting import count_activations
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.fields import AUTO
from sgf_jax.schema.loading import apply_overrides

_SAMPLED_IMAGE_COUNT = 512
_STRIDE = 32  # of the networks' coarsest level, of which every input size is a multiple
_MAX_IMAGE_SIZE = 8192

_MIN_EVAL_SIZE = 640  # images with large objects are downscaled to this long side, and no further
_EVAL_SIZE_MULTIPLE = 128  # above `_MIN_EVAL_SIZE`
_MAX_UPSCALING = 2.0
_TILE_SIZE = 1024  # `eval.image_size` for images that are tiled
_MAX_TILES_PER_SIDE = 2  # an image whose scaled long side exceeds this many tiles is tiled
_MAX_SIZE_RATIO = 2.5  # between the long sides of images that are resized to one size

_CPU_CROP_SIZE = 256  # the smallest crop that does not lose accuracy per minute
_ACCELERATOR_CROP_SIZE = 512
_CROP_TO_OBJECT_RATIO = 1.5  # of the crop size to the 95th percentile of the objects' extents

_ACCELERATOR_BATCH_SIZES = (32, 16, 8, 4, 2, 1)  # per device
_BYTES_PER_ACTIVATION = 24  # of a training step; 18 to 23 were measured in float32
_DEVICE_MEMORY_FRACTION = 0.6
_DEFAULT_DEVICE_BYTES = 8e9  # for a device that does not report its memory


class DatasetStatistics(NamedTuple):
    """Sizes in source pixels, over a seeded sample of the training images that have objects."""

    image_count: int  # of all training images that have objects
    image_sizes: Float[np.ndarray, "images 2"]  # width and height
    image_indices: Int[np.ndarray, " objects"]  # into `image_sizes`
    object_sizes: Float[np.ndarray, " objects"]  # the square root of the area
    object_extents: Float[np.ndarray, " objects"]  # the longer side of the enclosing axis-aligned box

    @property
    def long_sides(self) -> Float[np.ndarray, " images"]:
        """The larger of each image's width and height."""
        return self.image_sizes.max(axis=1)


def measure_dataset(split: Split, config: ExperimentConfig) -> DatasetStatistics:
    """Returns the statistics of `split`. It decodes at most one image, to detect DroneVehicle's white border."""
    labeled_indices = [index for index, entry in enumerate(split.summary.entries) if entry.object_count]
    sampled_indices = np.random.default_rng(0).permutation(labeled_indices)[:_SAMPLED_IMAGE_COUNT]
    cropped_size = None
    image_sizes = []
    corners_by_image = []
    for index in sampled_indices.tolist():
        record = split[index]
        image_size = np.array(record.size)
        if record.size == BORDERED_IMAGE_SIZE:
            if cropped_size is None:
                window_xyxy = find_content_window(split.decode_images(record, split.modalities), config.data)
                cropped_size = window_xyxy[2:] - window_xyxy[:2]
            image_size = cropped_size
        image_sizes.append(image_size)
        corners_by_image.append(record.annotations.corners)
    object_counts = [len(image_corners) for image_corners in corners_by_image]
    corners = np.concatenate(corners_by_image)
    return DatasetStatistics(
        image_count=len(labeled_indices),
        image_sizes=np.array(image_sizes, float),
        image_indices=np.repeat(np.arange(len(object_counts)), object_counts),
        object_sizes=np.sqrt(np.abs(compute_signed_areas(corners))),
        object_extents=np.ptp(corners, axis=1).max(axis=1),
    )


def resolve_config(config: ExperimentConfig, split: Split, mesh: Mesh) -> tuple[ExperimentConfig, list[str]]:
    """Returns `config` with a value for each automatic field, and a message about each group of choices.

    Each choice depends on the earlier ones: the image scale, the crop size, the batch size, the number of crops per
    image in an epoch, and the run's length. All hosts must call this function together.
    """
    requested = config.train
    needs_length = requested.epochs == AUTO and not (requested.steps or requested.minutes)
    resolvable_values = (
        requested.batch_size,
        requested.image_size,
        requested.source_size,
        requested.crops_per_image,
        config.optimizer.effective_batch_size,
        config.eval.image_size,
    )
    if AUTO not in resolvable_values and not needs_length:
        return config, []
    statistics = measure_dataset(split, config)
    messages = []

    if AUTO in (requested.source_size, config.eval.image_size):
        config = apply_overrides(config, _choose_scale(config, statistics))
        messages.append(_describe_scale(config, statistics))
    if requested.image_size == AUTO:
        config = apply_overrides(config, {"train.image_size": _choose_crop_size(config, statistics)})
    if requested.batch_size == AUTO:
        batch_size = _choose_batch_size(config, len(split.class_names), mesh)
        config = apply_overrides(config, {"train.batch_size": batch_size})
    if AUTO in (requested.image_size, requested.batch_size):
        width, height = config.train.crop_size
        messages.append(f"Batch: {config.train.batch_size} crops of {width} x {height} pixels.")
    if config.optimizer.effective_batch_size == AUTO:
        config = apply_overrides(config, {"optimizer.effective_batch_size": config.train.batch_size})

    scaled_areas = statistics.image_sizes.prod(axis=1) * _compute_scale_factors(config, statistics) ** 2
    if requested.crops_per_image == AUTO:
        # An epoch covers the area of the labeled images once.
        crops_per_labeled_image = np.maximum(scaled_areas / math.prod(config.train.crop_size), 1).mean()
        crops_per_epoch = float(statistics.image_count * crops_per_labeled_image)
        crops_per_image = max(round(crops_per_epoch / len(split), 2), 1.0)
        config = apply_overrides(config, {"train.crops_per_image": crops_per_image})
    if needs_length:
        steps_per_epoch = len(split) * config.train.crops_per_image / config.train.batch_size
        step_count = max(math.ceil(config.auto.epochs * steps_per_epoch), config.auto.min_steps)
        config = apply_overrides(config, {"train.steps": step_count})
        labeled_megapixels = statistics.image_count * scaled_areas.mean() / 1e6
        messages.append(
            f"Length: {step_count} steps, which cover the {labeled_megapixels:.1f} labeled megapixels "
            f"{step_count / steps_per_epoch:.0f} times. --config.train.minutes sets a time instead."
        )
    return config, messages


def _choose_scale(config: ExperimentConfig, statistics: DatasetStatistics) -> dict[str, Any]:
    """Returns the config overrides that scale the median object to `auto.object_size`.

    Photos of similar sizes are resized to one long side, and predicted without tiling. Images that would then be very
    large, and images of very different sizes such as maps, are scaled by one factor instead, and predicted in tiles.
    """
    train = config.train
    if train.source_size != AUTO and not train.zoom:
        return {"eval.image_size": _round_to_stride(train.source_size or max(train.image_size, _MIN_EVAL_SIZE))}

    long_sides = statistics.long_sides
    median_long_side = float(np.median(long_sides))
    relative_object_size = float(np.median(statistics.object_sizes / long_sides[statistics.image_indices]))
    ideal_long_side = config.auto.object_size / relative_object_size
    long_side = float(
        np.clip(ideal_long_side, min=min(median_long_side, _MIN_EVAL_SIZE), max=_MAX_UPSCALING * median_long_side)
    )
    has_eval_size = config.eval.image_size != AUTO
    tile_size = config.eval.image_size if has_eval_size else _TILE_SIZE
    small_long_side, large_long_side = np.percentile(long_sides, [5, 95], method="nearest")
    is_too_large = min(ideal_long_side, long_side) > _MAX_TILES_PER_SIDE * tile_size
    has_mixed_sizes = large_long_side > _MAX_SIZE_RATIO * small_long_side
    can_tile = config.eval.tile != 0 and not config.data.stretch
    if train.zoom or (can_tile and (is_too_large or has_mixed_sizes)):
        scale_factor = train.zoom or _choose_scale_factor(config, statistics, small_long_side)
        if not has_eval_size:
            # Prediction scales an untiled image's long side to this size, so it must not exceed the small images'.
            tile_size = min(tile_size, _round_to_stride(small_long_side * scale_factor))
        return {"eval.image_size": tile_size, "train.source_size": 0, "train.zoom": scale_factor}

    if has_eval_size:
        eval_size = config.eval.image_size
    elif long_side > _MIN_EVAL_SIZE:
        eval_size = min(_EVAL_SIZE_MULTIPLE * round(long_side / _EVAL_SIZE_MULTIPLE), _MAX_TILES_PER_SIDE * _TILE_SIZE)
    else:
        eval_size = _round_to_stride(long_side)
    return {"eval.image_size": eval_size, "train.source_size": eval_size}


def _choose_scale_factor(config: ExperimentConfig, statistics: DatasetStatistics, small_long_side: float) -> float:
    """Returns `train.zoom` with two significant digits. It keeps `small_long_side` from falling below the minimum."""
    ideal_scale_factor = config.auto.object_size / float(np.median(statistics.object_sizes))
    min_scale_factor = min(_MIN_EVAL_SIZE / small_long_side, 1)
    scale_factor = np.clip(ideal_scale_factor, min=min_scale_factor, max=_MAX_UPSCALING)
    return float(f"{scale_factor:.2g}")


def _describe_scale(config: ExperimentConfig, statistics: DatasetStatistics) -> str:
    source_object_size = np.median(statistics.object_sizes)
    if config.train.zoom:
        method = f"scaled by {config.train.zoom:g} and predicted in tiles of {config.eval.image_size}"
        scaled_object_size = source_object_size * config.train.zoom
    else:
        method = f"resized to a long side of {config.eval.image_size}"
        scale_factors = config.eval.image_size / statistics.long_sides
        scaled_object_size = np.median(statistics.object_sizes * scale_factors[statistics.image_indices])
    return (
        f"Scale: images are {method}, so the median object size goes from {source_object_size:.0f} to "
        f"{scaled_object_size:.0f} pixels."
    )


def _compute_scale_factors(config: ExperimentConfig, statistics: DatasetStatistics) -> Float[np.ndarray, " images"]:
    """Returns each image's input pixels per source pixel in training."""
    train = config.train
    if train.zoom:
        return np.full(len(statistics.image_sizes), train.zoom)
    if train.source_size:
        scaled_long_side = train.source_size
    elif train.image_size == AUTO:
        scaled_long_side = config.eval.image_size
    else:
        scaled_long_side = train.image_size
    return scaled_long_side / statistics.long_sides


def _choose_crop_size(config: ExperimentConfig, statistics: DatasetStatistics) -> int:
    """Returns the device's crop size, reduced to fit in the images, and enlarged to contain nearly every object."""
    if not (config.train.source_size or config.train.zoom):  # each image is resized to fit in the crop
        return config.eval.image_size
    scale_factors = _compute_scale_factors(config, statistics)
    scaled_sides = np.sort(statistics.image_sizes, axis=1) * scale_factors[:, None]
    short_side, long_side = np.median(scaled_sides, axis=0)
    device_crop_size = _CPU_CROP_SIZE if jax.default_backend() == "cpu" else _ACCELERATOR_CROP_SIZE
    preferred_size = min(device_crop_size, short_side)
    large_object_extent = np.percentile(statistics.object_extents * scale_factors[statistics.image_indices], 95)
    min_size = min(_CROP_TO_OBJECT_RATIO * large_object_extent, long_side, _TILE_SIZE)
    return _round_to_stride(max(preferred_size, min_size))


def _choose_batch_size(config: ExperimentConfig, num_classes: int, mesh: Mesh) -> int:
    """Returns the global batch size: the minimum on a CPU, and the largest that fits in an accelerator's memory."""
    if jax.default_backend() == "cpu":  # a larger batch is no faster per image
        return mesh.size * math.ceil(config.auto.min_batch_size / mesh.size)
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    device_bytes = memory_stats.get("bytes_limit", _DEFAULT_DEVICE_BYTES)
    activation_count = count_activations(build_model(config, num_classes), config.train.crop_size)
    max_batch_size = _DEVICE_MEMORY_FRACTION * device_bytes / (_BYTES_PER_ACTIVATION * activation_count)
    device_batch_size = max((size for size in _ACCELERATOR_BATCH_SIZES if size <= max_batch_size), default=1)
    # Hosts with different devices must agree on the batch size.
    all_batch_sizes = hosts.all_gather(np.array([device_batch_size], np.int32))
    return mesh.size * int(all_batch_sizes.min())


def _round_to_stride(side_length: float) -> int:
    """Returns a multiple of the stride. It rounds up, unless `side_length` is at most a quarter stride above one."""
    stride_count = max(math.ceil(side_length / _STRIDE - 0.25), 1)
    return min(_STRIDE * stride_count, _MAX_IMAGE_SIZE)
