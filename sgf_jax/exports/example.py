"""Runs model.onnx on an image or an RGB-infrared pair, and prints one JSON line per detection.

    python example.py RGB [INFRARED]

It needs NumPy and ONNX Runtime, and Pillow to read the files.
"""

import json
import os
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # must be set before onnxruntime is imported

import numpy as np
import onnxruntime
from sgf_portable.postprocessing import finish
from sgf_portable.preprocessing import prepare
from sgf_portable.settings import SETTINGS_FILE

EXPORT_DIRECTORY = Path(__file__).parent
MIN_FALSE_COLOR_CHROMA = 40  # the median of max(R, G, B) - min(R, G, B), which is about 0 in a grayscale image

settings = json.loads((EXPORT_DIRECTORY / SETTINGS_FILE).read_bytes())
session = onnxruntime.InferenceSession(EXPORT_DIRECTORY / "model.onnx", providers=["CPUExecutionProvider"])


def detect(
    rgb: np.ndarray | None = None, infrared: np.ndarray | None = None, threshold: float = 0.25
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the boxes, scores and class IDs in uint8 images. Boxes are in the pixels of the source image."""
    _, _, input_height, input_width = session.get_inputs()[0].shape
    prepared_image = prepare(settings, rgb, infrared, canvas=(input_width, input_height))
    batches = dict(zip(settings["cameras"], prepared_image.inputs, strict=True))
    tile_outputs = []
    for index in range(len(prepared_image.tiles)):  # the model's batch size is 1
        tile_inputs = {modality: batch[index : index + 1] for modality, batch in batches.items()}
        tile_outputs.append(session.run(None, tile_inputs))
    boxes, scores, class_ids = (np.concatenate(arrays) for arrays in zip(*tile_outputs, strict=True))
    return finish(settings, prepared_image, boxes, scores, class_ids, threshold=threshold)


def read_image(path: str, modality: str) -> np.ndarray:
    """Returns an image file as a uint8 array. Exits if the file needs a conversion that this example lacks."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith(("I", "F")):
        sys.exit(f"{path} has more than 8 bits per pixel. Rescale its 0.05th to 99.95th percentile to 0..255 first.")
    rgb = np.asarray(image.convert("RGB"))
    if modality == "rgb":
        return rgb
    if np.median(np.ptp(rgb, axis=2)) >= MIN_FALSE_COLOR_CHROMA:
        sys.exit(f"{path} is in false color. Save it with the white-hot palette.")
    return np.asarray(image.convert("L"))


def main() -> None:
    """Prints the detections in the files on the command line."""
    paths = sys.argv[1:]
    if not paths:
        sys.exit(__doc__)
    images = {modality: read_image(path, modality) for modality, path in zip(settings["cameras"], paths, strict=False)}
    boxes, scores, class_ids = detect(rgb=images.get("rgb"), infrared=images.get("infrared"))
    for box, score, class_id in zip(boxes, scores, class_ids, strict=True):
        print(json.dumps({"label": settings["classes"][class_id], "score": float(score), "box": box.tolist()}))


if __name__ == "__main__":
    main()
