"""Tests of PQ, mIoU and mask AP, including comparisons with panopticapi and hotcoco."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances
from hotcoco.panoptic import pq_compute
from pycocotools import mask as rle

from adapt.data.dataset import load_panoptic_dataset
from adapt.data.formats.panoptic_writer import PanopticWriter
from adapt.data.synthetic import CATEGORIES
from adapt.errors import InputError
from adapt.evaluation.evaluator import PanopticEvaluator
from adapt.evaluation.file_evaluation import evaluate_panoptic_files
from adapt.evaluation.semantic_instance import InstanceEvaluator, SemanticEvaluator
from adapt.utils.image_io import read_id_map


def assert_same_scores(actual, expected):
    for group in ("All", "Things", "Stuff"):
        assert actual[group] == pytest.approx(
            {k: expected[group][k] for k in actual[group]}, abs=1e-9
        )
    assert len(actual["per_class"]) == len(expected["per_class"])
    for category, scores in expected["per_class"].items():
        for metric in ("pq", "sq", "rq"):
            expected_score = max(0, scores[metric])  # hotcoco returns -1 for an absent class
            assert actual["per_class"][category][metric] == pytest.approx(expected_score, abs=1e-9)


def test_pq_matches_panopticapi_on_coco(reference_data_directory, run_cli):
    ground_truth_path = (
        reference_data_directory / "data" / "coco" / "annotations" / "panoptic_val2017.json"
    )
    stdout = run_cli(
        "score",
        ground_truth_path,
        reference_data_directory / "oracles" / "pq_predictions.json",
        "--json",
    )
    expected = json.loads((reference_data_directory / "oracles" / "pq_expected.json").read_text())
    assert_same_scores(json.loads(stdout), expected)


@pytest.mark.parametrize("seed", range(8))
def test_pq_matches_hotcoco_on_random_maps_with_crowd_and_void(tmp_path, seed):
    rng = np.random.default_rng(seed)
    id_maps = rng.integers(9, size=(12, 4, 5)).repeat(3, axis=1).repeat(2, axis=2)
    noisy_maps = np.where(
        rng.random(id_maps.shape) < 0.25, rng.integers(11, size=id_maps.shape), id_maps
    )
    category_ids = rng.integers(2, 6, size=(12, 11))
    for name, split_maps, crowd_probability in (
        ("ground_truth", id_maps, 0.3),
        ("predictions", noisy_maps, 0),
    ):
        writer, entries = PanopticWriter(tmp_path / f"{name}.json", CATEGORIES), []
        for i, id_map in enumerate(split_maps):
            segments = [
                {
                    "id": s,
                    "category_id": int(category_ids[i, s]),
                    "iscrowd": int(rng.random() < crowd_probability),
                }
                for s in np.unique(id_map[id_map > 0]).tolist()
            ]
            entries.append(writer.write_png(i, f"{i}.jpg", str(i), id_map, segments))
        writer.write_json(entries)
    json_paths = tmp_path / "ground_truth.json", tmp_path / "predictions.json"
    assert_same_scores(evaluate_panoptic_files(*json_paths), pq_compute(*map(str, json_paths)))


@pytest.fixture
def copy_val_labels(synthetic_dataset, tmp_path):
    """A function that writes a modified copy of the validation labels and returns its path."""

    def write_edited_copy(edit_contents):
        contents = json.loads(synthetic_dataset[1].read_text())
        edit_contents(contents)
        shutil.copytree(synthetic_dataset[1].with_suffix(""), tmp_path / "copy")
        (tmp_path / "copy.json").write_text(json.dumps(contents))
        return tmp_path / "copy.json"

    return write_edited_copy


def get_first_image_segments(contents):
    return contents["annotations"][0]["segments_info"]


@pytest.mark.parametrize(
    ("edit_contents", "message"),
    [
        (
            lambda c: get_first_image_segments(c).pop(),
            "val_0000.png: segment . is in the PNG but not",
        ),
        (
            lambda c: get_first_image_segments(c).append({"id": 99, "category_id": 1}),
            "99 is in the JSON but",
        ),
        (
            lambda c: get_first_image_segments(c)[0].update(category_id=77) or c.pop("categories"),
            "category",
        ),
        (lambda c: c["annotations"].pop(), "no prediction for image 6"),
    ],
)
def test_invalid_prediction_error_names_cause(
    synthetic_dataset, copy_val_labels, edit_contents, message
):
    with pytest.raises(InputError, match=message):
        evaluate_panoptic_files(synthetic_dataset[1], copy_val_labels(edit_contents))


def test_wrong_areas_are_recomputed_with_one_warning(synthetic_dataset, copy_val_labels, caplog):
    ground_truth_path = copy_val_labels(
        lambda c: [segment.update(area=1) for segment in get_first_image_segments(c)]
    )
    assert evaluate_panoptic_files(ground_truth_path, synthetic_dataset[1])["All"]["pq"] == 1
    assert len(caplog.records) == 1
    assert "copy.json: the `area`" in caplog.text


def test_group_without_classes_prints_na(synthetic_dataset, copy_val_labels, run_cli):
    ground_truth_path = copy_val_labels(
        lambda c: [category.update(isthing=1) for category in c["categories"]]
    )
    last_line = run_cli("score", ground_truth_path, synthetic_dataset[1]).splitlines()[-1]
    assert last_line.split() == ["Stuff", "n/a", "n/a", "n/a", "0"]


# A shuffled order: kite and grass, then house. The other classes belong to future steps.
CLASSES_BY_STEP = [[CATEGORIES[7], CATEGORIES[1]], [CATEGORIES[3]]]


def build_task_outputs(class_map, masks, compact):
    """Return the model's semantic and instance outputs, with `masks` as instances of class 0."""
    if compact:
        rle_masks = [rle.encode(np.asfortranarray(mask, np.uint8)) for mask in masks]
        detections = [{"category_id": 0, "score": 1.0, "segmentation": m} for m in rle_masks]
        return {"class_map": class_map, "detections": detections}
    instances = Instances(
        tuple(class_map.shape),
        pred_masks=torch.from_numpy(np.array(masks, bool).reshape(len(masks), *class_map.shape)),
        pred_boxes=Boxes(torch.zeros(len(masks), 4)),
        pred_classes=torch.zeros(len(masks), dtype=torch.int64),
        scores=torch.ones(len(masks)),
    )
    return {"sem_seg": F.one_hot(class_map, 3).permute(2, 0, 1).float(), "instances": instances}


def run_evaluator(evaluator, compact=True):
    """Evaluate predictions that are exact for kites and houses, and grass on all other pixels."""
    dataset = evaluator.dataset
    evaluator.reset()
    for index in range(len(dataset)):
        ground_truth_id_map, segments = (
            read_id_map(dataset.get_panoptic_path(index)),
            dataset.get_segments(index),
        )
        class_indices = {
            i: {8: 0, 4: 2}.get(c)
            for i, c in zip(segments.ids.tolist(), segments.category_ids.tolist(), strict=True)
        }
        segments_info = [
            {"id": i, "category_id": c} for i, c in class_indices.items() if c is not None
        ]
        id_map, class_map = np.full_like(ground_truth_id_map, 99), np.ones_like(ground_truth_id_map)
        for segment in segments_info:
            mask = ground_truth_id_map == segment["id"]
            id_map[mask], class_map[mask] = segment["id"], segment["category_id"]
        output = {
            "panoptic_seg": (
                torch.from_numpy(id_map),
                [*segments_info, {"id": 99, "category_id": 1}],
            )
        }
        # Only kites are detected as instances, so the AP of houses is 0.
        masks = [
            ground_truth_id_map == segment["id"]
            for segment in segments_info
            if segment["category_id"] == 0
        ]
        output |= build_task_outputs(torch.from_numpy(class_map).long(), masks, compact)
        evaluator.process([{"image_id": dataset.image_ids[index]}], [output])
    return evaluator.evaluate()


def test_class_groups_follow_protocol_order(synthetic_dataset, tmp_path):
    results = run_evaluator(
        PanopticEvaluator(load_panoptic_dataset(synthetic_dataset[0]), CLASSES_BY_STEP, tmp_path)
    )
    kite_pq, grass_pq, house_pq = (row["pq"] for row in results["per_class"])
    assert kite_pq == house_pq == 100 > grass_pq
    assert results["pq"] == pytest.approx(
        {"base": (100 + grass_pq) / 2, "new": 100, "all": (200 + grass_pq) / 3}
    )
    assert results["things"]["pq"] == {"base": 100, "new": 100, "all": 100}
    assert results["stuff"]["pq"] == {"base": grass_pq, "new": None, "all": grass_pq}


@pytest.mark.parametrize("compact", [True, False])
def test_miou_and_mask_ap_match_expected_values(synthetic_dataset, compact):
    dataset = load_panoptic_dataset(synthetic_dataset[0])
    _, category_ids, _, areas = dataset.all_segments
    grass_iou = 100 * areas[category_ids == 2].sum() / areas[~np.isin(category_ids, (4, 8))].sum()
    miou = run_evaluator(SemanticEvaluator(dataset, CLASSES_BY_STEP), compact)["miou"]
    assert miou == pytest.approx(
        {"base": (100 + grass_iou) / 2, "new": 100, "all": (200 + grass_iou) / 3}
    )
    ap = run_evaluator(InstanceEvaluator(dataset, CLASSES_BY_STEP), compact)["ap"]
    assert ap == pytest.approx({"base": 100, "new": 0, "all": 50})


def test_panopticapi_option_requires_package_and_matches_pq(
    synthetic_dataset, tmp_path, monkeypatch
):
    arguments = load_panoptic_dataset(synthetic_dataset[0]), CLASSES_BY_STEP, tmp_path, True
    monkeypatch.setitem(sys.modules, "panopticapi.evaluation", None)
    with pytest.raises(InputError, match="needs panopticapi"):
        PanopticEvaluator(*arguments)
    # hotcoco replaces panopticapi, which is not on PyPI. Both have the same `pq_compute`.
    monkeypatch.setitem(
        sys.modules,
        "panopticapi.evaluation",
        SimpleNamespace(pq_compute=lambda *paths: convert_keys_to_int(pq_compute(*paths))),
    )
    results = run_evaluator(PanopticEvaluator(*arguments))
    assert results["panopticapi"]["pq"] == pytest.approx(results["pq"])


def convert_keys_to_int(scores):
    return {"per_class": {int(category): row for category, row in scores["per_class"].items()}}


def test_predicted_classes_are_matched_by_name(synthetic_dataset, copy_val_labels):
    def swap_ids(contents):
        for category in contents["categories"]:
            category["id"] = 9 - category["id"]
        for annotation in contents["annotations"]:
            for segment in annotation["segments_info"]:
                segment["category_id"] = 9 - segment["category_id"]

    assert (
        evaluate_panoptic_files(synthetic_dataset[1], copy_val_labels(swap_ids))["All"]["pq"] == 1
    )
