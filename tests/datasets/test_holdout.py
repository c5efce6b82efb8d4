"""The group-wise choice of validation images."""

from typing import NamedTuple

import numpy as np
import pytest

from sgf_jax.datasets.holdout import choose_holdout
from sgf_jax.datasets.split import RecordSummary


class NamePartition(NamedTuple):
    training: list
    validation: list
    grouping: str


def partition_names(names, seed=0, background_names=()):
    """Holds out a tenth of the images, which have one object each unless they are background. None if it cannot."""
    entries = [RecordSummary(name, object_count=0 if name in background_names else 1, region_count=0) for name in names]
    holdout = choose_holdout(entries, fraction=0.1, seed=seed)
    if holdout is None:
        return None
    validation = [names[index] for index in holdout.indices]
    return NamePartition(sorted(set(names) - set(validation)), validation, holdout.grouping)


def assert_groups_are_disjoint(partition, group_by_name):
    training_groups = {group_by_name[name] for name in partition.training}
    assert training_groups.isdisjoint(group_by_name[name] for name in partition.validation)


@pytest.mark.parametrize("pattern", ["M{:04}/img{:06}.jpg", "{:07}_{:05}_d_0000005.jpg"])
@pytest.mark.parametrize("seed", range(5))
def test_entire_sequences_are_held_out(pattern, seed):
    frame_counts = np.random.default_rng(seed).integers(20, 200, size=30)
    sequence_by_name = {
        pattern.format(sequence_index, frame_index): sequence_index
        for sequence_index, frame_count in enumerate(frame_counts)
        for frame_index in range(frame_count)
    }
    partition = partition_names(list(sequence_by_name), seed)
    assert sorted(partition.training + partition.validation) == sorted(sequence_by_name)
    assert_groups_are_disjoint(partition, sequence_by_name)
    assert 0.07 < len(partition.validation) / len(sequence_by_name) < 0.13
    assert "entire sequences" in partition.grouping


@pytest.mark.parametrize("pattern", ["DJI_{:04}_W.JPG", "{}.jpg", "frame{}.png"])
def test_single_sequence_gives_a_few_contiguous_blocks(pattern):
    frame_index_by_name = {pattern.format(frame_index): frame_index for frame_index in range(400)}
    partition = partition_names(sorted(frame_index_by_name))
    held_out_indices = sorted(frame_index_by_name[name] for name in partition.validation)
    assert len(held_out_indices) == 40
    gap_count = (np.diff(held_out_indices) > 1).sum()
    assert gap_count <= 3
    assert "neighboring frames" in partition.grouping


def test_holdout_depends_on_the_seed_and_not_on_the_order():
    names = [f"{index}.jpg" for index in range(100)]
    validation = set(partition_names(names).validation)
    assert set(partition_names(names[::-1]).validation) == validation
    assert set(partition_names(names, seed=1).validation) != validation


def test_holdout_for_a_fixed_seed_is_stable():
    partition = partition_names([f"{index}.jpg" for index in range(100)])
    assert [int(name.removesuffix(".jpg")) for name in partition.validation] == [6, 7, 8, 33, 34, 35, 75, 76, 77, 99]


def test_roboflow_copies_of_one_image_are_in_one_split():
    image_by_name = {f"frame_{index}_jpg.rf.{copy}f3.jpg": index for index in range(30) for copy in "abc"}
    assert_groups_are_disjoint(partition_names(list(image_by_name)), image_by_name)


@pytest.mark.parametrize(
    "pattern",
    [
        "DJI_{photo:04}_{x}_{y}_{right}_{bottom}.jpg",
        "DJI_{photo:04}_{x}_{y}_{right}_{bottom}_jpg.rf.{x}a{y}.jpg",
        "P{photo:04}__1__{x}___{y}.png",
        "field_{photo}_tile_{x}_{y}.png",
        "IMG-{photo}-x{x}-y{y}.jpg",
        "DJI_{photo:04}_{x}_{y}.jpg",
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_slices_of_one_photo_are_in_one_split(pattern, seed):
    photo_by_name = {
        pattern.format(photo=photo_index, x=x, y=y, right=x + 640, bottom=y + 640): photo_index
        for photo_index in range(10)
        for x in range(0, 2048, 512)
        for y in range(0, 1536, 512)
    }
    partition = partition_names(list(photo_by_name), seed)
    assert len(partition.validation) == 12
    assert_groups_are_disjoint(partition, photo_by_name)


def test_slices_of_a_single_photo_give_no_holdout():
    assert partition_names([f"map_{x}_0_{x + 640}_640.jpg" for x in range(0, 20 * 512, 512)]) is None


def test_images_with_excluded_digests_are_not_held_out():
    entries = [RecordSummary(f"{index}.jpg", object_count=1, region_count=0, digest=str(index)) for index in range(100)]
    holdout = choose_holdout(entries, fraction=0.1, seed=0, excluded_digests={str(index) for index in range(80)})
    assert len(holdout.indices) >= 9
    assert min(holdout.indices) >= 80


def test_held_out_images_have_objects():
    names = [f"{index}.jpg" for index in range(12)]
    partition = partition_names(names, background_names=set(names) - {"3.jpg", "4.jpg"})
    assert partition.validation in (["3.jpg"], ["4.jpg"])


def test_fewer_than_ten_images_give_no_holdout():
    assert partition_names([f"{index}.jpg" for index in range(9)]) is None
