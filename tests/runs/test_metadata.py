"""Parsing run.json, and comparing a stored run with a requested one."""

import dataclasses
import json

import pytest

from sgf_jax.errors import UserError
from sgf_jax.media.alignment import Alignment
from sgf_jax.runs.directory import check_resumable
from sgf_jax.runs.metadata import BestCheckpoint, RunMetadata, TrainingStart
from sgf_jax.schema.loading import load_config
from sgf_jax.structures import ImageSize
from tests.runs.test_stored import STORED

IMAGE_SIZE = ImageSize(width=96, height=64)


@pytest.fixture
def metadata():
    """Has a value in every optional field."""
    return RunMetadata(
        load_config("sffnet:n"),
        class_names=("car", "bus"),
        training_scale=0.5,
        training_images="digest",
        second_stage_from=0,
        alignment=Alignment(((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)), sizes={"rgb": IMAGE_SIZE}),
        starts=(TrainingStart(step=0, devices="1 x cpu", versions={"jax": "1"}, commit=None, data="data"),),
        finished=True,
        best=BestCheckpoint(step=4, score=1.5),
        training_image_size=IMAGE_SIZE,
    )


@pytest.fixture
def document(metadata):
    return json.loads(metadata.encode())


def parse_document(document, **kwargs):
    return RunMetadata.parse(json.dumps(document).encode(), name="runs/a/run.json", **kwargs)


def test_metadata_round_trips(metadata, document):
    assert parse_document(document) == metadata


def test_unknown_keys_are_refused_at_every_depth(document):
    document["alignment"]["offset"] = 1
    document["starts"][0]["host"] = "a"
    document["best"]["epoch"] = 2
    document["finnished"] = True
    expected_message = "runs/a/run.json has unknown keys: alignment.offset, starts.0.host, best.epoch, finnished."
    with pytest.raises(UserError, match=expected_message):
        parse_document(document)


def test_allow_extra_keys_applies_only_to_the_top_level(metadata, document):
    document["preprocessing"] = {"image_size": 96}
    assert parse_document(document, allow_extra_keys=True) == metadata
    document["best"]["epoch"] = 2
    with pytest.raises(UserError, match=r"unknown keys: best\.epoch\."):
        parse_document(document, allow_extra_keys=True)


def test_current_format_requires_every_key(document):
    del document["training_image_size"]
    with pytest.raises(UserError, match=r"is damaged.*training_image_size"):
        parse_document(document)


def test_migration_supplies_the_keys_that_format_1_may_lack():
    document = json.loads((STORED / "sffnet/run.json").read_text())
    metadata = parse_document(document)
    assert metadata.training_image_size is None
    assert metadata.starts[0].data == ""

    for key in ("alignment", "starts", "finished", "best"):
        del document[key]
    assert parse_document(document) == dataclasses.replace(metadata, starts=(), finished=False, best=None)


def test_refused_resume_names_each_difference(metadata):
    requested = dataclasses.replace(
        metadata, config=load_config("sffnet:n", {"seed": 1, "train.steps": 7}), training_images="other digest"
    )
    with pytest.raises(UserError) as error:
        check_resumable(metadata, requested, location="runs/a")
    assert str(error.value) == (
        "Cannot resume runs/a: seed is 0 in run.json but 1 in the config; the training images differ. "
        "Choose another --workdir, and add --init runs/a to fine-tune this run on the new images."
    )
