"""Groups the tiles of a stream of images into batches, and runs several batches at a time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from sgf_jax.inference.prepared_image import PreparedImage
from sgf_jax.input_pipeline.resizing import LetterboxedImage
from sgf_jax.models.detection_model import BoxPredictions
from sgf_jax.ops.backend import get_max_batches_in_flight
from sgf_jax.prefetch import prefetch_map

Candidates = dict[bool, BoxPredictions]  # the boxes before NMS, for each requested value of `multi_label`


class Tile[Tag](NamedTuple):
    """One input of the network, with the image that it was cut from and the caller's tag for that image."""

    tag: Tag
    prepared_image: PreparedImage
    letterboxed_image: LetterboxedImage


class _CompiledBatch[Tag](NamedTuple):
    tiles: Sequence[Tile[Tag]]
    run: Callable[[], Candidates]


def run_batches[Tag](
    tagged_images: Iterable[tuple[Tag, PreparedImage]],
    compile_batch: Callable[[Sequence[LetterboxedImage]], Callable[[], Candidates]],
    batch_size: int,
) -> Iterator[tuple[Tile[Tag], Candidates]]:
    """Yields every tile of every image with the network's candidates for it, in order.

    Args:
        tagged_images: Each image, after any value with which the caller identifies it.
        compile_batch: Called in the consumer's thread. It returns a function that a worker thread calls to run the
            network on the batch.
        batch_size: The maximum number of tiles in a batch. Only consecutive tiles of one shape share a batch.
    """
    compiled_batches = (
        _CompiledBatch(tiles, run=compile_batch([tile.letterboxed_image for tile in tiles]))
        for tiles in _group_into_batches(_iterate_tiles(tagged_images), batch_size)
    )
    results = prefetch_map(
        lambda batch: (batch.tiles, batch.run()),
        compiled_batches,
        pixels=_count_source_pixels,
        thread_count=get_max_batches_in_flight(),
    )
    for tiles, batch_candidates in results:
        for index, tile in enumerate(tiles):
            yield tile, {multi_label: boxes.select(index) for multi_label, boxes in batch_candidates.items()}


def _iterate_tiles[Tag](tagged_images: Iterable[tuple[Tag, PreparedImage]]) -> Iterator[Tile[Tag]]:
    for tag, prepared_image in tagged_images:
        for letterboxed_image in prepared_image.iterate_letterboxed_tiles():
            yield Tile(tag, prepared_image, letterboxed_image)


def _group_into_batches[Tag](tiles: Iterable[Tile[Tag]], batch_size: int) -> Iterator[Sequence[Tile[Tag]]]:
    for _, same_shape_tiles in itertools.groupby(tiles, key=lambda tile: tile.letterboxed_image.pixels.shape):
        yield from itertools.batched(same_shape_tiles, batch_size)


def _count_source_pixels[Tag](batch: _CompiledBatch[Tag]) -> int:
    """Returns the most source pixels per tile of any image in `batch`, which a queued batch keeps in memory."""
    return max(math.prod(tile.prepared_image.size) // len(tile.prepared_image.tiles) for tile in batch.tiles)
