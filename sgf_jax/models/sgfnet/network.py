"""SGFNet, a detector of rotated boxes in RGB-infrared pairs: its Flax module and its `DetectionModel`.

One backbone extracts the features of both modalities, and an FPN merges them. FDM splits each pyramid level into two
frequency bands, which SGM fuses under a semantic mask. AGC then predicts the boxes' angles, and the head predicts their
classes, centers and sides.
"""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, override

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.backbones.build import build_backbone
from sgf_jax.models.backbones.interface import FeaturePyramid
from sgf_jax.models.blocks import FeatureMap, OutputFeatureMap
from sgf_jax.models.detection_model import (
    CANDIDATES_PER_DETECTION,
    SECOND_STAGE_PREFIX,
    BoxPredictions,
    DetectionModel,
    Explanation,
    Scalar,
    Targets,
    Variables,
    check_input_size,
    get_abstract_variables,
)
from sgf_jax.models.explanation import (
    SCORE_MAP_LEVEL,
    capture_intermediates,
    compute_mean_magnitude,
    compute_score_map,
    get_module_output,
)
from sgf_jax.models.sgfnet.agc import AGC, decode_angle
from sgf_jax.models.sgfnet.fdm import FDM, compute_orthogonality
from sgf_jax.models.sgfnet.fpn import FPN
from sgf_jax.models.sgfnet.head import Head, HeadOutput
from sgf_jax.models.sgfnet.loss import compute_global_mean, compute_head_loss, compute_orthogonality_loss
from sgf_jax.models.sgfnet.sgm import SGM
from sgf_jax.models.top_k import select_top_k
from sgf_jax.ops.backend import get_compute_dtype
from sgf_jax.schema.experiment import SGFNetExperimentConfig
from sgf_jax.schema.sgfnet import SGFNetConfig
from sgf_jax.structures import CHANNELS, ImageSize, Modality

# Module paths inside `params`.
_MASK_GENERATOR_PATH = ("sgm", "mask")
_CLASS_OUTPUT_PATH = ("head", "class", "out")


class Outputs(NamedTuple):
    """SGFNet's outputs.

    Attributes:
        head: The predictions of all anchors.
        orthogonality: The paper's Phi, between FDM's two bands. Without FDM, it is between the two modalities'
            backbone features, or None if there is only one modality.
    """

    head: HeadOutput
    orthogonality: Float[Array, "levels b"] | None


class SGFNet(nn.Module):
    """The backbone, the FPN, FDM, SGM, AGC and the head.

    Attributes:
        config: The `model` section of the config.
        num_classes: The number of object classes.
        dtype: The dtype to compute in. Parameters and outputs are always float32.
    """

    config: SGFNetConfig
    num_classes: int
    dtype: jax.typing.DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: UInt8[Array, "b h w c"], *, train: bool = False) -> Outputs:
        """Returns the outputs for `images`, whose channels are RGB and then infrared, or those of a single modality."""
        check_input_size(images)
        config = self.config
        modality_features = self._extract_features((images / 255).astype(self.dtype), train=train)
        features = {level: jnp.concatenate(maps, axis=-1) for level, maps in modality_features.items()}
        pyramid = FPN(config.width, name="fpn")(features)

        # Without FDM, each level is its own single band.
        bands: Mapping[int, Sequence[OutputFeatureMap]] = {level: [x] for level, x in pyramid.items()}
        if config.fdm:
            bands = FDM(config, name="fdm")(pyramid, train=train)
        if config.fdm or config.sgm:
            pyramid = SGM(config, name="sgm")(pyramid, bands, train=train)
        head_output = self._predict_anchors(pyramid)

        if not config.fdm and len(config.input_modalities) == 1:
            return Outputs(head=head_output, orthogonality=None)
        feature_pairs = bands if config.fdm else modality_features
        orthogonality = jnp.stack([compute_orthogonality(*pair) for pair in feature_pairs.values()])
        return Outputs(head=head_output, orthogonality=orthogonality)

    @nn.nowrap
    def _extract_features(self, images: FeatureMap, *, train: bool) -> dict[int, list[OutputFeatureMap]]:
        """Returns each modality's backbone features, by level. The backbone runs once, on all modalities as a batch."""
        rgb_channels = CHANNELS["rgb"]
        is_pair = images.shape[-1] > rgb_channels
        modality_batches = jnp.split(images, [rgb_channels], axis=-1) if is_pair else [images]
        rgb_shape = (*images.shape[:-1], rgb_channels)
        combined_batch = jnp.concatenate([jnp.broadcast_to(batch, rgb_shape) for batch in modality_batches])
        features = build_backbone(self.config, name="backbone")(combined_batch, train=train)
        return {level: jnp.split(features[level], len(modality_batches)) for level in self.config.levels}

    @nn.nowrap
    def _predict_anchors(self, pyramid: FeaturePyramid) -> HeadOutput:
        """Returns the predictions of AGC and the head, whose weights all levels share."""
        agc = AGC(angle_code_type=self.config.angle_code, rotate_kernel=self.config.agc, name="agc")
        head = Head(self.num_classes, name="head")
        level_outputs = []
        for x in pyramid.values():
            rotated_features, angle_code = agc(x)
            # The head also gets the unrotated features, because center offsets are along the image's axes.
            class_logits, box_deltas = head(x + rotated_features)
            level_output = HeadOutput(class_logits=class_logits, box_deltas=box_deltas, angle_code=angle_code)
            level_outputs.append(jax.tree.map(_flatten_spatial_axes, level_output))
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *level_outputs)


@dataclass(frozen=True)
class SGFNetModel(DetectionModel):
    """SGFNet with its loss, its decoder and its two training stages."""

    module: SGFNet
    nms_iou_threshold: float
    rotated = True

    @property
    @override
    def modalities(self) -> tuple[Modality, ...]:
        return self.module.config.input_modalities

    @override
    def compute_loss(self, outputs: Outputs, targets: Targets, size: ImageSize) -> tuple[Scalar, dict[str, Scalar]]:
        """Returns the loss, and as metrics its terms and the mean orthogonality `phi`."""
        config = self.module.config
        terms = compute_head_loss(outputs.head, targets, AnchorGrid(size, config.strides), config)
        metrics = {}
        if outputs.orthogonality is not None:
            metrics["phi"] = compute_global_mean(outputs.orthogonality)
            if config.fdm:
                terms["orthogonality"] = compute_orthogonality_loss(outputs.orthogonality, config.loss)
        loss = jnp.asarray(sum(terms.values()))
        return loss, terms | metrics | {"loss": loss}

    @override
    def decode_boxes(
        self, outputs: Outputs, size: ImageSize, max_detections: int, *, multi_label: bool
    ) -> BoxPredictions:
        config = self.module.config
        boxes = outputs.head.decode_boxes(AnchorGrid(size, config.strides), config.angle_code)
        candidate_count = CANDIDATES_PER_DETECTION * max_detections
        return select_top_k(boxes, outputs.head.class_logits, top_k=candidate_count, multi_label=multi_label)

    @override
    def apply_nms(
        self, candidates: BoxPredictions, max_detections: int, *, multi_label: bool, threshold: float = 0.0
    ) -> BoxPredictions:
        return candidates.apply_nms(
            iou_threshold=self.nms_iou_threshold,
            max_detections=max_detections,
            multi_label=multi_label,
            threshold=threshold,
        )

    @override
    def explain(self, variables: Variables, image: UInt8[Array, "1 h w c"]) -> Explanation:
        config = self.module.config
        level = SCORE_MAP_LEVEL
        outputs, intermediates = capture_intermediates(self.module, variables, image)
        maps = collections.OrderedDict()
        maps[f"pyramid P{level}"] = compute_mean_magnitude(get_module_output(intermediates, "fpn")[level])
        if config.fdm:
            bands = get_module_output(intermediates, "fdm")[level]
            maps[f"FDM high band, P{level}"] = compute_mean_magnitude(bands.high)
            maps[f"FDM low band, P{level}"] = compute_mean_magnitude(bands.low)
        if config.sgm:
            maps["SGM mask"] = get_module_output(intermediates, *_MASK_GENERATOR_PATH)[0, ..., 0]
        if config.fdm or config.sgm:
            maps[f"fused P{level}"] = compute_mean_magnitude(get_module_output(intermediates, "sgm")[level])
        rotated_features, angle_code = get_module_output(intermediates, "agc", call_index=config.levels.index(level))
        maps[f"AGC features, P{level}"] = compute_mean_magnitude(rotated_features)
        grid = AnchorGrid(ImageSize.from_shape(image.shape), config.strides)
        maps["score"] = compute_score_map(outputs.head.class_logits, grid)
        return Explanation(maps=maps, scores=maps["score"], angles=decode_angle(angle_code[0], config.angle_code))

    @override
    def is_class_output(self, path: tuple[str, ...]) -> bool:
        return path[: len(_CLASS_OUTPUT_PATH)] == _CLASS_OUTPUT_PATH

    @override
    def get_parameter_group(self, path: tuple[str, ...]) -> str:
        """Returns the parameter's optimizer group. SGM's mask generator is frozen until the second stage."""
        group = super().get_parameter_group(path)
        is_in_mask_generator = path[: len(_MASK_GENERATOR_PATH)] == _MASK_GENERATOR_PATH
        return SECOND_STAGE_PREFIX + group if is_in_mask_generator else group

    @override
    def create_training_variables(self, seed: int) -> Variables:
        config = self.module.config
        if not config.backbone_weights:
            return super().create_training_variables(seed)
        # The weights are loaded first, so that a bad file is reported before the initializer is compiled.
        abstract_variables = {collection: tree["backbone"] for collection, tree in get_abstract_variables(self).items()}
        backbone = build_backbone(config, name="backbone")
        pretrained_variables = backbone.load_pretrained_variables(config.backbone_weights, abstract_variables)
        return {
            collection: tree | {"backbone": pretrained_variables[collection]}
            for collection, tree in super().create_training_variables(seed).items()
        }


def build_sgfnet(config: SGFNetExperimentConfig, num_classes: int) -> SGFNetModel:
    """Returns the model that `config` describes."""
    module = SGFNet(config=config.model, num_classes=num_classes, dtype=get_compute_dtype(config.precision))
    return SGFNetModel(module=module, nms_iou_threshold=config.eval.nms_iou_threshold)


def _flatten_spatial_axes(x: FeatureMap) -> Float[Array, "b h*w c"]:
    batch_size, height, width, channel_count = x.shape
    return x.reshape(batch_size, height * width, channel_count)
