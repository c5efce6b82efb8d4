"""Compares a trained run with its PyTorch and ONNX exports on the validation split: AP, and the largest differences.

    python -m benchmarks.parity RUN --data DATA

All three get the same letterboxed inputs. An ONNX file has a fixed input size, so only the images with the most common
input size are used.
"""

import argparse
import collections
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Int, UInt8

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.boxes.tables import DetectionTable, EvaluationInputs
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.distributed.mesh import create_mesh
from sgf_jax.evaluation.protocols import PROTOCOLS
from sgf_jax.exports.parity import ExportRunner, ParityError, compute_parity_error
from sgf_jax.exports.to_onnx import create_onnx_runner, write_onnx
from sgf_jax.exports.torch_model import build_torch_model, create_torch_runner
from sgf_jax.inference.detector import build_detection_program
from sgf_jax.inference.evaluate import check_scorable
from sgf_jax.inference.prepared_image import PreparedImage
from sgf_jax.input_pipeline.resizing import LetterboxedImage
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import BoxPredictions, DetectionModel, Variables
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.runs.weights import load_model
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.structures import CHANNELS, ImageSize

Predictor = Callable[[UInt8[np.ndarray, "h w c"]], BoxPredictions]  # returns one image's candidates, before NMS


def create_predictors(
    model: DetectionModel, metadata: RunMetadata, variables: Variables, size: ImageSize
) -> dict[str, Predictor]:
    """Returns a predictor for inputs of `size` in each runtime, by the runtime's name."""
    mesh = create_mesh(jax.local_devices()[:1])
    detect = build_detection_program(model, mesh, metadata.config.eval.max_detections)

    def predict_in_jax(pixels: UInt8[np.ndarray, "h w c"]) -> BoxPredictions:
        (candidates,) = jax.device_get(detect(variables, pixels[None])).values()
        return candidates.select(0)

    torch_model = build_torch_model(metadata, variables)
    with tempfile.TemporaryDirectory() as directory:
        onnx_path = Path(directory, "model.onnx")
        write_onnx(torch_model, size, onnx_path)
        run_onnx = create_onnx_runner(onnx_path)
    return {
        "JAX": predict_in_jax,
        "PyTorch": create_export_predictor(create_torch_runner(torch_model)),
        "ONNX": create_export_predictor(run_onnx),
    }


def create_export_predictor(run_export: ExportRunner) -> Predictor:
    """Returns a predictor that converts the stacked uint8 channels to one float NCHW batch per modality."""

    def predict(pixels: UInt8[np.ndarray, "h w c"]) -> BoxPredictions:
        batch = np.ascontiguousarray((pixels[None] / np.float32(255)).transpose(0, 3, 1, 2))
        is_pair = batch.shape[1] > CHANNELS["rgb"]
        inputs = np.split(batch, [CHANNELS["rgb"]], axis=1) if is_pair else [batch]
        return BoxPredictions(*run_export(*inputs)).select(0)

    return predict


def convert_to_table(
    candidates: BoxPredictions,
    model: DetectionModel,
    config: ExperimentConfig,
    *,
    image: LetterboxedImage,
    image_index: int,
    dataset_class_ids: Int[np.ndarray, " classes"],
) -> DetectionTable:
    """Returns one image's detections after NMS, in source pixels and with the data set's class IDs."""
    boxes, scores, class_ids = model.apply_nms(
        candidates, config.eval.max_detections, multi_label=False, threshold=config.eval.min_score
    )
    source_boxes, visible_mask = image.map_boxes_to_source(np.asarray(boxes, float))
    corners = boxes_to_corners(source_boxes)
    table = DetectionTable.from_arrays(image_index, dataset_class_ids[np.asarray(class_ids)], corners, scores)
    return table[visible_mask]


def main() -> None:
    """Prints one line per runtime."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--data", required=True)
    args = parser.parse_args()
    metadata, variables = load_model(args.run)
    model = build_model(metadata.config, num_classes=len(metadata.class_names))
    split = Dataset(args.data).open_complete_split("val")
    dataset_class_ids = check_scorable(metadata.class_names, split)

    samples_by_size = collections.defaultdict(list)
    for record in split:
        prepared_image = PreparedImage(split.decode_images(record, model.modalities), model.modalities, metadata)
        image = prepared_image.get_letterboxed_tile()
        samples_by_size[ImageSize.from_shape(image.pixels.shape)].append((record, image))
    input_size = max(samples_by_size, key=lambda size: len(samples_by_size[size]))
    records, images = zip(*samples_by_size[input_size], strict=True)

    predictors = create_predictors(model, metadata, variables, input_size)
    parity_errors: dict[str, list[ParityError]] = {runtime: [] for runtime in predictors}
    tables: dict[str, list[DetectionTable]] = {runtime: [] for runtime in predictors}
    for index, image in enumerate(images):
        candidates_by_runtime = {runtime: predict(image.pixels) for runtime, predict in predictors.items()}
        for runtime, candidates in candidates_by_runtime.items():
            parity_errors[runtime].append(compute_parity_error(candidates_by_runtime["JAX"], candidates))
            table = convert_to_table(
                candidates, model, metadata.config, image=image, image_index=index, dataset_class_ids=dataset_class_ids
            )
            tables[runtime].append(table)

    print(f"{len(images)} images at {input_size.width} x {input_size.height}")
    annotations = [record.annotations for record in records]
    image_sizes = [record.size for record in records]
    evaluate = PROTOCOLS["dota" if model.rotated else "coco"]
    for runtime in predictors:
        detections = DetectionTable.concatenate(tables[runtime])
        scores = evaluate(EvaluationInputs.from_annotations(split.class_names, annotations, image_sizes, detections))
        max_error = ParityError(*np.max(parity_errors[runtime], axis=0))
        print(f"{runtime:8}AP {scores.overall['AP']:.4f}  AP50 {scores.overall['AP50']:.4f}  {max_error}")


if __name__ == "__main__":
    main()
