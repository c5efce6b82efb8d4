"""metadata.json of prepared records. Reading it does not import TFDS, which takes seconds."""

from pathlib import Path
from typing import Self

import msgspec

from sgf_jax.datasets.split import SplitSummary
from sgf_jax.errors import UserError

RECORDS_VERSION = "2.0.0"
METADATA_FILE = "metadata.json"
# TFDS writes this file. It is moved or uploaded last, so its presence marks the records as complete.
RECORDS_MARKER = "dataset_info.json"


class StoredSplit(msgspec.Struct, frozen=True):
    """A split's summary, its name in TFDS, and the size of its ArrayRecord file."""

    summary: SplitSummary
    tfds_name: str
    file_bytes: int


class RecordsMetadata(msgspec.Struct, frozen=True):
    """The content of metadata.json. The field names are its keys."""

    version: str
    fingerprint: str  # a digest of the source data
    splits: dict[str, StoredSplit]

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Returns the metadata of the records in `directory`, or raises a `UserError`."""
        try:
            content = (directory / METADATA_FILE).read_bytes()
        except OSError as error:
            raise UserError(f"The records in {directory} are incomplete ({error}). Prepare them again.") from error
        return cls.parse(content, location=str(directory))

    @classmethod
    def parse(cls, content: bytes, location: str) -> Self:
        """Returns the decoded `content`, or raises a `UserError` that names the records' `location`."""
        try:
            metadata = msgspec.json.decode(content, type=cls)
        except msgspec.DecodeError as error:
            raise UserError(
                f"{location} has no valid {METADATA_FILE} of version {RECORDS_VERSION} ({error}). Prepare the records "
                "again."
            ) from error
        if metadata.version != RECORDS_VERSION:
            raise UserError(
                f"{location} holds records of version {metadata.version}, but this release reads version "
                f"{RECORDS_VERSION}. Prepare them again."
            )
        return metadata
