"""SFFNet. After the colon come a scale and any variants: `sffnet:n`, `sffnet:x,paper`, `sffnet:s,yolov10`.

    sgf train --config=sffnet:n --data VisDrone --workdir runs/visdrone --config.train.minutes=40

`sgf config sffnet` prints the meaning of each field. common.py has the defaults outside `model`, and docs/results.md
has measured scores.
"""

from ml_collections import ConfigDict

from sgf_jax.configs.common import NATIVE, WHOLE_IMAGES, FieldValues, apply_variants, create_base_config
from sgf_jax.errors import UserError

SCALES: dict[str, FieldValues] = {
    "n": {"model.compact_c5": False},
    "s": {"model.width": 0.5},
    "m": {"model.depth": 0.67, "model.width": 0.75, "model.max_channels": 768},
    "b": {"model.depth": 0.67, "model.width": 1.0, "model.max_channels": 512},
    "l": {"model.depth": 1.0, "model.width": 1.0, "model.max_channels": 512},
    "x": {"model.depth": 1.0, "model.width": 1.25, "model.max_channels": 512},
}

# The settings of the YOLOv10 trainer that the authors built on, where the paper is silent.
_YOLOV10_TRAINER: FieldValues = {
    "optimizer.name": "sgd",
    "optimizer.learning_rate": 1e-2,
    "optimizer.final_learning_rate_fraction": 0.01,
    "optimizer.momentum": 0.937,
    "optimizer.weight_decay": 5e-4,
    "optimizer.effective_batch_size": 64,
    "optimizer.min_updates": 0,
    "optimizer.warmup_epochs": 3.0,
    "optimizer.warmup_min_steps": 100,
    "optimizer.warmup_max_fraction": 1.0,
    "optimizer.warmup_bias_learning_rate": 0.1,
    "optimizer.ema_decay": 0.9999,
    "augment.mosaic": 1.0,
    "augment.max_fraction_without_mosaic": 1.0,
    "augment.scale": 0.5,
    "augment.translate": 0.1,
    "augment.saturation": 0.7,
    "augment.value": 0.4,
}

VARIANTS: dict[str, FieldValues] = {
    # The authors' recipe, initialization, loss, precision and test padding.
    "paper": {
        **WHOLE_IMAGES,
        **_YOLOV10_TRAINER,
        "precision": "float32",
        "model.branch_init": "released",
        "model.kernel_init": "uniform",
        "model.box_bias": "flat",
        "model.expected_objects": 5.0,
        "model.one_to_one": True,
        "model.loss.class_gain": 0.5,
        "model.loss.one_to_one_candidates": 1,
        "model.loss.min_candidate_side": 0.0,
        "model.loss.overlap": "ciou",
        "model.loss.metric_epsilon": 1e-9,
        "model.loss.skip_ignored_regions": False,
        "train.epochs": 1000,
        "train.batch_size": 8,
        "eval.image_size": 1024,
        "eval.min_padding": 16,
        "eval.max_detections": 300,
        "eval.tile": 0,
        "eval.nms_iou_threshold": 0.0,
        "eval.box_voting": False,
    },
    "native": NATIVE,
    # The default recipe, short enough for a CPU.
    "quick": {"auto.epochs": 5, "auto.min_steps": 400},
    # The paper's baseline, at scales n and s.
    "yolov10": {"model.block": "plain", "model.neck": "yolov10"},
    # What `sgf demo` trains: a few minutes on small generated scenes.
    "demo": {
        "train.steps": 250,
        "train.batch_size": 8,
        "train.image_size": 192,
        "train.validate_every": 250,
        "augment.scale": 0.15,
        "augment.initial_scale": 1.0,
        "augment.any_heading": 0.0,
        "eval.image_size": 192,
    },
}


def get_config(variant: str = "n") -> ConfigDict:
    """Returns the config for `variant`, the text after the colon: a scale and any variants."""
    config = create_base_config("sffnet")
    config.eval.nms_iou_threshold = 0.6
    config.eval.box_voting = True
    config.model = dict(
        variant="released",
        branch_init="zero",
        kernel_init="identity",
        depth=0.33,
        width=0.25,
        max_channels=1024,
        block="mddc",
        compact_c5=True,
        deie=True,
        deie_parts=dict(frequency=True, spatial=True, edge_strength=True),
        neck="sfpn",
        ldconv=True,
        wpm=True,
        wpm_kernel=31,
        box_bias="falling",
        expected_objects=100.0,
        one_to_one=False,
        loss=dict(
            box_gain=7.5,
            class_gain=1.0,
            dfl_gain=1.5,
            one_to_many_candidates=10,
            one_to_one_candidates=7,
            min_candidate_side=16.0,
            overlap="iou",
            metric_epsilon=0.0,
            skip_ignored_regions=True,
        ),
    )
    scale = apply_variants(config, variant, SCALES, VARIANTS)
    if "yolov10" in variant and scale not in ("n", "s"):
        raise UserError(f"sffnet:{variant}: the YOLOv10 baseline exists at scales n and s.")
    return config.lock()
