"""Selects a fixed number of the highest-scoring predictions from a head's dense output, on the device."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sgf_jax.models.detection_model import BoxPredictions


def select_top_k(
    boxes: Float[Array, "b anchors box"],
    class_logits: Float[Array, "b anchors classes"],
    *,
    top_k: int,
    multi_label: bool,
) -> BoxPredictions:
    """Returns each image's `top_k` best predictions, or all if there are fewer, by descending score.

    Anchors are ranked by the score of their best class. Without `multi_label`, the result is the top anchors, each with
    that class. With it, the result is the top anchor-class pairs among those anchors, so a box may be repeated.
    """
    batch_size, anchor_count, num_classes = class_logits.shape
    best_logits, anchor_indices = lax.top_k(class_logits.max(axis=-1), min(top_k, anchor_count))
    top_boxes = jnp.take_along_axis(boxes, anchor_indices[..., None], axis=1)
    top_logits = jnp.take_along_axis(class_logits, anchor_indices[..., None], axis=1)
    if not multi_label:
        return BoxPredictions(boxes=top_boxes, scores=jax.nn.sigmoid(best_logits), labels=top_logits.argmax(axis=-1))

    pair_logits, pair_indices = lax.top_k(top_logits.reshape(batch_size, -1), min(top_k, anchor_count * num_classes))
    pair_boxes = jnp.take_along_axis(top_boxes, pair_indices[..., None] // num_classes, axis=1)
    return BoxPredictions(boxes=pair_boxes, scores=jax.nn.sigmoid(pair_logits), labels=pair_indices % num_classes)
