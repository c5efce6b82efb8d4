"""Directories on object storage, accessed through fsspec. Callers work on local copies of their files."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgf_jax.errors import UserError


def is_url(location: str | Path) -> bool:
    """Returns whether `location` starts with a URL scheme such as `gs://`. A Windows drive letter is no scheme."""
    return isinstance(location, str) and bool(re.match(r"[a-z][a-z0-9+]+://", location))


def remove_credentials(location: str | Path) -> str:
    """Returns a path unchanged, and a URL without its user name, password and query, which may hold a token."""
    if not is_url(location):
        return str(location)
    return re.sub(r"(?<=://)[^/]*@", "", str(location)).partition("?")[0]


class RemoteDirectory:
    """The files under a URL. Every `name` is a path relative to that URL, with forward slashes.

    Object stores cannot rename, lock or append, so there are no such methods. Any failure raises a `UserError`.
    """

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url.rstrip("/")
        options = {"auto_mkdir": True} if url.startswith("file:") else {}
        self._filesystem: Any
        with self._translate_errors():
            self._filesystem, self._root_path = fsspec.url_to_fs(self.url, use_listings_cache=False, **options)

    def __str__(self) -> str:
        return remove_credentials(self.url)

    def list_files(self, name: str = "") -> list[str]:
        """Returns `[name]` if that is a file, and otherwise the names of all files under the directory `name`."""
        with self._translate_errors():
            remote_paths = self._filesystem.find(self._get_remote_path(name).rstrip("/"))
        return [path.removeprefix(self._root_path).lstrip("/") for path in remote_paths]

    def read(self, name: str) -> bytes | None:
        """Returns the content of the file `name`, or None if it does not exist."""
        with self._translate_errors(), contextlib.suppress(FileNotFoundError):
            return self._filesystem.cat_file(self._get_remote_path(name))
        return None

    def write(self, name: str, content: bytes) -> None:
        """Creates or replaces the file `name`."""
        with self._translate_errors():
            self._filesystem.pipe_file(self._get_remote_path(name), content)

    def download(self, name: str, root_directory: Path) -> None:
        """Copies the file or directory `name` to `root_directory / name`."""
        for file_name in self.list_files(name):
            local_path = root_directory / file_name
            local_path.parent.mkdir(parents=True, exist_ok=True)
            with self._translate_errors():
                self._filesystem.get_file(self._get_remote_path(file_name), str(local_path))

    def upload(self, root_directory: Path, name: str, marker_name: str = "") -> None:
        """Copies the local file or directory `root_directory / name` to `name`.

        Files named `marker_name` are uploaded after all others, so that they can mark the upload as complete.
        """
        source_path = root_directory / name
        local_paths = [path for path in (source_path, *source_path.rglob("*")) if path.is_file()]
        for local_path in sorted(local_paths, key=lambda path: path.name == marker_name):
            file_name = local_path.relative_to(root_directory).as_posix()
            with self._translate_errors():
                self._filesystem.put_file(str(local_path), self._get_remote_path(file_name))

    def remove(self, name: str, marker_name: str = "") -> None:
        """Deletes the file or directory `name`.

        Files whose base name is `marker_name` are deleted before all others, so that a completion marker never outlives
        the files that it marks.
        """
        for file_name in sorted(self.list_files(name), key=lambda path: Path(path).name != marker_name):
            with self._translate_errors():
                self._filesystem.rm_file(self._get_remote_path(file_name))

    def _get_remote_path(self, name: str) -> str:
        return f"{self._root_path}/{name}"

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # fsspec's backends have no common exception type
            raise UserError(f"{self}: {error}") from error
