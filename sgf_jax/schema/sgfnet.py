"""The `model` section of SGFNet's config, and the constants of its architecture."""

from typing import Annotated, Literal

from msgspec import Meta

from sgf_jax.errors import UserError
from sgf_jax.schema.fields import (
    ConfigSection,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    check_field,
    document,
)
from sgf_jax.schema.sffnet import BackboneConfig, DEIEConfig, Variant
from sgf_jax.structures import Modality

AngleCode = Literal["double", "single"]

CHANNELS_PER_GROUP = 8  # in GroupNorm
RESNET_DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


class AttentionConfig(ConfigSection, frozen=True):
    """FDM's transformer encoder, which the paper's Table 15 varies."""

    layers: Annotated[PositiveInt, document("The number of layers in FDM's transformer encoder.")]
    heads: Annotated[PositiveInt, document("The number of attention heads.")]
    width: Annotated[NonNegativeInt, document("The encoder's width. 0 is model.width.")]


class SGFNetLossConfig(ConfigSection, frozen=True):
    """The loss weights, and the settings of label assignment."""

    angle_gain: Annotated[NonNegativeFloat, document("The weight of the angle loss.")]
    orthogonality_gain: Annotated[
        NonNegativeFloat,
        document("The weight of the orthogonality loss on FDM's two bands."),
    ]
    orthogonality_threshold: Annotated[Fraction, document("The orthogonality above which that loss is 0.")]
    candidates: Annotated[PositiveInt, document("The anchors that each object is assigned (top-k).")]
    min_candidate_side: Annotated[
        NonNegativeFloat,
        document("Narrower boxes are enlarged to this many pixels when candidate anchors are chosen."),
    ]


class SGFNetConfig(ConfigSection, frozen=True):
    """SGFNet's backbone, pyramid, three modules and loss."""

    modalities: Annotated[Literal["both", "rgb", "infrared"], document("The images that the network takes.")]
    backbone: Annotated[
        Literal["resnet50", "resnet18", "sffnet"],
        document("The backbone, which both modalities share. sffnet is SFFNet-N's."),
    ]
    variant: Annotated[Variant, document("The variant of the sffnet backbone.")]
    backbone_weights: Annotated[
        str,
        document("Pretrained weights: a Hugging Face model or a .safetensors file. Empty starts from scratch."),
    ]
    first_level: Annotated[Literal[2, 3], document("The finest level of the feature pyramid, which ends at P5.")]
    width: Annotated[
        int,
        Meta(gt=0, multiple_of=CHANNELS_PER_GROUP),
        document("The channels of the feature pyramid, a multiple of 8."),
    ]
    fdm: Annotated[bool, document("Whether the network has FDM, which separates high and low frequencies.")]
    filters: Annotated[
        Literal["laplacian", "sobel", "dog", "learned"],
        document("FDM's high-pass filter. laplacian goes with a Gaussian low-pass filter, and sobel with a mean."),
    ]
    sigma: Annotated[PositiveFloat, document("The standard deviation of FDM's Gaussian, in cells.")]
    attention: AttentionConfig
    sgm: Annotated[bool, document("Whether the network has SGM, whose mask guides the fusion.")]
    mask_source: Annotated[
        Literal["p3", "p4", "p5", "p4+p5"],
        document("The pyramid levels from which SGM's mask is predicted."),
    ]
    mask_strength: Annotated[NonNegativeFloat, document("The weight of SGM's mask, which is lambda in the paper.")]
    agc: Annotated[bool, document("Whether AGC rotates its sampling grid by the predicted angle.")]
    angle_code: Annotated[
        AngleCode,
        document(
            "double is (sin 2t, cos 2t). single is the paper's (sin t, cos t), which is discontinuous at the vertical."
        ),
    ]
    loss: SGFNetLossConfig

    def __post_init__(self) -> None:
        attention_width = self.attention.width or self.width
        check_field(
            "model.attention.heads",
            self.attention.heads,
            is_valid=attention_width % self.attention.heads == 0,
            expected=f"a divisor of the encoder's width, {attention_width}",
        )
        if self.backbone == "sffnet" and self.backbone_weights:
            raise UserError("The sffnet backbone has no pretrained weights. Set --config.model.backbone_weights=''.")

    @property
    def sffnet_backbone(self) -> BackboneConfig:
        """The config of SFFNet-N's backbone, which `backbone=sffnet` uses."""
        return BackboneConfig(
            variant=self.variant,
            branch_init="zero",
            depth=0.33,
            width=0.25,
            max_channels=1024,
            block="mddc",
            compact_c5=False,
            deie=True,
            deie_parts=DEIEConfig(frequency=True, spatial=True, edge_strength=True),
        )

    @property
    def input_modalities(self) -> tuple[Modality, ...]:
        """The modalities that the network takes, in the order of their channels."""
        return ("rgb", "infrared") if self.modalities == "both" else (self.modalities,)

    @property
    def levels(self) -> range:
        """The levels of the feature pyramid."""
        return range(self.first_level, 6)

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each pyramid level, in input pixels."""
        return tuple(2**level for level in self.levels)
