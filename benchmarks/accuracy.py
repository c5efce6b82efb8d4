"""Compares accuracy and training time from scratch with those of a peer, Ultralytics' YOLOv10-N.

    python -m benchmarks.accuracy VisDrone OUT --peer-python PYTHON_WITH_ULTRALYTICS

The val split is scored under the `coco` protocol, at 1024 pixels, without tiling. Each run starts with empty caches.
A run that has already finished in OUT is only scored.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import sgf_jax
from benchmarks.commands import measure_command
from benchmarks.yolo_data import write_yolo_split
from sgf_jax.configs.common import WHOLE_IMAGES
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.evaluation.scores import Scores
from sgf_jax.launch.train_flags import format_override_flags

_DURATION_FILE = "seconds"  # has the training time, and exists only once training has finished
_PEER_EPOCHS = 15
_PEER_NMS_IOU_THRESHOLD = 0.7
# The peer's initialization, loss, schedule and augmentation in yolo_training.py, as sgf-jax config fields.
_PEER_RECIPE = {
    **WHOLE_IMAGES,
    "model.one_to_one": True,
    "model.kernel_init": "uniform",
    "model.expected_objects": 5.0,
    "model.loss.class_gain": 0.5,
    "train.epochs": _PEER_EPOCHS,
    "train.batch_size": 8,
    "train.validate_every": 10**6,  # only the last step validates
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 2e-3,
    "optimizer.momentum": 0.9,
    "optimizer.weight_decay": 5e-4,
    "optimizer.ema_decay": 0.9999,
    "optimizer.effective_batch_size": 8,
    "optimizer.final_learning_rate_fraction": 0.01,
    "optimizer.warmup_epochs": 1.0,
    "optimizer.warmup_min_steps": 0,
    "optimizer.warmup_bias_learning_rate": 0.0,
    "optimizer.warmup_momentum": 0.9,
    "augment.mosaic": 1.0,
    "augment.epochs_without_mosaic": 2,
    "augment.scale": 0.5,
    "augment.translate": 0.1,
    "augment.saturation": 0.7,
    "augment.value": 0.4,
    "eval.image_size": 1024,
    "eval.pad_step": 128,
}
# SFFNet-N and its YOLOv10-N baseline in sgf-jax, with the default recipe and with the peer's.
TRAIN_FLAGS_BY_EXPERIMENT = {
    "default": ["--config=sffnet:n", "--config.train.minutes=40"],
    "default-baseline": ["--config=sffnet:n,yolov10", "--config.train.minutes=40"],
    "baseline": ["--config=sffnet:n,yolov10", *format_override_flags(_PEER_RECIPE)],
    "sffnet": ["--config=sffnet:n", *format_override_flags(_PEER_RECIPE)],
}


def run_sgf_experiment(name: str, data: str, output_directory: Path, seed: int) -> dict[str, Scores]:
    """Trains the experiment `name` unless it has finished, and returns the scores of each detection head."""
    workdir = output_directory / "run"
    duration_path = output_directory / _DURATION_FILE
    if not duration_path.exists():
        cache_variables = {
            "SGF_CACHE": str(output_directory / "cache"),
            "JAX_COMPILATION_CACHE_DIR": str(output_directory / "compiled"),
        }
        flags = [*TRAIN_FLAGS_BY_EXPERIMENT[name], f"--config.seed={seed}", f"--data={data}", f"--workdir={workdir}"]
        usage = measure_command("train", *flags, environment=cache_variables)
        duration_path.write_text(str(usage.seconds))
    overrides_by_head: dict[str, dict[str, float]]
    if name.startswith("default"):
        overrides_by_head = {"with NMS": {}}  # the default recipe trains no NMS-free head
    else:
        overrides_by_head = {
            "NMS-free": {"eval.nms_iou_threshold": 0.0},
            "with NMS": {"eval.nms_iou_threshold": _PEER_NMS_IOU_THRESHOLD},
        }
    return {
        head_name: sgf_jax.evaluate(workdir, data, protocol="coco", tile=0, overrides=overrides)
        for head_name, overrides in overrides_by_head.items()
    }


def run_peer_experiment(python: str, data: str, output_directory: Path, seed: int) -> dict[str, Scores]:
    """Trains the peer in the interpreter `python` unless it has finished, and returns the scores of each head."""
    if not (output_directory / _DURATION_FILE).exists():
        _write_peer_dataset(Dataset(data), output_directory)
        script_path = Path(__file__).with_name("yolo_training.py")
        command = [python, str(script_path), str(output_directory), str(_PEER_EPOCHS), str(seed)]
        with (output_directory / "log").open("w") as log_file:
            subprocess.run(command, stdout=log_file, stderr=log_file, check=True)
    # The script writes each head's detections into a directory with that head's name.
    detection_paths = sorted(output_directory.glob("*/predictions.json"))
    return {path.parent.name: sgf_jax.score(path, data, protocol="coco") for path in detection_paths}


def _write_peer_dataset(dataset: Dataset, output_directory: Path) -> None:
    train_split = dataset.read_annotations("train")
    val_split = dataset.read_annotations("val")
    description = {
        "train": str(write_yolo_split(train_split, output_directory / "train-data")),
        "val": str(write_yolo_split(val_split, output_directory / "val-data")),
        "names": train_split.class_names,
    }
    (output_directory / "data.yaml").write_text(json.dumps(description))  # JSON is valid YAML


def main() -> None:
    """Runs each selected experiment with each seed, and prints its training time and scores."""
    experiment_names = ["peer", *TRAIN_FLAGS_BY_EXPERIMENT]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=experiment_names, default=experiment_names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--peer-python", default=sys.executable)
    args = parser.parse_args()
    for seed in args.seeds:
        for name in args.only:
            output_directory = args.out.absolute() / f"{name}-{seed}"
            if name == "peer":
                scores_by_head = run_peer_experiment(args.peer_python, args.data, output_directory, seed)
            else:
                scores_by_head = run_sgf_experiment(name, args.data, output_directory, seed)
            minutes = float((output_directory / _DURATION_FILE).read_text()) / 60
            for head_name, scores in scores_by_head.items():
                print(f"{name:15}seed {seed}  {minutes:5.1f} min  {head_name:10}{scores}", flush=True)


if __name__ == "__main__":
    main()
