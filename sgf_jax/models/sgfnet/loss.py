"""SGFNet's loss: the detection and angle terms of equations 20 and 21, and the orthogonality term of equation 13."""

import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from sgf_jax.boxes import rotated
from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.assigner import AssignerRules, assign_targets, compute_ignore_mask
from sgf_jax.models.detection_model import Scalar, Targets
from sgf_jax.models.sgfnet.agc import encode_angle
from sgf_jax.models.sgfnet.head import HeadOutput, encode_boxes
from sgf_jax.ops.collectives import all_reduce_sum, get_device_count
from sgf_jax.schema.sgfnet import SGFNetConfig, SGFNetLossConfig

# These are RetinaNet's.
_FOCAL_ALPHA = 0.25
_FOCAL_GAMMA = 2.0
_SMOOTH_L1_BETA = 1 / 9


def compute_head_loss(
    output: HeadOutput, targets: Targets, grid: AnchorGrid, config: SGFNetConfig
) -> dict[str, Scalar]:
    """Returns the `class` term, a focal loss, and the `box` and `angle` terms, which are smooth L1 losses.

    Each term is summed over the anchors of all devices, and divided by the number of positive anchors, or by 1 if there
    are none. The angle term is multiplied by its gain.
    """
    scores = jax.nn.sigmoid(output.class_logits)
    predicted_boxes = output.decode_boxes(grid, config.angle_code)
    assignment = assign_targets(scores, predicted_boxes, targets, grid, _create_assigner_rules(config.loss))
    positive_mask = assignment.positive_mask

    num_classes = output.class_logits.shape[-1]
    target_scores = jax.nn.one_hot(assignment.class_ids, num_classes) * positive_mask[..., None]
    class_losses = optax.sigmoid_focal_loss(output.class_logits, target_scores, alpha=_FOCAL_ALPHA, gamma=_FOCAL_GAMMA)
    ignore_mask = compute_ignore_mask(assignment, targets, grid)
    target_deltas = encode_boxes(assignment.boxes, grid)
    target_angle_code = encode_angle(assignment.boxes[..., 4], config.angle_code)

    local_sums = {
        "class": jnp.where(ignore_mask[..., None], 0, class_losses).sum(),
        "box": _sum_smooth_l1_loss(output.box_deltas, target_deltas, positive_mask),
        "angle": config.loss.angle_gain * _sum_smooth_l1_loss(output.angle_code, target_angle_code, positive_mask),
    }
    global_sums, positive_count = all_reduce_sum((local_sums, positive_mask.sum()))
    return {name: value / jnp.maximum(positive_count, 1) for name, value in global_sums.items()}


def compute_orthogonality_loss(orthogonality: Float[Array, "levels b"], config: SGFNetLossConfig) -> Scalar:
    """Returns the hinge loss of equation 13 on the orthogonality of FDM's bands, multiplied by its gain."""
    hinge_losses = jnp.maximum(config.orthogonality_threshold - orthogonality, 0)
    return config.orthogonality_gain * compute_global_mean(hinge_losses)


def compute_global_mean(values: Float[Array, "*n"]) -> Scalar:
    """Returns the mean over all elements on all devices."""
    return all_reduce_sum(values.mean()) / get_device_count()


def _create_assigner_rules(config: SGFNetLossConfig) -> AssignerRules:
    # A narrow box between cell centers contains no anchor, and would never be learned without being enlarged.
    enlarge_boxes = functools.partial(rotated.enforce_min_side, min_side_length=config.min_candidate_side)
    return AssignerRules(
        compute_bounds=lambda boxes: rotated.compute_bounds(enlarge_boxes(boxes)),
        contains_points=lambda boxes, points: rotated.contains_points(enlarge_boxes(boxes), points),
        compute_iou=rotated.compute_probiou,
        top_k=config.candidates,
        keep_best_only=False,
        epsilon=0.0,
    )


def _sum_smooth_l1_loss(
    predictions: Float[Array, "b anchors n"],
    targets: Float[Array, "b anchors n"],
    positive_mask: Bool[Array, "b anchors"],
) -> Scalar:
    losses = optax.huber_loss(predictions, targets, delta=_SMOOTH_L1_BETA) / _SMOOTH_L1_BETA
    return jnp.where(positive_mask[..., None], losses, 0).sum()
