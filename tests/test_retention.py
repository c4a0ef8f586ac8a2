"""Tests that `adapt learn` retains previous classes that are absent from the new images."""

import numpy as np
import pytest
import torch
from scenes import write_scenes

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint, save_checkpoint
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.synthetic import STUFF_COLORS
from adapt.engine.build import load_model
from adapt.engine.step_evaluation import StepEvaluator
from adapt.run_directory import RunDirectory
from adapt.workflows.protocol_runner import run_protocol_step

BASE_THING_NAMES = ["house", "tree", "ball"]
IMAGE_SIZE = 64


@pytest.fixture(scope="module")
def annotation_paths(tmp_path_factory):
    root, base_names = tmp_path_factory.mktemp("retention"), [*STUFF_COLORS, *BASE_THING_NAMES]
    thing_names = [*BASE_THING_NAMES, "star", "kite"]
    return {
        "base": write_scenes(root, "base", 150, thing_names, base_names),
        "star": write_scenes(root, "star", 30, ["star"], ["star"]),
        "kite": write_scenes(root, "kite", 30, ["kite"], ["kite"]),
        "val": write_scenes(root, "val", 40, thing_names, [*STUFF_COLORS, *thing_names]),
    }


@pytest.fixture(scope="module")
def base_checkpoint_path(annotation_paths, make_overrides, tmp_path_factory):
    overrides = make_overrides(
        tmp_path_factory.mktemp("base"),
        *("DATASETS.TRAIN", annotation_paths["base"], "DATASETS.TEST", annotation_paths["val"]),
        *("SOLVER.MAX_ITER", 350, "SOLVER.WARMUP_ITERS", 20),
        *("MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD", 0.5),
        *("MODEL.MASK_FORMER.TEST.OVERLAP_THRESHOLD", 0.5),
    )
    return run_protocol_step("demo/step0.yaml", overrides).get_final_checkpoint_path(0)


def run_learn_command(run_cli, checkpoint_path, annotation_path, output_directory, *overrides):
    """Return the new checkpoint's path and the command's standard output."""
    image_directory = load_panoptic_dataset(annotation_path).image_root
    args = "--data", annotation_path, "--images", image_directory, "--out", output_directory
    stdout = run_cli("learn", checkpoint_path, *args, *overrides)
    return stdout.split("Model: ")[1].strip(), stdout


def compute_scores(checkpoint_path, val_path, output_directory):
    """Return PQ by class name and for the base things, and the base classes' mIoU and mask AP."""
    checkpoint = load_checkpoint(checkpoint_path)
    test_cfg = checkpoint.cfg.MODEL.MASK_FORMER.TEST
    test_cfg.SEMANTIC_ON = test_cfg.INSTANCE_ON = True
    evaluator = StepEvaluator(checkpoint.cfg, load_panoptic_dataset(val_path), output_directory)
    results = evaluator(load_model(checkpoint))
    scores = {row["name"]: row["pq"] for row in results["per_class"]}
    scores["base_things"] = np.mean([scores[name] for name in BASE_THING_NAMES])
    return scores | {metric: results[metric]["base"] for metric in ("miou", "ap")}


def remove_statistics(checkpoint_path, output_path):
    checkpoint = load_checkpoint(checkpoint_path)
    weights = {k: t for k, t in checkpoint.weights.items() if not k.startswith("statistics.")}
    save_checkpoint(output_path, checkpoint.cfg, weights, checkpoint.sources)
    return output_path


@pytest.mark.parametrize("has_statistics", [True, False])
def test_learn_retains_classes_absent_from_new_images(
    has_statistics, base_checkpoint_path, annotation_paths, run_cli, tmp_path
):
    paths = [base_checkpoint_path]
    if not has_statistics:
        paths = [remove_statistics(base_checkpoint_path, tmp_path / "base.pth")]
    for name in ("star", "kite"):
        path, stdout = run_learn_command(
            run_cli, paths[-1], annotation_paths[name], tmp_path / "run", "SOLVER.MAX_ITER", 150
        )
        paths.append(path)
    base_scores, step1_scores, step2_scores = (
        compute_scores(path, annotation_paths["val"], tmp_path / "scores") for path in paths
    )
    # The tolerances cover rounding differences between CPUs, which change the trained weights.
    assert base_scores["base_things"] > 30
    tolerance = 3 if has_statistics else 8
    for metric in ("base_things", "miou", "ap"):
        assert min(step1_scores[metric], step2_scores[metric]) >= base_scores[metric] - tolerance
    assert min(step2_scores["star"], step2_scores["kite"]) > (5 if has_statistics else 0)
    assert "the same 6 images held out from" in stdout
    assert "kite in 6." in stdout
    assert "overstate its PQ" in stdout
    assert "7 of the 7 previous classes have no label" in stdout
    assert ("6 previous classes have no class statistics" in stdout) != has_statistics


@pytest.mark.parametrize(
    ("method", "recipe"),
    [
        ("adapt", "stock"),
        ("finetune", "stock"),
        ("comformer", "comformer"),
        ("eclipse", "eclipse"),
    ],
)
def test_learn_keeps_the_queries_of_a_model_without_statistics(
    method, recipe, annotation_paths, make_overrides, run_cli, tmp_path
):
    overrides = "CONT.METHOD", method, "MODEL.MASK_FORMER.RECIPE", recipe, "SOLVER.MAX_ITER", 1
    overrides += "CONT.FUSION", "plf"  # which the added steps must not change
    for step in range(2):
        run = run_protocol_step(
            f"demo/step{step}.yaml",
            make_overrides(tmp_path / "initial", *overrides, "CONT.BASE_CLS", 5),
        )
    paths = [remove_statistics(run.get_final_checkpoint_path(1), tmp_path / "initial.pth")]
    output_directory = tmp_path / "extended"
    for name in ("star", "kite"):
        path, _ = run_learn_command(
            run_cli, paths[-1], annotation_paths[name], output_directory, "SOLVER.MAX_ITER", 1
        )
        paths.append(path)
    assert RunDirectory(output_directory).load_results()["method"] == "adapt_plus"

    initial_model, extended_model = (
        Predictor(path, {"MODEL.DEVICE": "cpu"}).model for path in (paths[0], paths[-1])
    )
    batch = [{"image": torch.randint(256, (3, IMAGE_SIZE, IMAGE_SIZE))}]
    with torch.no_grad():
        expected, actual = (next(m.predict_queries(batch)) for m in (initial_model, extended_model))
    num_queries = expected.probabilities.shape[1]
    torch.testing.assert_close(
        actual.probabilities[:, :num_queries, :6], expected.probabilities[..., :6]
    )
    assert actual.score_threshold[[0, -1]].tolist() == pytest.approx([0.8, 0.5])
