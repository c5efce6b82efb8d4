"""The config sections that both networks share: data, training, optimizer, augmentation and evaluation."""

from typing import Annotated, Literal

from msgspec import Meta

from sgf_jax.schema.fields import (
    AUTO,
    ConfigSection,
    Fraction,
    FractionBelowOne,
    IntOrAuto,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    check_field,
    check_positive_or_auto,
    document,
)
from sgf_jax.structures import ImageSize

_IMAGE_SIZES = range(32, 8193, 32)  # multiples of the largest stride


class DataConfig(ConfigSection, frozen=True):
    """How a data set is read. These defaults also serve the commands that take no config."""

    reader: Annotated[
        str,
        document("A Python module of your own that reads the data set. Empty detects a built-in format."),
    ] = ""
    labels: Annotated[
        Literal["auto", "rgb", "infrared"],
        document("The modality whose annotations are used if both have some. For DroneVehicle, auto is infrared."),
    ] = "auto"
    skip_unreadable: Annotated[
        bool,
        document("Whether to score DroneVehicle or UAVDT without their missing or corrupt images."),
    ] = False
    crop_border: Annotated[bool, document("Whether to crop the white border of DroneVehicle's images.")] = True
    stretch: Annotated[bool, document("Whether to stretch images to a square, instead of letterboxing them.")] = False
    pairing: Annotated[
        str,
        document("The parts of an RGB file's name and of its infrared file's name that differ, such as _W,_T."),
    ] = ""
    infrared_folder: Annotated[
        str,
        document("The directory name that replaces `images` in the path of a paired infrared file."),
    ] = ""
    alignment: Annotated[
        str,
        document("A file of matching points, or a homography, for two cameras that are not aligned."),
    ] = ""
    holdout: Annotated[
        float,
        Meta(ge=0, le=0.5),
        document("The fraction of the training images that validate if the data has no val split."),
    ] = 0.1
    holdout_seed: Annotated[NonNegativeInt, document("The seed that chooses the held-out images.")] = 0

    def __post_init__(self) -> None:
        name_parts = self.pairing.split(",")
        check_field(
            "data.pairing",
            self.pairing,
            is_valid=not self.pairing or len(name_parts) == len(set(name_parts)) == 2,
            expected="two different name parts with a comma between them, such as _W,_T",
        )


class TrainConfig(ConfigSection, frozen=True):
    """A run's length, batch and input scale, and how it is validated, saved and logged."""

    epochs: Annotated[
        IntOrAuto,
        document("The number of epochs. -1 is auto.epochs, but at least auto.min_steps steps."),
    ]
    steps: Annotated[
        NonNegativeInt,
        document("The number of batches to train on. Unless it is 0, it overrides train.epochs."),
    ]
    minutes: Annotated[
        NonNegativeFloat,
        document("The wall time of the run. Unless it is 0, it overrides train.steps and train.epochs."),
    ]
    crops_per_image: Annotated[
        float,
        Meta(ge=AUTO, lt=1e9),
        document("The crops per image in one epoch. -1 is the number that covers the labeled area once."),
    ]
    batch_size: Annotated[
        IntOrAuto,
        document("The batch size over all devices. -1 is auto.min_batch_size on a CPU, and up to 32 per accelerator."),
    ]
    image_size: Annotated[
        IntOrAuto,
        document(
            "The width of a training crop, in pixels. -1 is 256 on a CPU and 512 on an accelerator, or more for large "
            "objects."
        ),
    ]
    aspect: Annotated[float, Meta(ge=0.25, le=4), document("A crop's height divided by its width.")]
    source_size: Annotated[
        int,
        Meta(ge=AUTO, le=16384),
        document(
            "The long side to which images are resized before cropping. 0 is train.image_size, and -1 is "
            "eval.image_size."
        ),
    ]
    zoom: Annotated[
        float,
        Meta(ge=0, le=8),
        document(
            "A scale factor that replaces train.source_size unless it is 0. Training sets it for large images if "
            "train.source_size is -1."
        ),
    ]
    early_stopping_validations: Annotated[
        NonNegativeInt,
        document("Training stops after this many validations without a better AP. 0 never stops early."),
    ]
    validate_every: Annotated[
        IntOrAuto,
        document(
            "The steps between validations. -1 validates 3 times, or every 5,000 steps. 0 is the fewest epochs that "
            "make 250 steps."
        ),
    ]
    checkpoint_every: Annotated[PositiveInt, document("The steps between checkpoints. Each validation also saves one.")]
    checkpoint_minutes: Annotated[PositiveFloat, document("The longest wall time between two checkpoints.")]
    log_every: Annotated[PositiveInt, document("The steps between lines of metrics.jsonl.")]
    cache_gigabytes: Annotated[
        float,
        Meta(ge=AUTO, lt=1e6),
        document("The memory per process for decoded training images. -1 shares a quarter of the machine's."),
    ]
    loader_threads: Annotated[
        int,
        Meta(ge=0, le=1024),
        document("The data loader threads per process. 0 is one per core, up to 32."),
    ]
    remat: Annotated[
        bool,
        document("Whether to recompute each block in the backward pass (gradient checkpointing), to save memory."),
    ]

    def __post_init__(self) -> None:
        check_positive_or_auto("train.epochs", self.epochs)
        check_positive_or_auto("train.crops_per_image", self.crops_per_image)
        check_positive_or_auto("train.batch_size", self.batch_size)
        _check_image_size("train.image_size", self.image_size)
        check_field(
            "train.cache_gigabytes",
            self.cache_gigabytes,
            is_valid=self.cache_gigabytes >= 0 or self.cache_gigabytes == AUTO,
            expected="at least 0, or -1",
        )

    @property
    def crop_size(self) -> ImageSize:
        """The width and height of a training crop, both multiples of 32."""
        height = 32 * max(round(self.image_size * self.aspect / 32), 1)
        return ImageSize(width=self.image_size, height=height)


class AutoConfig(ConfigSection, frozen=True):
    """The targets from which training chooses the fields that are set to -1."""

    object_size: Annotated[
        PositiveFloat,
        document("Images are scaled so that the square root of the median object's area is this many pixels."),
    ]
    epochs: Annotated[PositiveInt, document("The number of epochs if train.epochs is -1.")]
    min_steps: Annotated[PositiveInt, document("The smallest number of steps if train.epochs is -1.")]
    min_batch_size: Annotated[PositiveInt, document("The batch size on a CPU if train.batch_size is -1.")]


class OptimizerConfig(ConfigSection, frozen=True):
    """The optimizer, its learning rate schedule, and the exponential moving average (EMA) of the weights."""

    name: Annotated[Literal["sgd", "adamw", "orthogonal_adam"], document("The optimizer. sgd has Nesterov momentum.")]
    learning_rate: Annotated[PositiveFloat, document("The peak learning rate.")]
    adam_learning_rate_scale: Annotated[
        PositiveFloat,
        document(
            "Under orthogonal_adam, a factor on the learning rate of biases, BatchNorm scales and depthwise kernels."
        ),
    ]
    first_stage_fraction: Annotated[
        FractionBelowOne,
        document(
            "The fraction of the run in which the learning rate is constant and SGFNet's mask generator is frozen."
        ),
    ]
    hold_fraction: Annotated[
        FractionBelowOne,
        document("The fraction of the run in which the learning rate is constant, with nothing frozen."),
    ]
    schedule: Annotated[Literal["linear", "cosine"], document("How the learning rate then decays.")]
    final_learning_rate_fraction: Annotated[
        Fraction,
        document("The learning rate at the end, as a fraction of the peak."),
    ]
    momentum: Annotated[FractionBelowOne, document("SGD's momentum, or Adam's beta 1.")]
    weight_decay: Annotated[NonNegativeFloat, document("The weight decay, which applies to convolution kernels only.")]
    clip_norm: Annotated[PositiveFloat, document("The global norm to which gradients are clipped.")]
    effective_batch_size: Annotated[
        IntOrAuto,
        document("Gradients are accumulated over this many images. -1 is one batch."),
    ]
    min_updates: Annotated[
        NonNegativeInt,
        document("Gradients are accumulated over fewer images if the run would make fewer updates than this."),
    ]
    warmup_epochs: Annotated[NonNegativeFloat, document("The length of the warm-up, in epochs.")]
    warmup_min_steps: Annotated[NonNegativeInt, document("The shortest warm-up, in steps.")]
    warmup_max_fraction: Annotated[Fraction, document("The longest warm-up, as a fraction of the run.")]
    warmup_bias_learning_rate: Annotated[
        NonNegativeFloat,
        document("The learning rate from which biases warm up. Other parameters start at 0."),
    ]
    warmup_momentum: Annotated[FractionBelowOne, document("The momentum at the start of the warm-up.")]
    ema_decay: Annotated[
        FractionBelowOne,
        document("The decay of the weights' EMA, which validates and predicts. 0 turns the EMA off."),
    ]
    ema_warmup_updates: Annotated[PositiveFloat, document("The EMA's decay is multiplied by 1 - exp(-updates / this).")]

    def __post_init__(self) -> None:
        check_positive_or_auto("optimizer.effective_batch_size", self.effective_batch_size)


class AugmentConfig(ConfigSection, frozen=True):
    """Data augmentation."""

    mosaic: Annotated[Fraction, document("The probability of a mosaic of four images.")]
    epochs_without_mosaic: Annotated[NonNegativeInt, document("The number of final epochs without mosaics.")]
    max_fraction_without_mosaic: Annotated[
        Fraction,
        document("The largest fraction of the run that those epochs may take."),
    ]
    object_crops: Annotated[
        Fraction,
        document("The probability that a crop is centered near an object, with the classes drawn about evenly."),
    ]
    scale: Annotated[
        FractionBelowOne,
        document("Each crop is scaled by a random factor between 1 - scale and 1 + scale."),
    ]
    initial_scale: Annotated[
        PositiveFraction,
        document("Progressive resizing: the scale factor is multiplied by this at first, which rises to 1."),
    ]
    scale_ramp_fraction: Annotated[Fraction, document("The fraction of the run over which it rises.")]
    rotate: Annotated[float, Meta(ge=0, le=180), document("The largest rotation either way, in degrees.")]
    any_heading: Annotated[Fraction, document("The probability of a rotation by a uniformly random angle instead.")]
    translate: Annotated[Fraction, document("The largest shift either way, as a fraction of the crop's size.")]
    flip: Annotated[Fraction, document("The probability of a horizontal flip.")]
    flip_vertical: Annotated[Fraction, document("The probability of a vertical flip.")]
    hue: Annotated[Fraction, document("The largest hue shift either way, as a fraction of 360 degrees.")]
    saturation: Annotated[Fraction, document("The largest relative change of saturation.")]
    value: Annotated[Fraction, document("The largest relative change of brightness.")]
    infrared_gamma: Annotated[
        Fraction,
        document("Infrared images get a random gamma between exp(-this) and exp(this)."),
    ]
    modality_dropout: Annotated[Fraction, document("The probability that one image of a pair is replaced by black.")]


class EvalConfig(ConfigSection, frozen=True):
    """Preprocessing and postprocessing, the same in validation, evaluation and prediction."""

    image_size: Annotated[
        IntOrAuto,
        document("The long side of the network's input, in pixels. -1 follows from auto.object_size."),
    ]
    pad_step: Annotated[Literal[32, 64, 96, 128], document("The short side is padded to a multiple of this.")]
    min_padding: Annotated[
        int,
        Meta(ge=0, le=128),
        document("The pixels that are added to the width and the height before that."),
    ]
    max_detections: Annotated[PositiveInt, document("The largest number of detections per image or tile.")]
    tile: Annotated[
        IntOrAuto,
        document(
            "A tile's side, in the source image's pixels. 0 never tiles, and -1 tiles images that would shrink too far."
        ),
    ]
    quality: Annotated[
        PositiveFraction,
        document("To test robustness, the input is downsampled by this factor and upsampled again."),
    ]
    batch_size: Annotated[
        int,
        Meta(ge=0, le=1024),
        document("The images or tiles per device. 0 is 1 on a CPU, and 8 on an accelerator."),
    ]
    nms_iou_threshold: Annotated[
        Fraction,
        document("NMS suppresses boxes of one class above this IoU. For SFFNet, 0 selects the NMS-free head."),
    ]
    box_voting: Annotated[
        bool,
        document("Whether the boxes that SFFNet's NMS suppresses refine the kept boxes and their scores."),
    ]
    min_score: Annotated[
        Fraction,
        document("The lowest score that validation and `sgf eval` keep. Prediction has --threshold instead."),
    ]

    def __post_init__(self) -> None:
        _check_image_size("eval.image_size", self.image_size)
        check_field("eval.tile", self.tile, is_valid=self.tile <= 0 or self.tile >= 32, expected="at least 32, 0 or -1")


def _check_image_size(name: str, value: int) -> None:
    is_valid = value in _IMAGE_SIZES or value == AUTO
    check_field(name, value, is_valid=is_valid, expected="a multiple of 32 up to 8192, or -1")
