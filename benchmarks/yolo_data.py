"""Converts a split to the YOLO layout, which Ultralytics reads."""

from pathlib import Path

import numpy as np

from sgf_jax.boxes.corners import corners_to_xyxy
from sgf_jax.datasets.split import Split
from sgf_jax.media.images import read_displayed_size


def write_yolo_split(split: Split, output_directory: Path) -> Path:
    """Writes `labels/` and `images/` into `output_directory`, and returns the path of `images/`.

    The images are symbolic links. Each row of a label file has a class ID, and a box's center and size as fractions of
    the image's size.
    """
    image_directory = output_directory / "images"
    label_directory = output_directory / "labels"
    image_directory.mkdir(parents=True, exist_ok=True)
    label_directory.mkdir(exist_ok=True)
    for record in split:
        image_path = Path(str(record.images["rgb"])).absolute()
        link_path = image_directory / record.name.replace("/", "-")
        if not link_path.exists():
            link_path.symlink_to(image_path)
        normalized_corners = record.annotations.corners / read_displayed_size(image_path)
        top_left, bottom_right = np.hsplit(corners_to_xyxy(normalized_corners).clip(0, 1), 2)
        centers = (top_left + bottom_right) / 2
        sizes = bottom_right - top_left
        rows = np.column_stack([record.annotations.class_ids, centers, sizes])
        np.savetxt(label_directory / f"{link_path.stem}.txt", rows, fmt="%g")
    return image_directory
