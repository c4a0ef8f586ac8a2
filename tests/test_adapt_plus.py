"""ADAPT+ on the starter model's ViT, through the commands, on drawn scenes."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
from detectron2.engine import DefaultPredictor
from scenes import write_scenes

from adapt import Predictor
from adapt.cli import main
from adapt.data.dataset import load_panoptic_dataset

pytestmark = pytest.mark.usefixtures("starter_checkpoint")
STUFF_NAMES = ["sky", "grass", "road"]
SEMANTIC_ON = {"MODEL.MASK_FORMER.TEST.SEMANTIC_ON": True}


def build_size_overrides(size):
    keys = "IMAGE_SIZE", "MAX_SIZE_TRAIN", "MIN_SIZE_TEST", "MAX_SIZE_TEST"
    return [
        "INPUT.MIN_SIZE_TRAIN",
        [size],
        *(arg for key in keys for arg in (f"INPUT.{key}", size)),
    ]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapt_plus")


@pytest.fixture(scope="module")
def val_path(root):
    return write_scenes(root, "val", 12, ["house"], [*STUFF_NAMES, "house"], size=96)


@pytest.fixture(scope="module")
def models(root):
    """Checkpoint paths: the stuff classes, houses alone, and houses added to the stuff classes."""

    def learn_classes(name, *args):
        main([str(arg) for arg in ("learn", *args, "--out", root / name, "MODEL.DEVICE", "cpu")])
        return max((root / name).glob("step*/model_final.pth"))

    stuff_args = "--data", write_scenes(root, "stuff", 10, ["ball"], STUFF_NAMES, size=96)
    house_args = "--data", write_scenes(root, "house", 15, ["house"], ["house"], size=96)
    house_args += *build_size_overrides(96), "SOLVER.MAX_ITER", 100
    stuff_path = learn_classes(
        "first", *stuff_args, *build_size_overrides(64), "SOLVER.MAX_ITER", 100
    )
    return (
        stuff_path,
        learn_classes("alone", *house_args),
        learn_classes("added", stuff_path, *house_args),
    )


def test_added_class_scores_as_in_its_own_model_and_old_classes_keep_theirs(
    models, val_path, run_cli, tmp_path
):
    def compute_scores(path):
        stdout = run_cli("evaluate", path, "--data", val_path, "--out", tmp_path, "--json")
        return {row["name"]: row["pq"] for row in json.loads(stdout)["per_class"].values()}

    before, alone, added = map(compute_scores, models)
    assert alone["house"] > 0.4
    assert added["house"] >= 0.95 * alone["house"]
    assert sum(added[name] - before[name] for name in STUFF_NAMES) / 3 > -0.01


def test_head_runs_only_on_images_that_may_show_its_class(models, val_path, root):
    predictor = Predictor(models[2])
    predictor.model.heads[1].run_decoders = run_head = Mock(
        wraps=predictor.model.heads[1].run_decoders
    )
    predictor(np.full((96, 96, 3), (140, 190, 235), np.uint8))
    assert run_head.call_count == 0
    assert "house" in {s.name for s in predictor(root / "val" / "val_0.png").segments}
    assert run_head.call_count == 1


@pytest.mark.parametrize("name", ["voc", "two heads"])
def test_default_predictor_matches_predictor(name, models, val_path):
    predictor = Predictor(name if name == "voc" else models[2], {"MODEL.DEVICE": "cpu"})
    image = load_panoptic_dataset(val_path).read_sample(0)[0]
    id_map, _ = DefaultPredictor(predictor.cfg)(image[..., ::-1])["panoptic_seg"]
    expected = predictor(image).ids
    assert expected.any() and (id_map.numpy() == expected).mean() > 0.97


def test_semantic_map_has_no_class_outside_the_segments(models, val_path):
    result = Predictor(models[1], SEMANTIC_ON)(load_panoptic_dataset(val_path).get_image_path(0))
    assert set(np.unique(result.semantic)) == {-1, result.segments[0].category_id}
    assert np.array_equal(result.semantic == -1, result.ids == 0)


def test_only_a_head_that_was_trained_on_tiles_segments_tiles(models, root, run_cli, tmp_path):
    args = "--data", root / "annotations" / "panoptic_house.json", "--out", tmp_path, "--tile", 96
    run_cli("learn", models[0], *args, "SOLVER.MAX_ITER", 100)
    predictor = Predictor(tmp_path / "step1" / "model_final.pth", SEMANTIC_ON)
    dataset = load_panoptic_dataset(root / "annotations" / "panoptic_house.json")
    image = dataset.read_sample(0)[0].repeat(2, 0).repeat(2, 1)
    image[96:, 96:] = dataset.read_sample(1)[0]
    result = predictor(image)
    for expected_predictor, names in [
        (Predictor(models[0]), STUFF_NAMES),
        (Predictor(models[1], tile_size=96), ["house"]),
    ]:
        expected = expected_predictor(image)
        masks = [
            np.isin(r.ids, [s.id for s in r.segments if s.name in names])
            for r in (result, expected)
        ]
        assert masks[0].any() and (masks[0] & masks[1]).sum() > 0.9 * masks[0].sum()


def test_single_head_corrects_its_masks_only_on_request(models, root):
    settings, image_path = {"CONT.ADAPT_PLUS.MASK_CORRECTION": True}, root / "house" / "house_0.png"
    plain, ignored, corrected = (
        Predictor(models[1], values)(image_path).ids > 0
        for values in ({}, settings, settings | {"CONT.ADAPT_PLUS.SINGLE_HEAD": True})
    )
    assert np.array_equal(ignored, plain)
    assert 0.9 < (corrected == plain).mean() < 1
