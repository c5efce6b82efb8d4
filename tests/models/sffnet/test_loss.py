"""The loss of one SFFNet head, against stored values of YOLOv10's loss and against closed-form cases."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.detection_model import Targets
from sgf_jax.models.sffnet.head import HeadOutput
from sgf_jax.models.sffnet.loss import compute_head_loss
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.sffnet import BINS, STRIDES
from sgf_jax.structures import ImageSize

GRID = AnchorGrid(ImageSize(width=160, height=128), STRIDES)
NUM_CLASSES = 2


@functools.partial(jax.jit, static_argnames=("config_name", "one_to_one"))
def compute_loss_and_gradients(output, targets, config_name, *, one_to_one=False):
    """Returns the total loss times the batch size, the loss terms, and the total's gradients for the logits."""
    loss_config = load_config(config_name).model.loss

    def compute_total_loss(output):
        terms = compute_head_loss(output, targets, GRID, loss_config, one_to_one=one_to_one)
        return sum(terms.values()) * len(targets.valid), terms

    (total_loss, terms), gradients = jax.value_and_grad(compute_total_loss, has_aux=True)(output)
    return total_loss, terms, gradients


def create_zero_logits():
    return HeadOutput(
        box_logits=jnp.zeros((1, GRID.anchor_count, 4, BINS)),
        class_logits=jnp.zeros((1, GRID.anchor_count, NUM_CLASSES)),
    )


def create_empty_targets(ignored_region=(0, 0, 0, 0)):
    return Targets(
        boxes=jnp.zeros((1, 3, 4)),
        labels=jnp.zeros((1, 3), int),
        valid=jnp.zeros((1, 3), bool),
        ignored_regions=jnp.array([[ignored_region]], jnp.float32),
    )


@pytest.mark.parametrize(("key_prefix", "one_to_one"), [("top10", False), ("top1", True)])
def test_paper_loss_and_gradients_match_yolov10(shared, key_prefix, one_to_one):
    reference = np.load(shared / "reference/yolov10_loss.npz")
    output = HeadOutput(box_logits=reference["box_logits"], class_logits=reference["class_logits"])
    targets = Targets(
        boxes=reference["boxes"],
        labels=reference["labels"].astype(np.int32),
        valid=reference["valid"],
        ignored_regions=np.zeros((3, 1, 4)),
    )
    total_loss, terms, gradients = compute_loss_and_gradients(output, targets, "sffnet:n,paper", one_to_one=one_to_one)

    actual_terms = [terms["box"], terms["class"], terms["dfl"]]
    np.testing.assert_allclose(actual_terms, reference[f"{key_prefix}_terms"], rtol=1e-4)
    np.testing.assert_allclose(total_loss, reference[f"{key_prefix}_total"], rtol=1e-4)
    for name, actual in gradients._asdict().items():
        expected = reference[f"{key_prefix}_grad_{name}"]
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("config_name", ["sffnet:n", "sffnet:n,paper"])
def test_image_without_objects_has_only_a_class_loss(config_name):
    class_gain = load_config(config_name).model.loss.class_gain
    total_loss, terms, gradients = compute_loss_and_gradients(create_zero_logits(), create_empty_targets(), config_name)
    assert terms["box"] == terms["dfl"] == 0
    assert total_loss == pytest.approx(class_gain * GRID.anchor_count * NUM_CLASSES * np.log(2), rel=1e-5)
    assert not gradients.box_logits.any()
    np.testing.assert_allclose(gradients.class_logits, class_gain / 2)


# A region of 32 x 32 pixels contains 16 anchors of P3, 4 of P4 and 1 of P5.
@pytest.mark.parametrize(("config_name", "expected_ignored_count"), [("sffnet:n", 16 + 4 + 1), ("sffnet:n,paper", 0)])
def test_anchors_in_an_ignored_region_have_no_gradient_by_default(config_name, expected_ignored_count):
    targets = create_empty_targets(ignored_region=(0, 0, 32, 32))
    _, _, gradients = compute_loss_and_gradients(create_zero_logits(), targets, config_name)
    assert (gradients.class_logits[0, :, 0] == 0).sum() == expected_ignored_count
