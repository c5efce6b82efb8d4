"""The run directory, on a local disk or on object storage. It is self-contained, so it can be moved."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from sgf_jax.console import get_logger
from sgf_jax.datasets.manifest import MANIFEST_FILE, DataManifest
from sgf_jax.errors import UserError
from sgf_jax.runs.metadata import RunMetadata
from sgf_jax.storage import RemoteDirectory, is_url

logger = get_logger(__name__)

METADATA_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
EVENTS_DIRECTORY = "tensorboard"
CHECKPOINTS_DIRECTORY = "checkpoints"
# Orbax's file in each checkpoint. Object storage cannot rename, so there this file marks a checkpoint as complete.
CHECKPOINT_METADATA = "_CHECKPOINT_METADATA"

_LOCK_FILE = ".lock"
# A resume may change the run's length, logging, saving, prediction, and use of memory and threads.
# An alignment is compared by its homography, and not by its file's name.
_FIELDS_CHANGEABLE_ON_RESUME = (
    r"train\.(epochs|steps|minutes|early_stopping_validations|\w+_every|checkpoint_minutes)"
    r"|train\.(cache_gigabytes|loader_threads|remat)"
    r"|preset|auto\.(epochs|min_steps)|eval\..*|data\.(skip_unreadable|alignment)"
)


class RunDirectory:
    """The files of one run. A `name` is the path of a file or a subdirectory, relative to the run.

    Attributes:
        path: The local directory. For a run on object storage it is a temporary copy, which `fetch` fills and `upload`
            writes back.
    """

    def __init__(self, location: str | Path) -> None:
        self._remote: RemoteDirectory | None = None
        if is_url(location):
            self._remote = RemoteDirectory(str(location))
            self._local_copy = tempfile.TemporaryDirectory(prefix="sgf-run-")
            location = self._local_copy.name
        self.path = Path(location).expanduser().absolute()
        self._lock_token = uuid.uuid4().hex.encode()

    def __str__(self) -> str:
        return str(self._remote or self.path)

    def exists(self, name: str = METADATA_FILE) -> bool:
        """Returns whether `name` exists. By default, that is whether the directory holds a run."""
        if self._remote:
            return bool(self._remote.list_files(name))
        return (self.path / name).exists()

    def read_metadata(self) -> RunMetadata:
        """Returns the content of run.json, or raises a `UserError` if there is none."""
        if not self.exists():
            problem = f"has no {METADATA_FILE}" if self.path.is_dir() else "is not a directory"
            raise UserError(f"{self} {problem}. Give the --workdir of an `sgf train` command.")
        return RunMetadata.parse(self.fetch(METADATA_FILE).read_bytes(), name=f"{self}/{METADATA_FILE}")

    def read_resumable(self) -> RunMetadata | None:
        """Returns the content of run.json if the run has a checkpoint to resume from, and otherwise None."""
        if self.exists() and (self.list_steps("latest") or self.list_steps("best")):
            return self.read_metadata()
        return None

    def write_metadata(self, metadata: RunMetadata) -> None:
        """Replaces run.json atomically."""
        write_text_atomically(self.path / METADATA_FILE, metadata.encode())
        self.upload(METADATA_FILE)

    def read_manifest(self) -> DataManifest | None:
        """Returns the list of the run's training and validation images. A format-1 run has none until it resumes."""
        if not self.exists(MANIFEST_FILE):
            return None
        return DataManifest.parse(self.fetch(MANIFEST_FILE).read_bytes(), f"{self}/{MANIFEST_FILE}")

    def write_manifest(self, manifest: DataManifest) -> None:
        """Replaces the data manifest atomically."""
        write_text_atomically(self.path / MANIFEST_FILE, manifest.encode())
        self.upload(MANIFEST_FILE)

    def read_metrics(self) -> list[dict[str, float | None]]:
        """Returns the parsed lines of metrics.jsonl, without the truncated line that a running trainer may leave."""
        if not self.exists(METRICS_FILE):
            return []
        records = []
        for line in self.fetch(METRICS_FILE).read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
        return records

    def list_steps(self, series: str) -> list[int]:
        """Returns the steps of the complete checkpoints in the series `latest` or `best`, newest first."""
        series_name = f"{CHECKPOINTS_DIRECTORY}/{series}"
        if self._remote:
            file_names = self._remote.list_files(series_name)
            step_names = [Path(name).parent.name for name in file_names if name.endswith(CHECKPOINT_METADATA)]
        else:
            step_names = [path.name for path in (self.path / series_name).glob("*")]
        steps = [int(name) for name in step_names if re.fullmatch("[0-9]+", name)]
        return sorted(steps, reverse=True)

    def fetch(self, name: str) -> Path:
        """Returns the local path of `name`, after downloading it if the run is on object storage."""
        if self._remote:
            self._remote.download(name, self.path)
        return self.path / name

    def upload(self, name: str) -> None:
        """Copies `name` to object storage, if the run is there. The caller must hold the lock."""
        if not self._remote:
            return
        self._check_lock_held(self._remote)
        self._remote.upload(self.path, name, marker_name=CHECKPOINT_METADATA)

    def upload_logs(self) -> None:
        """Copies metrics.jsonl and the TensorBoard events to object storage. A failed upload is only a warning."""
        if not self._remote:
            return
        self._check_lock_held(self._remote)
        log_paths = [self.path / METRICS_FILE, *(self.path / EVENTS_DIRECTORY).glob("*")]
        try:
            for path in log_paths:
                if path.is_file():
                    # Upload a snapshot, because training appends to the file meanwhile.
                    self._remote.write(path.relative_to(self.path).as_posix(), path.read_bytes())
        except (UserError, OSError) as error:
            logger.warning(f"The logs were not uploaded, and the next save will retry: {error}")

    def remove(self, name: str) -> None:
        """Deletes the subdirectory `name`, if it exists."""
        if self._remote:
            self._remote.remove(name, marker_name=CHECKPOINT_METADATA)
        shutil.rmtree(self.path / name, ignore_errors=True)

    def move(self, name: str, new_name: str) -> None:
        """Renames the subdirectory `name`."""
        new_path = self.path / new_name
        new_path.parent.mkdir(parents=True, exist_ok=True)
        self.fetch(name).rename(new_path)
        self.upload(new_name)
        self.remove(name)

    def check_unused(self) -> None:
        """Raises a `UserError` if the directory has files that a new run would overwrite."""
        if self.exists(CHECKPOINTS_DIRECTORY) or self.exists(METRICS_FILE):
            raise UserError(f"{self} holds another model's checkpoints or metrics. Choose another --workdir.")
        if self.exists(MANIFEST_FILE):
            raise UserError(f"{self} holds a {MANIFEST_FILE} that a run would replace. Choose another --workdir.")

    @contextlib.contextmanager
    def acquire_lock(self, requested: RunMetadata) -> Iterator[RunMetadata | None]:
        """Locks the directory for one trainer, and yields the metadata of the run to resume, or None for a new run.

        The operating system releases a dead process's lock. Object storage has no locks, so there each trainer writes a
        token, and one whose token has been overwritten stops at its next upload.

        Raises:
            UserError: If the directory is locked, or holds files that `requested` cannot resume. They stay unchanged.
        """
        if not self.exists():
            self.check_unused()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK_FILE).acquire(blocking=False)
        except filelock.Timeout as error:
            raise UserError(f"Another process is training in {self}. Choose another --workdir.") from error
        with lock:
            stored = self.read_resumable()
            if stored:
                check_resumable(stored, requested, location=self)
            if self._remote:
                (self.path / _LOCK_FILE).write_bytes(self._lock_token)
                self._remote.upload(self.path, _LOCK_FILE)
            yield stored

    def _check_lock_held(self, remote: RemoteDirectory) -> None:
        if remote.read(_LOCK_FILE) != self._lock_token:
            raise UserError(f"Another process has started training in {self}, so this process stops.")


def check_resumable(stored: RunMetadata, requested: RunMetadata, location: object) -> None:
    """Raises a `UserError` that lists the differences, unless `requested` continues the run at `location`."""
    differences = stored.describe_differences(
        requested, ignored_fields=_FIELDS_CHANGEABLE_ON_RESUME, locations=(f"in {METADATA_FILE}", "in the config")
    )
    if not differences:
        return
    remedy = "Choose another --workdir"
    if stored.training_images != requested.training_images:
        remedy += f", and add --init {location} to fine-tune this run on the new images"
    raise UserError(f"Cannot resume {location}: {differences}. {remedy}.")


def check_shared_workdir(workdir: str | Path) -> None:
    """Raises a `UserError` unless `workdir` is a URL.

    After a TPU pod restarts, another worker may be the primary host, and would find no run on its own disk.
    """
    if not is_url(workdir):
        raise UserError(
            f"--workdir {workdir} is on one worker's disk, where a restarted TPU pod may not find it. Give a gs:// "
            "URL, or a file:// URL of a directory that all workers mount."
        )


def write_text_atomically(path: Path, text: str) -> None:
    """Writes `text` so that a kill, a power failure or a full disk leaves either the old file or the new one."""
    temporary_path = path.with_name(f".{path.name}.new")
    try:
        with temporary_path.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file)
        temporary_path.replace(path)
    except OSError as error:
        temporary_path.unlink(missing_ok=True)
        raise UserError(f"{path} could not be written: {error.strerror}. Saved checkpoints are intact.") from error
