"""SFFNet, a detector of axis-aligned boxes in RGB images: its Flax module and its `DetectionModel`.

The backbone gives C2 to C5, the neck fuses them into P3 to P5, and up to two heads of the same architecture predict
from those. The one-to-many head is trained with several anchors per object, so it needs NMS. The optional one-to-one
head is trained with one anchor per object, so it needs none.
"""

import collections
from collections.abc import Collection
from dataclasses import dataclass
from typing import override

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, UInt8

from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.detection_model import (
    CANDIDATES_PER_DETECTION,
    BoxPredictions,
    DetectionModel,
    Explanation,
    Scalar,
    Targets,
    Variables,
    check_input_size,
)
from sgf_jax.models.explanation import (
    capture_intermediates,
    compute_mean_magnitude,
    compute_score_map,
    get_module_output,
)
from sgf_jax.models.sffnet.backbone import Backbone
from sgf_jax.models.sffnet.head import Head, HeadOutput
from sgf_jax.models.sffnet.initialization import add_identity_to_kernels
from sgf_jax.models.sffnet.loss import compute_head_loss
from sgf_jax.models.sffnet.sfpn import SFPN, YOLOv10Neck
from sgf_jax.models.top_k import select_top_k
from sgf_jax.ops.backend import get_compute_dtype
from sgf_jax.ops.collectives import get_device_count
from sgf_jax.schema.experiment import SFFNetExperimentConfig
from sgf_jax.schema.sffnet import STRIDES, SFFNetConfig
from sgf_jax.structures import ImageSize

Outputs = dict[str, HeadOutput]  # by the head's name: one_to_one or one_to_many


class SFFNet(nn.Module):
    """The backbone, the neck and the heads.

    Attributes:
        config: The `model` section of the config.
        num_classes: The number of object classes.
        dtype: The dtype to compute in. Parameters and logits are always float32.
        nms_iou_threshold: If positive, inference uses the one-to-many head, followed by NMS at this IoU. If 0, it uses
            the one-to-one head.
    """

    config: SFFNetConfig
    num_classes: int
    dtype: jax.typing.DTypeLike = jnp.float32
    nms_iou_threshold: float = 0.0

    @property
    def uses_nms(self) -> bool:
        """Whether inference ends with NMS."""
        return self.nms_iou_threshold > 0

    @property
    def inference_head_name(self) -> str:
        """The name of the head that inference uses."""
        return "one_to_many" if self.uses_nms else "one_to_one"

    @nn.compact
    def __call__(self, images: UInt8[Array, "b h w 3"], *, train: bool = False) -> Outputs:
        """Returns the logits of all heads if `train`, and otherwise those of the inference head alone."""
        check_input_size(images)
        features = Backbone(self.config, name="backbone")((images / 255).astype(self.dtype), train=train)
        neck_class = SFPN if self.config.neck == "sfpn" else YOLOv10Neck
        pyramid = neck_class(self.config, name="neck")(features, train=train)

        head_inputs = {}
        if self.config.one_to_one:
            # As in YOLOv10, only the one-to-many head trains the backbone and the neck.
            head_inputs["one_to_one"] = lax.stop_gradient(pyramid)
        head_inputs["one_to_many"] = pyramid
        head_names = list(head_inputs) if train else [self.inference_head_name]
        return {
            name: Head(self.config, self.num_classes, name=name)(head_inputs[name], train=train) for name in head_names
        }


@dataclass(frozen=True)
class SFFNetModel(DetectionModel):
    """SFFNet with its loss and its decoder. With `box_voting`, suppressed boxes refine those that NMS keeps."""

    module: SFFNet
    box_voting: bool = False

    @property
    @override
    def training_only_modules(self) -> Collection[str]:
        """The head that inference does not use, and the branch of CIB that can be folded into another."""
        return {"one_to_one", "one_to_many", "foldable"} - {self.module.inference_head_name}

    @override
    def compute_loss(self, outputs: Outputs, targets: Targets, size: ImageSize) -> tuple[Scalar, dict[str, Scalar]]:
        """Returns the sum of the heads' losses and its terms.

        As in YOLOv10, the loss to differentiate is multiplied by the global batch size. The logged values are not.
        """
        grid = AnchorGrid(size, STRIDES)
        head_terms = [
            compute_head_loss(output, targets, grid, self.module.config.loss, one_to_one=name == "one_to_one")
            for name, output in outputs.items()
        ]
        terms = jax.tree.map(lambda *values: sum(values), *head_terms)
        loss = jnp.asarray(sum(terms.values()))
        local_batch_size = len(targets.valid)
        return loss * local_batch_size * get_device_count(), terms | {"loss": loss}

    @override
    def decode_boxes(
        self, outputs: Outputs, size: ImageSize, max_detections: int, *, multi_label: bool
    ) -> BoxPredictions:
        output = outputs[self.module.inference_head_name]
        boxes = output.decode_boxes(AnchorGrid(size, STRIDES))
        candidate_count = CANDIDATES_PER_DETECTION * max_detections if self.module.uses_nms else max_detections
        return select_top_k(boxes, output.class_logits, top_k=candidate_count, multi_label=multi_label)

    @override
    def apply_nms(
        self, candidates: BoxPredictions, max_detections: int, *, multi_label: bool, threshold: float = 0.0
    ) -> BoxPredictions:
        if not self.module.uses_nms:
            return candidates.select(candidates.scores >= threshold)
        return candidates.apply_nms(
            iou_threshold=self.module.nms_iou_threshold,
            max_detections=max_detections,
            multi_label=multi_label,
            threshold=threshold,
            box_voting=self.box_voting,
        )

    @override
    def explain(self, variables: Variables, image: UInt8[Array, "1 h w c"]) -> Explanation:
        outputs, intermediates = capture_intermediates(self.module, variables, image)
        maps = collections.OrderedDict()
        for level, x in get_module_output(intermediates, "backbone").items():
            maps[f"backbone C{level}"] = compute_mean_magnitude(x)
        for level, x in get_module_output(intermediates, "neck").items():
            maps[f"neck P{level}"] = compute_mean_magnitude(x)
        grid = AnchorGrid(ImageSize.from_shape(image.shape), STRIDES)
        maps["score"] = compute_score_map(outputs[self.module.inference_head_name].class_logits, grid)
        return Explanation(maps=maps, scores=maps["score"])

    @override
    def is_class_output(self, path: tuple[str, ...]) -> bool:
        layer_name = path[-2]
        return layer_name.endswith("_class")

    @override
    def create_training_variables(self, seed: int) -> Variables:
        variables = super().create_training_variables(seed)
        if self.module.config.kernel_init == "uniform":
            return variables
        return variables | {"params": add_identity_to_kernels(variables["params"])}


def build_sffnet(config: SFFNetExperimentConfig, num_classes: int) -> SFFNetModel:
    """Returns the model that `config` describes."""
    module = SFFNet(
        config=config.model,
        num_classes=num_classes,
        dtype=get_compute_dtype(config.precision),
        nms_iou_threshold=config.eval.nms_iou_threshold,
    )
    return SFFNetModel(module=module, box_voting=config.eval.box_voting and module.uses_nms)
