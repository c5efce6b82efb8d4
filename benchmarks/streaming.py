"""Measures `sgf predict` end to end: its throughput against the network's alone, its memory, and its startup time.

    python -m benchmarks.streaming RUN PHOTOS [--only rate|memory|start]

The videos and the large image are generated from the directory PHOTOS, whose images should all have one size.
"""

import argparse
import fractions
import functools
import operator
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from sgf_jax.cli.process import configure_process

if __name__ == "__main__":
    configure_process()  # as the command does, before the libraries below are imported

import cv2
import numpy as np

from benchmarks.commands import measure_command
from sgf_jax import Detector
from sgf_jax.inference.predict import predict
from sgf_jax.media.files import IMAGE_SUFFIXES, list_files
from sgf_jax.media.images import ImageArray, read_image
from sgf_jax.media.video import VideoWriter
from sgf_jax.ops.backend import get_max_batches_in_flight
from sgf_jax.prefetch import prefetch_map
from sgf_jax.schema.defaults import DEFAULT_THRESHOLD
from sgf_jax.structures import ImageSize

_FRAME_COUNT = 150
_REPETITION_COUNT = 3
_STARTUP_REPETITION_COUNT = 5
_FRAME_RATE = 30
_PAN_DISTANCE = 200  # pixels
_PAN_SPEED = 3  # pixels per frame


def write_panning_video(path: Path, photo_path: Path, frame_count: int, size: ImageSize) -> Path:
    """Writes a video that pans back and forth over a photo, and returns `path`."""
    scene = cv2.resize(read_image(photo_path), (size.width + _PAN_DISTANCE, size.height))
    writer = VideoWriter(path, fractions.Fraction(_FRAME_RATE))
    for frame_index in range(frame_count):
        left = abs(_PAN_SPEED * frame_index % (2 * _PAN_DISTANCE) - _PAN_DISTANCE)
        image = scene[:, left : left + size.width].copy()
        writer.write(writer.convert_image(image), seconds=frame_index / _FRAME_RATE)
    writer.close()
    return path


def measure_throughput(run: str, photo_paths: Sequence[Path], work_directory: Path) -> None:
    """Prints the images per second of `predict` and of the network alone, for a directory and for a video."""
    detector = Detector.load(run)
    video_size = ImageSize(width=1920, height=1080)
    video_path = write_panning_video(work_directory / "flight.mp4", photo_paths[0], _FRAME_COUNT, video_size)
    blank_frame = np.zeros((video_size.height, video_size.width, 3), np.uint8)
    output_directory = work_directory / "results"
    _compare_throughput("directory", detector, photo_paths[:_FRAME_COUNT], read_image(photo_paths[0]), output_directory)
    _compare_throughput("1080p video", detector, [video_path], blank_frame, output_directory)


def measure_memory(run: str, photo_paths: Sequence[Path], work_directory: Path) -> None:
    """Prints the time and the peak memory for a small and a large image, and for a short and a long video.

    Small network inputs keep this fast, and leave the source's pixels as the largest part of the memory.
    """
    photo = read_image(photo_paths[0])
    image_paths = [work_directory / "small.jpg", work_directory / "map.jpg"]
    images = [cv2.resize(photo, (1500, 1500)), np.tile(cv2.resize(photo, (1000, 1000)), (10, 10, 1))]
    for path, image in zip(image_paths, images, strict=True):
        cv2.imwrite(str(path), image)
    video_paths = [
        write_panning_video(work_directory / f"{frame_count}.mp4", photo_paths[0], frame_count, ImageSize(640, 360))
        for frame_count in (500, 5000)
    ]
    output_flag = f"--out={work_directory / 'results'}"
    cases = [(image_paths, ["--tile=1024"]), (video_paths, ["--tile=0", "--config.eval.image_size=128"])]
    for paths, flags in cases:
        measure_command("predict", run, paths[0], output_flag, *flags)  # fills the compilation cache
        for path in paths:
            usage = measure_command("predict", run, path, output_flag, *flags)
            print(f"{path.name:14}{usage.seconds:6.1f} s {1000 * usage.gigabytes:6.0f} MB", flush=True)


def measure_startup(run: str, photo_paths: Sequence[Path], work_directory: Path) -> None:
    """Prints the wall time of `sgf --help`, and of `sgf predict` on one photo."""
    for argv in (["--help"], ["predict", run, str(photo_paths[0]), f"--out={work_directory / 'results'}"]):
        measure_command(*argv)  # fills the caches
        seconds = [measure_command(*argv).seconds for _ in range(_STARTUP_REPETITION_COUNT)]
        print(f"{argv[0]:14}{statistics.median(seconds):6.2f} s ({min(seconds):.2f} to {max(seconds):.2f})", flush=True)


def _compare_throughput(
    title: str, detector: Detector, paths: Sequence[Path], sample_image: ImageArray, output_directory: Path
) -> None:
    """Alternates between `predict` on `paths` and the network alone on `sample_image`, and prints the medians."""
    run_prediction = functools.partial(
        predict,
        detector,
        inputs=[{"rgb": path} for path in paths],
        output_directory=output_directory,
        threshold=DEFAULT_THRESHOLD,
        formats=(),
        explain=False,
    )
    image_count = run_prediction().images  # also compiles
    run_network = detector.compile_batch([detector.prepare_image({"rgb": sample_image}).get_letterboxed_tile()])
    network_rates = []
    prediction_rates = []
    for _ in range(_REPETITION_COUNT):
        start_time = time.perf_counter()
        list(prefetch_map(operator.call, [run_network] * image_count, thread_count=get_max_batches_in_flight()))
        network_rates.append(image_count / (time.perf_counter() - start_time))
        start_time = time.perf_counter()
        run_prediction()
        prediction_rates.append(image_count / (time.perf_counter() - start_time))
    network_rate = statistics.median(network_rates)
    prediction_rate = statistics.median(prediction_rates)
    ratio = prediction_rate / network_rate
    print(f"{title:14}{prediction_rate:6.2f} images/s; the network alone {network_rate:6.2f}: {ratio:.0%}", flush=True)


def main() -> None:
    """Runs the selected measurement, or all of them."""
    measurements = {"rate": measure_throughput, "memory": measure_memory, "start": measure_startup}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", choices=measurements)
    args = parser.parse_args()
    photo_paths = list_files(args.photos, IMAGE_SUFFIXES)
    with tempfile.TemporaryDirectory() as work_directory:
        for name, measure in measurements.items():
            if args.only in (None, name):
                measure(args.run, photo_paths, Path(work_directory))


if __name__ == "__main__":
    main()
