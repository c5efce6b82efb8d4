"""SFFNet's parameter and FLOP counts against the paper's tables, its custom blocks, and its decoding."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.build import build_model
from sgf_jax.models.counting import count_modules, count_training_parameters
from sgf_jax.models.detection_model import BoxPredictions, get_abstract_variables
from sgf_jax.models.sffnet.head import HeadOutput
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.sffnet import BINS, STRIDES
from sgf_jax.structures import ImageSize
from tests.marks import mark_slow


class PaperRow(NamedTuple):
    scale: str
    model_overrides: dict
    million_parameters: float
    gflops: float


# By the paper's table number and row.
PAPER_ROWS = {
    "I n": PaperRow("n", {}, 1.7, 7.2),
    "I s": PaperRow("s", {}, 6.3, 24.0),
    "I m": PaperRow("m", {}, 14.2, 63.2),
    "I b": PaperRow("b", {}, 19.7, 105.6),
    "I l": PaperRow("l", {}, 24.6, 131.0),
    "I x": PaperRow("x", {}, 38.5, 203.7),
    "IV i": PaperRow("s,yolov10", {}, 7.2, 21.6),
    "IV ii": PaperRow("s", {"neck": "yolov10", "deie": False}, 7.4, 20.0),
    "IV iii": PaperRow("s", {"neck": "yolov10"}, 7.4, 20.1),
    "IV iv": PaperRow("s", {"block": "plain", "ldconv": False}, 5.8, 22.1),
    "IV v": PaperRow("s", {"block": "plain"}, 6.1, 25.4),
    "IV vi": PaperRow("s", {"deie": False}, 6.3, 23.7),
    "IV vii": PaperRow("s", {"ldconv": False}, 6.0, 20.6),
    "IV viii": PaperRow("s", {"wpm": False}, 5.9, 18.5),
    "VI 3": PaperRow("s", {"wpm_kernel": 3}, 6.2, 22.6),
    "VI 7": PaperRow("s", {"wpm_kernel": 7}, 6.2, 22.6),
    "VI 15": PaperRow("s", {"wpm_kernel": 15}, 6.2, 22.9),
    "VI 63": PaperRow("s", {"wpm_kernel": 63}, 6.6, 27.6),
}
CUSTOM_BLOCK_SOURCE = """
import flax.linen as nn


class Gate(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("gate", nn.initializers.ones, x.shape[-1:])
"""


def build_paper_model(scale, num_classes=10, **model_overrides):
    overrides = {f"model.{name}": value for name, value in model_overrides.items()}
    return build_model(load_config(f"sffnet:{scale},paper", overrides), num_classes)


def build_paper_model_with_nms():
    return build_model(load_config("sffnet:n,paper", {"eval.nms_iou_threshold": 0.6}), num_classes=10)


def count_parameters_and_gflops(model):
    """Returns the deployed model's number of parameters, and its GFLOPs on a 640 x 640 image."""
    costs = count_modules(model, size=640).values()
    return sum(cost.parameters for cost in costs), sum(cost.flops for cost in costs) / 1e9


@pytest.mark.parametrize("row_name", mark_slow(PAPER_ROWS, except_for=("I n", "IV i", "IV iv")))
def test_counts_are_within_four_percent_of_the_paper(row_name):
    row = PAPER_ROWS[row_name]
    model = build_paper_model(row.scale, **row.model_overrides)
    parameter_count, gflops = count_parameters_and_gflops(model)
    assert gflops == pytest.approx(row.gflops, rel=0.04)
    if row_name == "I b":  # the released model has 4.6% fewer with one head, and is within the tolerance with both
        parameter_count = count_training_parameters(model)
    assert parameter_count / 1e6 == pytest.approx(row.million_parameters, rel=0.04)


def test_baseline_has_the_published_counts_of_yolov10_s():
    model = build_paper_model("s,yolov10", num_classes=80)
    parameter_count, gflops = count_parameters_and_gflops(model)
    # The published count is with BatchNorm folded into the convolutions, which removes its scales.
    for path, parameter in flatten_dict(get_abstract_variables(model)["params"]).items():
        if path[-1] == "scale" and set(path).isdisjoint(model.training_only_modules):
            parameter_count -= parameter.size
    assert round(parameter_count / 1e6, 2) == 7.25
    assert round(gflops, 1) == 21.6


def test_custom_block_replaces_mddc(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "custom_block.py").write_text(CUSTOM_BLOCK_SOURCE)
    params = get_abstract_variables(build_paper_model("n", block="custom_block:Gate"))["params"]
    assert params["backbone"]["c2"]["inner0"]["gate"].shape == (16,)


def test_decoding_returns_400_objects_once_or_per_class():
    grid = AnchorGrid(ImageSize(width=480, height=320), STRIDES)
    object_anchors = slice(0, 2400, 6)  # 400 anchors of P3
    class_logits = np.full((1, grid.anchor_count, 2), -9.0, np.float32)
    class_logits[0, object_anchors] = (np.log(0.6 / 0.4), 0)  # scores of 0.6 and 0.5
    box_logits = 50 * nn.one_hot(jnp.ones((1, grid.anchor_count, 4), int), BINS)  # each side is one stride away
    outputs = {"one_to_one": HeadOutput(box_logits=box_logits, class_logits=class_logits)}
    model = build_paper_model("n", num_classes=2)

    def decode_detections(multi_label):
        candidates = model.decode_boxes(outputs, grid.image_size, max_detections=1000, multi_label=multi_label)
        return candidates.select(candidates.scores > 0.25)

    detections = decode_detections(multi_label=False)
    centers = grid.centers[object_anchors]
    np.testing.assert_allclose(detections.boxes, np.concatenate([centers - 8, centers + 8], axis=1), atol=1e-4)
    assert detections.labels.tolist() == [0] * 400
    assert decode_detections(multi_label=True).labels.tolist() == [0] * 400 + [1] * 400


def test_default_recipe_has_no_one_to_one_head():
    model = build_model(load_config("sffnet:n"), num_classes=10)
    assert set(get_abstract_variables(model)["params"]) == {"backbone", "neck", "one_to_many"}


def test_enabling_nms_keeps_the_variables_and_counts_the_one_to_many_head():
    nms_free_model = build_paper_model("n")
    nms_model = build_paper_model_with_nms()
    assert get_abstract_variables(nms_model) == get_abstract_variables(nms_free_model)
    expected_costs = count_modules(nms_free_model, size=64)
    expected_costs["one_to_many"] = expected_costs.pop("one_to_one")
    assert count_modules(nms_model, size=64) == expected_costs


def test_nms_suppresses_across_classes_only_in_single_label_mode():
    # The second and third boxes have an IoU of 9 / 11 with the first, and the last has 1 / 3.
    candidates = BoxPredictions(
        boxes=np.float32([(0, 0, 10, 10), (1, 0, 11, 10), (1, 0, 11, 10), (5, 0, 15, 10)]),
        scores=np.array([4, 3, 2, 1]),
        labels=np.array([0, 0, 1, 0]),
    )
    nms_model = build_paper_model_with_nms()
    assert nms_model.apply_nms(candidates, max_detections=9, multi_label=False).scores.tolist() == [4, 1]
    assert nms_model.apply_nms(candidates, max_detections=9, multi_label=True).scores.tolist() == [4, 2, 1]
    nms_free_model = build_paper_model("n")
    assert nms_free_model.apply_nms(candidates, max_detections=9, multi_label=False).scores.tolist() == [4, 3, 2, 1]
