"""Task-aligned label assignment, which decides the ground-truth object that each anchor is trained to predict.

An anchor is eligible for an object if it lies inside the object's box. The pair's alignment metric is
`score ** 0.5 * IoU ** 6`, from the anchor's predicted score for the object's class and its predicted box. Each object
selects the `top_k` eligible anchors with the highest metric. An anchor that several objects select is matched to the
one with the highest IoU among all objects that contain it. A matched anchor is positive, and its weight is its metric,
rescaled so that the object's largest weight equals the object's largest IoU. All other anchors are background.

For example, take `top_k=2`, equal scores and these IoUs, where a dash marks an anchor outside the box:

                  anchor 0   anchor 1   anchor 2   anchor 3
    object A        0.80       0.40        -          -
    object B         -         0.50       0.75       0.25

    matched to       A          B          B      background
    weight          0.80       0.07       0.75        0

A selects anchors 0 and 1, and B selects anchors 2 and 1. The conflict over anchor 1 goes to B, since 0.50 > 0.40, and
its weight is (0.50 / 0.75) ** 6 * 0.75. With `keep_best_only`, B keeps anchor 2 alone.

The result is that of the full objects-by-anchors matrix, but the matrix is never materialized. Objects are processed in
chunks: small ones against a window of nearby anchors, and large ones against all anchors. So the cost depends on the
number of valid objects, and not on the padded size of the targets.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from sgf_jax.boxes.axis_aligned import contains_points
from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.detection_model import Targets
from sgf_jax.ops.collectives import mark_device_varying

_IOU_EXPONENT = 6  # in the alignment metric, as in YOLOv10
_WINDOW_SIDE_LENGTH = 64  # in pixels; an object that fits in such a square is small
# Objects per loop iteration. These three constants affect time and memory, but not the result.
_SMALL_OBJECT_CHUNK_SIZE = 256
_LARGE_OBJECT_CHUNK_SIZE = 8
# It exceeds every index, so a minimum ignores it and a scatter drops it as out of range.
_UNASSIGNED = jnp.iinfo(jnp.int32).max


class AssignerRules(NamedTuple):
    """The assigner's settings. Only the three functions know whether boxes are axis-aligned or rotated.

    Attributes:
        compute_bounds: Maps boxes to x1, y1, x2, y2 boxes that enclose all points that `contains_points` accepts.
        contains_points: Maps boxes and (x, y) points to whether an anchor at the point is eligible for the box.
        compute_iou: Maps predicted and ground-truth boxes to their overlap. A negative value counts as 0.
        top_k: The number of anchors that each object selects.
        keep_best_only: Whether each object keeps only its best anchor, after conflicts are resolved.
        epsilon: Added to an object's largest metric, by which its anchors' metrics are divided.
    """

    compute_bounds: Callable[[Array], Float[Array, "*n 4"]]
    contains_points: Callable[[Array, Array], Bool[Array, "*n"]]
    compute_iou: Callable[[Array, Array], Float[Array, "*n"]]
    top_k: int
    keep_best_only: bool
    epsilon: float


class Assignment(NamedTuple):
    """The box and class of each anchor's object. A background anchor has an arbitrary box and class, and weight 0."""

    positive_mask: Bool[Array, "b anchors"]
    boxes: Float[Array, "b anchors box"]
    class_ids: Int[Array, "b anchors"]
    weights: Float[Array, "b anchors"]


class _MatchState(NamedTuple):
    """What the objects processed so far imply for each anchor of the flattened batch.

    Attributes:
        selection_count: The number of objects that have the anchor among their top k.
        candidate_gt_index: The lowest index of those objects.
        best_iou: The highest IoU among all objects that contain the anchor, whether or not they selected it.
        best_gt_index: The lowest index of an object with that IoU.
    """

    selection_count: Int[Array, " anchors"]
    candidate_gt_index: Int[Array, " anchors"]
    best_iou: Float[Array, " anchors"]
    best_gt_index: Int[Array, " anchors"]


class _FlatBatch(NamedTuple):
    """Predictions and ground truth without gradients, with the batch axis merged into the anchor or object axis."""

    scores: Float[Array, "anchors classes"]
    predicted_boxes: Float[Array, "anchors box"]
    gt_boxes: Float[Array, "objects box"]
    gt_class_ids: Int[Array, " objects"]
    gt_valid_mask: Bool[Array, " objects"]
    objects_per_image: int  # including padding


def assign_targets(
    scores: Float[Array, "b anchors classes"],
    predicted_boxes: Float[Array, "b anchors box"],
    targets: Targets,
    grid: AnchorGrid,
    rules: AssignerRules,
) -> Assignment:
    """Returns each anchor's training target, as the module's docstring describes. No gradient flows through it.

    Args:
        scores: The predicted class probabilities, not logits.
        predicted_boxes: In input pixels, and in the same format as `targets.boxes`.
        targets: The batch's padded ground truth.
        grid: The anchors that the predictions belong to.
        rules: The box geometry and the selection settings.
    """
    batch_size, anchor_count, _ = scores.shape
    batch = _FlatBatch(
        scores=_flatten_batch_axis(scores),
        predicted_boxes=_flatten_batch_axis(predicted_boxes),
        gt_boxes=_flatten_batch_axis(targets.boxes),
        gt_class_ids=_flatten_batch_axis(targets.labels),
        gt_valid_mask=_flatten_batch_axis(targets.valid),
        objects_per_image=targets.valid.shape[1],
    )
    state = _select_anchors(batch, grid, rules)
    assignment = _resolve_matches(state, batch, rules)
    return jax.tree.map(lambda array: array.reshape(batch_size, anchor_count, *array.shape[1:]), assignment)


def compute_ignore_mask(assignment: Assignment, targets: Targets, grid: AnchorGrid) -> Bool[Array, "b anchors"]:
    """Returns which anchors lie in an ignored region and are not positive, and so are neither object nor background."""
    regions = jnp.asarray(targets.ignored_regions)[:, :, None]
    is_in_region = contains_points(regions, jnp.asarray(grid.centers)).any(axis=1)
    return is_in_region & ~assignment.positive_mask


def _flatten_batch_axis(array: jax.typing.ArrayLike) -> Array:
    return lax.collapse(lax.stop_gradient(jnp.asarray(array)), 0, 2)


def _select_anchors(batch: _FlatBatch, grid: AnchorGrid, rules: AssignerRules) -> _MatchState:
    """Returns the state after every valid object has selected its top k anchors."""
    bounds = rules.compute_bounds(batch.gt_boxes)

    def select_among(state: _MatchState, gt_indices: Array, valid_mask: Array, grid_indices: Array) -> _MatchState:
        gt_boxes = batch.gt_boxes[gt_indices, None]
        centers = jnp.asarray(grid.centers)[grid_indices]
        eligible_mask = valid_mask[:, None] & rules.contains_points(gt_boxes, centers)
        gt_indices = gt_indices[:, None]
        image_indices = gt_indices // batch.objects_per_image
        anchor_indices = image_indices * grid.anchor_count + grid_indices
        iou, metric = _compute_iou_and_metric(batch, gt_indices, anchor_indices, eligible_mask, rules)
        return _record_selections(state, gt_indices, anchor_indices, iou, metric, top_k=rules.top_k)

    def select_in_window(state: _MatchState, gt_indices: Array, valid_mask: Array) -> _MatchState:
        window_indices = grid.get_window_indices(top_left=bounds[gt_indices, :2], side_length=_WINDOW_SIDE_LENGTH)
        return select_among(state, gt_indices, valid_mask, window_indices)

    def select_in_image(state: _MatchState, gt_indices: Array, valid_mask: Array) -> _MatchState:
        return select_among(state, gt_indices, valid_mask, jnp.arange(grid.anchor_count)[None])

    is_small = (bounds[:, 2:] - bounds[:, :2]).max(axis=-1) <= _WINDOW_SIDE_LENGTH
    batch_anchor_count = len(batch.scores)
    initial_state = _MatchState(
        selection_count=jnp.full(batch_anchor_count, 0),
        candidate_gt_index=jnp.full(batch_anchor_count, _UNASSIGNED),
        best_iou=jnp.full(batch_anchor_count, 0.0),
        best_gt_index=jnp.full(batch_anchor_count, _UNASSIGNED),
    )
    state = mark_device_varying(initial_state)
    state = _fold_chunks(select_in_window, state, batch.gt_valid_mask & is_small, _SMALL_OBJECT_CHUNK_SIZE)
    return _fold_chunks(select_in_image, state, batch.gt_valid_mask & ~is_small, _LARGE_OBJECT_CHUNK_SIZE)


def _resolve_matches(state: _MatchState, batch: _FlatBatch, rules: AssignerRules) -> Assignment:
    """Returns the flattened batch's assignment, with one object and a weight for each selected anchor."""
    anchor_indices = jnp.arange(len(batch.scores))
    positive_mask = state.selection_count > 0
    has_conflict = state.selection_count > 1
    gt_index = jnp.where(has_conflict, state.best_gt_index, state.candidate_gt_index)
    gt_index = jnp.where(positive_mask, gt_index, 0)

    def compute_object_max(values: Array) -> Array:
        """Returns, for each anchor, the maximum of `values` over the anchors that are matched to the same object."""
        return jax.ops.segment_max(values, gt_index, num_segments=len(batch.gt_boxes))[gt_index]

    iou, metric = _compute_iou_and_metric(batch, gt_index, anchor_indices, positive_mask, rules)
    best_metric = compute_object_max(metric)
    if rules.keep_best_only:
        # A tie goes to the lowest anchor index, which is the maximum of the negated indices.
        is_best = positive_mask & (metric == best_metric)
        positive_mask &= -anchor_indices == compute_object_max(jnp.where(is_best, -anchor_indices, -_UNASSIGNED))
    normalized_metric = jnp.where(positive_mask & (metric > 0), metric / (best_metric + rules.epsilon), 0)
    best_iou = compute_object_max(jnp.where(positive_mask, iou, 0))
    return Assignment(
        positive_mask=positive_mask,
        boxes=batch.gt_boxes[gt_index],
        class_ids=batch.gt_class_ids[gt_index],
        weights=normalized_metric * best_iou,
    )


def _compute_iou_and_metric(
    batch: _FlatBatch,
    gt_indices: Int[Array, "*#n"],
    anchor_indices: Int[Array, "*#n"],
    eligible_mask: Bool[Array, "*n"],
    rules: AssignerRules,
) -> tuple[Float[Array, "*n"], Float[Array, "*n"]]:
    """Returns the IoU and the alignment metric of each object-anchor pair. Both are 0 outside `eligible_mask`."""
    iou = rules.compute_iou(batch.predicted_boxes[anchor_indices], batch.gt_boxes[gt_indices])
    iou = jnp.where(eligible_mask, jnp.maximum(iou, 0), 0)
    scores = batch.scores[anchor_indices, batch.gt_class_ids[gt_indices]]
    metric = jnp.sqrt(scores) * iou**_IOU_EXPONENT
    # Both are compared for equality with their own maxima. Recomputed in two fusions, they may round differently.
    return lax.optimization_barrier((iou, metric))


def _record_selections(
    state: _MatchState,
    gt_indices: Int[Array, "n 1"],
    anchor_indices: Int[Array, "n window"],
    iou: Float[Array, "n window"],
    metric: Float[Array, "n window"],
    top_k: int,
) -> _MatchState:
    """Returns `state`, updated with the top k anchors and the IoUs of a chunk of n objects."""
    top_metric, top_indices = lax.top_k(metric, min(top_k, metric.shape[1]))
    top_anchor_indices = jnp.take_along_axis(anchor_indices, top_indices, axis=1)
    selected_indices = jnp.where(top_metric > 0, top_anchor_indices, _UNASSIGNED)

    best_iou = state.best_iou.at[anchor_indices].max(iou)
    previous_best_gt_index = jnp.where(best_iou > state.best_iou, _UNASSIGNED, state.best_gt_index)
    has_best_iou = (iou > 0) & (iou >= best_iou[anchor_indices])
    chunk_best_gt_indices = jnp.where(has_best_iou, gt_indices, _UNASSIGNED)
    return _MatchState(
        selection_count=state.selection_count.at[selected_indices].add(1, mode="drop"),
        candidate_gt_index=state.candidate_gt_index.at[selected_indices].min(gt_indices, mode="drop"),
        best_iou=best_iou,
        best_gt_index=previous_best_gt_index.at[anchor_indices].min(chunk_best_gt_indices),
    )


def _fold_chunks(
    update_state: Callable[[_MatchState, Int[Array, " chunk"], Bool[Array, " chunk"]], _MatchState],
    state: _MatchState,
    object_mask: Bool[Array, " objects"],
    chunk_size: int,
) -> _MatchState:
    """Returns `state` after `update_state` has processed the objects in `object_mask`, `chunk_size` at a time.

    The loop runs only as many iterations as those objects fill. `update_state` takes the state, a chunk's object
    indices, and a mask that is false for the padding of the last chunk.
    """
    # Compact the indices of the masked objects to the front of an array of static size.
    ranks = jnp.cumsum(object_mask) - 1
    object_count = object_mask.sum()
    destinations = jnp.where(object_mask, ranks, _UNASSIGNED)
    compacted_indices = jnp.zeros_like(ranks).at[destinations].set(jnp.arange(len(object_mask)), mode="drop")

    def process_chunk(chunk_index: Array, state: _MatchState) -> _MatchState:
        chunk_ranks = chunk_index * chunk_size + jnp.arange(chunk_size)
        gt_indices = jnp.take(compacted_indices, chunk_ranks, mode="clip")
        return update_state(state, gt_indices, chunk_ranks < object_count)

    chunk_count = (object_count + (chunk_size - 1)) // chunk_size
    return lax.fori_loop(jnp.zeros_like(object_count), chunk_count, process_chunk, state)
