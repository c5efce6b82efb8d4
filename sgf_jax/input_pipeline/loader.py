"""The training data loader. The batch of a step depends only on the seed and the step, so resuming needs no state."""

import contextlib
import functools
import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

import grain
import numpy as np
from jaxtyping import Array, Int, UInt8

from sgf_jax.boxes.corners import boxes_to_corners, compute_signed_areas
from sgf_jax.datasets.split import Split
from sgf_jax.errors import UserError
from sgf_jax.input_pipeline.augment import Example, augment_example
from sgf_jax.input_pipeline.resizing import find_content_window, resize_images
from sgf_jax.input_pipeline.targets import create_padded_targets, estimate_tight_corners
from sgf_jax.models.detection_model import DetectionModel, Targets
from sgf_jax.prefetch import get_thread_count, prefetch_map
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.structures import ImageSize

_IMAGES_PER_MOSAIC = 4
_MOSAIC_HISTORY_STEPS = 32  # a mosaic's other three images come from this many preceding steps
_OBJECT_CROP_CANDIDATE_COUNT = 32  # the random images among which an object crop chooses its object
_STATISTICS_SAMPLE_SIZE = 33  # the images that are decoded to estimate the typical sizes


class Batch(NamedTuple):
    """The input of a training step."""

    images: UInt8[Array | np.ndarray, "b h w c"]
    targets: Targets


class _ResizedExample(NamedTuple):
    example: Example
    scale_factor: float  # resized pixels per source pixel


class TrainLoader:
    """Produces augmented training batches from a split, with an LRU cache of decoded and resized images.

    The samples of a run are numbered: row r of step s has the sample index `s * batch_size + r`. That index selects an
    image from the shuffled epochs, and seeds the sample's random generator. So the batches do not depend on the number
    of threads or hosts.

    Attributes:
        scale: The median scale factor before augmentation, in input pixels per source pixel.
        image_size: The size of the image with the median aspect ratio, in source pixels.
        median_object_size: The square root of the median object area, in input pixels. It is infinite without objects.
    """

    def __init__(self, split: Split, config: ExperimentConfig, model: DetectionModel, cache_bytes: float) -> None:
        _check_split_matches_model(split, model)
        self._split = split
        self._config = config
        self._model = model

        # The targets are padded to fit the fullest possible mosaic, so that one compiled step serves the whole run.
        images_per_sample = _IMAGES_PER_MOSAIC if config.augment.mosaic > 0 else 1
        max_object_count = max(entry.object_count for entry in split.summary.entries)
        max_region_count = max(entry.region_count for entry in split.summary.entries)
        self._object_slots = _get_next_power_of_two(max_object_count * images_per_sample)
        self._region_slots = _get_next_power_of_two(max_region_count * images_per_sample)

        image_indices = np.random.default_rng(0).permutation(len(split))[:_STATISTICS_SAMPLE_SIZE].tolist()
        resized_examples = list(prefetch_map(self._load_example, image_indices))
        self.scale = float(np.median([resized.scale_factor for resized in resized_examples]))
        self.image_size = _find_median_source_size(resized_examples)
        self.median_object_size = _compute_median_object_size(resized_examples)

        mean_image_bytes = np.mean([resized.example.pixels.nbytes for resized in resized_examples])
        self._cache_capacity = int(cache_bytes / mean_image_bytes)
        self._load_cached_example = functools.lru_cache(maxsize=self._cache_capacity)(self._load_example)
        self._get_epoch_order = functools.lru_cache(maxsize=_MOSAIC_HISTORY_STEPS)(self._shuffle_epoch)
        self._get_class_ids = functools.cache(self._read_class_ids)

    def fill_cache(self) -> None:
        """Decodes all images now, if the cache can hold them all."""
        if len(self._split) <= self._cache_capacity:
            for _ in prefetch_map(self._load_cached_example, range(len(self._split))):
                pass

    def iterate_batches(
        self, start: int, stop: int, mosaic_until: int, rows: range | None = None, *, scale_ramp_steps: int = 0
    ) -> Generator[Batch, None, None]:
        """Yields one batch per step. Threads prefetch them until the generator is closed.

        Args:
            start: The first step.
            stop: The step after the last.
            mosaic_until: The first step without mosaics.
            rows: The rows of each global batch that this host loads. The default is all rows.
            scale_ramp_steps: The step at which the scale factor has risen from `augment.initial_scale` to 1.
        """
        batch_size = self._config.train.batch_size
        local_rows = rows or range(batch_size)
        local_batch_size = len(local_rows)

        def create_local_sample(local_sample_index: int) -> Batch:
            step, local_row = divmod(local_sample_index, local_batch_size)
            return self._create_sample(
                sample_index=step * batch_size + local_rows[local_row],
                is_mosaic_enabled=step < mosaic_until,
                scale_factor=self._compute_ramp_scale_factor(step, scale_ramp_steps),
            )

        local_sample_indices = grain.MapDataset.range(start * local_batch_size, stop * local_batch_size)
        batches = local_sample_indices.map(create_local_sample).batch(local_batch_size)
        thread_count = self._config.train.loader_threads or get_thread_count()
        read_options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=thread_count + 2)
        with contextlib.closing(iter(batches.to_iter_dataset(read_options))) as batch_iterator:
            yield from batch_iterator

    def _compute_ramp_scale_factor(self, step: int, ramp_steps: int) -> float:
        """Returns the scale factor of progressive resizing, which rises linearly to 1."""
        if step >= ramp_steps:
            return 1.0
        initial_scale = self._config.augment.initial_scale
        return initial_scale + (1 - initial_scale) * step / ramp_steps

    def _create_sample(self, sample_index: int, *, is_mosaic_enabled: bool, scale_factor: float) -> Batch:
        """Returns one row of a batch: a mosaic, a crop around an object, or a random crop."""
        augment_config = self._config.augment
        rng = np.random.default_rng([self._config.seed, sample_index])
        image_indices = [self._get_image_index(sample_index)]
        anchor_object_index = None
        if is_mosaic_enabled and rng.random() < augment_config.mosaic:
            image_indices = self._sample_mosaic_images(sample_index, rng)
        elif augment_config.object_crops > 0 and rng.random() < augment_config.object_crops:
            anchor = self._sample_anchor_object(rng)
            if anchor is not None:
                anchor_image_index, anchor_object_index = anchor
                image_indices = [anchor_image_index]

        example = augment_example(
            [self._load_cached_example(image_index).example for image_index in image_indices],
            self._config.train.crop_size,
            augment_config,
            rng,
            anchor_object_index=anchor_object_index,
            scale_factor=scale_factor,
        )
        if not self._split.summary.info.rotated:
            example = example._replace(corners=estimate_tight_corners(example.corners))
        targets = create_padded_targets(example, self._object_slots, self._region_slots, rotated=self._model.rotated)
        return Batch(example.pixels, targets)

    def _sample_mosaic_images(self, sample_index: int, rng: np.random.Generator) -> list[int]:
        """Returns the sample's own image and three others, in random order.

        The others are the images of the same row in recent steps, so even a small cache on this host holds them.
        """
        batch_size = self._config.train.batch_size
        step_lags = 1 + rng.permutation(_MOSAIC_HISTORY_STEPS)[: _IMAGES_PER_MOSAIC - 1]
        other_sample_indices = sample_index - batch_size * step_lags
        # At the start of a run, steps before the first wrap around to upcoming steps.
        other_sample_indices[other_sample_indices < 0] += (_MOSAIC_HISTORY_STEPS + 1) * batch_size
        sample_indices = rng.permutation([sample_index, *other_sample_indices]).tolist()
        return [self._get_image_index(index) for index in sample_indices]

    def _sample_anchor_object(self, rng: np.random.Generator) -> tuple[int, int] | None:
        """Returns an image index and the index of an object in that image, or None if the candidates have no objects.

        To oversample rare classes, the class is drawn first, uniformly from those in a few random candidate images.
        """
        image_indices = rng.integers(len(self._split), size=_OBJECT_CROP_CANDIDATE_COUNT).tolist()
        class_ids_by_candidate = [self._get_class_ids(image_index) for image_index in image_indices]
        class_ids = np.concatenate(class_ids_by_candidate)
        if len(class_ids) == 0:
            return None
        class_id = rng.choice(np.unique(class_ids))
        flat_object_index = rng.choice(np.flatnonzero(class_ids == class_id))
        start_offsets = np.cumsum([0, *map(len, class_ids_by_candidate)])
        candidate_index = np.searchsorted(start_offsets, flat_object_index, side="right") - 1
        return image_indices[candidate_index], int(flat_object_index - start_offsets[candidate_index])

    def _get_image_index(self, sample_index: int) -> int:
        epoch, index_in_epoch = divmod(sample_index, len(self._split))
        return self._get_epoch_order(epoch)[index_in_epoch]

    def _shuffle_epoch(self, epoch: int) -> list[int]:
        # The third number makes this seed differ from that of every sample.
        rng = np.random.default_rng([self._config.seed, epoch, 1])
        return rng.permutation(len(self._split)).tolist()

    def _read_class_ids(self, image_index: int) -> Int[np.ndarray, " n"]:
        return self._split[image_index].annotations.class_ids.copy()

    def _load_example(self, image_index: int) -> _ResizedExample:
        """Decodes an image, and resizes it and its annotations to the training scale."""
        train_config = self._config.train
        data_config = self._config.data
        record = self._split[image_index]
        images = self._split.decode_images(record, self._model.modalities)
        window = find_content_window(images, data_config)
        if train_config.zoom > 0:
            side_length = math.ceil(train_config.zoom * max(window[2:] - window[:2]))
        else:
            side_length = train_config.source_size or train_config.image_size
        resized = resize_images(images, window, self._model.modalities, side_length, stretch=data_config.stretch)
        annotations = record.annotations
        example = Example(
            pixels=resized.pixels,
            corners=resized.transform_source_points(annotations.corners),
            class_ids=annotations.class_ids,
            region_corners=resized.transform_source_points(boxes_to_corners(annotations.ignored_regions)),
        )
        return _ResizedExample(example, resized.scale_factor.max())


def _check_split_matches_model(split: Split, model: DetectionModel) -> None:
    for modality in model.modalities:
        if modality not in split.modalities:
            raise UserError(
                f"The model takes {modality} images, but the data set has none. Specify how its RGB and infrared "
                "files are paired, with --config.data.pairing or --config.data.infrared_folder."
            )
    if model.rotated and not split.summary.info.rotated:
        raise UserError(
            "This network is trained on rotated boxes, but the data set has only axis-aligned boxes. "
            "Train sffnet on it instead."
        )


def _get_next_power_of_two(count: int) -> int:
    """Returns the smallest power of two that is greater than `count`."""
    return 1 << count.bit_length()


def _find_median_source_size(resized_examples: Sequence[_ResizedExample]) -> ImageSize:
    """Returns the size before resizing of the image with the median aspect ratio."""
    source_sizes = [np.divide(resized.example.size, resized.scale_factor) for resized in resized_examples]
    source_sizes.sort(key=lambda size: size[0] / size[1])
    width, height = source_sizes[len(source_sizes) // 2]
    return ImageSize(width=round(width), height=round(height))


def _compute_median_object_size(resized_examples: Sequence[_ResizedExample]) -> float:
    corners = np.concatenate([resized.example.corners for resized in resized_examples])
    if len(corners) == 0:
        return math.inf
    return float(np.median(np.abs(compute_signed_areas(corners)))) ** 0.5
