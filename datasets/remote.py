"""Prepared records on object storage. Training reads images in random order, so each host caches a local copy."""

import hashlib
import shutil
from pathlib import Path

import filelock

from sgf_jax.console import get_logger
from sgf_jax.datasets.comparison import has_same_records, has_same_summaries
from sgf_jax.datasets.digests import DIGEST_LENGTH
from sgf_jax.datasets.record_cache import Lease, acquire_lease
from sgf_jax.datasets.records_metadata import METADATA_FILE, RECORDS_MARKER, RecordsMetadata
from sgf_jax.errors import UserError
from sgf_jax.storage import RemoteDirectory

logger = get_logger(__name__)


def fetch_records(url: str) -> Lease:
    """Downloads the records at `url` unless they are cached, and returns a lease on the local copy."""
    remote = RemoteDirectory(url)
    metadata_bytes = remote.read(METADATA_FILE) if remote.read(RECORDS_MARKER) else None
    if not metadata_bytes:
        raise UserError(f"{remote} holds no complete records. Write them with `sgf prepare DATA --out {remote}`.")
    content_key = hashlib.sha256(metadata_bytes).hexdigest()[:DIGEST_LENGTH]
    lease = acquire_lease(content_key, source=str(remote))
    with filelock.FileLock(lease.directory.with_suffix(".lock")):
        if not lease.directory.is_dir():
            logger.info("Copying %s to %s", remote, lease.directory)
            temporary_directory = lease.directory.with_suffix(".partial")
            shutil.rmtree(temporary_directory, ignore_errors=True)
            remote.download("", temporary_directory)
            temporary_directory.rename(lease.directory)
    return lease


def upload_records(directory: Path, url: str) -> None:
    """Uploads the records in `directory`, or raises a `UserError` if `url` holds anything but records of that data."""
    remote = RemoteDirectory(url)
    remote_names = set(remote.list_files())
    has_only_record_files = remote_names <= {path.name for path in directory.iterdir()}
    # The metadata is uploaded first, so it also identifies an interrupted upload of these records.
    has_same_metadata = remote.read(METADATA_FILE) == (directory / METADATA_FILE).read_bytes()
    if not remote_names or (has_only_record_files and has_same_metadata):
        remote.upload(directory, METADATA_FILE)
        remote.upload(directory, "", marker_name=RECORDS_MARKER)
        return
    is_complete = {METADATA_FILE, RECORDS_MARKER} <= remote_names
    if not (has_only_record_files and is_complete and _has_same_content(directory, url)):
        raise UserError(f"{remote} holds other files, or records of other data. Remove it, or choose another --out.")


def _has_same_content(directory: Path, url: str) -> bool:
    """Returns whether the records at `url` equal those in `directory`. They are downloaded if the summaries agree."""
    from sgf_jax.datasets.builder import open_records  # TFDS takes seconds to import

    remote = RemoteDirectory(url)
    remote_metadata = RecordsMetadata.parse(remote.read(METADATA_FILE) or b"", location=str(remote))
    local_splits = list(open_records(directory).values())
    if not has_same_summaries(local_splits, remote_metadata):
        return False
    lease = fetch_records(url)
    return has_same_records(local_splits, open_records(lease.directory))
