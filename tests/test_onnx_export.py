"""Tests of `adapt export` and examples/onnx_segments.py."""

import importlib.util

import pytest
import torch
from conftest import ROOT
from PIL import Image

from adapt import Predictor
from adapt.data.dataset import load_panoptic_dataset


@pytest.fixture(scope="module")
def image_paths(synthetic_dataset):
    return sorted(load_panoptic_dataset(synthetic_dataset[1]).image_root.iterdir())


@pytest.mark.parametrize("method", ["adapt", "adapt_plus"])
def test_onnx_example_matches_predictor(trained_run, image_paths, run_cli, tmp_path, method):
    contents = torch.load(trained_run.get_final_checkpoint_path(2))
    contents["config"]["CONT.METHOD"] = method  # adapt_plus adds voting and arbitration
    torch.save(contents, tmp_path / "model.pth")
    predictor = Predictor(tmp_path / "model.pth")
    run_cli("export", tmp_path / "model.pth", "--out", tmp_path / "model.onnx")
    spec = importlib.util.spec_from_file_location("example", ROOT / "examples" / "onnx_segments.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    Image.open(image_paths[1]).resize((75, 64)).save(tmp_path / "wide.png")
    for image_path in (image_paths[0], tmp_path / "wide.png"):
        id_map, categories = example.segment_image(tmp_path / "model.onnx", image_path)
        expected = predictor(image_path)
        assert [category["name"] for category in categories] == [s.name for s in expected.segments]
        assert (id_map == expected.ids).mean() > 0.999
