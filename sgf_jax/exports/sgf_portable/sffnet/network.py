"""The complete SFFNet: backbone, neck, heads and box decoding."""

import torch
from torch import Tensor

from ..detection_model import DetectionModel, RawOutputs, gather_anchors
from ..settings import Settings
from .backbone import Backbone
from .head import Head
from .sfpn import SFPN, YOLOv10Neck


class SFFNet(DetectionModel):
    """Detects axis-aligned boxes, as (x1, y1, x2, y2), in RGB images.

    If `settings["nms"]` is set, the one-to-many head predicts, and its boxes need NMS. Otherwise the one-to-one head
    predicts, and they need none.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        network_settings = settings["network"]
        self.bin_count = network_settings["bins"]
        self.backbone = Backbone(network_settings)
        self.neck = SFPN(network_settings) if network_settings["neck"] == "sfpn" else YOLOv10Neck(network_settings)
        self.one_to_one = self._create_head() if network_settings["one_to_one"] else None
        self.one_to_many = self._create_head()

    def raw(self, images: Tensor | None = None, infrared: Tensor | None = None) -> RawOutputs:
        """Returns `box_logits` of shape (batch, anchors, 4, bins) and `class_logits` of (batch, anchors, classes).

        The box logits are distributions over the distances to the left, top, right and bottom sides, in strides.

        In training mode, a network with two heads returns those of the one-to-one head, and also
        `one_to_many_box_logits` and `one_to_many_class_logits`. As in YOLOv10, only the one-to-many head's gradients
        reach the backbone and the neck.
        """
        (batch,) = self._collect_inputs(images, infrared)
        pyramid = self.neck(self.backbone(batch))
        if self.one_to_one is None:
            return self.one_to_many(pyramid)
        if not self.training:
            head = self.one_to_many if self.settings["nms"] else self.one_to_one
            return head(pyramid)
        one_to_many_outputs = {f"one_to_many_{name}": logits for name, logits in self.one_to_many(pyramid).items()}
        return self.one_to_one([x.detach() for x in pyramid]) | one_to_many_outputs

    def _create_head(self) -> Head:
        return Head(self.neck.out_channels, num_classes=len(self.classes), bin_count=self.bin_count)

    def _decode_boxes(self, outputs: RawOutputs, anchor_indices: Tensor, centers: Tensor, strides: Tensor) -> Tensor:
        box_logits = gather_anchors(outputs["box_logits"].flatten(2), anchor_indices).unflatten(2, (4, -1))
        probabilities = box_logits.softmax(dim=-1)
        bin_values = torch.arange(self.bin_count, device=probabilities.device)
        distances = (probabilities * bin_values).sum(dim=-1) * strides
        return torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=-1)
