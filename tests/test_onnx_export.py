"""Tests of `adapt export` and examples/onnx_segments.py."""

import importlib.util

import pytest
from conftest import ROOT
from PIL import Image

from adapt import Predictor
from adapt.data.dataset import load_panoptic_dataset


@pytest.fixture(scope="module")
def image_paths(synthetic_dataset):
    return sorted(load_panoptic_dataset(synthetic_dataset[1]).image_root.iterdir())


@pytest.fixture
def checkpoint_path(request, trained_run, synthetic_dataset, run_cli, tmp_path):
    if request.param == "adapt":
        return trained_run.get_final_checkpoint_path(2)
    if request.param != "adapt_plus":
        return ROOT / "tests" / "formats" / request.param / "model_final.pth"
    args = "--data", synthetic_dataset[0], "--out", tmp_path, "INPUT.MIN_SIZE_TEST", 48
    run_cli("learn", trained_run.get_final_checkpoint_path(0), *args, "SOLVER.MAX_ITER", 40)
    return tmp_path / "step1" / "model_final.pth"


@pytest.mark.parametrize("checkpoint_path", ["adapt", "adapt_plus", "v2_vit"], indirect=True)
def test_onnx_example_matches_predictor(checkpoint_path, image_paths, run_cli, tmp_path):
    predictor = Predictor(checkpoint_path, {"CONT.ADAPT_PLUS.ROUTING_THRESHOLD": 0.0})
    run_cli("export", checkpoint_path, "--out", tmp_path / "model.onnx")
    spec = importlib.util.spec_from_file_location("example", ROOT / "examples" / "onnx_segments.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    Image.open(image_paths[1]).resize((75, 64)).save(tmp_path / "wide.png")
    for image_path in (image_paths[0], tmp_path / "wide.png"):
        id_map, categories = example.segment_image(tmp_path / "model.onnx", image_path)
        expected = predictor(image_path)
        assert [category["name"] for category in categories] == [s.name for s in expected.segments]
        assert (id_map == expected.ids).mean() > 0.99
