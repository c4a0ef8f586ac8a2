"""Tests that metrics and settings match the published definitions."""

import csv
import json
import pickle
from pathlib import Path

import pytest
import torch
from label_files import CHECKPOINT, edit_json, make_id_map, write_panoptic

from adapt.checkpoint.official_models import get_dataset_name, get_test_size, is_semantic_source
from adapt.checkpoint.pretrained import load_backbone_weights
from adapt.config import get_config
from adapt.data.dataset import load_panoptic_dataset
from adapt.evaluation.evaluator import PanopticEvaluator
from adapt.modeling import FoldedResNet
from adapt.workflows.protocol_runner import load_protocol
from adapt.workflows.study import plan_study


def test_pq_is_computed_from_pixel_counts_and_recorded_areas(tmp_path, run_cli):
    id_map = make_id_map(0, 20)
    ground_truth, predictions = (
        write_panoptic(tmp_path / name, [id_map]) for name in ("ground_truth", "predictions")
    )

    def record_larger_areas(contents):
        first_segment, second_segment = contents["annotations"][0]["segments_info"]
        # The IoUs become 0.8, which is a match, and 0.4, which is not.
        first_segment["area"], second_segment["area"] = 125, 250

    edit_json(ground_truth.path, record_larger_areas)
    scores = json.loads(run_cli("score", ground_truth.path, predictions.path, "--json"))
    assert (scores["All"]["pq"], scores["recorded_areas"]["All"]["pq"]) == (1, 0.4)
    assert "as in panopticapi" in run_cli("score", ground_truth.path, predictions.path)

    dataset = load_panoptic_dataset(ground_truth.path, ground_truth.image_directory)
    evaluator = PanopticEvaluator(dataset, [dataset.categories], tmp_path / "inference")
    evaluator.reset()
    segments = [{"id": segment_id, "category_id": 0} for segment_id in (1, 2)]
    output = {"panoptic_seg": (torch.from_numpy(id_map), segments)}
    evaluator.process([{"image_id": dataset.image_ids[0]}], [output])
    results = evaluator.evaluate()
    assert (results["pq"]["all"], results["recorded_areas"]["pq"]["all"]) == (100, 40)
    assert results["per_class"][0]["pq_recorded_areas"] == 40


@pytest.mark.parametrize(("field", "expected"), [("recorded_areas", "30.0"), (None, "40.0")])
def test_report_shows_published_pq_only_with_recorded_areas(tmp_path, run_cli, field, expected):
    results = json.loads((CHECKPOINT.parent / "results.json").read_text())
    step = results["steps"][-1]
    step["classes_by_step"], step["pq"] = [100, 50], dict.fromkeys(step["pq"], 40.0)
    step["per_class"] = [{"id": i, "name": str(i), "pq": 40.0} for i in range(150)]
    step["config"]["DATASETS.TEST"] = ["ade20k_panoptic_val"]
    step |= {field: {"pq": dict.fromkeys(step["pq"], 30.0)}} if field else {}
    (tmp_path / "results.json").write_text(json.dumps(results | {"steps": [step]}))
    run_cli("report", tmp_path, "--out", tmp_path)
    measured_row, *published_rows = csv.DictReader(
        (tmp_path / "report.csv").read_text().splitlines()
    )
    assert (measured_row["all_pq"], bool(published_rows)) == (expected, bool(field))


@pytest.mark.parametrize(
    ("source", "class_count", "swin_embed_dim", "expected"),
    [
        ("model_final_5c90d4.pkl", 150, 0, (False, 640, 2560)),
        ("model_final_500878.pkl", 150, 0, (True, 512, 2048)),
        ("facebook/mask2former-swin-tiny-ade-semantic", 150, 96, (True, 512, 2048)),
        ("facebook/mask2former-swin-base-ade-semantic", 150, 128, (True, 640, 2560)),
        ("facebook/mask2former-swin-tiny-cityscapes-panoptic", 19, 96, (False, 1024, 2048)),
        ("model_final_6c66d0.pkl", 65, 0, (True, 2048, 2048)),
    ],
)
def test_official_model_gets_published_test_size(source, class_count, swin_embed_dim, expected):
    is_semantic, dataset = is_semantic_source(source), get_dataset_name([{}] * class_count)
    assert (is_semantic, *get_test_size(dataset, is_semantic, swin_embed_dim).values()) == expected


def test_eclipse_uses_published_coco_schedule():
    jobs = {job.output_directory.as_posix(): job for job in plan_study("table7", Path(), [], None)}
    for class_count, iteration_count in ((10, 32_000), (5, 8_000)):
        job = jobs[f"coco/83-{class_count}/eclipse/seed42"]
        cfg = [*load_protocol(job.config_path, job.overrides).values()][-1]
        assert cfg.CONT.ITERS_PER_CLASS * class_count == iteration_count
        assert (cfg.SOLVER.IMS_PER_BATCH, cfg.CONT.BASE_ITERS) == (16, 240_000)


def test_imagenet_pickle_in_detectron2_format_loads(tmp_path):
    cfg = get_config({"MODEL.RESNETS.STEM_OUT_CHANNELS": 4})
    expected, backbone = FoldedResNet(cfg, None).state_dict(), FoldedResNet(cfg, None)
    weights = expected | {"stem.fc.weight": torch.zeros(9, 9), "stem.fc.bias": torch.zeros(9)}
    contents = {
        "model": {key: tensor.numpy() for key, tensor in weights.items()},
        "__author__": "x",
    }
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(contents))
    load_backbone_weights(backbone, str(tmp_path / "R-50.pkl"))
    torch.testing.assert_close(backbone.state_dict(), expected)
