"""SGFNet's loss, decoding and ablation switches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import Targets, get_abstract_variables
from sgf_jax.models.sgfnet.agc import encode_angle
from sgf_jax.models.sgfnet.head import HeadOutput, encode_boxes
from sgf_jax.models.sgfnet.network import Outputs
from sgf_jax.structures import ImageSize
from tests.samples import SGFNET

NUM_CLASSES = 2
STRIDES = (8, 16, 32)
GRID = AnchorGrid(ImageSize(width=64, height=64), STRIDES)


def build_tiny_model(**model_overrides):
    overrides = {f"model__{name}": value for name, value in model_overrides.items()}
    return build_model(SGFNET.load_config(**overrides), NUM_CLASSES)


def create_head_output(boxes, grid, angle_code_type="double"):
    """Returns an output that decodes to `boxes`, one for all anchors or one per anchor, with all scores at 0.5."""
    boxes = jnp.broadcast_to(jnp.array(boxes, jnp.float32), (1, grid.anchor_count, 5))
    return HeadOutput(
        class_logits=jnp.zeros((1, grid.anchor_count, NUM_CLASSES)),
        box_deltas=encode_boxes(boxes, grid),
        angle_code=encode_angle(boxes[..., 4], angle_code_type),
    )


def compute_loss_metrics(predicted_box, gt_box, angle_code_type="double", orthogonality=None):
    """Returns the logged metrics for an image with one object, where every anchor predicts `predicted_box`."""
    model = build_tiny_model(angle_code=angle_code_type)
    outputs = Outputs(head=create_head_output(predicted_box, GRID, angle_code_type), orthogonality=orthogonality)
    targets = Targets(
        boxes=jnp.array([[gt_box]], jnp.float32),
        labels=jnp.zeros((1, 1), int),
        valid=jnp.ones((1, 1), bool),
        ignored_regions=jnp.zeros((1, 1, 4)),
    )
    _, metrics = jax.jit(model.compute_loss, static_argnames="size")(outputs, targets, size=GRID.image_size)
    return metrics


def test_loss_terms_match_their_closed_forms():
    metrics = compute_loss_metrics(
        predicted_box=(32, 32, 60 * np.e, 40, 0),  # an error of 1 in the logarithm of the long side
        gt_box=(32, 32, 60, 40, 0),
        orthogonality=jnp.array([[0.95], [0.45]]),
    )
    positive_count = 10
    negative_count = NUM_CLASSES * GRID.anchor_count - positive_count
    focal_loss_sum = (0.25 * positive_count + 0.75 * negative_count) * 0.5**2 * np.log(2)
    assert metrics["class"] == pytest.approx(focal_loss_sum / positive_count, rel=1e-5)
    assert metrics["box"] == pytest.approx(1 - 1 / 18, abs=1e-5)  # smooth L1 subtracts half of beta, which is 1 / 9
    assert metrics["angle"] == pytest.approx(0, abs=1e-5)
    assert metrics["phi"] == pytest.approx(0.7, abs=1e-6)
    assert metrics["orthogonality"] == pytest.approx(0.1 * (0.85 - 0.45) / 2, abs=1e-6)
    assert metrics["loss"] == pytest.approx(metrics["class"] + metrics["box"] + metrics["orthogonality"])


def test_only_the_single_angle_code_is_discontinuous_at_the_vertical():
    predicted_box = (32, 32, 40, 20, np.radians(-89))
    gt_box = (32, 32, 40, 20, np.radians(89))
    assert compute_loss_metrics(predicted_box, gt_box, angle_code_type="double")["angle"] < 0.05
    assert compute_loss_metrics(predicted_box, gt_box, angle_code_type="single")["angle"] > 2.5


def test_square_rotated_by_45_degrees_has_an_angle_loss():
    metrics = compute_loss_metrics(predicted_box=(32, 32, 20, 20, np.pi / 4), gt_box=(32, 32, 20, 20, 0))
    assert metrics["angle"] > 1


@pytest.mark.parametrize("side_length", [2.1, 5, 11])
def test_small_box_between_cell_centers_has_a_positive_anchor(side_length):
    metrics = compute_loss_metrics(predicted_box=(20, 20, 8, 8, 0), gt_box=(24, 24, side_length, side_length, 0.78))
    assert metrics["box"] > 0


def test_decoding_and_nms_return_400_objects_once_or_per_class():
    grid = AnchorGrid(ImageSize(width=480, height=480), STRIDES)
    centers = grid.centers // 24 * 24 + 12  # nine anchors of P3 predict each object
    boxes = np.column_stack([centers, np.tile((20, 9, 0.5), (grid.anchor_count, 1))])
    class_logits = np.full((1, grid.anchor_count, NUM_CLASSES), -9.0)
    class_logits[0, grid.strides == 8] = (np.log(0.6 / 0.4), 0)  # scores of 0.6 and 0.5
    outputs = Outputs(head=create_head_output(boxes, grid)._replace(class_logits=class_logits), orthogonality=None)
    model = build_tiny_model()

    def decode_detections(multi_label):
        batch_candidates = model.decode_boxes(outputs, grid.image_size, max_detections=2000, multi_label=multi_label)
        candidates = jax.device_get(batch_candidates).select(0)
        return model.apply_nms(candidates, max_detections=2000, multi_label=multi_label, threshold=0.05)

    detections = decode_detections(multi_label=False)
    assert np.bincount(detections.labels).tolist() == [400]
    np.testing.assert_allclose(np.unique(detections.boxes.round(3), axis=0), np.unique(boxes, axis=0), atol=1e-3)
    assert np.bincount(decode_detections(multi_label=True).labels).tolist() == [400, 400]


@pytest.mark.parametrize(
    ("model_overrides", "present_module", "absent_module"),
    [
        ({"fdm": False}, "sgm/mask", "fdm"),
        ({"sgm": False}, "sgm/p3", "sgm/mask"),
        ({"fdm": False, "sgm": False, "agc": False}, "agc/angle", "sgm"),
        ({"modalities": "infrared", "filters": "learned", "mask_source": "p4+p5"}, "fdm/p3/high", "fpn/p2"),
        ({"modalities": "rgb", "filters": "sobel", "mask_source": "p3", "first_level": 2}, "fpn/p2", "fdm/p3/high"),
        ({"backbone": "sffnet", "filters": "dog", "mask_source": "p4"}, "backbone/psa", "backbone/unit1"),
    ],
)
def test_ablation_switches_change_the_modules_but_not_the_output_format(model_overrides, present_module, absent_module):
    model = build_tiny_model(**model_overrides)
    variables = get_abstract_variables(model)
    parameter_paths = flatten_dict(variables["params"], sep="/")
    assert any(path.startswith(present_module) for path in parameter_paths)
    assert not any(path.startswith(absent_module) for path in parameter_paths)

    images = jnp.zeros((2, 64, 96, model.input_channels), jnp.uint8)
    anchor_count = AnchorGrid(ImageSize.from_shape(images.shape), model.module.config.strides).anchor_count
    head_output = jax.eval_shape(model.module.apply, variables, images).head
    assert head_output.class_logits.shape == (2, anchor_count, NUM_CLASSES)
    assert head_output.box_deltas.shape == (2, anchor_count, 4)
    assert head_output.angle_code.shape == (2, anchor_count, 2)
