"""Trains Ultralytics' YOLOv10-N from scratch, and saves each head's detections on the val split.

    python yolo_training.py DIRECTORY EPOCHS SEED

DIRECTORY contains data.yaml, and receives all output. This script does not import sgf-jax, so it can run in a separate
environment.
"""

import os
import sys
import time
from pathlib import Path


def train_and_predict(directory: Path, epochs: int, seed: int) -> None:
    """Writes the training time to `directory/seconds`, and the detections to `directory/HEAD/predictions.json`."""
    start_time = time.perf_counter()
    core_count = len(os.sched_getaffinity(0))
    # These variables must be set before Ultralytics is imported.
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": str(directory), "OMP_NUM_THREADS": str(core_count)}

    from ultralytics import YOLO, utils

    utils.torch_utils.NUM_THREADS = core_count  # the default leaves one core idle
    (utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # prevents a font download
    common_options = dict(data=directory / "data.yaml", project=directory, plots=False, exist_ok=True, batch=8)
    YOLO("yolov10n.yaml").train(
        epochs=epochs,
        seed=seed,
        pretrained=False,
        cache="ram",
        val=False,
        amp=False,
        optimizer="AdamW",
        lr0=0.002,
        momentum=0.9,
        warmup_epochs=1,
        warmup_bias_lr=0,
        close_mosaic=2,
        nbs=8,
        **common_options,
    )
    (directory / "seconds").write_text(str(time.perf_counter() - start_time))
    for head_name, nms_option in (("NMS-free", False), ("with NMS", None)):
        model = YOLO(directory / "train/weights/last.pt")
        model.val(imgsz=1024, max_det=1000, nms=nms_option, save_json=True, name=head_name, **common_options)


if __name__ == "__main__":
    directory_argument, epochs_argument, seed_argument = sys.argv[1:]
    train_and_predict(Path(directory_argument), epochs=int(epochs_argument), seed=int(seed_argument))
