"""Tests of the code for images above `MAX_PIXELS`, with that limit and the strips made small."""

import tracemalloc

import numpy as np
import pytest
from label_files import CHECKPOINT
from PIL import Image

from adapt import Predictor
from adapt.data.formats.panoptic_writer import compute_areas_and_boxes
from adapt.data.labels.tiling import iter_tiles
from adapt.inference import stitching
from adapt.inference.outputs import Segment, Segmentation
from adapt.utils import image_io


@pytest.fixture(autouse=True)
def lower_limits(monkeypatch):
    for module in (image_io, stitching):
        monkeypatch.setattr(module, "MAX_PIXELS", 2000)
    monkeypatch.setattr(stitching, "REDUCED_PIXELS", 1200)
    monkeypatch.setattr(image_io, "STRIP_PIXELS", 700)


def build_result(ids, image=None, semantic=None):
    image = np.zeros((*ids.shape, 3), np.uint8) if image is None else image
    segments = [Segment(i, "", 1, True, 0.9, 0, [], []) for i in np.unique(ids).tolist() if i]
    return Segmentation(image, ids.astype(np.int32), segments, semantic)


def test_image_and_id_map_files_are_processed_in_strips(tmp_path):
    ids = np.random.default_rng(0).integers(2**24, size=(61, 47), dtype=np.int32)
    image_io.write_id_map(path := tmp_path / "ids.png", ids)
    with Image.open(path) as image:
        image.verify()
    np.testing.assert_array_equal(image_io.read_image(path, 10**8) @ [1, 256, 256**2], ids)


def test_areas_and_boxes_span_strips():
    ids = np.zeros((100, 50), np.int16)
    ids[10:60, 5:20], ids[70:90] = 1, 2
    assert compute_areas_and_boxes(ids, [2, 1, 3]) == [
        {"area": 1000, "bbox": [0, 70, 50, 20]},
        {"area": 750, "bbox": [5, 10, 15, 50]},
        {"area": 0, "bbox": [0, 0, 0, 0]},
    ]


def test_stitching_and_writing_allocate_under_three_bytes_per_pixel(tmp_path, monkeypatch):
    monkeypatch.setattr(image_io, "STRIP_PIXELS", 2**14)
    image, result = np.zeros((3000, 1000, 3), np.uint8), build_result(np.ones((100, 100), int))
    stitching.stitch_tiles(result.image, [(next(iter_tiles((100, 100), 100)), result)])  # imports
    tracemalloc.start()
    try:
        pairs = ((tile, result) for tile in iter_tiles(image.shape[:2], 100))
        stitched = stitching.stitch_tiles(image, pairs)
        image_io.write_id_map(tmp_path / "ids.png", stitched.ids)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [segment.area for segment in stitched.segments] == [3000 * 1000]
    assert peak_bytes < 3 * 3000 * 1000


def test_overlay_widens_maps_whose_values_exceed_int16():
    ids = np.arange(1, 200 * 200 + 1).reshape(200, 200)
    above_ids = np.where(ids > 20_000, ids - 20_000, 0)
    below = build_result(np.minimum(ids, 20_000), semantic=np.ones(ids.shape, np.int16))
    below = Segmentation(below.image, below.ids.astype(np.int16), below.segments, below.semantic)
    above = build_result(above_ids, semantic=np.full(ids.shape, 70_000, np.int32))
    actual = stitching.overlay_results(below, above)
    np.testing.assert_array_equal(actual.ids, ids)
    np.testing.assert_array_equal(actual.semantic, np.where(above_ids, 70_000, 1))


def test_whole_image_head_segments_a_reduced_image():
    image = np.zeros((60, 80, 3), np.uint8)
    image[10:30, 20:60] = 255
    reduced = stitching.reduce_large_image(image)
    assert reduced.shape == (30, 40, 3)
    actual = stitching.enlarge_result(build_result(reduced[..., 0] // 255, reduced), image)
    assert actual.ids.dtype == np.int16
    np.testing.assert_array_equal(actual.ids, image[..., 0] // 255)
    assert [(s.area, s.bbox) for s in actual.segments] == [(800, [20, 10, 40, 20])]


def test_predictor_returns_the_same_values_in_narrow_maps(monkeypatch):
    test_prefix = "MODEL.MASK_FORMER.TEST."
    settings = {f"{test_prefix}SEMANTIC_ON": True, f"{test_prefix}OVERLAP_THRESHOLD": 0.0}
    predictor = Predictor(CHECKPOINT, settings, tile_size=64, threshold=0.0)
    image = np.random.default_rng(0).integers(256, size=(70, 100, 3), dtype=np.uint8)
    actual = predictor(image)
    monkeypatch.setattr(stitching, "MAX_PIXELS", 10**6)
    expected = predictor(image)
    assert (actual.ids.dtype, expected.ids.dtype) == (np.int16, np.int32)
    assert actual.segments == expected.segments != []
    np.testing.assert_array_equal([actual.ids, actual.semantic], [expected.ids, expected.semantic])
