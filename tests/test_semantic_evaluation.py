"""mIoU against class-map PNGs, and its display in the log, the console table and reports."""

import csv

import numpy as np
import pytest
import torch
from test_semantic_data import write_dataset

from adapt.data.builtin import load_dataset
from adapt.evaluation.semantic_instance import SemanticEvaluator
from adapt.report.console_tables import format_step_results
from adapt.report.writer import write_report
from adapt.workflows.protocol_runner import run_protocol, run_protocol_step


def generate_maps(values, seed):
    """Return [6, 64, 64] maps of 16-pixel blocks."""
    return np.random.default_rng(seed).choice(values, (6, 4, 4)).repeat(16, 1).repeat(16, 2)


@pytest.mark.parametrize(("background", "future_value"), [(None, 255), ("ground", 0)])
@pytest.mark.parametrize("values", [[0, 1, 2, 3], [0, 3, 1]])
def test_miou_matches_confusion_matrix(tmp_path, values, background, future_value):
    class_maps = generate_maps([0, 1, 2, 3, 255], seed=0)
    predictions = generate_maps(range(len(values)), seed=1)
    dataset = load_dataset(write_dataset(tmp_path, class_maps, background=background))
    classes = [dataset.categories[value] for value in values]
    evaluator = SemanticEvaluator(dataset, [classes[:2], classes[2:]])
    evaluator.reset()
    for image_id, prediction in zip(dataset.image_ids, predictions, strict=True):
        evaluator.process([{"image_id": image_id}], [{"class_map": torch.from_numpy(prediction)}])
    results = evaluator.evaluate()

    class_maps[~np.isin(class_maps, [*values, 255])] = future_value
    confusion = np.zeros((256, 256))
    np.add.at(confusion, (class_maps, np.array(values)[predictions]), 1)
    confusion = confusion[np.ix_(values, values)]
    ious = 100 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1) - confusion.diagonal())
    assert results["iou_per_class"] == pytest.approx(ious)
    assert results["miou"] == pytest.approx(
        {"base": ious[:2].mean(), "new": ious[2:].mean(), "all": ious.mean()}
    )


@pytest.fixture(scope="module")
def semantic_runs(make_overrides, tmp_path_factory):
    """A three-step run and a joint run on class maps, in one parent directory."""
    root = tmp_path_factory.mktemp("semantic")
    path = write_dataset(root, generate_maps([0, 1, 2, 3, 255], seed=0), background="ground")
    overrides = ["DATASETS.TRAIN", path, "DATASETS.TEST", path, "SOLVER.MAX_ITER", 1]
    overrides += ["MODEL.MASK_FORMER.TEST.SEMANTIC_ON", True, "CONT.BASE_CLS"]
    return (
        run_protocol("demo", make_overrides(root / "runs/steps", *overrides, 2)),
        run_protocol_step("demo/step0.yaml", make_overrides(root / "runs/joint", *overrides, 0)),
    )


def test_log_and_console_table_show_miou(semantic_runs):
    run = semantic_runs[0]
    results = run.load_results()
    miou = results["steps"][2]["miou"]
    assert f"Step 2 mIoU: base {miou['base']:.1f}" in (run.root / "step2/log.txt").read_text()
    assert "all mIoU" in format_step_results([results])


def test_report_shows_miou(semantic_runs, tmp_path):
    run_directory = semantic_runs[0].root.parent
    assert "mIoU after the last step" in write_report([run_directory], tmp_path)
    rows = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    scores = {row["variant"]: float(row["base_miou"]) for row in rows}
    last_step, joint_step = (run.load_results()["steps"][-1] for run in semantic_runs)
    expected = {
        "adapt": last_step["miou"]["base"],
        "joint": np.mean(joint_step["iou_per_class"][:2]),
    }
    assert scores == pytest.approx(expected, abs=1e-3)
    html = (tmp_path / "report.html").read_text()
    assert "mIoU and forgetting by step" in html
    assert f">{last_step['iou_per_class'][3]:.1f}</td>" in html


def test_report_separates_pq_and_miou(semantic_runs, make_overrides, tmp_path):
    panoptic_run = run_protocol_step(
        "demo/step0.yaml", make_overrides(tmp_path / "run", "SOLVER.MAX_ITER", 1)
    )
    text = write_report([panoptic_run.root, semantic_runs[0].root], tmp_path / "report")
    assert text.count("PQ after the last step") == text.count("mIoU after the last step") == 1
    rows = csv.DictReader((tmp_path / "report/report.csv").read_text().splitlines())
    filled_columns = {(bool(row["all_pq"]), bool(row["all_miou"])) for row in rows}
    assert filled_columns == {(True, False), (False, True)}
