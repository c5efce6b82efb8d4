"""Builds export.json: the content of run.json, and every value that the portable code needs, resolved from the config.

`sgf_jax.exports.sgf_portable.settings` describes the keys.
"""

import json
import pkgutil
from typing import Any

from sgf_jax.boxes.voting import MAX_SCORE_GAIN, TYPICAL_SUPPORT
from sgf_jax.datasets.readers import dronevehicle
from sgf_jax.errors import UserError
from sgf_jax.inference.tiles import describe_tiling
from sgf_jax.media.images import PAD_VALUE
from sgf_jax.models.backbones import resnet
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import CANDIDATES_PER_DETECTION, CROSS_CLASS_IOU_THRESHOLD
from sgf_jax.models.sffnet import deie, text_variant
from sgf_jax.models.sgfnet import agc, fdm, head
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.runs.privacy import remove_private_paths
from sgf_jax.schema import sffnet, sgfnet
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.fields import convert_to_dict
from sgf_jax.schema.networks import NETWORKS

_EXPORTABLE_BLOCKS = ("mddc", "plain")
_BACKBONE_LEVELS = range(1, 6)  # the stem, and C2 to C5


def build_export_settings(metadata: RunMetadata) -> dict[str, Any]:
    """Returns the content of export.json. An export is meant to be shared, so the run's paths are removed.

    Raises:
        UserError: If the network has a user's block, for which there is no PyTorch implementation.
    """
    metadata = remove_private_paths(metadata)
    config = metadata.config
    model = build_model(config, num_classes=len(metadata.class_names))
    describe_network = pkgutil.resolve_name(NETWORKS[config.network].exporter)
    uses_nms = model.rotated or config.eval.nms_iou_threshold > 0
    candidates_per_detection = CANDIDATES_PER_DETECTION if uses_nms else 1
    box_voting = {"typical_support": TYPICAL_SUPPORT, "max_score_gain": MAX_SCORE_GAIN}
    settings = {
        "cameras": model.modalities,
        "takes_one_camera": len(model.modalities) > 1 and config.augment.modality_dropout > 0,
        "rotated": model.rotated,
        "candidates": config.eval.max_detections * candidates_per_detection,
        "preprocessing": _describe_preprocessing(config),
        "tiling": describe_tiling(config, metadata.training_scale),
        "nms": _describe_nms(config) if uses_nms else None,
        "box_voting": box_voting if uses_nms and config.eval.box_voting else None,
        "network": describe_network(config.model),
    }
    # The JSON round trip converts tuples to lists, so the result equals what a loaded export has.
    return json.loads(metadata.encode()) | json.loads(json.dumps(settings))


def describe_sffnet(config: sffnet.SFFNetConfig) -> dict[str, Any]:
    """Returns the `network` section of export.json for SFFNet."""
    return {
        **_describe_sffnet_backbone(config),
        "neck": config.neck,
        "ldconv": config.ldconv,
        "wpm": config.wpm,
        "wpm_kernel": config.wpm_kernel,
        "one_to_one": config.one_to_one,
        "strides": sffnet.STRIDES,
        "bins": sffnet.BINS,
    }


def describe_sgfnet(config: sgfnet.SGFNetConfig) -> dict[str, Any]:
    """Returns the `network` section of export.json for SGFNet."""
    if config.backbone == "sffnet":
        backbone_settings = {"sffnet": _describe_sffnet_backbone(config.sffnet_backbone)}
    else:
        backbone_settings = _describe_resnet(config)
    return {
        "backbone": config.backbone,
        "width": config.width,
        "fdm": config.fdm,
        "filters": config.filters,
        "sigma": config.sigma,
        "sgm": config.sgm,
        "mask_source": config.mask_source,
        "mask_strength": config.mask_strength,
        "agc": config.agc,
        **backbone_settings,
        "levels": list(config.levels),
        "strides": config.strides,
        "attention": convert_to_dict(config.attention),
        "groups": config.width // sgfnet.CHANNELS_PER_GROUP,
        "dog_ratio": fdm.DOG_RATIO,
        "turns": agc.ANGLE_MULTIPLIERS[config.angle_code],
        "min_code_norm": agc.MIN_CODE_NORM,
        "max_log_side": head.MAX_LOG_SIDE,
    }


def _describe_sffnet_backbone(config: sffnet.BackboneConfig) -> dict[str, Any]:
    if config.block not in _EXPORTABLE_BLOCKS:
        raise UserError(
            f"Cannot export this run: model.block={config.block} has no PyTorch implementation. "
            f"Only the blocks {' and '.join(_EXPORTABLE_BLOCKS)} have one."
        )
    deie_settings = convert_to_dict(config.deie_parts) | {"alpha": deie.ALPHA, "beta": deie.BETA, "gamma": deie.GAMMA}
    if config.variant == "text":
        deie_settings["max_strength"] = text_variant.MAX_EDGE_STRENGTH
    return {
        "variant": config.variant,
        "channels": [config.get_channel_count(level) for level in _BACKBONE_LEVELS],
        "repeats": [config.scale_repeats(nominal_repeats) for nominal_repeats in sffnet.NOMINAL_REPEATS],
        "block": config.block,
        "compact_c5": config.compact_c5,
        "pool_sizes": sffnet.POOL_SIZES,
        "deie": deie_settings if config.deie else None,
    }


def _describe_resnet(config: sgfnet.SGFNetConfig) -> dict[str, Any]:
    return {
        "depths": sgfnet.RESNET_DEPTHS[config.backbone],
        "pretrained": bool(config.backbone_weights),
        "mean": resnet.IMAGENET_MEAN.tolist(),
        "deviation": resnet.IMAGENET_STD.tolist(),
    }


def _describe_preprocessing(config: ExperimentConfig) -> dict[str, Any]:
    border = {
        "width": dronevehicle.BORDER_WIDTH,
        "frame": dronevehicle.BORDERED_IMAGE_SIZE,
        "checked": dronevehicle.CHECKED_BORDER_WIDTH,
        "white": dronevehicle.MIN_BORDER_BRIGHTNESS,
    }
    return {
        "image_size": config.eval.image_size,
        "pad_step": config.eval.pad_step,
        "min_padding": config.eval.min_padding,
        "fill": PAD_VALUE,
        "stretch": config.data.stretch,
        "border": border if config.data.crop_border else None,
    }


def _describe_nms(config: ExperimentConfig) -> dict[str, float]:
    """Returns the IoU thresholds within a class and across classes, and the maximum number of detections."""
    iou_threshold = config.eval.nms_iou_threshold
    return {
        "same_class": iou_threshold,
        "other_class": max(CROSS_CLASS_IOU_THRESHOLD, iou_threshold),
        "limit": config.eval.max_detections,
    }
