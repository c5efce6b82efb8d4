"""A whole config, as a tagged union over the networks."""

from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from sgf_jax.errors import UserError
from sgf_jax.schema.fields import (
    ConfigSection,
    check_field,
    document,
    flatten_fields,
)
from sgf_jax.schema.sections import AugmentConfig, AutoConfig, DataConfig, EvalConfig, OptimizerConfig, TrainConfig
from sgf_jax.schema.sffnet import SFFNetConfig
from sgf_jax.schema.sgfnet import SGFNetConfig

Precision = Literal["auto", "float32", "bfloat16"]


class ExperimentConfig(ConfigSection, tag_field="network", frozen=True):
    """Everything that determines a run. Each network has a subclass, whose tag is the field `network`."""

    # A resume loads the stored preset, so the pattern must exclude the name of a Python file.
    preset: Annotated[
        str,
        Meta(pattern=r"\A(\w+:[\w,]+)?\Z"),
        document("The shipped config that this one derives from. It is recorded, and cannot be set."),
    ]
    seed: Annotated[
        int,
        Meta(ge=0, lt=2**31),
        document("The seed of the initial weights, the data order and the augmentation."),
    ]
    precision: Annotated[
        Precision,
        document("The compute type. auto is bfloat16 on an accelerator, and float32 on a CPU."),
    ]
    model: SFFNetConfig | SGFNetConfig
    data: DataConfig
    train: TrainConfig
    auto: AutoConfig
    optimizer: OptimizerConfig
    augment: AugmentConfig
    eval: EvalConfig

    def __post_init__(self) -> None:
        check_field(
            "preset",
            self.preset,
            is_valid=not self.preset or self.preset.startswith(f"{self.network}:"),
            expected=f"a shipped config of {self.network}",
        )
        if self.train.zoom and self.data.stretch:
            raise UserError("train.zoom keeps the images' aspect ratio. Set --config.data.stretch=false with it.")

    @property
    def network(self) -> str:
        """The network's name."""
        return str(self.__struct_config__.tag)

    def collect_scoring_settings(self) -> dict[str, Any]:
        """Returns the fields on which the AP of given weights depends, and that a resume may change."""
        settings = flatten_fields(self.eval, prefix="eval.")
        del settings["eval.batch_size"]
        return settings

    def with_steps(self, step_count: int) -> Self:
        """Returns this config with another `train.steps`."""
        return msgspec.structs.replace(self, train=msgspec.structs.replace(self.train, steps=step_count))

    def without_infrared(self) -> Self:
        """Returns the config that trains on data without infrared images."""
        return self


class SFFNetExperimentConfig(ExperimentConfig, tag="sffnet", frozen=True):
    """The config of an SFFNet run."""

    model: SFFNetConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.model.one_to_one or self.eval.nms_iou_threshold):
            raise UserError(
                "eval.nms_iou_threshold is 0, but with model.one_to_one=false there is no NMS-free head. Set "
                "--config.eval.nms_iou_threshold=0.6, or train with --config.model.one_to_one=true."
            )


class SGFNetExperimentConfig(ExperimentConfig, tag="sgfnet", frozen=True):
    """The config of an SGFNet run."""

    model: SGFNetConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval.box_voting:
            raise UserError("eval.box_voting is for SFFNet's axis-aligned boxes. Set it to false for SGFNet.")

    def without_infrared(self) -> Self:
        """Returns this config with RGB as the only modality, if it has both."""
        if self.model.modalities != "both":
            return self
        return msgspec.structs.replace(self, model=msgspec.structs.replace(self.model, modalities="rgb"))
