"""Ablates SGFNet's modules, angle encoding and modalities, on the demo's generated scenes and with its step count.

    python -m benchmarks.modules OUT [--only ROW ...] [--seeds 0 1]

The recipe is fixed here, with AdamW and random crops. A run that has already finished in OUT is only scored.
"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sgf_jax import Detector
from sgf_jax.boxes.corners import fit_min_area_rectangles
from sgf_jax.boxes.tables import EvaluationInputs
from sgf_jax.cli.process import configure_process
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.split import Split
from sgf_jax.demo import run_demo
from sgf_jax.evaluation.dota import score_dota
from sgf_jax.inference.evaluate import detect_split, validate
from sgf_jax.schema.loading import load_config
from sgf_jax.structures import Modality

OVERRIDES_BY_ROW: dict[str, dict[str, Any]] = {
    "default": {},
    "no-fdm": {"model.fdm": False},
    "no-sgm": {"model.sgm": False},
    "no-agc": {"model.agc": False},
    "single-angle": {"model.angle_code": "single"},
    "orthogonal_adam": {"optimizer.name": "orthogonal_adam"},
    "rgb": {"model.modalities": "rgb"},
    "infrared": {"model.modalities": "infrared"},
}
_RECIPE = {
    "model.variant": "text",
    "optimizer.name": "adamw",
    "optimizer.effective_batch_size": 16,
    "optimizer.warmup_min_steps": 100,
    "optimizer.ema_decay": 0.9999,
    "optimizer.ema_warmup_updates": 2000.0,
    "augment.modality_dropout": 0.2,
}
_METRIC_NAMES = ("AP50", "AP", "angle_error")
# The paper's angle encoding is discontinuous at 90 degrees, so objects near that angle are also scored separately.
_MIN_VERTICAL_ANGLE = np.radians(80)


def compute_metrics(detector: Detector, split: Split) -> dict[str, float | None]:
    """Returns the metrics on all objects and on near-vertical ones, and a two-modality model's AP50 on each input."""
    (inputs,) = detect_split(detector, split)
    overall_metrics = score_dota(inputs).overall
    vertical_metrics = score_dota(_ignore_nonvertical_objects(inputs)).overall
    metrics = {name: overall_metrics[name] for name in _METRIC_NAMES}
    metrics |= {f"vertical {name}": vertical_metrics[name] for name in _METRIC_NAMES}
    if len(detector.model.modalities) > 1:
        for modality in detector.model.modalities:
            scores = validate(detector, _select_modality(split, modality))
            metrics[f"AP50 with {modality} alone"] = scores.overall["AP50"]
    return metrics


def _ignore_nonvertical_objects(inputs: EvaluationInputs) -> EvaluationInputs:
    angles = fit_min_area_rectangles(inputs.ground_truth.corners)[:, 4]
    is_vertical = np.abs(angles) >= _MIN_VERTICAL_ANGLE
    # An object that is marked as difficult counts neither as a true positive nor as a false negative.
    return inputs._replace(ground_truth=dataclasses.replace(inputs.ground_truth, difficult=~is_vertical))


def _select_modality(split: Split, modality: Modality) -> Split:
    """Returns `split` as if it had only the images of `modality`."""
    dataset_info = msgspec.structs.replace(split.summary.info, modalities=(modality,))
    return dataclasses.replace(split, summary=msgspec.structs.replace(split.summary, info=dataset_info))


def main() -> None:
    """Trains each selected row with each seed, and prints its metrics on the test split."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=OVERRIDES_BY_ROW, default=list(OVERRIDES_BY_ROW))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args()
    for seed in args.seeds:
        for row_name in args.only:
            config = load_config("sgfnet:n,demo", _RECIPE | OVERRIDES_BY_ROW[row_name] | {"seed": seed})
            workdir = args.out / f"{row_name}-{seed}"
            run_demo(config, workdir)
            metrics = compute_metrics(Detector.load(workdir), Dataset(workdir / "scenes").open_split("test"))
            cells = [f"{name} {value or 0:.1f}" for name, value in metrics.items()]
            print(f"{row_name:13}seed {seed}", *cells, sep="  ")


if __name__ == "__main__":
    configure_process()
    main()
