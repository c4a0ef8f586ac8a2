"""Tests of `Predictor` and `adapt predict`."""

import json

import numpy as np
import pytest
from PIL import Image

from adapt import Predictor
from adapt.data.dataset import load_panoptic_dataset
from adapt.errors import InputError
from adapt.utils.image_io import read_id_map

ALL_OUTPUT_OVERRIDES = {
    "MODEL.MASK_FORMER.TEST.SEMANTIC_ON": True,
    "MODEL.MASK_FORMER.TEST.INSTANCE_ON": True,
}


@pytest.fixture(scope="module")
def predictor(trained_run):
    return Predictor(trained_run.get_final_checkpoint_path(2), {"MODEL.DEVICE": "cpu"})


@pytest.fixture(scope="module")
def image_paths(synthetic_dataset):
    return sorted(load_panoptic_dataset(synthetic_dataset[1]).image_root.iterdir())


def test_all_input_types_give_same_result_singly_and_batched(predictor, image_paths):
    arrays = [np.asarray(Image.open(path)) for path in image_paths]
    single_results = [predictor(str(path)) for path in image_paths]
    mixed_results = predictor(
        [image_paths[0], Image.open(image_paths[1]), arrays[2], arrays[3][:40], *arrays[4:]]
    )
    for results in (
        predictor(np.stack(arrays)),
        [*mixed_results[:3], single_results[3], *mixed_results[4:]],
    ):
        assert all(
            np.array_equal(a.ids, b.ids) for a, b in zip(single_results, results, strict=True)
        )
    assert mixed_results[3].ids.shape == (40, 64)
    assert predictor([]) == []


def test_segments_have_name_score_mask_and_overlay(predictor, image_paths):
    result = predictor(image_paths[0])
    sky_segment = next(segment for segment in result.segments if segment.name == "sky")
    assert (sky_segment.category_id, sky_segment.is_thing, sky_segment.bbox[1]) == (1, False, 0)
    assert 0.8 < sky_segment.score <= 1
    assert result.mask(sky_segment).sum() == sky_segment.area
    assert (result.semantic, result.instances) == (None, None)
    assert result.draw().size == (640, 640)


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 900), (700, 3, 4)])
def test_extreme_image_shapes_are_preserved(predictor, shape):
    result = predictor(np.full(shape, 150, np.uint8))
    assert result.ids.shape == shape[:2]
    assert max(result.draw(100).size) == 100


def test_invalid_arguments_raise_input_error(predictor, trained_run):
    for array in (
        np.zeros((8, 8, 3)),
        np.zeros((3, 8, 8), np.uint8),
        np.zeros((0, 8, 3), np.uint8),
    ):
        with pytest.raises(InputError, match="must be uint8"):
            predictor(array)
    with pytest.raises(InputError, match="NHEADS cannot be changed at inference"):
        Predictor(trained_run.get_final_checkpoint_path(0), {"MODEL.MASK_FORMER.NHEADS": 2})


def test_predict_then_score_matches_run_result(
    trained_run, synthetic_dataset, image_paths, run_cli, tmp_path
):
    run_cli(
        "predict",
        trained_run.get_final_checkpoint_path(2),
        image_paths[0].parent,
        "--out",
        tmp_path,
    )
    scores = json.loads(
        run_cli("score", synthetic_dataset[1], tmp_path / "panoptic.json", "--json")
    )
    assert 100 * scores["All"]["pq"] == pytest.approx(trained_run.load_step_result(2)["pq"]["all"])
    assert (
        load_panoptic_dataset(tmp_path / "panoptic.json").categories
        == load_panoptic_dataset(synthetic_dataset[1]).categories
    )
    assert len(list((tmp_path / "overlays").glob("val_*.jpg"))) == len(image_paths)


def test_unreadable_images_are_skipped_and_reported(
    trained_run, image_paths, run_cli, tmp_path, caplog
):
    (tmp_path / "nested").mkdir()
    for name in ("a.PNG", "nested/a.jpg", "z.jpg"):
        Image.open(image_paths[0]).save(tmp_path / name)
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "z.jpg").read_bytes()[:900])
    for name in ("empty.png", "._z.jpg", "notes.txt"):
        (tmp_path / name).touch()
    command = "predict", trained_run.get_final_checkpoint_path(0), "--out", tmp_path / "output"
    for _ in range(2):  # in the second run, the input directory contains the first run's outputs
        with pytest.raises(SystemExit, match="2 of 5 files could not be read"):
            run_cli(*command, tmp_path)
    predictions = load_panoptic_dataset(tmp_path / "output" / "panoptic.json")
    assert predictions.png_names.tolist() == ["a.png", "a-2.png", "z.png"]
    with pytest.raises(SystemExit, match="no readable image"):
        run_cli(*command, tmp_path / "missing.jpg")
    assert (
        load_panoptic_dataset(tmp_path / "output" / "panoptic.json").image_names[1]
        == "nested/a.jpg"
    )
    assert "truncated.jpg is truncated" in caplog.text
    assert "empty.png is not an image" in caplog.text


def test_semantic_and_instance_outputs_are_returned_written_and_evaluated(
    trained_run, image_paths, make_overrides, run_cli, tmp_path
):
    checkpoint_path = trained_run.get_final_checkpoint_path(2)
    result = Predictor(checkpoint_path, ALL_OUTPUT_OVERRIDES)(image_paths[0])
    assert (result.semantic[0] == 1).mean() > 0.5  # the top row is mostly sky
    assert {i.name for i in result.instances} == {"house", "tree", "ball", "star", "kite"}
    assert result.instances[0].mask.shape == (64, 64)

    set_args = [arg for key in ALL_OUTPUT_OVERRIDES for arg in ("--set", key, True)]
    run_cli("predict", checkpoint_path, image_paths[0], "--out", tmp_path, *set_args)
    assert np.array_equal(read_id_map(tmp_path / "semantic" / image_paths[0].name), result.semantic)
    assert len(json.loads((tmp_path / "instances.json").read_text())) == len(result.instances)

    output_overrides = [arg for item in ALL_OUTPUT_OVERRIDES.items() for arg in item]
    overrides = make_overrides(tmp_path, "MODEL.WEIGHTS", checkpoint_path, *output_overrides)
    table = run_cli("train", "--config-file", "demo/step2.yaml", "--eval-only", *overrides)
    assert "new mIoU" in table
    assert "all AP" in table
