"""Score thresholds by class, and the minimum area of a segment."""

import json

import numpy as np
import pytest

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint, save_checkpoint
from adapt.data.dataset import load_panoptic_dataset
from adapt.errors import InputError
from adapt.thresholds import CLASS_THRESHOLDS_KEY, SCORE_THRESHOLD_KEY, override_thresholds
from adapt.workflows.edit_model import describe_classes, edit_classes


@pytest.fixture(scope="module")
def image_paths(synthetic_dataset):
    return load_panoptic_dataset(synthetic_dataset[1]).list_image_paths()


@pytest.fixture(scope="module", params=["one head", "multi-head architecture"])
def checkpoint_path(request, trained_run, tmp_path_factory):
    path = trained_run.get_final_checkpoint_path(2)
    if request.param == "one head":
        return path
    edited_path = tmp_path_factory.mktemp("edited") / "model.pth"
    edit_classes(path, ["road"], [], edited_path)
    return edited_path


def list_segments(predictor, image_paths):
    return [segment for result in predictor(image_paths) for segment in result.segments]


def test_class_threshold_takes_precedence(checkpoint_path, image_paths):
    predictor = Predictor(checkpoint_path, threshold=1, class_thresholds={"SKY": 0.5})
    assert {segment.name for segment in list_segments(predictor, image_paths)} == {"sky"}


def test_threshold_is_effective_below_the_no_object_probability(checkpoint_path, image_paths):
    settings = {"MODEL.MASK_FORMER.TEST.OVERLAP_THRESHOLD": 0.0}
    predictors = (
        Predictor(checkpoint_path, settings, threshold=0.05),
        Predictor(checkpoint_path, settings | {SCORE_THRESHOLD_KEY: 0.05}),
    )
    actual, baseline = (list_segments(predictor, image_paths) for predictor in predictors)
    assert len(actual) > len(baseline) and min(segment.score for segment in actual) > 0.05


def test_stored_threshold_follows_a_renamed_class(checkpoint_path, image_paths, tmp_path):
    checkpoint, path = load_checkpoint(checkpoint_path), tmp_path / "renamed.pth"
    cfg = override_thresholds(checkpoint.cfg, None, {"sky": 1})
    save_checkpoint(tmp_path / "stored.pth", cfg, checkpoint.weights, {})
    rows = describe_classes(edit_classes(tmp_path / "stored.pth", [], [("sky", "air")], path))
    assert [row["name"] for row in rows if row["threshold"] == 1] == ["air"]
    for options, has_air in [
        ({}, False),
        ({"class_thresholds": {"grass": 0.5}}, False),
        ({"threshold": 0.5}, True),
        ({"settings": {SCORE_THRESHOLD_KEY: 0.5}}, True),
    ]:
        names = {s.name for s in list_segments(Predictor(path, **options), image_paths[:2])}
        assert names and ("air" in names) == has_air


@pytest.mark.parametrize("tile_size", [None, 40])
def test_min_area_removes_only_smaller_segments(trained_run, image_paths, tile_size):
    path = trained_run.get_final_checkpoint_path(2)
    full = Predictor(path, tile_size=tile_size)(image_paths[0])
    min_area = sorted(segment.area for segment in full.segments)[1]
    actual = Predictor(path, tile_size=tile_size, min_area=min_area)(image_paths[0])
    assert actual.segments == [s for s in full.segments if s.area >= min_area] != full.segments
    assert np.array_equal(actual.ids, full.ids * np.isin(full.ids, [s.id for s in actual.segments]))


def test_predict_takes_thresholds_and_min_area(trained_run, image_paths, run_cli, tmp_path):
    options = "--threshold", "sky=0.5", "--threshold", "grass=0.5", "--threshold", 1
    path = trained_run.get_final_checkpoint_path(2)
    run_cli("predict", path, *image_paths, "--out", tmp_path, *options, "--min-area", 1200)
    annotations = json.loads((tmp_path / "panoptic.json").read_text())["annotations"]
    segments = [segment for annotation in annotations for segment in annotation["segments_info"]]
    assert segments and all(s["category_id"] in (1, 2) and s["area"] >= 1200 for s in segments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_thresholds": {"skye": 0.5}}, "skye: the model has no such class"),
        ({"settings": {CLASS_THRESHOLDS_KEY: "[[skye, 0.5]]"}}, "no such class"),
        ({"settings": {CLASS_THRESHOLDS_KEY: ["sky", 0.5]}}, "must be a list of"),
        ({"threshold": 50}, "from 0 to 1, not 50"),
        ({"threshold": float("nan")}, "from 0 to 1"),
        ({"min_area": -1}, "non-negative"),
    ],
)
def test_invalid_option_is_refused(trained_run, options, message):
    with pytest.raises(InputError, match=message):
        Predictor(trained_run.get_final_checkpoint_path(2), **options)
