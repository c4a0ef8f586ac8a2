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


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_checkpoint_reproduces_stored_outputs(version):
    predictor = Predictor(FORMATS_DIRECTORY / version / "model_final.pth", {"MODEL.DEVICE": "cpu"})
    assert [len(step) for step in predictor.cfg.MODEL.CLASSES] == [6, 1]
    image = torch.from_numpy((np.arange(3 * 64 * 96) ** 2 % 251).reshape(3, 64, 96))
    with torch.no_grad():
        images = predictor.model.preprocess_image([{"image": image}])
        actual = predictor.model.run_network(images)[:2]
    expected = json.loads((FORMATS_DIRECTORY / version / "outputs.json").read_text())
    torch.testing.assert_close([*actual], [*map(torch.tensor, expected)], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_checkpoint_trains_next_step(version, synthetic_dataset, run_cli, tmp_path):
    image_directory = synthetic_dataset[0].parent.parent / "train"
    data_args = "--data", synthetic_dataset[0], "--images", image_directory
    checkpoint = FORMATS_DIRECTORY / version / "model_final.pth"
    run_cli("learn", checkpoint, *data_args, "--out", tmp_path, "SOLVER.MAX_ITER", 2)
    classes_by_step = load_checkpoint(tmp_path / "step2" / "model_final.pth").cfg.MODEL.CLASSES
    assert classes_by_step[2][0]["name"] == "kite"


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
