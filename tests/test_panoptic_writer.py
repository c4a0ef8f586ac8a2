"""Tests of the PNGs, segment geometry and file names of COCO panoptic output."""

import numpy as np
from PIL import Image

from adapt.data.formats.panoptic_writer import compute_areas_and_boxes, deduplicate_stems
from adapt.utils.image_io import read_id_map, write_id_map


def test_id_map_round_trips_through_png_with_correct_areas_and_boxes(tmp_path):
    id_map = np.array([[0, 0, 70000, 70000], [70000, 5, 5, 0], [0, 5, 0, 256**3 - 1]], np.int32)
    write_id_map(tmp_path / "a.png", id_map)
    assert Image.open(tmp_path / "a.png").getpixel((2, 0)) == (112, 17, 1)
    assert np.array_equal(read_id_map(tmp_path / "a.png"), id_map)
    assert compute_areas_and_boxes(id_map, [5, 70000]) == [
        {"area": 3, "bbox": [1, 1, 2, 2]},
        {"area": 3, "bbox": [0, 0, 4, 2]},
    ]


def test_output_stems_are_unique_and_have_no_directory():
    names = ["a/x.jpg", "b/X.png", "x-2.jpg", "../../y.jpg", "/etc/z.jpg"]
    assert deduplicate_stems(names) == ["x", "X-3", "x-2", "y", "z"]
