"""The generated scenes."""

import numpy as np

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.boxes.overlap import compute_iou_matrix
from sgf_jax.datasets.scenes import create_generated_source, generate_scene
from sgf_jax.datasets.source import SkipCounter


def test_paired_scenes_have_nights_disjoint_vehicles_and_some_rgb_only_vehicles():
    scenes = [generate_scene(np.random.default_rng(seed), size=128, paired=True) for seed in range(20)]
    night_count = sum(scene.rgb.mean() < 50 for scene in scenes)
    assert 2 < night_count < 15
    center_intensities = []
    for scene in scenes:
        corners = boxes_to_corners(scene.boxes)
        assert not np.triu(compute_iou_matrix(corners, corners), k=1).any()
        center_intensities += [scene.infrared[int(y), int(x), 0] for x, y in scene.boxes[:, :2]]
    rgb_only_fraction = np.mean(np.array(center_intensities) < 120)
    assert 0.05 < rgb_only_fraction < 0.35


def test_splits_are_deterministic_and_disjoint():
    def generate_images(split_name):
        source = create_generated_source({"train": 3, "test": 3}, size=64, paired=False)
        return {record.images["rgb"] for record in source.splits[split_name](SkipCounter())}

    assert generate_images("train") == generate_images("train")
    assert len(generate_images("train") | generate_images("test")) == 6
