"""`adapt evaluate`: its scores, its confusion matrix and its page."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright

from adapt import Predictor
from adapt.data.dataset import load_panoptic_dataset
from adapt.evaluation.error_analysis import ErrorEvaluator
from adapt.evaluation.semantic_instance import SemanticEvaluator


@pytest.fixture
def evaluate_args(trained_run, synthetic_dataset, tmp_path):
    checkpoint_path = trained_run.get_final_checkpoint_path(2)
    return "evaluate", checkpoint_path, "--data", synthetic_dataset[1], "--out", tmp_path / "page"


def test_scores_match_adapt_score(evaluate_args, trained_run, synthetic_dataset, run_cli):
    actual = json.loads(run_cli(*evaluate_args, "--json"))
    prediction_path = trained_run.get_inference_directory(2) / "panoptic.json"
    expected = json.loads(run_cli("score", synthetic_dataset[1], prediction_path, "--json"))
    for group in ("All", "Things", "Stuff"):
        assert actual[group] == pytest.approx(expected[group])
    assert actual["per_class"]["1"]["pq"] == pytest.approx(expected["per_class"]["1"]["pq"])
    assert actual["per_class"]["1"]["class_iou"] > 0.5 and actual["per_class"]["1"]["ap"] is None
    assert actual["ap"] == pytest.approx(np.mean([actual["per_class"][c]["ap"] for c in "45678"]))
    rows = actual["per_class"].values()
    assert actual["ap50"] > actual["ap"] > 0 and actual["box_ap50"] > actual["box_ap"] > 0
    for key, error_key in {"precision": "fp", "recall": "fn"}.items():
        expected_values = [row["tp"] / ((row["tp"] + row[error_key]) or 1) for row in rows]
        assert [row[key] for row in rows] == pytest.approx(expected_values)
        assert actual[key] == pytest.approx(np.mean(expected_values))


def test_confusion_counts_misclassified_missed_and_false_segments(synthetic_dataset):
    dataset = load_panoptic_dataset(synthetic_dataset[1])
    evaluator, segments = ErrorEvaluator(dataset, [dataset.categories]), dataset.get_segments(0)
    id_map, labels = dataset.read_id_map(0).copy(), segments.category_ids - 1
    id_map[id_map == segments.ids[1]] = 0
    id_map[0, 0] = 999
    predicted = {segments.ids[0]: 7, 999: 3} | dict(zip(segments.ids[2:], labels[2:], strict=True))
    segments_info = [{"id": i, "category_id": label} for i, label in predicted.items()]
    evaluator.reset()
    evaluator.process_image(0, {"panoptic_seg": (torch.from_numpy(id_map), segments_info)})
    results = evaluator.evaluate()
    errors = np.argwhere(results["confusion"] * ~np.eye(9, dtype=bool)).tolist()
    assert errors == sorted([[labels[0], 7], [labels[1], 8], [8, 3]])
    assert results["confusion"].trace() == len(labels) - 2
    assert results["worst_images"][0].num_errors == 3


def test_iou_excludes_pixels_outside_all_segments(synthetic_dataset):
    dataset = load_panoptic_dataset(synthetic_dataset[1])
    evaluator, segments = SemanticEvaluator(dataset, [dataset.categories]), dataset.get_segments(0)
    label = segments.category_ids[0] - 1
    id_map = torch.from_numpy(dataset.read_id_map(0) == segments.ids[0]).int()
    evaluator.reset()
    evaluator.process_image(0, {"panoptic_seg": (id_map, [{"id": 1, "category_id": label}])})
    ious = evaluator.evaluate()["iou_per_class"]
    assert ious.pop(label) == 100 and not any(ious)


@pytest.mark.parametrize("tile_size", [40, 96])
def test_tiled_scores_match_predict_and_score(
    evaluate_args, synthetic_dataset, run_cli, tmp_path, tile_size
):
    dataset, tile_args = load_panoptic_dataset(synthetic_dataset[1]), ("--tile", tile_size)
    actual = json.loads(run_cli(*evaluate_args, *tile_args, "--json"))
    run_cli("predict", evaluate_args[1], dataset.image_root, "--out", tmp_path, *tile_args)
    expected = json.loads(run_cli("score", dataset.path, tmp_path / "panoptic.json", "--json"))
    assert actual["All"] == pytest.approx(expected["All"]) and actual["All"]["pq"] > 0
    assert actual["ap"] is None
    names = re.findall("<figcaption>(.*):", (tmp_path / "page" / "evaluation.html").read_text())
    assert names and set(names) <= set(dataset.image_names)


def test_iou_is_that_of_the_semantic_output(evaluate_args, synthetic_dataset, run_cli):
    key, dataset = "MODEL.MASK_FORMER.TEST.SEMANTIC_ON", load_panoptic_dataset(synthetic_dataset[1])
    scores = json.loads(run_cli(*evaluate_args, "--json", "--set", key, True))
    results = Predictor(evaluate_args[1], {key: True})(dataset.list_image_paths())
    intersection = union = 0
    for index, result in enumerate(results):
        id_map, segments = dataset.read_id_map(index), dataset.get_segments(index)
        is_sky = np.isin(id_map, segments.ids[segments.category_ids == 1])
        intersection += (is_sky & (result.semantic == 1)).sum()
        union += ((is_sky | (result.semantic == 1)) & (id_map > 0)).sum()
    assert scores["per_class"]["1"]["class_iou"] == pytest.approx(intersection / union)


def test_other_file_is_not_replaced(evaluate_args, run_cli, tmp_path):
    (tmp_path / "page").mkdir()
    (tmp_path / "page" / "evaluation.html").write_text("notes")
    with pytest.raises(SystemExit, match=r"evaluation\.html exists"):
        run_cli(*evaluate_args)


def test_page_renders_in_browser(browser_path, evaluate_args, synthetic_dataset, run_cli, tmp_path):
    root = shutil.copytree(synthetic_dataset[1].parent.parent, tmp_path / "<b>data")
    for _ in range(2):  # a second run replaces the page
        stdout = run_cli(*evaluate_args, "--data", root / "annotations" / "panoptic_val.json")
    assert all(text in stdout for text in ("sky", "IoU", "AP50", "box AP", "precision", "Things"))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        page.goto((tmp_path / "page" / "evaluation.html").as_uri())
        assert "<b>data" in page.inner_text("body")
        assert page.locator(".confusion tbody tr").count() == 9
        widths = page.eval_on_selector_all(
            "figure img", "images => images.map(i => i.naturalWidth)"
        )
        assert widths and set(widths) == {480}
        assert page.evaluate("document.compatMode") == "CSS1Compat"
