"""Tests of the outputs and errors of `adapt train` and `adapt protocol`."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from adapt.checkpoint.serialization import load_checkpoint
from adapt.continual import ContinualMask2Former, StepContext
from adapt.run_directory import RunDirectory
from adapt.workflows.run_context import lock_run_directory


def build_train_command(step):
    return "train", "--config-file", f"demo/step{step}.yaml"


def test_run_writes_results_logs_and_predictions(trained_run, synthetic_dataset, run_cli):
    results = json.loads(trained_run.results_path.read_text())
    assert results["method"] == "adapt"
    first_step, _, last_step = results["steps"]
    assert (first_step["step"], first_step["pq"]["new"], first_step["seed"], last_step["step"]) == (
        0,
        None,
        42,
        2,
    )
    assert first_step["pq"]["base"] > 30
    assert {"sq", "rq", "things", "stuff", "per_class", "config", "versions"} <= last_step.keys()
    assert list(trained_run.get_step_directory(1).glob("events.out.tfevents.*"))
    assert "loss_kd" in (trained_run.get_step_directory(1) / "log.txt").read_text()
    scores = run_cli(
        "score",
        synthetic_dataset[1],
        trained_run.get_inference_directory(2) / "panoptic.json",
        "--json",
    )
    assert 100 * json.loads(scores)["All"]["pq"] == pytest.approx(last_step["pq"]["all"])


def test_missing_previous_step_error_names_file_and_command(make_overrides, run_cli, tmp_path):
    with pytest.raises(SystemExit, match=r"step1/model_final.pth is missing.*demo/step1.yaml"):
        run_cli(*build_train_command(2), *make_overrides(tmp_path))


def test_nan_loss_reports_iteration_and_images_and_preserves_checkpoint(
    make_overrides, run_cli, tmp_path, monkeypatch
):
    compute_losses, call_indices = ContinualMask2Former.compute_losses, iter(range(9))

    def inject_nan(model, *args, **kwargs):
        if next(call_indices) == 2:
            model.decoder.norm.bias.data.fill_(torch.nan)
        return compute_losses(model, *args, **kwargs)

    monkeypatch.setattr(ContinualMask2Former, "compute_losses", inject_nan)
    with pytest.raises(SystemExit, match=r"not finite at iteration 2, on train_\d+.png, "):
        run_cli(*build_train_command(0), *make_overrides(tmp_path, "SOLVER.CHECKPOINT_PERIOD", 1))
    checkpoint = load_checkpoint(RunDirectory(tmp_path).get_last_checkpoint_path(0))
    assert all(tensor.isfinite().all() for tensor in checkpoint.weights.values())


def test_more_segments_than_queries_warns_once(make_overrides, run_cli, tmp_path, caplog):
    run_cli(
        *build_train_command(0),
        *make_overrides(tmp_path, "MODEL.MASK_FORMER.NUM_OBJECT_QUERIES", 3),
    )
    assert caplog.text.count("more segments than the 3 queries") == 1


def test_arbitrary_category_ids_are_preserved_in_predictions(
    synthetic_dataset, make_overrides, run_cli, tmp_path
):
    root = shutil.copytree(synthetic_dataset[1].parent.parent, tmp_path / "data")
    path, new_ids = root / "annotations" / synthetic_dataset[1].name, {1: 42, 2: 7, 3: 1}
    labels = json.loads(path.read_text())
    labels["categories"] = [c | {"id": new_ids[c["id"]]} for c in labels["categories"][:3]]
    for annotation in labels["annotations"]:
        stuff_segments = [s for s in annotation["segments_info"] if s["category_id"] in new_ids]
        annotation["segments_info"] = [
            s | {"category_id": new_ids[s["category_id"]]} for s in stuff_segments
        ]
    path.write_text(json.dumps(labels))
    overrides = "DATASETS.TRAIN", path, "DATASETS.TEST", path, "CONT.BASE_CLS", 0
    run_cli(*build_train_command(0), *make_overrides(tmp_path, *overrides, "SOLVER.MAX_ITER", 60))
    predictions = json.loads(
        (RunDirectory(tmp_path).get_inference_directory(0) / "panoptic.json").read_text()
    )
    predicted_ids = {
        s["category_id"] for a in predictions["annotations"] for s in a["segments_info"]
    }
    assert predicted_ids == {1, 7, 42}
    assert RunDirectory(tmp_path).load_step_result(0)["pq"]["all"] > 50


def test_concurrent_runs_cannot_share_output_directory(make_overrides, tmp_path):
    with lock_run_directory(RunDirectory(tmp_path)):
        command = [
            sys.executable,
            "-m",
            "adapt",
            *build_train_command(0),
            *make_overrides(tmp_path),
        ]
        process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (
        1,
        f"adapt: {tmp_path} is in use by another run\n",
    )


def test_protocol_starts_from_model_weights(trained_run, make_overrides, run_cli, tmp_path):
    overrides = "MODEL.WEIGHTS", trained_run.get_final_checkpoint_path(0), "SOLVER.BASE_LR", 1e-6
    run_cli("protocol", "demo", *make_overrides(tmp_path, *overrides))
    assert RunDirectory(tmp_path).load_step_result(2)["pq"]["base"] > 30


def test_resnet_50_coco_configs_run_at_full_size(
    reference_data_directory, run_cli, tmp_path, monkeypatch
):
    """Train and evaluate two steps on COCO images, without pretrained backbone weights."""
    labels_path = (
        reference_data_directory / "data" / "coco" / "annotations" / "panoptic_val2017.json"
    )
    labels = json.loads(labels_path.read_text())
    annotations = [a for a in labels["annotations"] if a["image_id"] == 139]
    (tmp_path / "val.json").write_text(json.dumps(labels | {"annotations": annotations}))
    (tmp_path / "val").symlink_to(labels_path.with_suffix("").resolve())
    overrides = {
        "OUTPUT_DIR": tmp_path,
        "MODEL.BACKBONE.WEIGHTS": "",
        "SOLVER.MAX_ITER": 1,
        "SOLVER.IMS_PER_BATCH": 1,
        "DATASETS.TEST": tmp_path / "val.json",
        "DATASETS.TEST_IMAGES": labels_path.parent.parent / "val2017",
    }
    # The class statistics pass would otherwise run the backbone on up to 100 images per step.
    sample_images = StepContext.sample_images
    monkeypatch.setattr(
        StepContext, "sample_images", lambda self: dict([*sample_images(self).items()][:2])
    )
    monkeypatch.setenv("DETECTRON2_DATASETS", str(reference_data_directory / "data"))
    for step in range(2):
        run_cli(
            "train", "--config-file", f"coco/83-10/step{step}.yaml", *sum(overrides.items(), ())
        )
    run = RunDirectory(tmp_path)
    assert [len(entry["per_class"]) for entry in run.load_results()["steps"]] == [83, 93]
    prediction_path = run.get_inference_directory(1) / "panoptic" / "000000000139.png"
    assert Image.open(prediction_path).size == (640, 426)
