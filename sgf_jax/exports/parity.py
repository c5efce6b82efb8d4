"""Verifies an export by comparing its detections with those of the JAX model."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.datasets.scenes import generate_scene
from sgf_jax.distributed.mesh import create_mesh
from sgf_jax.errors import UserError
from sgf_jax.inference.detector import NonFiniteScoresError, build_detection_program
from sgf_jax.models.detection_model import BoxPredictions, DetectionModel, Variables
from sgf_jax.structures import ImageSize

# Takes one float32 NCHW batch in 0..1 per modality, and returns boxes, scores and class IDs.
ExportRunner = Callable[..., Sequence[np.ndarray]]

# Rounding errors stay far below these tolerances, and the error of an incorrect layer is far above them.
SCORE_TOLERANCE = 1e-3
PIXEL_TOLERANCE = 0.5

_MAX_COMPARED_BOXES = 100
_MAX_CLASS_MISMATCH_FRACTION = 0.5  # rounding can flip a few nearly tied classes, but not most of them
_SCENE_SIDE_LENGTH = 256


class ParityError(NamedTuple):
    """The largest differences between an export's detections and JAX's.

    Attributes:
        score: The maximum absolute difference of a score, or 1 if most class IDs differ.
        pixels: The maximum absolute difference of a corner's coordinate.
    """

    score: float
    pixels: float

    def __str__(self) -> str:
        return f"scores within {self.score:.1e} and boxes within {self.pixels:.1e} px of JAX's"

    @property
    def is_within_tolerance(self) -> bool:
        """Whether rounding explains both differences."""
        return self.score <= SCORE_TOLERANCE and self.pixels <= PIXEL_TOLERANCE


def check_parity(parity_error: ParityError) -> None:
    """Raises a `UserError` unless `parity_error` is within the tolerances."""
    if not parity_error.is_within_tolerance:
        raise UserError(
            f"Export verification failed: the maximum difference from JAX is {parity_error.score:.1e} in scores "
            f"(tolerance {SCORE_TOLERANCE:g}) and {parity_error.pixels:.1e} px in boxes (tolerance "
            f"{PIXEL_TOLERANCE:g} px), so no files were written. An undertrained model amplifies rounding errors; "
            "if this is one, train it longer."
        )


def measure_parity_with_jax(
    run_export: ExportRunner, model: DetectionModel, variables: Variables, max_detections: int, size: ImageSize
) -> ParityError:
    """Returns the difference between `run_export` and `model`, on a generated scene that is repeated to fill `size`."""
    scene = generate_scene(np.random.default_rng(0), _SCENE_SIDE_LENGTH, paired=True)
    repeats = (math.ceil(size.height / _SCENE_SIDE_LENGTH), math.ceil(size.width / _SCENE_SIDE_LENGTH), 1)
    batches = []
    for modality in model.modalities:
        image = np.tile(getattr(scene, modality), repeats)
        batches.append(image[None, : size.height, : size.width])

    detect = build_detection_program(model, create_mesh(jax.local_devices()[:1]), max_detections)
    with jax.default_matmul_precision("float32"):
        (expected,) = jax.device_get(detect(variables, np.concatenate(batches, axis=-1))).values()
    export_inputs = [np.ascontiguousarray(batch.transpose(0, 3, 1, 2) / np.float32(255)) for batch in batches]
    actual = BoxPredictions(*run_export(*export_inputs))
    return compute_parity_error(expected.select(0), actual.select(0))


def compute_parity_error(expected: BoxPredictions, actual: BoxPredictions) -> ParityError:
    """Returns the difference between two lists of candidates for one image, each sorted by descending score.

    Scores are compared by rank. Candidates with nearly equal scores can swap ranks, so each expected box is compared
    with the nearest actual box. Boxes whose scores are close to the lowest one are skipped, because they may be
    missing from `actual`.

    Raises:
        NonFiniteScoresError: If an expected score is NaN.
    """
    boxes, scores, class_ids = (np.asarray(array) for array in expected)
    actual_boxes, actual_scores, actual_class_ids = (np.asarray(array) for array in actual)
    if np.isnan(scores).any():
        raise NonFiniteScoresError
    count = min(len(scores), len(actual_scores))
    score_error = float(np.abs(scores[:count] - actual_scores[:count]).max())

    min_compared_score = scores[count - 1] + 2 * score_error
    compared_indices = np.flatnonzero(scores[: min(count, _MAX_COMPARED_BOXES)] > min_compared_score)
    if not len(compared_indices):
        return ParityError(score=score_error, pixels=0.0)
    distances = _compute_corner_distances(boxes[compared_indices], actual_boxes)
    is_class_mismatch = class_ids[compared_indices] != actual_class_ids[distances.argmin(axis=1)]
    if is_class_mismatch.mean() > _MAX_CLASS_MISMATCH_FRACTION:
        score_error = 1.0
    return ParityError(score=score_error, pixels=float(distances.min(axis=1).max()))


def _compute_corner_distances(
    boxes1: Float[np.ndarray, "n box"], boxes2: Float[np.ndarray, "m box"]
) -> Float[np.ndarray, "n m"]:
    """Returns the largest difference of a corner's coordinate, for each pair of boxes."""
    corners1 = boxes_to_corners(boxes1.astype(float))[:, None]
    corners2 = boxes_to_corners(boxes2.astype(float))
    distances = np.abs(corners1 - corners2).max(axis=(2, 3))
    # A rotation by pi gives the same box, with its corners shifted by two positions.
    rotated_distances = np.abs(corners1 - np.roll(corners2, shift=2, axis=1)).max(axis=(2, 3))
    return np.minimum(distances, rotated_distances)
