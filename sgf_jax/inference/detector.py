"""`Detector`, which runs a trained model on images: preprocessing, batched inference, NMS and tile merging."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, UInt8
from PIL import Image

from sgf_jax.distributed.devices import translate_oom_errors
from sgf_jax.distributed.mesh import create_mesh, get_replicated_sharding, make_data_parallel, shard_batch
from sgf_jax.errors import UserError
from sgf_jax.inference.batching import Candidates, run_batches
from sgf_jax.inference.detections import Detections
from sgf_jax.inference.frames import InputFrame
from sgf_jax.inference.prepared_image import ImageLike, PreparedImage
from sgf_jax.input_pipeline.resizing import LetterboxedImage
from sgf_jax.media.alignment import align_images
from sgf_jax.media.images import ImageArray, convert_to_image_array
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import (
    BoxPredictions,
    DetectionModel,
    Explanation,
    Variables,
    get_abstract_variables,
)
from sgf_jax.ops.backend import get_compiler_options, get_inference_batch_size
from sgf_jax.prefetch import prefetch_map
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.runs.orbax_io import compute_checksum
from sgf_jax.runs.weights import load_model
from sgf_jax.schema.defaults import DEFAULT_THRESHOLD
from sgf_jax.structures import ImageSize, Modality
from sgf_jax.visualization.heat_maps import draw_heat_map_grid

ProgressCallback = Callable[[float], None]  # called after each tile, with the fraction of an image that it represents

_OUT_OF_MEMORY_REMEDY = "Lower --config.eval.batch_size, or --config.eval.image_size."


class DecodeMode(NamedTuple):
    """The settings with which the network's output becomes detections."""

    threshold: float  # the minimum score
    multi_label: bool = False  # whether a box may be repeated under several classes, as evaluation protocols allow


class NonFiniteScoresError(UserError):
    """The network's scores for an image are NaN."""

    def __init__(self) -> None:
        super().__init__("The model's scores for an image are NaN. It is barely trained, or has diverged.")


class Detector:
    """A trained model that detects objects in images. It writes no files.

    Attributes:
        metadata: The content of the run's run.json, with any overrides.
        config: The run's config.
        classes: The class names.
        alignment: The homography between the RGB and the infrared camera, if the run has one.
        model: The network, without its weights.
    """

    def __init__(self, metadata: RunMetadata, variables: Variables) -> None:
        self.metadata = metadata
        self.config = metadata.config
        self.classes = metadata.class_names
        self.alignment = metadata.alignment
        self.model = build_model(metadata.config, num_classes=len(metadata.class_names))
        self._variables = variables
        # The variables are copied to each mesh's devices only once.
        self._get_device_variables = functools.cache(
            lambda mesh: jax.device_put(variables, get_replicated_sharding(mesh))
        )

    @classmethod
    def load(cls, run: str | Path, overrides: Mapping[str, Any] | None = None, *, tile: int | None = None) -> Self:
        """Returns the detector of a run, a PyTorch export or a checkpoint of the SFFNet authors.

        Args:
            run: A path or a URL.
            overrides: Config values by dotted field name, such as `{"eval.image_size": 1536}`.
            tile: A tile's side in the image's pixels, or 0 for no tiles. By default, the run's `eval.tile` applies.
        """
        overrides = dict(overrides or {})
        if tile is not None:
            overrides["eval.tile"] = tile
        metadata, variables = load_model(run, overrides)
        return cls(metadata, variables)

    @overload
    def __call__(
        self, images: ImageLike, *, infrared: ImageLike | None = ..., threshold: float = ...
    ) -> Detections: ...
    @overload
    def __call__(self, *, infrared: ImageLike, threshold: float = ...) -> Detections: ...
    @overload
    def __call__(
        self, images: list[Any] | None = ..., *, infrared: list[Any] | None = ..., threshold: float = ...
    ) -> list[Detections]: ...
    def __call__(self, images: Any = None, *, infrared: Any = None, threshold: float = DEFAULT_THRESHOLD) -> Any:
        """Returns the detections of one image, or a list of them for a list of images.

        Args:
            images: An RGB image as a path, a uint8 array or a Pillow image, or a list of these.
            infrared: The corresponding infrared image or images.
            threshold: The minimum score.
        """
        sources = self._collect_sources(rgb=images, infrared=infrared)
        lengths = {len(source) if isinstance(source, list | tuple) else None for source in sources.values()}
        if len(lengths) > 1:
            raise UserError("`images` and `infrared` must be two single images, or two lists of the same length.")
        image_count = lengths.pop()
        if image_count is None:
            return self._detect_one(self.prepare_image(sources), threshold)

        def prepare_list_item(index: int) -> PreparedImage:
            return self.prepare_image({modality: source[index] for modality, source in sources.items()})

        prepared_images = prefetch_map(prepare_list_item, range(image_count))
        return [detections for _, detections in self.detect_prepared(enumerate(prepared_images), threshold)]

    def explain(self, image: ImageLike | None = None, *, infrared: ImageLike | None = None) -> Image.Image:
        """Returns a grid of heat maps of the network's intermediate features for an image or a pair."""
        prepared_image = self.prepare_image(self._collect_sources(rgb=image, infrared=infrared))
        detections = self._detect_one(prepared_image, DEFAULT_THRESHOLD)
        return Image.fromarray(self.draw_explanation(prepared_image, detections))

    def draw_explanation(self, prepared_image: PreparedImage, detections: Detections) -> ImageArray:
        """Returns the grid of heat maps for the tile of `prepared_image` that has the most `detections`."""
        letterboxed_image = prepared_image.get_letterboxed_tile(prepared_image.find_densest_tile(detections.boxes))
        variables = self._get_device_variables(_create_single_device_mesh())
        explanation = jax.device_get(_compute_explanation(self.model, variables, letterboxed_image.pixels[None]))
        return draw_heat_map_grid(letterboxed_image, self.model.modalities, explanation)

    def hash_weights(self) -> int:
        """Returns a checksum of the model's variables."""
        return compute_checksum(self._variables)

    def check_modalities(self, provided: Collection[Modality]) -> None:
        """Raises a `UserError` unless the model can run on images of only the `provided` modalities."""
        accepted = self.model.modalities
        provided_text = " and ".join(provided) or "no image"
        if not provided or not set(provided) <= set(accepted):
            raise UserError(f"This model takes {' and '.join(accepted)}, but got {provided_text}.")
        if len(provided) < len(accepted) and not self.config.augment.modality_dropout:
            raise UserError(
                f"This model needs both rgb and infrared, but got only {provided_text}. It cannot run on one modality, "
                "because it was trained with augment.modality_dropout=0."
            )

    def prepare_image(self, sources: Mapping[Modality, ImageLike | bytes], name: object = None) -> PreparedImage:
        """Returns an image or a pair after decoding, alignment and tiling. This method is thread-safe.

        Args:
            sources: Each modality's path, encoded file content, array or Pillow image.
            name: Identifies the image in error messages. The default is the first path in `sources`.
        """
        images = {modality: convert_to_image_array(source, modality) for modality, source in sources.items()}
        paths = (source for source in sources.values() if isinstance(source, str | os.PathLike))
        alignment = self.alignment
        aligned_images = align_images(images, alignment, name or next(paths, "An image"))
        if alignment and alignment.sizes and alignment.reference_modality not in images:
            return PreparedImage(
                aligned_images,
                self.model.modalities,
                self.metadata,
                unwarped_images=images,
                transform_to_unwarped=np.linalg.inv(alignment.get_transform_to_reference()),
            )
        return PreparedImage(aligned_images, self.model.modalities, self.metadata)

    def detect_stream(
        self,
        frames: Iterable[InputFrame],
        threshold: float = DEFAULT_THRESHOLD,
        *,
        low_threshold: float | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> Iterator[tuple[InputFrame, Detections]]:
        """Yields each frame of a `FrameReader` with its detections, in order.

        Args:
            frames: They are consumed a few batches ahead of the results.
            threshold: The minimum score.
            low_threshold: A second minimum score, for `Detections.low_threshold_detections`.
            on_progress: Called after each tile. An exception that it raises ends the stream.
        """
        modes = [DecodeMode(threshold)]
        if low_threshold is not None:
            modes.append(DecodeMode(low_threshold))
        tagged_images = ((frame, frame.get_prepared_image()) for frame in frames)
        # Unlike a loop's variables, `starmap` holds no reference to a frame while the next one is computed.
        return itertools.starmap(_attach_low_threshold, self.detect_in_modes(tagged_images, modes, on_progress))

    def detect_prepared[Tag](
        self, tagged_images: Iterable[tuple[Tag, PreparedImage]], threshold: float = DEFAULT_THRESHOLD
    ) -> Iterator[tuple[Tag, Detections]]:
        """Yields each image's tag, which is any value of the caller's, with its detections, in order."""
        for tag, (detections,) in self.detect_in_modes(tagged_images, [DecodeMode(threshold)]):
            yield tag, detections

    def detect_in_modes[Tag](
        self,
        tagged_images: Iterable[tuple[Tag, PreparedImage]],
        modes: Sequence[DecodeMode],
        on_progress: ProgressCallback | None = None,
    ) -> Iterator[tuple[Tag, list[Detections]]]:
        """Yields each image's tag with its detections in each of `modes`. The network runs only once per tile."""
        for mode in modes:
            check_threshold(mode.threshold)
        multi_label_modes = tuple(dict.fromkeys(mode.multi_label for mode in modes))
        compile_batch = functools.partial(self.compile_batch, multi_label_modes=multi_label_modes)
        tile_detections_by_mode: list[list[BoxPredictions]] = [[] for _ in modes]
        for tile, candidates in run_batches(tagged_images, compile_batch, batch_size=self._get_full_batch_size()):
            for mode, tile_detections in zip(modes, tile_detections_by_mode, strict=True):
                tile_detections.append(self._postprocess_tile(tile.letterboxed_image, candidates, mode))
            tile_count = len(tile.prepared_image.tiles)
            if on_progress:
                on_progress(1 / tile_count)
            if len(tile_detections_by_mode[0]) == tile_count:
                results = zip(tile_detections_by_mode, modes, strict=True)
                yield tile.tag, [self._merge_tiles(tile.prepared_image, *result) for result in results]
                tile_detections_by_mode = [[] for _ in modes]

    def compile_batch(
        self, letterboxed_images: Sequence[LetterboxedImage], multi_label_modes: tuple[bool, ...] = (False,)
    ) -> Callable[[], Candidates]:
        """Returns a function that runs the network on one batch of equally sized images, and returns host arrays.

        The program is compiled here, under the calling thread's JAX settings, and any thread can then run it. To bound
        the number of compilations, there are only two batch sizes: one image on one device, and a full batch on all
        local devices. An incomplete batch is filled by repeating its images.
        """
        if len(letterboxed_images) == 1:
            mesh = _create_single_device_mesh()
            batch_size = 1
        else:
            mesh = create_mesh()
            batch_size = self._get_full_batch_size()
        program: Any = build_detection_program(self.model, mesh, self.config.eval.max_detections, multi_label_modes)
        input_shape = (batch_size, *letterboxed_images[0].pixels.shape)
        with translate_oom_errors(_OUT_OF_MEMORY_REMEDY):
            executable = _compile_program(program, self.model, mesh, input_shape, jax.default_matmul_precision.value)
            variables = self._get_device_variables(mesh)

        def run_batch() -> Candidates:
            filled_batch = itertools.islice(itertools.cycle(letterboxed_images), batch_size)
            pixels = np.stack([image.pixels for image in filled_batch])
            with translate_oom_errors(_OUT_OF_MEMORY_REMEDY):
                return jax.device_get(executable(variables, shard_batch(pixels, mesh)))

        return run_batch

    def _get_full_batch_size(self) -> int:
        per_device_batch_size = self.config.eval.batch_size or get_inference_batch_size()
        return per_device_batch_size * jax.local_device_count()

    def _collect_sources(self, *, rgb: Any, infrared: Any) -> dict[Modality, Any]:
        """Returns the arguments that are not None by modality, after checking that the model accepts them."""
        arguments: dict[Modality, Any] = {"rgb": rgb, "infrared": infrared}
        sources = {modality: source for modality, source in arguments.items() if source is not None}
        self.check_modalities(sources)
        return sources

    def _detect_one(self, prepared_image: PreparedImage, threshold: float) -> Detections:
        _, detections = next(self.detect_prepared([(None, prepared_image)], threshold))
        return detections

    def _postprocess_tile(
        self, letterboxed_image: LetterboxedImage, candidates: Candidates, mode: DecodeMode
    ) -> BoxPredictions:
        """Returns one tile's detections after NMS, in pixels of the image that the tile was cut from."""
        predictions = candidates[mode.multi_label]
        if np.isnan(predictions.scores).any():
            raise NonFiniteScoresError
        detections = self.model.apply_nms(
            predictions, self.config.eval.max_detections, multi_label=mode.multi_label, threshold=mode.threshold
        )
        boxes, visible_mask = letterboxed_image.map_boxes_to_source(np.asarray(detections.boxes))
        return detections._replace(boxes=boxes).select(visible_mask)

    def _merge_tiles(
        self, prepared_image: PreparedImage, tile_detections: Sequence[BoxPredictions], mode: DecodeMode
    ) -> Detections:
        merged = prepared_image.merge_detections(tile_detections, multi_label=mode.multi_label)
        return Detections(
            boxes=np.array(merged.boxes, np.float32),
            scores=np.asarray(merged.scores),
            labels=np.asarray(merged.labels),
            classes=self.classes,
            images=prepared_image.images,
        )


def check_threshold(threshold: float) -> None:
    """Raises a `UserError` unless `threshold` is a valid minimum score."""
    if not 0 <= threshold <= 1:
        raise UserError(f"The threshold is {threshold}, but must be between 0 and 1.")


@functools.cache
def build_detection_program(
    model: DetectionModel, mesh: Mesh, max_detections: int, multi_label_modes: tuple[bool, ...] = (False,)
) -> jax.stages.Wrapped:
    """Returns a jitted, data-parallel function from the variables and a batch of images to their `Candidates`."""

    def detect_shard(variables: Variables, images: UInt8[Array, "b h w c"]) -> Candidates:
        outputs = model.module.apply(variables, images)
        input_size = ImageSize.from_shape(images.shape)
        return {
            multi_label: model.decode_boxes(outputs, input_size, max_detections, multi_label=multi_label)
            for multi_label in multi_label_modes
        }

    return jax.jit(make_data_parallel(detect_shard, mesh, per_image=True), compiler_options=get_compiler_options())


@functools.cache
def _compile_program(
    program: Any, model: DetectionModel, mesh: Mesh, input_shape: tuple[int, ...], _matmul_precision: object
) -> jax.stages.Compiled:
    """Returns `program` compiled for `input_shape`. The precision is a JAX setting, and here only a cache key."""
    sharding = get_replicated_sharding(mesh)
    abstract_variables = jax.tree.map(lambda leaf: leaf.update(sharding=sharding), get_abstract_variables(model))
    return program.lower(abstract_variables, shard_batch(np.zeros(input_shape, np.uint8), mesh)).compile()


@functools.partial(jax.jit, static_argnums=0)
def _compute_explanation(model: DetectionModel, variables: Variables, image: UInt8[Array, "1 h w c"]) -> Explanation:
    return model.explain(variables, image)


def _create_single_device_mesh() -> Mesh:
    return create_mesh(jax.local_devices()[:1])


def _attach_low_threshold(frame: InputFrame, results: Sequence[Detections]) -> tuple[InputFrame, Detections]:
    """Returns `frame` with the first of `results`, which holds the second if there is one."""
    if len(results) == 1:
        return frame, results[0]
    detections, low_threshold_detections = results
    return frame, dataclasses.replace(detections, low_threshold_detections=low_threshold_detections)
