"""Opens the DATA argument of a command: detects its format, and returns its splits as annotations or as records."""

import dataclasses
import tempfile
from pathlib import Path

from sgf_jax.cache import get_cache_directory
from sgf_jax.console import get_logger
from sgf_jax.datasets.digests import hash_split_content, hash_split_stats, hash_values
from sgf_jax.datasets.readers.registry import find_dataset
from sgf_jax.datasets.record_cache import Lease, acquire_lease, find_content_key
from sgf_jax.datasets.records_metadata import RECORDS_MARKER, RECORDS_VERSION
from sgf_jax.datasets.remote import fetch_records, upload_records
from sgf_jax.datasets.source import DatasetSource
from sgf_jax.datasets.split import Split, read_split
from sgf_jax.errors import UserError
from sgf_jax.media.alignment import Alignment
from sgf_jax.schema.sections import DataConfig
from sgf_jax.storage import is_url
from sgf_jax.structures import Record

logger = get_logger(__name__)

_DEFAULT_CONFIG = DataConfig()


def is_prepared_records(path: str | Path) -> bool:
    """Returns whether `path` is a URL or a directory of prepared records. Opening either imports no reader."""
    return is_url(path) or (Path(path).expanduser() / RECORDS_MARKER).is_file()


class Dataset:
    """A data set in an annotation format, or prepared records. Its files are never modified.

    The methods import `sgf_jax.datasets.builder` lazily, because TFDS takes seconds to import.

    Args:
        path: A directory, a YAML or JSON file, or the URL of prepared records.
        config: The `data` section of the config.
        alignment: A trained run's alignment, which is used instead of the file `config.alignment`.

    Attributes:
        path: The local path. For a URL, it is the cached copy.
        config: The `data` section of the config.
        is_prepared: Whether `path` holds prepared records.
        split_names: The names of the annotated splits.
        notes: The reader's warnings, which have been logged.
    """

    def __init__(
        self, path: str | Path, config: DataConfig = _DEFAULT_CONFIG, alignment: Alignment | None = None
    ) -> None:
        lease = fetch_records(str(path)) if is_url(path) else None
        self.path = lease.directory if lease else Path(path).expanduser()
        if not self.path.exists():
            raise UserError(f"{path}: no such file or directory. Give the directory that holds the data set.")
        self.config = config
        self.is_prepared = is_prepared_records(path)
        self.notes: tuple[str, ...] = ()
        self._alignment = alignment
        self._source: DatasetSource | None = None
        self._annotated_splits: dict[str, Split] = {}
        self._cached_splits: dict[str, Split] = {}
        if self.is_prepared:
            from sgf_jax.datasets.builder import open_records

            for name, split in open_records(self.path).items():
                self._annotated_splits[name] = _attach_lease(split, lease) if lease else split
            self.split_names = tuple(self._annotated_splits)
        else:
            self._source = find_dataset(self.path, config)
            self.split_names = tuple(self._source.splits)
            self.notes = self._source.notes
        for note in self.notes:
            logger.warning("%s", note)

    def read_annotations(self, name: str) -> Split:
        """Returns a split whose images have not been decoded, and need not exist."""
        if name not in self.split_names:
            raise UserError(f"{self.path} has no labeled {name} split. It has: {', '.join(self.split_names)}.")
        if self._source and name not in self._annotated_splits:
            self._annotated_splits[name] = read_split(self._source, name, self.config, self._alignment)
        return self._annotated_splits[name]

    def open_split(self, name: str) -> Split:
        """Returns a split as prepared records. They are written to the cache if it has none for the current data."""
        split = self.read_annotations(name)
        if self.is_prepared:
            return split
        if name not in self._cached_splits:
            self._cached_splits[name] = self._cache_split(split)
        return self._cached_splits[name]

    def open_complete_split(self, name: str, *, with_images: bool = True) -> Split:
        """Returns a split to score on. Unreadable images are an error, unless `data.skip_unreadable` is set."""
        split = self.open_split(name) if with_images else self.read_annotations(name)
        unreadable = split.summary.unreadable
        if unreadable and name != "train" and not self.config.skip_unreadable:
            raise UserError(
                f"{unreadable[0]} The scores would omit {len(unreadable)} of the {name} split's images. To accept "
                "that, set --config.data.skip_unreadable=true."
            )
        return split

    def prepare(self, output_directory: str | Path) -> list[Split]:
        """Writes all splits as records to a directory or a URL, unless it holds them already, and returns them.

        For a URL, the returned splits have summaries only: their records cannot be loaded.
        """
        from sgf_jax.datasets.builder import open_records, write_records

        if is_url(output_directory):
            return self._prepare_and_upload(str(output_directory))
        directory = Path(output_directory).expanduser()
        self.check_output_outside(directory)
        splits = [self.read_annotations(name) for name in self.split_names]
        write_records(splits, directory, fingerprint=hash_split_stats(splits))
        return list(open_records(directory).values())

    def check_output_outside(self, output_path: Path) -> None:
        """Raises a `UserError` if `output_path` is inside the data set.

        A data set that is given as a YAML or JSON file consists of the directories of its images.
        """
        directories = {self.path}
        if self.path.is_file():
            for name in self.split_names:
                for record in self.read_annotations(name):
                    directories.update(file.parent for file in record.images.values() if isinstance(file, Path))
        resolved_path = output_path.resolve()
        if any(resolved_path.is_relative_to(directory.resolve()) for directory in directories):
            raise UserError(f"{output_path} is inside the data set, which is never written to. Choose another --out.")

    def _cache_split(self, split: Split) -> Split:
        """Returns `split` as records in the cache, and writes them if they are not there."""
        from sgf_jax.datasets.builder import open_records, write_records

        source = str(self.path.resolve())
        variant = hash_values(RECORDS_VERSION, self.config.reader, split.name, split.summary.settings)
        stat_digest = hash_split_stats([split])
        content_key = find_content_key(source, variant, stat_digest)
        if content_key is None:
            # The variant is part of the key, so two readers never share records.
            content_key = hash_values(variant, hash_split_content(split))
        lease = acquire_lease(content_key, source, variant, stat_digest)
        write_records([split], lease.directory, fingerprint=content_key)
        return _attach_lease(open_records(lease.directory)[split.name], lease)

    def _prepare_and_upload(self, url: str) -> list[Split]:
        cache_directory = get_cache_directory()
        cache_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
            records_directory = Path(temporary_directory, "records")
            splits = self.prepare(records_directory)
            upload_records(records_directory, url)
        return splits


def _attach_lease(split: Split, lease: Lease) -> Split:
    """Returns `split` with a reference to `lease`, so that its records are not pruned while any view of it exists."""

    def load_record(index: int) -> Record:
        lease.renew()
        return split.load_record(index)

    return dataclasses.replace(split, load_record=load_record)
