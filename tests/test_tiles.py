"""Prediction and training on tiles of large images."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.labels.tiling import iter_tiles
from adapt.inference.outputs import Segment, Segmentation
from adapt.inference.stitching import stitch_tiles


@given(size=st.tuples(st.integers(1, 300), st.integers(1, 300)), tile_size=st.integers(32, 200))
def test_tile_cores_partition_the_image(size, tile_size):
    counts = np.zeros(size, int)
    for tile in iter_tiles(size, tile_size):
        assert counts[tile.window].shape == tuple(min(tile_size, length) for length in size)
        assert all(w.start <= c.start < c.stop <= w.stop for w, c in zip(*tile, strict=True))
        counts[tile.core] += 1
    assert (counts == 1).all()


def test_stitching_restores_objects_across_seams():
    expected = np.ones((100, 150), np.int32)  # 1 is stuff; 2 and 3 are adjacent things of a class
    expected[20:50, 10:140], expected[50:90, 30:70], expected[:5, :5] = 2, 3, 0
    image = np.zeros((*expected.shape, 3), np.uint8)

    def segment_tile(tile):
        ids = np.setdiff1d(expected[tile.window], [0])
        id_map = np.searchsorted(ids, expected[tile.window], "right").astype(np.int32)
        segments = [Segment(n, "", int(i > 1), i > 1, 0.9, 0, [], []) for n, i in enumerate(ids, 1)]
        return tile, Segmentation(image[tile.window], id_map, segments, expected[tile.window])

    actual = stitch_tiles(image, map(segment_tile, iter_tiles(expected.shape, 40)))
    assert sorted((s.area, s.bbox) for s in actual.segments) == [
        (1600, [30, 50, 40, 40]),
        (3900, [10, 20, 130, 30]),
        (9475, [0, 0, 150, 100]),
    ]
    np.testing.assert_array_equal(actual.semantic, expected)


def test_tiled_predictor_keeps_the_resolution(trained_run, synthetic_dataset):
    dataset, checkpoint_path = (
        load_panoptic_dataset(synthetic_dataset[1]),
        trained_run.get_final_checkpoint_path(0),
    )
    images = [dataset.read_sample(index)[0] for index in range(3)]
    expected, predictor = (
        Predictor(checkpoint_path)(images[0]),
        Predictor(checkpoint_path, tile_size=64),
    )
    assert predictor(images[0]).segments == expected.segments
    result = predictor(np.hstack(images))
    np.testing.assert_array_equal(result.ids[:, :40] > 0, expected.ids[:, :40] > 0)
    assert [segment.name for segment in result.segments].count("sky") == 1


def test_learn_trains_on_tiles(trained_run, synthetic_dataset, run_cli, tmp_path):
    args = "--data", synthetic_dataset[0], "--out", tmp_path, "--tile", 32, "SOLVER.MAX_ITER", 1
    for _ in range(2):  # the second run reuses the first
        run_cli("learn", trained_run.get_final_checkpoint_path(0), *args)
    tiles = load_panoptic_dataset(tmp_path / "step1" / "labels" / "train_tiles.json")
    assert len(tiles) == 20 * 9 and (tiles.sizes == 32).all()
    assert load_checkpoint(tmp_path / "step1" / "model_final.pth").cfg.INPUT.MIN_SIZE_TRAIN == [32]
