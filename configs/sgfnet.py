"""SGFNet. After the colon come a scale and any variants: `sgfnet:r50`, `sgfnet:r50,paper`, `sgfnet:r18,quick`.

    sgf train --config=sgfnet:r50 --data DroneVehicle --workdir runs/dronevehicle

`sgf config sgfnet` prints the meaning of each field. common.py has the defaults outside `model`, and docs/results.md
has measured scores.
"""

from ml_collections import ConfigDict

from sgf_jax.configs.common import NATIVE, WHOLE_IMAGES, FieldValues, apply_variants, create_base_config

SCALES: dict[str, FieldValues] = {
    "r50": {"optimizer.learning_rate": 1e-4},
    "r18": {
        "model.backbone": "resnet18",
        "model.backbone_weights": "timm/resnet18.a1_in1k",
        "model.first_level": 3,
        "model.width": 128,
    },
    "n": {
        "model.backbone": "sffnet",
        "model.backbone_weights": "",
        "model.first_level": 3,
        "model.width": 64,
        "optimizer.name": "orthogonal_adam",
        "optimizer.learning_rate": 4e-3,
    },
}

RECIPE: FieldValues = {
    "train.early_stopping_validations": 0,
    "auto.object_size": 12.0,
    "auto.epochs": 60,
    "auto.min_batch_size": 4,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 7e-4,
    "optimizer.adam_learning_rate_scale": 1.0,
    "optimizer.first_stage_fraction": 1 / 6,
    "optimizer.hold_fraction": 0.0,
    "optimizer.schedule": "cosine",
    "optimizer.weight_decay": 0.05,
    "optimizer.clip_norm": 35.0,
    "optimizer.warmup_min_steps": 50,
    "optimizer.warmup_momentum": 0.9,
    "augment.object_crops": 0.75,
    "augment.scale": 0.5,
    "augment.initial_scale": 1.0,
    "augment.rotate": 180.0,
    "augment.any_heading": 0.0,
    "augment.flip_vertical": 0.5,
    "augment.hue": 0.1,
    "augment.saturation": 0.7,
    "augment.value": 0.6,
    "augment.infrared_gamma": 0.5,
    "augment.modality_dropout": 0.2,
    "eval.pad_step": 128,
    "eval.max_detections": 2000,
    "eval.nms_iou_threshold": 0.1,
    "eval.min_score": 0.05,
}

_NO_COLOR_JITTER: FieldValues = {
    "augment.hue": 0.0,
    "augment.saturation": 0.0,
    "augment.value": 0.0,
    "augment.infrared_gamma": 0.0,
}

VARIANTS: dict[str, FieldValues] = {
    "paper": {
        **WHOLE_IMAGES,
        **_NO_COLOR_JITTER,
        "model.angle_code": "single",
        "data.crop_border": False,
        "data.stretch": True,
        "train.epochs": 60,
        "train.batch_size": 16,
        "optimizer.name": "adamw",
        "optimizer.learning_rate": 1e-4,
        "optimizer.effective_batch_size": 16,
        "optimizer.min_updates": 0,
        "optimizer.warmup_max_fraction": 0.0,
        "optimizer.ema_decay": 0.0,
        "augment.scale": 0.0,
        "augment.rotate": 0.0,
        "augment.translate": 0.0,
        "augment.flip_vertical": 0.0,
        "augment.modality_dropout": 0.0,
        "eval.image_size": 640,
        "eval.tile": 0,
    },
    "native": NATIVE,
    # The default recipe, short enough for a CPU.
    "quick": {"auto.epochs": 7, "auto.min_steps": 600},
    # What `sgf demo` trains: a few minutes on small generated scenes.
    "demo": {
        **_NO_COLOR_JITTER,
        "train.steps": 600,
        "train.batch_size": 8,
        "train.image_size": 128,
        "train.validate_every": 600,
        "optimizer.name": "orthogonal_adam",
        "optimizer.learning_rate": 4e-3,
        "augment.object_crops": 0.0,
        "augment.scale": 0.0,
        "augment.rotate": 30.0,
        "augment.translate": 0.0,
        "augment.modality_dropout": 0.1,
        "eval.image_size": 192,
    },
}


def get_config(variant: str = "r50") -> ConfigDict:
    """Returns the config for `variant`, the text after the colon: a scale and any variants."""
    config = create_base_config("sgfnet")
    config.update_from_flattened_dict(RECIPE)
    config.model = dict(
        modalities="both",
        backbone="resnet50",
        variant="released",
        backbone_weights="timm/resnet50.tv_in1k",
        first_level=2,
        width=256,
        fdm=True,
        filters="laplacian",
        sigma=1.5,
        attention=dict(layers=2, heads=4, width=0),
        sgm=True,
        mask_source="p5",
        mask_strength=0.1,
        agc=True,
        angle_code="double",
        loss=dict(
            angle_gain=1.5,
            orthogonality_gain=0.1,
            orthogonality_threshold=0.85,
            candidates=10,
            min_candidate_side=12.0,
        ),
    )
    apply_variants(config, variant, SCALES, VARIANTS)
    return config.lock()
