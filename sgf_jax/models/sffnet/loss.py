"""YOLOv10's loss for one head: CIoU, binary cross-entropy and the distribution focal loss (DFL)."""

import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from sgf_jax.boxes import axis_aligned
from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.assigner import AssignerRules, assign_targets, compute_ignore_mask
from sgf_jax.models.detection_model import Scalar, Targets
from sgf_jax.models.sffnet.head import HeadOutput
from sgf_jax.ops.backend import insert_fusion_barrier
from sgf_jax.ops.bins import compute_softmax_moments
from sgf_jax.ops.collectives import all_reduce_sum
from sgf_jax.schema.sffnet import BINS, SFFNetLossConfig

_MAX_TARGET_DISTANCE = BINS - 1.01  # in strides; just below the last bin, as in YOLOv10


def create_assigner_rules(config: SFFNetLossConfig, *, one_to_one: bool) -> AssignerRules:
    """Returns the assigner's rules for the one-to-one head or the one-to-many head."""
    # A small box between cell centers contains no anchor, and would never be learned without being enlarged.
    enlarge_boxes = functools.partial(axis_aligned.enforce_min_side, min_side_length=config.min_candidate_side)
    return AssignerRules(
        compute_bounds=enlarge_boxes,
        contains_points=lambda boxes, points: axis_aligned.contains_points(enlarge_boxes(boxes), points),
        compute_iou=axis_aligned.compute_iou if config.overlap == "iou" else axis_aligned.compute_ciou,
        top_k=config.one_to_one_candidates if one_to_one else config.one_to_many_candidates,
        # With one candidate, which is YOLOv10's setting, an object also keeps the anchors that it wins in conflicts.
        keep_best_only=one_to_one and config.one_to_one_candidates > 1,
        epsilon=config.metric_epsilon,
    )


def compute_head_loss(
    output: HeadOutput, targets: Targets, grid: AnchorGrid, config: SFFNetLossConfig, *, one_to_one: bool
) -> dict[str, Scalar]:
    """Returns the `box`, `class` and `dfl` terms, each multiplied by its gain.

    An anchor's assigned weight is both its target score and the weight of its box and DFL losses. Each term is summed
    over the anchors of all devices, and divided by the sum of those weights, or by 1 if that is larger.
    """
    predicted_boxes = output.decode_boxes(grid)
    rules = create_assigner_rules(config, one_to_one=one_to_one)
    assignment = assign_targets(jax.nn.sigmoid(output.class_logits), predicted_boxes, targets, grid, rules)

    num_classes = output.class_logits.shape[-1]
    target_scores = jax.nn.one_hot(assignment.class_ids, num_classes) * assignment.weights[..., None]
    class_losses = optax.sigmoid_binary_cross_entropy(output.class_logits, target_scores)
    if config.skip_ignored_regions:
        ignore_mask = compute_ignore_mask(assignment, targets, grid)
        class_losses = jnp.where(ignore_mask[..., None], 0, class_losses)
    box_losses = 1 - axis_aligned.compute_ciou(predicted_boxes, assignment.boxes)
    dfl_losses = _compute_distribution_focal_loss(output.box_logits, assignment.boxes, grid)

    local_sums = {
        "box": config.box_gain * (assignment.weights * box_losses).sum(),
        "class": config.class_gain * class_losses.sum(),
        "dfl": config.dfl_gain * (assignment.weights * dfl_losses).sum(),
    }
    global_sums, total_weight = all_reduce_sum((local_sums, assignment.weights.sum()))
    return {name: value / jnp.maximum(total_weight, 1) for name, value in global_sums.items()}


def _compute_distribution_focal_loss(
    box_logits: Float[Array, "b anchors 4 bins"], target_boxes: Float[Array, "b anchors 4"], grid: AnchorGrid
) -> Float[Array, "b anchors"]:
    """Returns the cross-entropy against the two bins next to each target distance, averaged over the four sides.

    The two bins share the probability by linear interpolation: a distance of 2.25 strides gives 0.75 to bin 2 and 0.25
    to bin 3.
    """
    distances = jnp.concatenate([grid.centers - target_boxes[..., :2], target_boxes[..., 2:] - grid.centers], axis=-1)
    distances = jnp.clip(distances / grid.strides[:, None], 0, _MAX_TARGET_DISTANCE)
    target_probabilities = jnp.maximum(1 - jnp.abs(distances[..., None] - jnp.arange(BINS)), 0)
    weighted_logits = insert_fusion_barrier(target_probabilities * box_logits)
    target_logit_sum = weighted_logits.reshape(*distances.shape[:2], -1).sum(axis=-1)
    _, log_normalizers = compute_softmax_moments(box_logits)
    return (log_normalizers.sum(axis=-1) - target_logit_sum) / 4
