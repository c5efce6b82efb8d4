"""Output directories, in which a command never deletes or overwrites a file.

A hidden manifest lists the files that a command has written. Its next run in that directory moves them into
`previous-N`, and leaves all other files where they are. Readers of images skip the files that a manifest lists.
"""

import contextlib
import fcntl
import itertools
import json
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Literal, Self, get_args

from sgf_jax.console import get_logger
from sgf_jax.errors import UserError

logger = get_logger(__name__)

Command = Literal["predict", "inspect", "demo"]

DETECTIONS_FILE = "detections.jsonl"
PARTIAL_MARKER = "PARTIAL.txt"  # present until `predict` has processed every input

# The names of the images and videos that release 0.1.0 drew. The number may also be part of the input's own stem.
_RELEASE_0_1_PICTURE = re.compile(r"(?P<stem>.+?)(_infrared)?(?P<number>-\d+)?_(boxes|explained)\.(jpg|mp4)")


class OutputDirectory(contextlib.ExitStack):
    """Allocates unused paths for one invocation of a command, and records them in the manifest.

    Entering the context creates the directory and locks it. Call `archive_results` before reserving any path. All file
    names are relative to the directory, with forward slashes.
    """

    def __init__(self, path: Path, command: Command) -> None:
        super().__init__()
        self.path = path
        self._command: Command = command
        self._manifest_path = path / _get_manifest_name(command)
        self._result_names: set[str] = set()
        self._occupied_names: set[str] = set()  # case-folded, because the file system may ignore case
        self._archive_directory: Path | None = None

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            os.close(descriptor)
            raise UserError(f"Another sgf command is writing to {self.path}. Choose another --out.") from error
        except OSError:
            pass  # NFS cannot lock a directory
        self.callback(os.close, descriptor)
        return self

    def archive_results(self, keep: Collection[str] = ()) -> None:
        """Moves the earlier results into `previous-N`, except those in `keep`, which become results of this run."""
        for name in sorted(list_results(self.path, self._command) - set(keep)):
            self._move_to_archive(name)
            for parent in PurePosixPath(name).parents[:-1]:
                with contextlib.suppress(OSError):  # raised if the directory has other files
                    (self.path / parent).rmdir()
        self._result_names = set(keep)
        self._manifest_path.write_text("".join(json.dumps(name) + "\n" for name in sorted(keep)), encoding="ascii")
        self._occupied_names = {path.name.casefold() for path in self.path.iterdir()}

    def reserve_path(self, name: str) -> Path:
        """Returns the path for a result whose name is fixed. An existing file of that name is archived."""
        path = self.path / name
        if name not in self._result_names:
            if path.exists(follow_symlinks=False):
                self._move_to_archive(name)
            self._result_names.add(name)
            _append_to_manifest(self._manifest_path, name)
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def reserve_unique_path(self, stem: str, suffix: str) -> Path:
        """Returns the path `stem + suffix`, with a number after the stem if that name is taken."""
        numbered_names = (f"{stem}-{counter}{suffix}" for counter in itertools.count(2))
        candidates = itertools.chain([stem + suffix], numbered_names)
        name = next(name for name in candidates if name.casefold() not in self._occupied_names)
        self._occupied_names.add(name.casefold())
        return self.reserve_path(name)

    def _move_to_archive(self, name: str) -> None:
        if self._archive_directory is None:
            candidates = (self.path / f"previous-{counter}" for counter in itertools.count(1))
            self._archive_directory = next(path for path in candidates if not path.exists(follow_symlinks=False))
            self._archive_directory.mkdir()
            logger.info("Earlier results are moved to %s", self._archive_directory)
        _append_to_manifest(self._archive_directory / self._manifest_path.name, name)
        (self._archive_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).rename(self._archive_directory / name)


def list_results(directory: Path, command: Command) -> set[str]:
    """Returns the names of the existing files that `command` wrote into `directory`."""
    manifest_path = directory / _get_manifest_name(command)
    if manifest_path.is_file():
        names = {name for name in _read_json_lines(manifest_path) if isinstance(name, str)}
    elif command == "predict":
        names = _infer_release_0_1_results(directory)
    else:
        names = set()
    # A manifest may come from someone else, so names outside the directory are ignored.
    contained_names = (name for name in names if not name.startswith("/") and ".." not in PurePosixPath(name).parts)
    return {name for name in contained_names if (directory / name).is_file()}


def list_generated_files(directory: Path) -> set[str]:
    """Returns the names of the files that any command wrote into `directory`."""
    return {name for command in get_args(Command) for name in list_results(directory, command)}


def _infer_release_0_1_results(directory: Path) -> set[str]:
    """Returns the names of the files that `predict` of release 0.1.0 wrote, which had no manifest.

    Its detections.jsonl names the input images, and a hidden file marks each format's directory.
    """
    if not (directory / DETECTIONS_FILE).is_file():
        return set()
    lines = _read_json_lines(directory / DETECTIONS_FILE)
    stems = {Path(str(line.get("image"))).stem for line in lines if isinstance(line, dict)}
    names = {DETECTIONS_FILE}
    for path in directory.iterdir():
        match = _RELEASE_0_1_PICTURE.fullmatch(path.name)
        possible_stems = {match["stem"], match["stem"] + (match["number"] or "")} if match else set()
        if possible_stems & stems:
            names.add(path.name)
        elif (directory / f".{path.name}-written-by-sgf").exists():
            files = (file for file in path.rglob("*") if file.suffix in (".txt", ".json", ".csv"))
            names.update(file.relative_to(directory).as_posix() for file in files)
    return names


def _get_manifest_name(command: Command) -> str:
    return f".sgf-{command}-files"


def _append_to_manifest(path: Path, name: str) -> None:
    with path.open("a", encoding="ascii") as file:
        file.write(json.dumps(name) + "\n")


def _read_json_lines(path: Path) -> list[object]:
    values = []
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # a killed process may leave a truncated line
                values.append(json.loads(line))
    return values
