"""Training under held-out images: averaged weights, stopping, extension, thresholds and notes."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.utils.events import EventStorage
from label_files import CHECKPOINT

from adapt.checkpoint.serialization import load_checkpoint
from adapt.checkpoint.tensor_files import load_tensors
from adapt.data.labels.summary import ClassSummary
from adapt.engine.best_weights import BestWeightsHook, Progress, StopTraining
from adapt.engine.head_scoring import THRESHOLDS, HeadScorer
from adapt.workflows.learn_diagnosis import list_causes


def run_hook(compute_score, max_iter, stop_iter=None, state=None, stops_early=True):
    """Return the hook after iterations that each add 1 to its only parameter."""
    parameter = torch.zeros(1)
    hook = BestWeightsHook(
        [parameter], lambda: compute_score(float(parameter)), None, stops_early, state
    )
    hook.trainer = SimpleNamespace(max_iter=max_iter, storage=EventStorage())
    hook.before_train()
    for hook.trainer.iter in range(int(parameter), stop_iter or max_iter):
        parameter += 1
        hook.trainer.storage.put_scalar("total_loss", 1.0)
        try:
            hook.after_step()
        except StopTraining:
            break
    return hook


def score_peak_at_300(weight):
    return 60 - abs(weight - 300) / 10


def test_training_stops_after_the_peak_and_keeps_its_average():
    hook = run_hook(score_peak_at_300, 5000)
    assert float(hook.parameters[0]) == hook.progress.iterations[-1]  # scoring restored the weight
    assert 600 <= hook.progress.iterations[-1] <= 800
    hook.load_best_weights()
    assert score_peak_at_300(float(hook.parameters[0])) == max(hook.progress.scores)
    assert float(hook.parameters[0]) == pytest.approx(0.9 * 350, abs=1)  # the average lags


@pytest.mark.parametrize(
    ("compute_score", "stops_early"),
    [(lambda weight: weight / 20, True), (lambda _: 0.0, True), (score_peak_at_300, False)],
    ids=["rising", "near-zero", "fixed-iterations"],
)
def test_training_continues_to_the_last_iteration(compute_score, stops_early):
    assert run_hook(compute_score, 1000, stops_early=stops_early).progress.iterations[-1] == 1000


def test_resumed_hook_equals_an_uninterrupted_one():
    state = run_hook(score_peak_at_300, 5000, stop_iter=420).state_dict()
    actual, expected = (
        run_hook(score_peak_at_300, 5000, state=state),
        run_hook(score_peak_at_300, 5000),
    )
    assert actual.progress.scores == expected.progress.scores
    assert (actual.best, actual.average) == (expected.best, expected.average)


def test_last_weights_are_kept_without_held_out_images():
    assert Progress(iterations=[50, 100]).best_index == 1


def test_threshold_is_a_broad_maximum_with_a_clear_gain(monkeypatch):
    scorer = HeadScorer.__new__(HeadScorer)
    scorer.classes = [{"name": name} for name in ("broad", "flat")]
    broad = [10, 41, 10, 20, 30, 38, 40, 38]
    table = np.array([[20, *broad], [50, *[50.5] * len(THRESHOLDS)]]).T
    monkeypatch.setattr(scorer, "_compute_pq", lambda *_: table)
    assert scorer.select_thresholds(SimpleNamespace(score_threshold=0.5)) == {"broad": 0.8}


@pytest.mark.parametrize(
    ("image_count", "size", "confused_count", "expected"),
    [
        (30, 5, 0, "too small, at 5 pixels"),
        (3, 40, 0, "too few labels, with 6 segments in 3 images"),
        (30, 40, 4, "confused with cow in 4 of 10"),
        (30, 40, 1, "check labels.html"),
    ],
)
def test_failed_class_gets_its_cause(image_count, size, confused_count, expected):
    row = ClassSummary({"isthing": 1}, image_count, 2 * image_count, 0, [], 0, size)
    (cause,) = list_causes(row, {"cow": confused_count}, 10)
    assert expected in cause


@pytest.mark.integration
def test_minutes_extend_a_finished_step_until_another_continues_from_it(
    synthetic_dataset, run_cli, tmp_path
):
    args = "learn", CHECKPOINT, "--data", synthetic_dataset[1], "--out", tmp_path
    args += "--val", synthetic_dataset[0]
    overrides = "MODEL.DEVICE", "cpu", "CONT.BASE_ITERS", 3
    stdout = run_cli(*args, *overrides)
    (directory,) = tmp_path.glob("step*")
    assert "their scores are optimistic" in stdout
    assert "scores near 0" in stdout
    assert "image/svg+xml" in (directory / "training.html").read_text()

    def read_progress():
        return load_tensors(directory / "training_state.pth")["best_weights"]["progress"]

    minutes = (read_progress()["seconds"] + 1) / 60
    run_cli(*args, "--minutes", minutes, *overrides)
    progress = read_progress()
    assert progress["iterations"][0] == 3 < progress["iterations"][-1]
    assert progress["seconds"] >= 60 * minutes
    (result,) = json.loads((tmp_path / "results.json").read_text())["steps"]
    assert result["sources"]["weights"] == load_checkpoint(directory / "model_final.pth").digest

    run_cli(*args, "--minutes", minutes, *overrides)
    assert read_progress() == progress
    (tmp_path / f"step{result['step'] + 1}").mkdir()
    with pytest.raises(SystemExit, match="continues from it"):
        run_cli(*args, "--minutes", 10, *overrides)
