"""run.json: a run's config, classes and progress, and the software versions that trained it."""

import contextlib
import dataclasses
import importlib.metadata
import json
import platform
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import msgspec

from sgf_jax.console import truncate_list
from sgf_jax.errors import UserError
from sgf_jax.media.alignment import Alignment
from sgf_jax.runs.migration import FORMAT_VERSION, migrate_metadata
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.fields import flatten_fields
from sgf_jax.schema.loading import parse_config
from sgf_jax.storage import remove_credentials
from sgf_jax.structures import ImageSize

_RECORDED_PACKAGES = ("sgf-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


@dataclasses.dataclass(frozen=True)
class BestCheckpoint:
    """The checkpoint with the highest validation AP."""

    step: int
    score: float  # validation AP


@dataclasses.dataclass(frozen=True)
class TrainingStart:
    """One start or resume of training."""

    step: int
    devices: str
    versions: dict[str, str]  # of Python and the main packages
    commit: str | None  # of sgf-jax
    data: str  # the value of --data, without credentials

    @classmethod
    def create(cls, step: int, devices: str, data: str) -> Self:
        """Returns the record of a start in this process."""
        versions = {"python": platform.python_version()}
        for package in _RECORDED_PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # a checkout may not be installed
                versions[package] = importlib.metadata.version(package)
        return cls(step=step, devices=devices, versions=versions, commit=_find_commit(), data=remove_credentials(data))


@dataclasses.dataclass(frozen=True)
class RunMetadata:
    """The content of run.json, whose keys are these fields' names, except that `class_names` is `classes`.

    The defaults describe a model that has not been trained here. A stored file must have every key.
    """

    config: ExperimentConfig
    class_names: tuple[str, ...]
    training_scale: float  # the median of input pixels per source pixel
    training_images: str  # a digest of the training images' names
    second_stage_from: int  # the first step of the second training stage, counted from 0
    alignment: Alignment | None = None
    starts: tuple[TrainingStart, ...] = ()
    finished: bool = False
    best: BestCheckpoint | None = None  # set when the run finishes
    training_image_size: ImageSize | None = None  # of the training image with the median aspect ratio

    @classmethod
    def parse(cls, content: bytes, name: str, *, allow_extra_keys: bool = False) -> Self:
        """Returns the metadata in a JSON document of the current or an earlier format.

        Args:
            content: The JSON document.
            name: Its location, for error messages.
            allow_extra_keys: Whether to ignore unknown top-level keys, which export.json has.

        Raises:
            UserError: If the document is damaged, has an unknown key, or is of a newer format.
        """
        try:
            document = json.loads(content)
            if document["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{name} has format_version {document['format_version']}, so a newer sgf-jax wrote it. "
                    "Upgrade sgf-jax to open it."
                )
            document = migrate_metadata(document)
            metadata = cls._from_document(document)
        except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
            raise UserError(f"{name} is damaged ({error!r}). Restore it from a copy.") from error

        known_document = metadata._convert_to_document()
        if allow_extra_keys:
            document = {key: document[key] for key in known_document}
        unknown_keys = list(_find_unknown_keys(document, known_document))
        if unknown_keys:
            raise UserError(
                f"{name} has unknown keys: {', '.join(truncate_list(unknown_keys))}. Correct or remove them, or "
                "upgrade sgf-jax if a newer release wrote them."
            )
        return metadata

    def encode(self) -> str:
        """Returns the text of run.json."""
        return json.dumps(self._convert_to_document(), indent=2) + "\n"

    def describe_differences(self, other: "RunMetadata", *, ignored_fields: str, locations: tuple[str, str]) -> str:
        """Returns the differences in the config, the classes and the data, or an empty string if there is none.

        Args:
            other: The metadata to compare with.
            ignored_fields: A regular expression for the dotted names of the config fields that may differ.
            locations: Where `self` and `other` come from, such as `("in run.json", "in the config")`.
        """
        location, other_location = locations
        values = flatten_fields(self.config) | {"classes": self.class_names}
        other_values = flatten_fields(other.config) | {"classes": other.class_names}

        def describe_field(name: str) -> str:
            return f"{name} is {values[name]} {location} but {other_values[name]} {other_location}"

        if values["network"] != other_values["network"]:  # the networks have different fields
            return describe_field("network")
        differences = [
            describe_field(name)
            for name in values
            if values[name] != other_values[name] and not re.fullmatch(ignored_fields, name)
        ]
        if self.training_images != other.training_images:
            differences.append("the training images differ")
        if self.alignment != other.alignment:
            differences.append("the alignment of the RGB and infrared images differs")
        return "; ".join(differences)

    @classmethod
    def _from_document(cls, document: dict[str, Any]) -> Self:
        values: dict[str, Any] = {
            "config": parse_config(document["config"]),
            "class_names": msgspec.convert(document["classes"], tuple[str, ...]),
        }
        for field in dataclasses.fields(cls):
            if field.name not in values:
                values[field.name] = msgspec.convert(document[field.name], field.type)
        return cls(**values)

    def _convert_to_document(self) -> dict[str, Any]:
        values = msgspec.to_builtins(self)
        values["classes"] = values.pop("class_names")
        return {"format_version": FORMAT_VERSION, **values}


def _find_unknown_keys(stored: Any, known: Any, prefix: str = "") -> Iterator[str]:
    """Yields the dotted name of each key, at any depth of the JSON value `stored`, that `known` lacks."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            if key in known:
                yield from _find_unknown_keys(value, known[key], prefix=f"{prefix}{key}.")
            else:
                yield prefix + key
    elif isinstance(stored, list):
        for index, (value, known_value) in enumerate(zip(stored, known, strict=True)):
            yield from _find_unknown_keys(value, known_value, prefix=f"{prefix}{index}.")


def _find_commit() -> str | None:
    """Returns the commit of the checkout that this code runs from, or of the git URL that it was installed from."""
    checkout = Path(__file__).parents[2]
    with contextlib.suppress(OSError, subprocess.SubprocessError, importlib.metadata.PackageNotFoundError):
        if (checkout / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
        origin = json.loads(importlib.metadata.distribution("sgf-jax").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None
