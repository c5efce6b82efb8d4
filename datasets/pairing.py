"""Pairs RGB files with infrared files, by a marker in the file name or by a parallel directory."""

import collections
import dataclasses
import datetime
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from sgf_jax.datasets.source import SkipCounter
from sgf_jax.errors import UserError
from sgf_jax.media.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, FileIndex, find_images_directory, is_video
from sgf_jax.schema.sections import DataConfig
from sgf_jax.structures import Modality, Record

_OTHER_MODALITY: dict[Modality, Modality] = {"rgb": "infrared", "infrared": "rgb"}

# A DJI drone saves one file per sensor for each capture, such as DJI_20240101120000_0001_T.JPG. The prefix and the
# counter identify the capture. The time of day does not, and neither does the suffix that Roboflow appends.
_DJI_FILE_NAME = re.compile(
    r"(?P<prefix>.*DJI_(?:\d{8})?)(?:\d{6}_)?(?P<counter>\d+)_(?P<sensor>[SVWZT])(?:_\w+\.rf\.\w+)?\.\w+",
    re.IGNORECASE,
)
_DJI_TIMESTAMP = re.compile(r"(?<=^DJI_)\d{14}(?=_\d)")
_DJI_TIMESTAMP_FORMAT = "%Y%m%d%H%M%S"
# Each sensor's file has its own timestamp, so those of a pair may differ slightly.
_DJI_TIMESTAMP_OFFSETS_SECONDS = (1, -1, 2, -2)


class Pairing:
    """Finds the file of the other modality for an image or a video.

    Args:
        name_parts: The value of `data.pairing`: the RGB marker and the infrared marker, such as `_W,_T`. If it is
            empty, paired files have the same stem.
    """

    def __init__(self, name_parts: str) -> None:
        rgb_marker, _, infrared_marker = name_parts.partition(",")
        self._markers: dict[Modality, str] = {"rgb": rgb_marker, "infrared": infrared_marker}
        self._image_index = FileIndex(IMAGE_SUFFIXES)
        self._video_index = FileIndex(VIDEO_SUFFIXES)

    def detect_modality(self, path: Path) -> Modality | None:
        """Returns the modality whose marker is nearest the end of the stem, or None if the stem has neither.

        Of two markers that end at the same index, the longer one wins. An empty marker matches every stem that lacks
        the other marker.
        """
        priorities: dict[Modality, tuple[bool, int, int]] = {}
        for modality, marker in self._markers.items():
            if span := _find_marker(path.stem, marker):
                start, end = span
                priorities[modality] = (marker != "", end, end - start)
        return max(priorities, key=priorities.__getitem__, default=None)

    def find_paired_path(self, path: Path, directory: Path) -> Path:
        """Returns the file in `directory` that pairs with `path`, or its expected path if it does not exist."""
        stem = self._swap_marker(path)
        file_index = self._video_index if is_video(path) else self._image_index
        for candidate_stem in _iterate_timestamp_variants(stem):
            if paired_path := file_index.find(directory, candidate_stem):
                return paired_path
        return directory / f"{stem}{path.suffix}"

    def _swap_marker(self, path: Path) -> str:
        """Returns the stem of `path` with the other modality's marker."""
        stem = path.stem
        modality = self.detect_modality(path)
        span = _find_marker(stem, self._markers[modality]) if modality else None
        if modality is None or span is None:
            return stem
        start, end = span
        return stem[:start] + self._markers[_OTHER_MODALITY[modality]] + stem[end:]


def pair_records(records: Sequence[Record], config: DataConfig, skipped: SkipCounter) -> tuple[list[Record], Modality]:
    """Returns two-modality records for those of a single-modality format, and the modality that is labeled."""
    pairing = Pairing(config.pairing)
    paths = [Path(str(record.images["rgb"])) for record in records]
    modalities = [pairing.detect_modality(path) for path in paths]
    modalities_with_objects = {
        modality for modality, record in zip(modalities, records, strict=True) if len(record.annotations.class_ids)
    }
    labeled_modality = _choose_labeled_modality(modalities_with_objects, config)
    if labeled_modality not in modalities:
        raise UserError(
            f"data.pairing is {config.pairing}, but no image has the {labeled_modality} marker in its name. The first "
            f"image is {paths[0]}."
        )

    pairs: list[Record] = []
    paired_paths: set[Path] = set()
    for record, path, modality in zip(records, paths, modalities, strict=True):
        if modality != labeled_modality:
            continue
        paired_path = pairing.find_paired_path(path, _get_paired_directory(path.parent, config.infrared_folder))
        if paired_path.resolve() == path.resolve():
            raise UserError(f"{path} would be paired with itself. Check data.pairing and data.infrared_folder.")
        rgb_path, infrared_path = (path, paired_path) if labeled_modality == "rgb" else (paired_path, path)
        pairs.append(dataclasses.replace(record, images={"rgb": rgb_path, "infrared": infrared_path}))
        paired_paths.add(paired_path.absolute())

    # Without markers, a file that is the second image of one pair has also started a pair of its own.
    pairs = [pair for pair in pairs if Path(str(pair.images[labeled_modality])).absolute() not in paired_paths]
    skipped["images of no pair"] += sum(
        modality != labeled_modality and path.absolute() not in paired_paths
        for modality, path in zip(modalities, paths, strict=True)
    )
    return pairs, labeled_modality


def drop_unlabeled_pairs(records: Sequence[Record], skipped: SkipCounter) -> list[Record]:
    """Returns `records` without the unlabeled images of DJI captures that are labeled on another sensor's image.

    Those images show the same objects, so they must not be trained on as background.
    """
    name_matches = [_DJI_FILE_NAME.fullmatch(record.name) for record in records]
    labeled_sensors = collections.defaultdict[tuple[str, ...], set[str]](set)
    for match, record in zip(name_matches, records, strict=True):
        if match and len(record.annotations.class_ids):
            labeled_sensors[match.group("prefix", "counter")].add(match["sensor"])
    remaining_records = []
    for match, record in zip(name_matches, records, strict=True):
        if match:
            sensors = labeled_sensors[match.group("prefix", "counter")]
            if sensors and match["sensor"] not in sensors:
                continue
        remaining_records.append(record)
    # The description is a key in prepared records and in `inspect --json`.
    skipped["unlabelled twins of labelled images (see data.pairing)"] += len(records) - len(remaining_records)
    return remaining_records


def _choose_labeled_modality(modalities_with_objects: Collection[Modality | None], config: DataConfig) -> Modality:
    if "infrared" not in modalities_with_objects:
        return "rgb"
    if "rgb" not in modalities_with_objects:
        return "infrared"
    if config.labels == "auto":
        raise UserError(
            "Both the RGB and the infrared images have labels. Choose one set: --config.data.labels=rgb or infrared."
        )
    return config.labels


def _find_marker(stem: str, marker: str) -> tuple[int, int] | None:
    """Returns the span of the last `marker` in `stem` that is not part of a longer word. Case is ignored."""
    if not marker:
        return len(stem), len(stem)
    pattern = re.escape(marker)
    if marker[0].isalpha():
        pattern = f"(?<![a-z]){pattern}"
    if marker[-1].isalpha():
        pattern = f"{pattern}(?![a-z])"
    return max((match.span() for match in re.finditer(pattern, stem, re.IGNORECASE)), default=None)


def _iterate_timestamp_variants(stem: str) -> Iterator[str]:
    """Yields `stem`, and then copies of it whose DJI timestamp, if it has one, is shifted by up to two seconds."""
    yield stem
    match = _DJI_TIMESTAMP.search(stem)
    if match is None:
        return
    try:
        timestamp = datetime.datetime.strptime(match[0], _DJI_TIMESTAMP_FORMAT)
        for offset in _DJI_TIMESTAMP_OFFSETS_SECONDS:
            shifted_timestamp = timestamp + datetime.timedelta(seconds=offset)
            yield _DJI_TIMESTAMP.sub(shifted_timestamp.strftime(_DJI_TIMESTAMP_FORMAT), stem)
    except (ValueError, OverflowError):
        return  # the digits are not a valid time


def _get_paired_directory(directory: Path, infrared_directory_name: str) -> Path:
    """Returns `directory` with its last `images` component, or else its last component, replaced by that name."""
    if not infrared_directory_name:
        return directory
    directory = directory.absolute()
    replaced_directory = find_images_directory(directory) or directory
    infrared_root = replaced_directory.parent / Path(infrared_directory_name).expanduser()
    return infrared_root / directory.relative_to(replaced_directory)
