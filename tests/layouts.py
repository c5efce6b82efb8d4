"""Writes one small data set in each annotation format, with the directory layout of that format's tools.

Every `write_*` function that takes `root` and `rotated` writes the images of `generate_samples` as two splits.
"""

import json
from typing import NamedTuple

import numpy as np
from PIL import Image

from sgf_jax.boxes.corners import boxes_to_corners, corners_to_xyxy
from sgf_jax.structures import ImageSize
from tests.samples import format_polygon, format_xml, write_pair

CLASS_NAMES = ("car", "truck", "bus")
SIZE = ImageSize(width=160, height=100)

_SPLIT_NAMES = ("train", "val")
_OBJECT_COUNTS = (4, 3, 0)  # per image of a split
_VISDRONE_CATEGORIES = {"car": 4, "truck": 6, "bus": 9}
_UAVDT_SEQUENCES = {"train": "M0101", "val": "M0203"}  # M0203 is in UAVDT's test split


class SampleImage(NamedTuple):
    name: str  # the file's stem
    pixels: np.ndarray
    names: list  # each object's class name
    boxes: np.ndarray  # cx, cy, width, height, and the angle in radians

    @property
    def corners(self):
        return boxes_to_corners(self.boxes)

    @property
    def xywh_boxes(self):
        """Left, top, width and height, before rotation."""
        centers = self.boxes[:, :2]
        box_sizes = self.boxes[:, 2:4]
        return np.column_stack([centers - box_sizes / 2, box_sizes])


def generate_samples(split, rotated=False):
    """Yields three images of noise, of which the last is background. The seed is the length of the name `split`."""
    rng = np.random.default_rng(len(split))
    for image_number, object_count in enumerate(_OBJECT_COUNTS, start=1):
        centers = rng.integers(20, 80, size=(object_count, 2))
        box_sizes = 2 * rng.integers(3, 15, size=(object_count, 2))
        angles = rng.uniform(-1.5, 1.5, size=object_count)
        pixels = rng.integers(0, 256, size=(SIZE.height, SIZE.width, 3), dtype=np.uint8)
        yield SampleImage(
            name=f"img{image_number:06}",
            pixels=pixels,
            names=[CLASS_NAMES[index % len(CLASS_NAMES)] for index in range(object_count)],
            boxes=np.column_stack([centers, box_sizes, angles if rotated else np.zeros(object_count)]),
        )


def write_file(path, content):
    """Writes an image array, bytes or text, creating any parent directories, and returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        path.write_bytes(content.encode())
    return path


def format_table(rows, separator=" "):
    """Returns a line of text for each row of strings and numbers."""
    lines = []
    for row in rows:
        cells = [cell if isinstance(cell, str) else f"{cell:.12g}" for cell in row]
        lines.append(separator.join(cells) + "\n")
    return "".join(lines)


def write_visdrone(root, rotated):
    """The format has no rotated boxes, so `rotated` is ignored."""
    for split in _SPLIT_NAMES:
        directory = root / f"VisDrone2019-DET-{split}"
        for sample in generate_samples(split):
            rows = [
                (*box, 1, _VISDRONE_CATEGORIES[class_name], 0, 0)
                for box, class_name in zip(sample.xywh_boxes, sample.names, strict=True)
            ]
            write_file(directory / f"images/{sample.name}.jpg", sample.pixels)
            write_file(directory / f"annotations/{sample.name}.txt", format_table(rows, separator=","))


def write_uavdt(root, rotated, frame_directory="UAV-benchmark-M/{}", label_prefix="UAV-benchmark-MOTD_v1.0/GT/{}_gt"):
    """The format has no rotated boxes, so `rotated` is ignored. The val samples become the test split."""
    for split, sequence in _UAVDT_SEQUENCES.items():
        rows_by_track = {}
        for frame_number, sample in enumerate(generate_samples(split), start=1):
            write_file(root / frame_directory.format(sequence) / f"{sample.name}.jpg", sample.pixels)
            for track_id, box in enumerate(sample.xywh_boxes):
                category = CLASS_NAMES.index(sample.names[track_id]) + 1
                rows_by_track.setdefault(track_id, []).append((frame_number, track_id, *box, 1, 1, category))
        rows = [row for track_rows in rows_by_track.values() for row in track_rows]
        prefix = label_prefix.format(sequence)
        write_file(root / f"{prefix}_whole.txt", format_table(rows, separator=","))
        write_file(root / f"{prefix}_ignore.txt", "")
        write_file(root / f"{prefix}.txt", "for tracking")


def write_uavdt_by_sequence(root, rotated):
    write_uavdt(root, rotated, frame_directory="{}/img1", label_prefix="{}/gt/gt")


def write_dronevehicle(root, rotated):
    for split in _SPLIT_NAMES:
        for sample in generate_samples(split, rotated):
            xml = format_xml(*map(format_polygon, sample.names, sample.corners), size=SIZE)
            infrared = sample.pixels[..., 0]
            write_pair(root, split, sample.name, sample.pixels, infrared, xml)


def write_dota(root, rotated, image_directory="{}/images", label_directory="{}/labelTxt"):
    for split in _SPLIT_NAMES:
        for sample in generate_samples(split, rotated):
            rows = [
                (*corners.ravel(), class_name, 0)
                for corners, class_name in zip(sample.corners, sample.names, strict=True)
            ]
            text = "imagesource:GoogleEarth\ngsd:0.1\n" + format_table(rows)
            write_file(root / image_directory.format(split) / f"{sample.name}.png", sample.pixels)
            write_file(root / label_directory.format(split) / f"{sample.name}.txt", text)


def write_dota_with_split_subdirectories(root, rotated):
    write_dota(root, rotated, image_directory="images/{}", label_directory="labelTxt/{}")


def _create_yolo_rows(sample, rotated):
    coordinates = (sample.corners / SIZE).reshape(-1, 8) if rotated else sample.boxes[:, :4] / (*SIZE, *SIZE)
    return [(CLASS_NAMES.index(class_name), *row) for class_name, row in zip(sample.names, coordinates, strict=True)]


def _write_yolo_files(
    root, rotated, image_directory, label_directory, exported_names=_SPLIT_NAMES, create_rows=_create_yolo_rows
):
    """The directories are format strings for the splits' `exported_names`. Background images get no label file."""
    for split, exported_name in zip(_SPLIT_NAMES, exported_names, strict=True):
        for sample in generate_samples(split, rotated):
            write_file(root / image_directory.format(exported_name) / f"{sample.name}.jpg", sample.pixels)
            if sample.names:
                text = format_table(create_rows(sample, rotated))
                write_file(root / label_directory.format(exported_name) / f"{sample.name}.txt", text)


def write_yolo(root, rotated):
    _write_yolo_files(root, rotated, image_directory="images/{}", label_directory="labels/{}")
    names = "".join(f"  {class_id}: {name}\n" for class_id, name in enumerate(CLASS_NAMES))
    paths = "path: ../datasets/drones\ntrain: images/train\nval: [images/val]\ntest:\n"
    write_file(root / "drones.yaml", f"{paths}names:\n{names}")


def write_roboflow_yolo(root, rotated):
    def create_polygon_rows(sample, rotated):
        """Rotated boxes become closed polygons. Otherwise, one box becomes a triangle that it bounds."""
        rows = _create_yolo_rows(sample, rotated)
        if rotated:
            return [(class_id, x, y, *others, x, y) for class_id, x, y, *others in rows]
        class_id, *_ = rows[1]
        x1, y1, x2, y2 = corners_to_xyxy(sample.corners / SIZE)[1]
        rows[1] = (class_id, x1, y1, x2, (y1 + y2) / 2, (x1 + x2) / 2, y2)
        return rows

    _write_yolo_files(
        root,
        rotated,
        image_directory="{}/images",
        label_directory="{}/labels",
        exported_names=("train", "valid"),
        create_rows=create_polygon_rows,
    )
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write_file(root / "data.yaml", f"{paths}\nnc: 3\nnames: {list(CLASS_NAMES)}\n\nroboflow:\n  version: 1\n")


def write_cvat_yolo(root, rotated):
    def create_rows_with_track_ids(sample, rotated):
        return [(*row, track_id) for track_id, row in enumerate(_create_yolo_rows(sample, rotated))]

    exported_names = ("Train", "Validation")
    _write_yolo_files(
        root,
        rotated,
        image_directory="images/{}",
        label_directory="labels/{}",
        exported_names=exported_names,
        create_rows=create_rows_with_track_ids,
    )
    for split, exported_name in zip(_SPLIT_NAMES, exported_names, strict=True):
        lines = [f"data/images/{exported_name}/{sample.name}.jpg\n" for sample in generate_samples(split)]
        write_file(root / f"{exported_name}.txt", "".join(lines))
    names = dict(enumerate(CLASS_NAMES))
    write_file(root / "data.yaml", f"Train: Train.txt\nValidation: Validation.txt\nnames: {names}\npath: .\n")


def write_cvat_darknet(root, rotated):
    _write_yolo_files(
        root, rotated, image_directory="obj_{}_data", label_directory="obj_{}_data", exported_names=("train", "valid")
    )
    write_file(root / "obj.names", "\n".join(CLASS_NAMES))


def create_coco_document(split, rotated, category_ids=(7, 3, 90), has_parent_category=False, file_name_prefix=""):
    """Returns the content of a COCO file. `category_ids` are those of `CLASS_NAMES`, in that order."""
    categories = [
        {"id": category_id, "name": name, "supercategory": "drones"}
        for category_id, name in zip(category_ids, CLASS_NAMES, strict=True)
    ]
    if has_parent_category:
        categories.insert(0, {"id": 0, "name": "drones", "supercategory": "none"})
    images = []
    annotations = []
    for image_id, sample in enumerate(generate_samples(split, rotated)):
        file_name = f"{file_name_prefix}{sample.name}.jpg"
        images.append({"id": image_id, "file_name": file_name, "width": SIZE.width, "height": SIZE.height})
        angles = sample.boxes[:, 4]
        for class_name, box, angle in zip(sample.names, sample.xywh_boxes.tolist(), angles, strict=True):
            annotation = {
                "id": len(annotations),
                "image_id": image_id,
                "category_id": category_ids[CLASS_NAMES.index(class_name)],
                "bbox": box,
                "iscrowd": 0,
                "segmentation": [],
                "attributes": {"occluded": False, "rotation": np.degrees(angle) % 360},
            }
            annotations.append(annotation)
    return {"categories": categories, "images": images, "annotations": annotations}


def _write_coco_files(root, rotated, image_directory, json_path, exported_names, **document_options):
    """`image_directory` and `json_path` are format strings for the splits' `exported_names`."""
    for split, exported_name in zip(_SPLIT_NAMES, exported_names, strict=True):
        for sample in generate_samples(split, rotated):
            write_file(root / image_directory.format(exported_name) / f"{sample.name}.jpg", sample.pixels)
        document = create_coco_document(split, rotated, **document_options)
        write_file(root / json_path.format(exported_name), json.dumps(document, indent=1))


def write_coco(root, rotated):
    _write_coco_files(
        root,
        rotated,
        image_directory="{}",
        json_path="annotations/instances_{}.json",
        exported_names=("train2017", "val2017"),
    )
    write_file(root / "annotations/captions_val2017.json", json.dumps(create_coco_document("val", rotated)))


def write_cvat_coco(root, rotated):
    _write_coco_files(
        root,
        rotated,
        image_directory="images/{}",
        json_path="annotations/instances_{}.json",
        exported_names=("Train", "Validation"),
    )


def write_roboflow_coco(root, rotated):
    _write_coco_files(
        root,
        rotated,
        image_directory="{}",
        json_path="{}/_annotations.coco.json",
        exported_names=("train", "valid"),
        category_ids=(1, 2, 3),
        has_parent_category=True,
    )


def write_coco_with_windows_paths(root, rotated):
    _write_coco_files(
        root,
        rotated,
        image_directory="images/{}",
        json_path="{}.json",
        exported_names=_SPLIT_NAMES,
        file_name_prefix="C:\\Users\\pilot\\",
    )


AXIS_ALIGNED_WRITERS = [write_visdrone, write_uavdt, write_uavdt_by_sequence]
ROTATED_WRITERS = [
    write_dronevehicle,
    write_dota,
    write_dota_with_split_subdirectories,
    write_yolo,
    write_roboflow_yolo,
    write_cvat_yolo,
    write_cvat_darknet,
    write_coco,
    write_cvat_coco,
    write_roboflow_coco,
    write_coco_with_windows_paths,
]
