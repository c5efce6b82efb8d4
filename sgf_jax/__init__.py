"""Drone object detection in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgf_jax.api import evaluate, export, info, inspect, predict, prepare, report, score, train
    from sgf_jax.errors import UserError
    from sgf_jax.evaluation.scores import Scores
    from sgf_jax.inference.detections import Detections
    from sgf_jax.inference.detector import Detector

__all__ = [
    "Detections",
    "Detector",
    "Scores",
    "UserError",
    "evaluate",
    "export",
    "info",
    "inspect",
    "predict",
    "prepare",
    "report",
    "score",
    "train",
]

# Each name is imported on first use, so that `sgf --help` does not wait for JAX. The functions are all in api.py.
_CLASS_MODULES = {
    "Detections": "inference.detections",
    "Detector": "inference.detector",
    "Scores": "evaluation.scores",
    "UserError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name = _CLASS_MODULES.get(name, "api")
    return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)


def __dir__() -> list[str]:
    return __all__
