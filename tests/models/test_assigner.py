"""The chunked label assigner, against a NumPy implementation on the full objects-by-anchors matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.assigner import assign_targets
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import Targets, initialize_variables
from sgf_jax.models.sffnet.loss import create_assigner_rules
from sgf_jax.ops.backend import use_implementation
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.sffnet import STRIDES
from sgf_jax.structures import ImageSize

LOSS_CONFIG = load_config("sffnet:n").model.loss
ONE_TO_MANY_RULES = create_assigner_rules(LOSS_CONFIG, one_to_one=False)
ONE_TO_ONE_RULES = create_assigner_rules(LOSS_CONFIG, one_to_one=True)
BACKGROUND = -1


@functools.partial(jax.jit, static_argnames=("grid", "rules"))
def assign_one_image(scores, predicted_boxes, gt_boxes, grid, rules):
    """Returns the assignment for one image with one class, without the batch axis."""
    object_count = len(gt_boxes)
    targets = Targets(
        boxes=gt_boxes[None],
        labels=jnp.zeros((1, object_count), int),
        valid=jnp.ones((1, object_count), bool),
        ignored_regions=jnp.zeros((1, 1, 4)),
    )
    assignment = assign_targets(scores[None, :, None], predicted_boxes[None], targets, grid, rules)
    return jax.tree.map(lambda array: array[0], assignment)


def compute_areas(boxes):
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=-1)


def compute_iou_matrix(boxes1, boxes2):
    top_left = np.maximum(boxes1[:, None, :2], boxes2[:, :2])
    bottom_right = np.minimum(boxes1[:, None, 2:], boxes2[:, 2:])
    intersection_areas = (bottom_right - top_left).clip(min=0).prod(axis=-1)
    return intersection_areas / (compute_areas(boxes1)[:, None] + compute_areas(boxes2) - intersection_areas)


def assign_with_full_matrix(scores, predicted_boxes, gt_boxes, anchor_centers, *, one_to_one):
    """Returns each anchor's object index or BACKGROUND, and its weight, under the default config's rules."""
    top_k = 7 if one_to_one else 10
    min_candidate_side = 16
    gt_centers = (gt_boxes[:, :2] + gt_boxes[:, 2:]) / 2
    half_sizes = np.maximum(gt_boxes[:, 2:] - gt_boxes[:, :2], min_candidate_side) / 2
    eligible_mask = (np.abs(anchor_centers - gt_centers[:, None]) < half_sizes[:, None]).all(axis=-1)
    iou = eligible_mask * compute_iou_matrix(gt_boxes, predicted_boxes)
    metric = np.sqrt(scores) * iou**6
    ranks = (-metric).argsort(axis=1).argsort(axis=1)
    selected_mask = (metric > 0) & (ranks < top_k)

    gt_indices = np.where(selected_mask.any(axis=0), selected_mask.argmax(axis=0), BACKGROUND)
    has_conflict = selected_mask.sum(axis=0) > 1
    gt_indices[has_conflict] = iou.argmax(axis=0)[has_conflict]

    weights = np.zeros(len(anchor_centers))
    for gt_index in np.unique(gt_indices[gt_indices != BACKGROUND]):
        anchor_indices = np.flatnonzero(gt_indices == gt_index)
        if one_to_one:
            best_anchor_index = anchor_indices[metric[gt_index, anchor_indices].argmax()]
            gt_indices[anchor_indices] = BACKGROUND
            gt_indices[best_anchor_index] = gt_index
            anchor_indices = [best_anchor_index]
        object_metric = metric[gt_index, anchor_indices]
        weights[anchor_indices] = object_metric / object_metric.max() * iou[gt_index, anchor_indices].max()
    return gt_indices, weights


@pytest.mark.parametrize("one_to_one", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_assignment_matches_the_full_matrix(seed, one_to_one):
    rng = np.random.default_rng(seed)
    grid = AnchorGrid(ImageSize(width=224, height=160), STRIDES)
    gt_centers = rng.uniform(0, grid.image_size, size=(300, 2))
    half_sizes = np.exp(rng.uniform(1, 4, size=(300, 2)))
    gt_boxes = np.concatenate([gt_centers - half_sizes, gt_centers + half_sizes], axis=1)
    distances = rng.uniform(0.3, 2, size=(grid.anchor_count, 4)) * grid.strides[:, None]
    predicted_boxes = np.concatenate([grid.centers - distances[:, :2], grid.centers + distances[:, 2:]], axis=1)
    scores = rng.uniform(0.01, 1, size=grid.anchor_count)

    gt_indices, expected_weights = assign_with_full_matrix(
        scores, predicted_boxes, gt_boxes, grid.centers, one_to_one=one_to_one
    )
    rules = ONE_TO_ONE_RULES if one_to_one else ONE_TO_MANY_RULES
    actual = assign_one_image(scores, predicted_boxes, gt_boxes, grid, rules)

    positive_mask = gt_indices != BACKGROUND
    np.testing.assert_array_equal(actual.positive_mask, positive_mask)
    np.testing.assert_allclose(actual.boxes[positive_mask], gt_boxes[gt_indices[positive_mask]], atol=1e-4)
    np.testing.assert_allclose(actual.weights, expected_weights, atol=1e-4)


def test_example_in_the_module_docstring():
    grid = AnchorGrid(ImageSize(width=32, height=8), level_strides=(8,))
    box_a = (0, 0, 16, 8)
    box_b = (8, 0, 32, 8)
    # Their IoUs are 0.8 with A, 0.4 with A and 0.5 with B, 0.75 with B, and 0.25 with B.
    predicted_boxes = np.float32([(0, 0, 12.8, 8), (8, 0, 20, 8), (8, 0, 26, 8), (26, 0, 32, 8)])
    rules = ONE_TO_MANY_RULES._replace(top_k=2)
    actual = assign_one_image(np.full(4, 0.5), predicted_boxes, np.float32([box_a, box_b]), grid, rules)
    assert actual.positive_mask.tolist() == [True, True, True, False]
    np.testing.assert_array_equal(actual.boxes[:3], [box_a, box_b, box_b])
    np.testing.assert_allclose(actual.weights, [0.8, 0.07, 0.75, 0], atol=5e-3)


@pytest.fixture(scope="module")
def untrained_predictions():
    """Returns the scores, the boxes and the anchor grid of a newly initialized model on a random image."""
    model = build_model(load_config("sffnet:n,yolov10"), num_classes=1)
    grid = AnchorGrid(ImageSize(width=64, height=64), STRIDES)

    @jax.jit
    def predict_boxes(variables, images):
        output = model.module.apply(variables, images)["one_to_many"]
        return jax.nn.sigmoid(output.class_logits[0, :, 0]), output.decode_boxes(grid)[0]

    images = np.random.default_rng(0).integers(0, 256, size=(1, 64, 64, 3), dtype=np.uint8)
    scores, boxes = predict_boxes(initialize_variables(model, seed=0), images)
    return scores, boxes, grid


@pytest.mark.parametrize("rules", [ONE_TO_MANY_RULES, ONE_TO_ONE_RULES], ids=["one_to_many", "one_to_one"])
@pytest.mark.slow
def test_boxes_between_cell_centers_have_positive_weight_at_initialization(untrained_predictions, rules):
    scores, predicted_boxes, grid = untrained_predictions

    def compute_max_weight(center, side_length):
        start = center - side_length / 2
        end = center + side_length / 2
        gt_boxes = jnp.array([(start, start, end, end)])
        return assign_one_image(scores, predicted_boxes, gt_boxes, grid, rules).weights.max()

    for side_length in range(1, 21):
        assert compute_max_weight(center=24, side_length=side_length) > 0
    assert compute_max_weight(center=8, side_length=6) >= 0.01


def test_dense_mosaic_is_fully_assigned_without_allocating_the_full_matrix():
    object_count = 4 * 902  # a mosaic of four of VisDrone's most crowded image
    grid = AnchorGrid(ImageSize(width=640, height=640), STRIDES)
    p3_anchor_count = 80 * 80
    scores = np.full(grid.anchor_count, 0.1)
    predicted_boxes = np.concatenate([grid.centers - 4, grid.centers + 4], axis=1)
    gt_boxes = predicted_boxes[np.random.default_rng(0).choice(p3_anchor_count, object_count, replace=False)]

    compiled = assign_one_image.lower(scores, predicted_boxes, gt_boxes, grid, ONE_TO_ONE_RULES).compile()
    actual = compiled(scores, predicted_boxes, gt_boxes)

    assert len(np.unique(actual.boxes[actual.positive_mask], axis=0)) == object_count
    assert compiled.memory_analysis().temp_size_in_bytes < object_count * grid.anchor_count / 4


def test_iou_and_metric_are_behind_optimization_barriers_on_gpu():
    """Without a barrier, XLA may recompute an IoU in two fusions that round it differently, which breaks equality."""
    grid = AnchorGrid(ImageSize(width=64, height=64), STRIDES)
    scores = jnp.zeros(grid.anchor_count)
    predicted_boxes = jnp.zeros((grid.anchor_count, 4))
    gt_boxes = jnp.zeros((3, 4))
    with use_implementation("plain"):
        traced = assign_one_image.trace(scores, predicted_boxes, gt_boxes, grid, ONE_TO_ONE_RULES)
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("optimization_barrier") == 3  # for small objects, for large ones, and for the weights
