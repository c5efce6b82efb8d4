"""The `model` section of SFFNet's config, and the constants of its architecture."""

import math
from typing import Annotated, Literal

from sgf_jax.schema.fields import (
    ConfigSection,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    check_field,
    document,
)

Variant = Literal["released", "text"]  # the authors' released network, or the one that the paper's text describes
BranchInit = Literal["released", "zero"]

STRIDES = (8, 16, 32)
BINS = 16  # of each box side's distribution
NOMINAL_REPEATS = (3, 6, 6, 3)  # of the inner block in C2 to C5, at depth 1
POOL_SIZES = (3, 6, 9, 12)  # MDDC's branches, equation 1


class DEIEConfig(ConfigSection, frozen=True):
    """The ablation switches of the paper's Table V."""

    frequency: Annotated[bool, document("Whether DEIE has its frequency-domain branch.")]
    spatial: Annotated[bool, document("Whether DEIE has its spatial high-pass branch.")]
    edge_strength: Annotated[bool, document("Whether the edge-strength map weights DEIE's spectrum.")]


class SFFNetLossConfig(ConfigSection, frozen=True):
    """The loss weights, and the settings of task-aligned label assignment."""

    box_gain: Annotated[NonNegativeFloat, document("The weight of the CIoU loss.")]
    class_gain: Annotated[NonNegativeFloat, document("The weight of the classification loss.")]
    dfl_gain: Annotated[NonNegativeFloat, document("The weight of the distribution focal loss.")]
    one_to_many_candidates: Annotated[
        PositiveInt,
        document("The anchors that each object is assigned in the one-to-many head (top-k)."),
    ]
    one_to_one_candidates: Annotated[
        PositiveInt,
        document("The same in the one-to-one head, where one is kept after conflicts are resolved."),
    ]
    min_candidate_side: Annotated[
        NonNegativeFloat,
        document("Smaller boxes are enlarged to this many pixels when candidate anchors are chosen."),
    ]
    overlap: Annotated[Literal["iou", "ciou"], document("The overlap measure in the assigner's alignment metric.")]
    metric_epsilon: Annotated[NonNegativeFloat, document("The epsilon in the normalization of the alignment metric.")]
    skip_ignored_regions: Annotated[
        bool,
        document("Whether anchors in ignored regions are left out of the classification loss."),
    ]


class BackboneConfig(ConfigSection, frozen=True):
    """SFFNet's backbone, which SGFNet-N also uses."""

    variant: Annotated[
        Variant,
        document("released is the authors' released network, and text is the one that the paper's text describes."),
    ]
    branch_init: Annotated[
        BranchInit,
        document("The initial weights of MDDC's pooled branches. released starts the two coarsest at 1."),
    ]
    depth: Annotated[PositiveFloat, document("The multiplier on the number of blocks.")]
    width: Annotated[PositiveFloat, document("The multiplier on the number of channels.")]
    max_channels: Annotated[PositiveInt, document("The largest number of channels, before that multiplier.")]
    block: Annotated[str, document("The backbone's inner block: mddc, plain, or your own Flax module as module:Class.")]
    compact_c5: Annotated[bool, document("With plain blocks, whether C5 uses YOLOv10's compact inverted block.")]
    deie: Annotated[bool, document("Whether MDDC's branches have DEIE.")]
    deie_parts: DEIEConfig

    def get_channel_count(self, level: int) -> int:
        """Returns the backbone's width at stride `2 ** level`, rounded up to a multiple of 8."""
        nominal_count = min(32 * 2**level, self.max_channels)
        return 8 * math.ceil(nominal_count * self.width / 8)

    def scale_repeats(self, nominal: int) -> int:
        """Returns the number of blocks in a stage that has `nominal` blocks at depth 1."""
        return max(round(nominal * self.depth), 1)


class SFFNetConfig(BackboneConfig, frozen=True):
    """SFFNet's backbone, neck, heads and loss."""

    neck: Annotated[Literal["sfpn", "yolov10"], document("The neck: the paper's SFPN, or the baseline's.")]
    ldconv: Annotated[bool, document("Whether SFPN downsamples C2 with LDConv.")]
    wpm: Annotated[bool, document("Whether SFPN has the wide-area perception module (WPM).")]
    wpm_kernel: Annotated[PositiveInt, document("The size of WPM's large kernel, an odd number.")]
    kernel_init: Annotated[
        Literal["identity", "uniform"],
        document("Whether 3 x 3 kernels start near the identity, or uniform as the authors' do."),
    ]
    box_bias: Annotated[
        Literal["falling", "flat"],
        document(
            "The initial box logits. With falling, the first boxes extend one stride per side, and with flat 7.5."
        ),
    ]
    one_to_one: Annotated[bool, document("Whether to train the NMS-free one-to-one head too, which takes longer.")]
    expected_objects: Annotated[
        PositiveFloat,
        document("The number of objects per level of a 640 x 640 image, which sets the initial class bias."),
    ]
    loss: SFFNetLossConfig

    def __post_init__(self) -> None:
        check_field("model.wpm_kernel", self.wpm_kernel, is_valid=self.wpm_kernel % 2 == 1, expected="an odd number")
