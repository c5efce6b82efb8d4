"""Expands the sources of `sgf predict` into image and video files, and pairs RGB files with infrared files."""

import functools
import glob
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from sgf_jax.console import get_logger, truncate_list
from sgf_jax.datasets.pairing import Pairing
from sgf_jax.errors import UserError
from sgf_jax.media.files import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, VIDEO_SUFFIXES, walk_files
from sgf_jax.outputs import list_generated_files
from sgf_jax.structures import Modality

logger = get_logger(__name__)

InputFiles = dict[Modality, Path]  # one image or video, or an RGB-infrared pair of either

_READABLE_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES


def find_inputs(
    sources: Sequence[Path], infrared: Sequence[Path], name_parts: str, modalities: Sequence[Modality]
) -> list[InputFiles]:
    """Returns the files of each input.

    If one file of a pair is missing, its expected path is returned. It is then reported as unreadable, so that a
    single-modality result never silently replaces that of a pair.

    Args:
        sources: RGB files, directories or glob patterns. Without `infrared`, they may hold both modalities.
        infrared: Infrared files, directories or glob patterns. A single file pairs with a single RGB file of any name.
        name_parts: The run's `data.pairing`: the markers that distinguish the two modalities' file names, such as
            "_W,_T". It is empty if paired files have the same name.
        modalities: The model's modalities.
    """
    if not sources and not infrared:
        raise UserError("No input was given. Give images, videos or directories after RUN, or after --infrared.")
    pairing = Pairing(name_parts)
    root_by_path = _list_files(sources)
    source_paths = list(root_by_path)
    if not infrared:
        if name_parts:
            return _pair_by_markers(source_paths, pairing, modalities)
        return [{"rgb": path} for path in source_paths]

    infrared_paths = _select_modality(list(_list_files(infrared)), "infrared", pairing)
    if not source_paths:
        return [{"infrared": path} for path in infrared_paths]
    if len(source_paths) == 1 and len(infrared) == 1 and infrared[0].is_file():
        return [{"rgb": source_paths[0], "infrared": infrared[0]}]
    return _pair_across_sources(root_by_path, infrared, infrared_paths, pairing)


def _pair_across_sources(
    root_by_path: Mapping[Path, Path],
    infrared_sources: Sequence[Path],
    infrared_paths: Sequence[Path],
    pairing: Pairing,
) -> list[InputFiles]:
    """Pairs each RGB file in `root_by_path` with a file of `infrared_paths`, which `infrared_sources` expanded to."""
    is_single_directory = len(infrared_sources) == 1 and infrared_sources[0].is_dir()
    infrared_directories = list(dict.fromkeys(path.parent for path in infrared_paths))
    existing_paths = set(infrared_paths)
    rgb_by_infrared_path: dict[Path, Path] = {}
    for rgb_path in _select_modality(list(root_by_path), "rgb", pairing):
        if is_single_directory:
            relative_directory = rgb_path.parent.relative_to(root_by_path[rgb_path])
            infrared_path = pairing.find_paired_path(rgb_path, infrared_sources[0] / relative_directory)
        else:
            candidates = [pairing.find_paired_path(rgb_path, directory) for directory in infrared_directories]
            infrared_path = _choose_closest_path(rgb_path, candidates, existing_paths)
        if infrared_path in rgb_by_infrared_path:
            raise UserError(
                f"{rgb_path} and {rgb_by_infrared_path[infrared_path]} would both be paired with {infrared_path}. "
                "Rename one of them."
            )
        if infrared_path == rgb_path:
            raise UserError(f"{rgb_path} would be paired with itself. Give only infrared files after --infrared.")
        rgb_by_infrared_path[infrared_path] = rgb_path
    if existing_paths.isdisjoint(rgb_by_infrared_path):
        expected_name = next(iter(rgb_by_infrared_path)).name
        raise UserError(
            f"No file in {infrared_sources[0]} pairs with an RGB file: expected a name such as {expected_name}. Paired "
            "files must have the same name, or differ by the markers in --config.data.pairing."
        )
    return [{"rgb": rgb_path, "infrared": infrared_path} for infrared_path, rgb_path in rgb_by_infrared_path.items()]


def _choose_closest_path(rgb_path: Path, candidates: Sequence[Path], existing_paths: Collection[Path]) -> Path:
    """Returns the candidate with the most directory names in common with `rgb_path`, preferring an existing one.

    The file name alone is not enough, because cameras reuse names in each flight.
    """
    rgb_directory_names = set(rgb_path.absolute().parent.parts)
    shared_counts = {path: len(rgb_directory_names.intersection(path.absolute().parent.parts)) for path in candidates}
    max_shared_count = max(shared_counts.values())
    closest_paths = [path for path, count in shared_counts.items() if count == max_shared_count]
    matches = [path for path in closest_paths if path in existing_paths]
    if len(matches) > 1:
        raise UserError(f"{rgb_path} could be paired with {matches[0]} or {matches[1]}. Give one flight at a time.")
    return matches[0] if matches else closest_paths[0]


def _select_modality(paths: Sequence[Path], modality: Modality, pairing: Pairing) -> Sequence[Path]:
    """Returns the paths whose name has the marker of `modality`, or all paths if none has it."""
    return [path for path in paths if pairing.detect_modality(path) == modality] or paths


def _pair_by_markers(paths: Sequence[Path], pairing: Pairing, modalities: Sequence[Modality]) -> list[InputFiles]:
    """Pairs files within their directory, as on a camera's memory card.

    If any name has a marker, the files without one come from a third sensor, and are skipped. If none has, all files
    are RGB.
    """
    modality_by_path: dict[Path, Modality] = {}
    for path in paths:
        if modality := pairing.detect_modality(path):
            modality_by_path[path] = modality
    if not modality_by_path:
        return [{"rgb": path} for path in paths]

    present_modalities = set(modality_by_path.values())
    is_unpaired = len(modalities) == 1
    if not is_unpaired and len(present_modalities) == 1:
        is_unpaired = not any(pairing.find_paired_path(path, path.parent).is_file() for path in modality_by_path)
    if is_unpaired:
        selected = modalities[0] if modalities[0] in present_modalities else present_modalities.pop()
        return [{selected: path} for path, modality in modality_by_path.items() if modality == selected]

    pairs = []
    for path, modality in modality_by_path.items():
        paired_path = pairing.find_paired_path(path, path.parent)
        pairs.append((path, paired_path) if modality == "rgb" else (paired_path, path))
    return [{"rgb": rgb_path, "infrared": infrared_path} for rgb_path, infrared_path in dict.fromkeys(pairs)]


def _list_files(sources: Sequence[Path]) -> dict[Path, Path]:
    """Returns each image or video in `sources`, with the root directory of the source that it came from.

    A file in an unsupported format is included, so that it is reported, unless a readable file has the same stem.
    """
    root_by_path: dict[Path, Path] = {}
    for source in sources:
        root_by_path |= dict.fromkeys(_expand_source(source), _find_root_directory(source))
    # A pattern that the shell expanded may have matched the output of an earlier command.
    list_generated_names = functools.cache(list_generated_files)
    paths = [path for path in root_by_path if path.name not in list_generated_names(path.parent)]
    if root_by_path and not paths:
        raise UserError(f"{next(iter(root_by_path))} was drawn by an sgf command. Give the original image, or a copy.")

    readable_stems = {path.with_suffix("") for path in paths if _is_readable(path)}
    redundant_paths = [path for path in paths if not _is_readable(path) and path.with_suffix("") in readable_stems]
    if redundant_paths:
        names = ", ".join(truncate_list([path.name for path in redundant_paths]))
        logger.warning("These files are skipped, because each has a readable file with the same stem: %s.", names)
    skipped_paths = set(redundant_paths)
    return {path: root_by_path[path] for path in paths if path not in skipped_paths}


def _is_readable(path: Path) -> bool:
    return path.suffix.lower() in _READABLE_SUFFIXES


def _find_root_directory(source: Path) -> Path:
    """Returns `source` if it is a directory, and otherwise the deepest existing directory above the file or pattern."""
    if source.exists():
        return source if source.is_dir() else source.parent
    return next(parent for parent in source.parents if parent.is_dir())


def _expand_source(source: Path) -> list[Path]:
    """Returns the sorted images and videos that a file, a directory or a pattern names. Directories are recursive."""
    if source.is_file():
        return [source]
    matches = [source] if source.is_dir() else _expand_pattern(source)
    if not matches:
        raise UserError(f"{source}: no such file or directory.")
    suffixes = _READABLE_SUFFIXES + UNSUPPORTED_SUFFIXES
    paths: set[Path] = set()
    for match in matches:
        files = walk_files(match, suffixes) if match.is_dir() else [match]
        paths.update(path for path in files if path.suffix.lower() in suffixes)
    if not paths:
        raise UserError(f"{source} holds no JPEG, PNG, BMP, TIFF or WebP images, and no videos.")
    return sorted(paths)


def _expand_pattern(pattern: Path) -> list[Path]:
    """Returns the matches of a glob pattern. Its existing leading directories are literal, even with brackets."""
    root_directory = _find_root_directory(pattern)
    relative_pattern = str(pattern.relative_to(root_directory))
    # Unlike `Path.glob`, this skips hidden files.
    matches = glob.glob(relative_pattern, root_dir=root_directory, recursive=True)  # noqa: PTH207
    return [root_directory / match for match in matches]
