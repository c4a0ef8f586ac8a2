"""Tests that files of every released format version load. Never regenerate tests/formats/."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from adapt import Predictor
from adapt.checkpoint.serialization import FORMAT_VERSION, load_checkpoint

FORMATS_DIRECTORY = Path(__file__).parent / "formats"
VERSIONS = [f"v{version_number}" for version_number in range(1, FORMAT_VERSION + 1)]


def predict_queries(checkpoint_path):
    """Return the probabilities [1, Q, K + 1] and the masks of a fixed image."""
    model = Predictor(checkpoint_path, {"MODEL.DEVICE": "cpu"}).model
    image = torch.from_numpy((np.arange(3 * 64 * 96) ** 2 % 251).reshape(3, 64, 96))
    with torch.no_grad():
        return next(model.predict_queries([{"image": image}]))[:2]


@pytest.mark.parametrize("name", ["v2_vit", "v2_frozen_decoders", "v3"])
def test_stored_checkpoint_reproduces_stored_masks(name):
    probabilities, masks = predict_queries(FORMATS_DIRECTORY / name / "model_final.pth")
    expected = json.loads((FORMATS_DIRECTORY / name / "outputs.json").read_text())
    actual = [probabilities, masks.features[:, ::4, ::4]]
    torch.testing.assert_close(actual, [*map(torch.tensor, expected)], atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_checkpoint_reproduces_stored_outputs(version):
    probabilities, masks = predict_queries(FORMATS_DIRECTORY / version / "model_final.pth")
    actual = probabilities, masks.embeddings
    expected = json.loads((FORMATS_DIRECTORY / version / "outputs.json").read_text())
    torch.testing.assert_close([*actual], [*map(torch.tensor, expected)], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("version", [*VERSIONS, "v2_vit"])
def test_stored_checkpoint_trains_next_step(version, synthetic_dataset, run_cli, tmp_path):
    image_directory = synthetic_dataset[0].parent.parent / "train"
    data_args = "--data", synthetic_dataset[0], "--images", image_directory
    checkpoint = FORMATS_DIRECTORY / version / "model_final.pth"
    run_cli("learn", checkpoint, *data_args, "--out", tmp_path, "SOLVER.MAX_ITER", 2)
    extended_path, restored_path = tmp_path / "step2" / "model_final.pth", tmp_path / "old.pth"
    assert load_checkpoint(extended_path).cfg.MODEL.CLASSES[2][0]["name"] == "kite"
    run_cli("classes", extended_path, "--remove", "kite", "--out", restored_path)
    assert torch.equal(predict_queries(restored_path)[0], predict_queries(checkpoint)[0])


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_results_produce_report(version, run_cli, tmp_path):
    results = json.loads((FORMATS_DIRECTORY / version / "results.json").read_text())
    stored_pq = results["steps"][-1]["pq"]
    stdout = run_cli("report", FORMATS_DIRECTORY / version, "--out", tmp_path)
    expected_row = [
        results["method"],
        *(f"{stored_pq[group]:.1f}" for group in ("base", "new", "all")),
    ]
    assert expected_row in [line.split() for line in stdout.splitlines()]


def test_newer_results_format_is_rejected(run_cli, tmp_path):
    (tmp_path / "results.json").write_text('{"format_version": 99}')
    with pytest.raises(SystemExit, match=r"results.json has format 99; this release reads 1"):
        run_cli("report", tmp_path, "--out", tmp_path)
