"""The cache of prepared records, which several processes and hosts may share.

Records are stored under a content key, which is a digest of their content, so copies of one data set share them:

    splits/CONTENT_KEY/                     the records
    splits/CONTENT_KEY.leases/LEASE_NAME    a JSON file for each host, source and variant that uses them

Each process that reads the records holds a shared `flock` on its lease file, and records are removed once they have no
lease. Only the host that created a lease removes it before it expires, because a network file system may not share
locks between hosts.
"""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import time
import weakref
from pathlib import Path

import filelock

from sgf_jax.cache import get_cache_directory
from sgf_jax.datasets.digests import hash_values
from sgf_jax.storage import is_url

_EXPIRY_SECONDS = 14 * 24 * 3600
_RENEWAL_INTERVAL_SECONDS = 3600
_LEASES_SUFFIX = ".leases"


class Lease:
    """Protects the records in `directory` from removal until this object is garbage-collected."""

    def __init__(self, path: Path) -> None:
        self.directory = path.parent.with_suffix("")
        self._path = path
        self._last_renewal_time = time.monotonic()
        file_descriptor = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, file_descriptor)
        with contextlib.suppress(OSError):  # on a file system without locks, the lease lasts until it expires
            fcntl.flock(file_descriptor, fcntl.LOCK_SH)

    def renew(self) -> None:
        """Postpones the expiry by updating the lease file's modification time, at most once per hour."""
        if time.monotonic() - self._last_renewal_time > _RENEWAL_INTERVAL_SECONDS:
            self._last_renewal_time = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._path)


# On NFS, two locks of one process do not conflict, so this process's leases are also tracked in memory.
_held_leases = weakref.WeakValueDictionary[Path, Lease]()


def find_content_key(source: str, variant: str, stat_digest: str) -> str | None:
    """Returns the content key of a lease with these arguments, if there is one. That avoids hashing every image."""
    lease_name = _compute_lease_name(source, variant)
    for path in _get_root_directory().glob(f"*{_LEASES_SUFFIX}/{lease_name}"):
        if _read_lease(path).get("stat_digest") == stat_digest:
            return path.parent.stem
    return None


def acquire_lease(content_key: str, source: str, variant: str = "", stat_digest: str = "") -> Lease:
    """Returns a lease on the directory for `content_key`, which may not exist yet, and prunes unused records.

    Args:
        content_key: A digest of the records' content.
        source: The data set's absolute path or URL.
        variant: Distinguishes the splits, readers and settings of one source. The lease supersedes this host's earlier
            lease for the same source and variant.
        stat_digest: A digest of the source files' sizes and timestamps, for `find_content_key`.
    """
    root_directory = _get_root_directory()
    root_directory.mkdir(parents=True, exist_ok=True)
    path = root_directory / f"{content_key}{_LEASES_SUFFIX}" / _compute_lease_name(source, variant)
    content = {"host": socket.gethostname(), "source": source, "stat_digest": stat_digest}
    with filelock.FileLock(root_directory / ".lock"):
        path.parent.mkdir(exist_ok=True)
        if _read_lease(path) == content:
            path.touch()  # unlike a write, this succeeds on a full disk
        else:
            path.write_text(json.dumps(content), encoding="ascii")
        lease = _held_leases.get(path) or Lease(path)
        _held_leases[path] = lease
        _prune_records(superseded_name=path.name)
    return lease


def _prune_records(superseded_name: str) -> None:
    """Removes obsolete leases, and then the records that have no lease."""
    for leases_directory in _get_root_directory().glob(f"*{_LEASES_SUFFIX}"):
        for path in leases_directory.iterdir():
            if path not in _held_leases and _is_obsolete(path, superseded_name):
                path.unlink()
        if not any(leases_directory.iterdir()):
            shutil.rmtree(leases_directory.with_suffix(""), ignore_errors=True)
            leases_directory.rmdir()


def _is_obsolete(path: Path, superseded_name: str) -> bool:
    """Returns whether a lease is unlocked, and has expired, been superseded or lost its source."""
    content = _read_lease(path)
    source = content.get("source", "")
    is_local_lease = content.get("host") == socket.gethostname()
    is_source_missing = is_local_lease and not is_url(source) and not os.path.lexists(source)
    is_expired = time.time() - path.stat().st_mtime > _EXPIRY_SECONDS
    if not (is_expired or is_source_missing or path.name == superseded_name):
        return False
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False  # another process is reading the records
    except OSError:
        return is_expired  # the file system has no locks
    return True


def _read_lease(path: Path) -> dict[str, str]:
    """Returns a lease file's content, or an empty dict if it is missing or corrupt."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def _compute_lease_name(source: str, variant: str) -> str:
    return hash_values(socket.gethostname(), source, variant)


def _get_root_directory() -> Path:
    return get_cache_directory() / "splits"
