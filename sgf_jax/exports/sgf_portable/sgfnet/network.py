"""The complete SGFNet: backbone, FPN, FDM, SGM, AGC, head and box decoding."""

import torch
from torch import Tensor

from ..backbones.resnet import ResNet
from ..detection_model import DetectionModel, RawOutputs, gather_anchors
from ..ops import concatenate_channels
from ..settings import Settings
from ..sffnet.backbone import Backbone
from .agc import AGC, decode_angle
from .fdm import FDM
from .fpn import FPN, Pyramid
from .head import Head
from .sgm import SGM

_FIRST_BACKBONE_LEVEL = 2  # a backbone returns C2 to C5


class SGFNet(DetectionModel):
    """Detects rotated boxes in RGB-infrared pairs, or in one modality.

    A box is (cx, cy, width, height, angle), where the angle is that of the width's side, in radians. Boxes need NMS.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        network_settings = settings["network"]
        width = network_settings["width"]
        self.levels = network_settings["levels"]
        uses_sffnet_backbone = network_settings["backbone"] == "sffnet"
        self.backbone = Backbone(network_settings["sffnet"]) if uses_sffnet_backbone else ResNet(network_settings)
        backbone_channels = dict(enumerate(self.backbone.out_channels, start=_FIRST_BACKBONE_LEVEL))
        modality_count = len(settings["cameras"])
        self.fpn = FPN({level: modality_count * backbone_channels[level] for level in self.levels}, width)
        self.agc = AGC(network_settings)
        self.fdm = FDM(network_settings) if network_settings["fdm"] else None
        self.sgm = SGM(network_settings) if network_settings["fdm"] or network_settings["sgm"] else None
        self.head = Head(width, num_classes=len(self.classes), group_count=network_settings["groups"])

    def raw(self, images: Tensor | None = None, infrared: Tensor | None = None) -> RawOutputs:
        """Returns the head's outputs, each of shape (batch, anchors, n).

        They are `class_logits`, `box_code` (the center's offset and the logarithms of the two sides, in strides) and
        `angle_code` (a sine and a cosine).
        """
        pyramid = self.fpn(self._extract_features(self._collect_inputs(images, infrared)))
        if self.sgm is not None:
            bands = {level: [x] for level, x in pyramid.items()} if self.fdm is None else self.fdm(pyramid)
            pyramid = self.sgm(pyramid, bands)
        level_outputs: dict[str, list[Tensor]] = {"class_logits": [], "box_code": [], "angle_code": []}
        for x in pyramid.values():
            rotated_features, angle_code = self.agc(x)
            # The unrotated features are added, because center offsets are relative to the image's axes.
            class_logits, box_deltas = self.head(x + rotated_features)
            level_outputs["class_logits"].append(class_logits.flatten(2))
            level_outputs["box_code"].append(box_deltas.flatten(2))
            level_outputs["angle_code"].append(angle_code.flatten(2))
        return {name: torch.cat(outputs, dim=2).transpose(1, 2) for name, outputs in level_outputs.items()}

    def _extract_features(self, batches: list[Tensor]) -> Pyramid:
        """Returns each level's backbone features, with the modalities concatenated along the channels."""
        # The modalities share the backbone, so they pass through it as one batch.
        features = dict(enumerate(self.backbone(torch.cat(batches)), start=_FIRST_BACKBONE_LEVEL))
        return {level: concatenate_channels(*features[level].chunk(len(batches))) for level in self.levels}

    def _decode_boxes(self, outputs: RawOutputs, anchor_indices: Tensor, centers: Tensor, strides: Tensor) -> Tensor:
        network_settings = self.settings["network"]
        box_deltas = gather_anchors(outputs["box_code"], anchor_indices)
        angle_code = gather_anchors(outputs["angle_code"], anchor_indices)
        angles = decode_angle(sin=angle_code[..., :1], cos=angle_code[..., 1:], settings=network_settings)
        box_centers = centers + box_deltas[..., :2] * strides
        max_log_side = network_settings["max_log_side"]  # keeps exp finite
        side_lengths = box_deltas[..., 2:].clamp(-max_log_side, max_log_side).exp() * strides
        return torch.cat([box_centers, side_lengths, angles], dim=-1)
