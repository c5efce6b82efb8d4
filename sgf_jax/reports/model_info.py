"""The size of a model, as `sgf info` reports it."""

import dataclasses
from typing import Any

from sgf_jax.models.counting import count_modules, count_training_parameters
from sgf_jax.models.detection_model import DetectionModel


@dataclasses.dataclass(frozen=True)
class ModuleInfo:
    """The cost of one module. A multiply-add counts as two FLOPs."""

    parameters: int
    gflops: float


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """The cost of a deployed model on one image.

    Attributes:
        training_parameters: `parameters`, plus those of the modules that only training uses.
        modules: The cost of each module by its path, in the order of execution.
    """

    parameters: int
    gflops: float
    training_parameters: int
    modules: dict[str, ModuleInfo]

    def as_json(self) -> dict[str, Any]:
        """Returns the object that `sgf info --json` prints."""
        return dataclasses.asdict(self)


def measure_model(model: DetectionModel, side_length: int, depth: int) -> ModelInfo:
    """Returns the cost on a square image, with the modules listed down to `depth` levels of nesting."""
    costs = count_modules(model, side_length, depth)
    modules = {name: ModuleInfo(parameters=cost.parameters, gflops=cost.flops / 1e9) for name, cost in costs.items()}
    return ModelInfo(
        parameters=sum(module.parameters for module in modules.values()),
        gflops=sum(module.gflops for module in modules.values()),
        training_parameters=count_training_parameters(model),
        modules=modules,
    )
