"""The fields that both networks have, at SFFNet's defaults, and how scales and variants change them.

`sgf config C` prints the meaning of each field, and sgf_jax/schema/ defines its type and range.
Training chooses each field that is -1 from the data and the devices, prints its choice, and stores it in the run.
"""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from sgf_jax.errors import UserError

FieldValues = Mapping[str, Any]  # values by dotted field name

# Crops at the images' own resolution, whatever the objects' sizes.
NATIVE: FieldValues = {"train.zoom": 1.0}

# Whole images at 640 on any hardware, with one sample of each per epoch. The papers train this way.
WHOLE_IMAGES: FieldValues = {
    "train.image_size": 640,
    "train.source_size": 0,
    "train.crops_per_image": 1.0,
    "train.validate_every": 0,
    "augment.object_crops": 0.0,
    "augment.initial_scale": 1.0,
    "augment.any_heading": 0.0,
    "optimizer.hold_fraction": 0.0,
    "optimizer.ema_warmup_updates": 2000.0,
}


def create_base_config(network: str) -> ConfigDict:
    """Returns the config of `network` without its `model` section."""
    config = ConfigDict()
    config.network = network
    config.preset = ""
    config.seed = 0
    config.precision = "auto"
    config.data = dict(
        reader="",
        labels="auto",
        skip_unreadable=False,
        crop_border=True,
        stretch=False,
        pairing="",
        infrared_folder="",
        alignment="",
        holdout=0.1,
        holdout_seed=0,
    )
    config.train = dict(
        epochs=-1,
        steps=0,
        minutes=0.0,
        crops_per_image=-1.0,
        batch_size=-1,
        image_size=-1,
        aspect=1.0,
        source_size=-1,
        zoom=0.0,
        early_stopping_validations=50,
        validate_every=-1,
        checkpoint_every=500,
        checkpoint_minutes=10.0,
        log_every=10,
        cache_gigabytes=-1.0,
        loader_threads=0,
        remat=False,
    )
    config.auto = dict(
        object_size=22.0,
        epochs=100,
        min_steps=1000,
        min_batch_size=8,
    )
    config.optimizer = dict(
        name="orthogonal_adam",
        learning_rate=6e-3,
        adam_learning_rate_scale=4.0,
        first_stage_fraction=0.0,
        hold_fraction=0.4,
        schedule="linear",
        final_learning_rate_fraction=0.0,
        momentum=0.9,
        weight_decay=0.1,
        clip_norm=10.0,
        effective_batch_size=-1,
        min_updates=5000,
        warmup_epochs=0.0,
        warmup_min_steps=30,
        warmup_max_fraction=0.1,
        warmup_bias_learning_rate=0.0,
        warmup_momentum=0.8,
        ema_decay=0.99,
        ema_warmup_updates=200.0,
    )
    config.augment = dict(
        mosaic=0.0,
        epochs_without_mosaic=10,
        max_fraction_without_mosaic=0.15,
        object_crops=0.95,
        scale=0.25,
        initial_scale=0.55,
        scale_ramp_fraction=0.6,
        rotate=0.0,
        any_heading=0.15,
        translate=0.3,
        flip=0.5,
        flip_vertical=0.0,
        hue=0.015,
        saturation=0.3,
        value=0.25,
        infrared_gamma=0.0,
        modality_dropout=0.0,
    )
    config.eval = dict(
        image_size=-1,
        pad_step=32,
        min_padding=0,
        max_detections=1000,
        tile=-1,
        quality=1.0,
        batch_size=0,
        nms_iou_threshold=0.0,
        box_voting=False,
        min_score=0.0,
    )
    return config


def apply_variants(
    config: ConfigDict, text: str, scales: Mapping[str, FieldValues], variants: Mapping[str, FieldValues]
) -> str:
    """Updates `config` with the scale that `text` names, and then with its variants in order. Returns the scale.

    Args:
        config: The config to update.
        text: Names with commas between them, such as `s,paper`. Without a scale, the first of `scales` applies.
        scales: The field values of each scale.
        variants: The field values of each variant.
    """
    names = [name.strip() for name in text.split(",")]
    variant_names = [name for name in names if name in variants]
    scale_names = [name for name in names if name not in variants]
    scale = scale_names[0] if scale_names else next(iter(scales))
    if len(scale_names) > 1 or scale not in scales:
        raise UserError(
            f"{config.network}:{text}: give one scale ({', '.join(scales)}) and any of: {', '.join(variants)}."
        )
    config.update_from_flattened_dict(scales[scale])
    for name in variant_names:
        config.update_from_flattened_dict(variants[name])
    config.preset = ",".join([f"{config.network}:{scale}", *variant_names])
    return scale
