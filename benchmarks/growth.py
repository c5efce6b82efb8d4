"""Measures how the time and peak memory of `sgf` commands grow with the size of the data set.

    python -m benchmarks.growth

The data is generated, up to the size of UAVDT and of DroneVehicle's test split.
"""

import tempfile
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from benchmarks.commands import measure_command
from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.datasets.readers import dronevehicle, uavdt
from sgf_jax.formats.interface import ImageDetections
from sgf_jax.formats.registry import open_writer
from sgf_jax.outputs import OutputDirectory
from sgf_jax.structures import UNKNOWN_SIZE

_SIZE_FRACTIONS = (0.25, 0.5, 1.0)

# At full size, these give UAVDT's 800,000 annotations.
_UAVDT_SEQUENCE_COUNT = 40
_FRAMES_PER_SEQUENCE = 1000
_OBJECTS_PER_FRAME = 20
# The columns of a UAVDT ground-truth file after the frame and track numbers. Each range excludes its upper bound.
_UAVDT_COLUMN_RANGES = {
    "left": (0, 980),
    "top": (0, 500),
    "width": (15, 60),
    "height": (15, 60),
    "out_of_view": (1, 2),
    "occlusion": (1, 2),
    "category": (1, 4),
}

_DRONEVEHICLE_PAIR_COUNT = 8980
_OBJECTS_PER_PAIR = 18
_DRONEVEHICLE_IMAGE_SHAPE = (712, 840, 3)
# The center, side lengths and angle of boxes inside the images' 100-pixel white border.
_MIN_ROTATED_BOX = (100, 100, 40, 18, -1.5)
_MAX_ROTATED_BOX = (740, 612, 70, 28, 1.5)

_BOX_NOISE_STD = (1, 1, 1, 1, 0.05)  # in pixels, and in radians for a rotated box's angle


def create_noisy_detections(
    stem: str, boxes: Float[np.ndarray, "n box"], class_ids: Int[np.ndarray, " n"], rng: np.random.Generator
) -> ImageDetections:
    """Returns two detections per ground-truth box, with Gaussian noise on the coordinates and with random scores."""
    repeated_boxes = np.tile(boxes, (2, 1))
    detection_count, coordinate_count = repeated_boxes.shape
    noise = rng.normal(scale=_BOX_NOISE_STD[:coordinate_count], size=repeated_boxes.shape)
    descending_scores = np.sort(rng.random(detection_count))[::-1]
    return ImageDetections(
        name=f"{stem}.jpg",
        stem=stem,
        size=UNKNOWN_SIZE,
        boxes=repeated_boxes + noise,
        scores=descending_scores,
        labels=np.tile(class_ids, 2),
    )


def write_uavdt(root_directory: Path, size_fraction: float) -> None:
    """Writes annotations without images into `root_directory/data`, and detections into `root_directory/dota`."""
    rng = np.random.default_rng(0)
    annotation_directory = root_directory / "data/GT"
    annotation_directory.mkdir(parents=True)
    frame_numbers = np.repeat(np.arange(1, _FRAMES_PER_SEQUENCE + 1), _OBJECTS_PER_FRAME)
    track_numbers = frame_numbers  # scoring ignores them
    lower_bounds, upper_bounds = np.transpose(list(_UAVDT_COLUMN_RANGES.values()))
    output_directory = OutputDirectory(root_directory, command="predict")
    with open_writer(output_directory, "dota", uavdt.CLASS_NAMES) as write_detections:
        for sequence_index in range(round(_UAVDT_SEQUENCE_COUNT * size_fraction)):
            sequence_name = f"M9{sequence_index:03}"
            columns = rng.integers(lower_bounds, upper_bounds, (len(frame_numbers), len(_UAVDT_COLUMN_RANGES)))
            rows = np.column_stack([frame_numbers, track_numbers, columns])
            # Every seventh box, at three times its width and height, is also an ignored region.
            ignored_rows = rows[::7] * (1, 1, 1, 1, 3, 3, 1, 1, 1)
            for suffix, file_rows in (("whole", rng.permutation(rows)), ("ignore", ignored_rows)):
                np.savetxt(annotation_directory / f"{sequence_name}_gt_{suffix}.txt", file_rows, "%d", delimiter=",")
            for frame_number, frame_columns in enumerate(np.split(columns, _FRAMES_PER_SEQUENCE), start=1):
                left, top, width, height, _, _, category = frame_columns.T
                boxes = np.column_stack([left, top, left + width, top + height])
                stem = f"{sequence_name}/img{frame_number:06}"
                write_detections(create_noisy_detections(stem, boxes, class_ids=category - 1, rng=rng))


def write_dronevehicle(root_directory: Path, size_fraction: float) -> None:
    """Writes a test split into `root_directory/data`, and detections into `root_directory/dota`.

    All images are hard links to one JPEG file, which is as large as the real ones.
    """
    rng = np.random.default_rng(0)
    image_path = root_directory / "noise.jpg"
    Image.fromarray(rng.integers(0, 256, _DRONEVEHICLE_IMAGE_SHAPE, np.uint8)).save(image_path, quality=40)
    rgb_directory = root_directory / "data/test/testimg"
    infrared_directory = root_directory / "data/test/testimgr"
    annotation_directory = root_directory / "data/test/testlabelr"
    for directory in (rgb_directory, infrared_directory, annotation_directory):
        directory.mkdir(parents=True)
    output_directory = OutputDirectory(root_directory, command="predict")
    with open_writer(output_directory, "dota", dronevehicle.CLASS_NAMES) as write_detections:
        for pair_index in range(round(_DRONEVEHICLE_PAIR_COUNT * size_fraction)):
            stem = f"{pair_index:05}"
            boxes = rng.uniform(_MIN_ROTATED_BOX, _MAX_ROTATED_BOX, (_OBJECTS_PER_PAIR, 5))
            class_ids = rng.integers(len(dronevehicle.CLASS_NAMES), size=_OBJECTS_PER_PAIR)
            (annotation_directory / f"{stem}.xml").write_text(_format_dronevehicle_xml(boxes, class_ids))
            (rgb_directory / f"{stem}.jpg").hardlink_to(image_path)
            (infrared_directory / f"{stem}.jpg").hardlink_to(image_path)
            write_detections(create_noisy_detections(stem, boxes, class_ids, rng))


def _format_dronevehicle_xml(boxes: Float[np.ndarray, "n 5"], class_ids: Int[np.ndarray, " n"]) -> str:
    objects = []
    for class_id, corners in zip(class_ids, boxes_to_corners(boxes).round(), strict=True):
        polygon = ""
        for index, (x, y) in enumerate(corners, start=1):
            polygon += f"<x{index}>{x}</x{index}><y{index}>{y}</y{index}>"
        class_name = dronevehicle.CLASS_NAMES[class_id]
        objects.append(f"<object><name>{class_name}</name><polygon>{polygon}</polygon></object>")
    return f"<annotation>{''.join(objects)}</annotation>"


def _measure_commands(root_directory: Path, *, has_images: bool) -> list[str]:
    """Returns a table cell with the time and peak memory of each command on the data in `root_directory`."""
    data_directory = root_directory / "data"
    arguments_by_command = {
        "score": [root_directory / "dota", f"--data={data_directory}"],
        "inspect": [data_directory, f"--out={root_directory / 'samples'}"],
    }
    if has_images:
        arguments_by_command["prepare"] = [data_directory, f"--out={root_directory / 'records'}"]
    cells = []
    for command_name, arguments in arguments_by_command.items():
        usage = measure_command(command_name, *arguments)
        cells.append(f"{command_name} {usage.seconds:5.1f} s {usage.gigabytes:.2f} GB")
    return cells


def main() -> None:
    """Prints a line for each data set and size."""
    for dataset_name, write_dataset in (("UAVDT", write_uavdt), ("DroneVehicle", write_dronevehicle)):
        for size_fraction in _SIZE_FRACTIONS:
            with tempfile.TemporaryDirectory() as temporary_directory:
                root_directory = Path(temporary_directory)
                write_dataset(root_directory, size_fraction)
                cells = _measure_commands(root_directory, has_images=dataset_name == "DroneVehicle")
            print(f"{dataset_name:13}{size_fraction:5.0%}", *cells, sep="   ", flush=True)


if __name__ == "__main__":
    main()
