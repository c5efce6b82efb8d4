"""Small generated data sets in the real layouts, and tiny configs to train on them."""

import shutil
from typing import NamedTuple

import numpy as np
from PIL import Image

from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy
from sgf_jax.boxes.tables import DetectionTable, EvaluationInputs
from sgf_jax.cli.main import run
from sgf_jax.datasets.scenes import CLASS_NAMES, generate_scene
from sgf_jax.schema.loading import load_config
from sgf_jax.structures import Annotations, ImageSize

SPLITS = {"train": 8, "val": 5}  # with four devices, five images leave an incomplete last batch


class TinyConfig(NamedTuple):
    """A shipped config, with overrides that make it compile and train quickly."""

    config: str
    overrides: dict

    @property
    def flags(self):
        override_flags = [f"--config.{name}={value}" for name, value in self.overrides.items()]
        return [f"--config={self.config}", *override_flags]

    def load_config(self, **changes):
        """In the keywords, a double underscore stands for a dot: `train__steps=2`."""
        dotted_changes = {name.replace("__", "."): value for name, value in changes.items()}
        return load_config(self.config, self.overrides | dotted_changes)


# No field is chosen from the data, and only the last step validates.
_SHORT_RUN = {
    "train.steps": 4,
    "train.batch_size": 4,
    "train.image_size": 64,
    "train.source_size": 0,
    "train.crops_per_image": 1.0,
    "train.validate_every": 0,
    "train.log_every": 1,
    "optimizer.effective_batch_size": 4,
    "eval.image_size": 96,
}
SFFNET = TinyConfig(
    config="sffnet:n",
    overrides={
        **_SHORT_RUN,
        "model.depth": 0.1,
        "model.width": 0.125,
        "model.one_to_one": True,
        "eval.nms_iou_threshold": 0.0,
        "augment.mosaic": 1.0,
        "augment.object_crops": 0.0,
        "augment.any_heading": 0.0,
        "optimizer.name": "sgd",  # it compiles fastest, and its update can be computed by hand
        "optimizer.ema_decay": 0.9999,
        "optimizer.ema_warmup_updates": 2000.0,
    },
)
SGFNET = TinyConfig(
    config="sgfnet:r18",
    overrides={
        **_SHORT_RUN,
        "model.backbone_weights": "",
        "model.width": 16,
        "model.attention.layers": 1,
        "optimizer.first_stage_fraction": 0.75,
        "eval.min_score": 0.0,
        "eval.max_detections": 20,
    },
)


def generate_scenes(split, paired):
    """Yields the name and the 96 x 96 scene of each image of a split."""
    for index in range(SPLITS[split]):
        rng = np.random.default_rng([index, len(split)])
        yield f"{index:05}", generate_scene(rng, size=96, paired=paired)


def write_visdrone(root):
    """Each image also gets one ignored region."""
    category_ids = {"car": 4, "van": 5, "truck": 6, "bus": 9}
    for split in SPLITS:
        image_directory = root / f"VisDrone2019-DET-{split}/images"
        annotation_directory = root / f"VisDrone2019-DET-{split}/annotations"
        image_directory.mkdir(parents=True)
        annotation_directory.mkdir()
        for name, scene in generate_scenes(split, paired=False):
            Image.fromarray(scene.rgb).save(image_directory / f"{name}.jpg")
            boxes = corners_to_xyxy(boxes_to_corners(scene.boxes)).round().astype(int)
            rows = [
                f"{x1},{y1},{x2 - x1},{y2 - y1},1,{category_ids[CLASS_NAMES[class_id]]},0,0\n"
                for (x1, y1, x2, y2), class_id in zip(boxes, scene.class_ids, strict=True)
            ]
            (annotation_directory / f"{name}.txt").write_text("".join(rows) + "0,0,9,9,0,0,0,0\n")
    return root


def write_dronevehicle(root):
    for split in SPLITS:
        for name, scene in generate_scenes(split, paired=True):
            objects = [
                format_polygon(CLASS_NAMES[class_id], corners)
                for class_id, corners in zip(scene.class_ids, boxes_to_corners(scene.boxes), strict=True)
            ]
            write_pair(root, split, name, scene.rgb, scene.infrared[..., 0], format_xml(*objects, size=(96, 96)))
    return root


def write_pair(root, split, name, rgb, infrared, annotation_xml):
    """Writes one image pair and its annotations in DroneVehicle's layout."""
    rgb_path = root / split / f"{split}img/{name}.jpg"
    infrared_path = root / split / f"{split}imgr/{name}.jpg"
    annotation_path = root / split / f"{split}labelr/{name}.xml"
    for path in (rgb_path, infrared_path, annotation_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rgb).save(rgb_path)
    Image.fromarray(infrared).convert("RGB").save(infrared_path)
    annotation_path.write_text(annotation_xml)


def format_polygon(name, corners):
    """Returns one object in DroneVehicle's XML."""
    points = "".join(f"<x{i}>{x}</x{i}><y{i}>{y}</y{i}>" for i, (x, y) in enumerate(corners, start=1))
    return f"<object><name>{name}</name><polygon>{points}</polygon></object>"


def format_xml(*objects, size=(840, 712)):
    width, height = size
    return f"<annotation><size><width>{width}</width><height>{height}</height></size>{''.join(objects)}</annotation>"


def annotate_with_predictions(directory, visdrone, root_directory, formats=("visdrone",)):
    """Returns a copy of the val split whose annotations are every seventh box that the run in `directory` predicts.

    An untrained model would otherwise score 0. The predictions are written into `root_directory`/out.
    """
    data = shutil.copytree(visdrone / "VisDrone2019-DET-val", root_directory / "VisDrone2019-DET-val")
    flags = [f"--out={root_directory / 'out'}", "--threshold=0", *(f"--format={name}" for name in formats)]
    assert run(["predict", str(directory), str(data / "images"), *flags]) == 0
    score_column = 4
    for path in (root_directory / "out/visdrone").iterdir():
        rows = np.loadtxt(path, delimiter=",")[::7]
        rows[:, score_column] = 1
        np.savetxt(data / "annotations" / path.name, rows.round(), fmt="%d", delimiter=",")
    return data


def convert_to_corners(boxes):
    """Returns the corners of a list of axis-aligned or rotated boxes, which may be empty."""
    return boxes_to_corners(np.array(boxes, float)) if len(boxes) else np.zeros((0, 4, 2))


def create_annotations(boxes, class_ids=None, difficult=False, ignored_regions=()):
    """By default, all objects are of class 0."""
    class_ids = class_ids or [0] * len(boxes)
    return Annotations.from_arrays(
        convert_to_corners(boxes), class_ids, difficult=difficult, ignored_regions=ignored_regions
    )


class ImageCase(NamedTuple):
    """One image's annotations and detections. By default, the detections are of class 0, with decreasing scores."""

    annotations: Annotations
    boxes: object = ()
    class_ids: list | None = None
    scores: object = None


def create_evaluation_inputs(images, size=(0, 0)):
    """Returns the `EvaluationInputs` of a list of `ImageCase`."""
    tables = []
    for image_index, image in enumerate(images):
        scores = np.linspace(0.9, 0.5, len(image.boxes)) if image.scores is None else image.scores
        tables.append(
            DetectionTable.from_arrays(image_index, image.class_ids or 0, convert_to_corners(image.boxes), scores)
        )
    return EvaluationInputs.from_annotations(
        class_names=["car", "bus", "van"],
        annotations=[image.annotations for image in images],
        image_sizes=[ImageSize(*size)] * len(images),
        detections=DetectionTable.concatenate(tables),
    )


def read_file_contents(directory):
    """Returns the bytes of each file that is not hidden, by its relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}
