"""The placement of outlines, captions and the legend."""

import numpy as np
import pytest

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.visualization.drawing import draw_objects

LARGE_BOX = (300, 300, 500, 500)


def draw_mask(boxes, side_length, with_scores=True):
    """Returns which pixels of a black image `draw_objects` changes."""
    image = np.zeros((side_length, side_length, 3), np.uint8)
    corners = boxes_to_corners(np.array(boxes, float))
    scores = np.full(len(boxes), 0.9) if with_scores else None
    draw_objects(image, corners, class_ids=np.zeros(len(boxes), int), class_names=["car\n<b>"], scores=scores)
    return image.any(axis=-1)


@pytest.mark.parametrize("side_length", [640, 6000])
def test_legend_and_captions_do_not_cover_small_objects(side_length):
    small_boxes = [(5, 5, 20, 12), (310, 290, 325, 297)]  # at the default positions of the legend and of the caption
    mask = draw_mask([LARGE_BOX, *small_boxes], side_length)
    for left, top, right, bottom in small_boxes:
        assert mask[top - 1 : bottom + 1, left - 1 : right + 1].any()
        assert not mask[top + 1 : bottom - 1, left + 1 : right - 1].any()


def test_large_object_gets_a_caption_only_with_scores():
    caption_pixel = (290, 310)
    assert draw_mask([LARGE_BOX], side_length=640)[caption_pixel]
    assert not draw_mask([LARGE_BOX], side_length=640, with_scores=False)[caption_pixel]
