"""Builds Ultralytics' networks and data loader as benchmark peers.

Ultralytics is licensed under the AGPL and is not a dependency. Run `pip install ultralytics` to time it.
"""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_VERBOSE": "false"}  # must precede the import of Ultralytics

import numpy as np
import torch
from ultralytics.cfg import get_cfg
from ultralytics.data import build_yolo_dataset
from ultralytics.nn.tasks import DetectionModel

from benchmarks.eager import DEVICE, autocast

_NUM_CLASSES = 10  # as in `sgf_jax.benchmark`, which is not imported here because it loads JAX


def build_yolo_workload(
    model_name: str, mode: str, *, batch_size: int, image_size: int, object_count: int
) -> Callable[[], float]:
    """Returns a function that runs one inference pass or training step of a model such as `yolov10n`.

    The model is channels-last. Inference is NMS-free and has BatchNorm folded into the convolutions. Training uses the
    model's own loss, with `object_count` random boxes per image.
    """
    model: Any = DetectionModel(f"{model_name}.yaml", nc=_NUM_CLASSES, verbose=False)
    model.args = get_cfg()
    if mode == "infer":
        model = model.eval().fuse(verbose=False)
    model = model.to(DEVICE, memory_format=torch.channels_last)
    images = torch.rand(batch_size, image_size, image_size, 3, device=DEVICE).permute(0, 3, 1, 2)
    targets = _create_random_targets(batch_size, image_size, object_count)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def run_inference() -> float:
        with torch.inference_mode(), autocast():
            detections = model(images)[0]
            return detections.flatten()[0].item()  # `item` waits for the device

    def run_train_step() -> float:
        with autocast():
            loss_terms = model({"img": images, **targets})[0]
            loss = loss_terms.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_inference if mode == "infer" else run_train_step


def build_yolo_loader(
    image_directory: Path, *, num_classes: int, batch_size: int, is_cached: bool
) -> Callable[[], object]:
    """Returns a function that loads one batch of 640 x 640 mosaics. `is_cached` keeps all decoded images in memory."""
    settings: Any = get_cfg(overrides={"cache": "ram" if is_cached else False})
    class_names = {class_id: str(class_id) for class_id in range(num_classes)}
    dataset_description = {"names": class_names, "nc": num_classes, "channels": 3}
    with contextlib.redirect_stdout(io.StringIO()):
        dataset: Any = build_yolo_dataset(settings, str(image_directory), batch_size, dataset_description)
    rng = np.random.default_rng(0)

    def load_batch() -> object:
        indices = rng.integers(len(dataset), size=batch_size).tolist()
        return dataset.collate_fn([dataset[index] for index in indices])

    return load_batch


def _create_random_targets(batch_size: int, image_size: int, object_count: int) -> dict[str, torch.Tensor]:
    """Returns a batch's normalized boxes, with the size distribution of `sgf_jax.benchmark.create_random_batch`."""
    box_count = batch_size * object_count
    centers = torch.rand(box_count, 2)
    sizes = torch.empty(box_count, 2).log_normal_(mean=2.4, std=0.6) / image_size
    targets = {
        "cls": torch.randint(_NUM_CLASSES, (box_count, 1)),
        "bboxes": torch.cat([centers, sizes], dim=1),
        "batch_idx": torch.arange(box_count) // object_count,
    }
    return {key: tensor.float().to(DEVICE) for key, tensor in targets.items()}
