"""Tests of segment overlays."""

import numpy as np

from adapt.utils.visualizer import SegmentStyle, draw_overlay


def test_overlay_draws_non_ascii_letters():
    image, id_map = np.zeros((32, 32, 3), np.uint8), np.ones((32, 32), np.int32)
    overlays = [
        draw_overlay(image, id_map, [SegmentStyle(1, (0, 0, 0), letter)], 64) for letter in "äéñж"
    ]
    assert len({overlay.tobytes() for overlay in overlays}) == 4  # missing glyphs are identical
