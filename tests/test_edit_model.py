"""`adapt merge` and `adapt classes`."""

import json
import re
import shutil

import pytest
from label_files import CHECKPOINT
from scenes import write_scenes

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint
from adapt.cli import main
from adapt.data.dataset import load_panoptic_dataset

ALL_OUTPUTS = {f"MODEL.MASK_FORMER.TEST.{name}_ON": True for name in ("SEMANTIC", "INSTANCE")}


@pytest.fixture(scope="module")
def models(trained_run, tmp_path_factory):
    """Checkpoint paths by name: a base model, and models that add one class to it."""
    root, paths = (
        tmp_path_factory.mktemp("models"),
        {"base": trained_run.get_final_checkpoint_path(0)},
    )
    for name, thing, options in [
        ("star", "star", ["SOLVER.MAX_ITER", 60]),
        ("kite", "kite", ["SOLVER.MAX_ITER", 60, "INPUT.MIN_SIZE_TEST", 96]),
        ("other_star", "star", ["SOLVER.MAX_ITER", 40]),
        ("stuff_star", "star", ["SOLVER.MAX_ITER", 1, "--stuff", "star"]),
    ]:
        labels_path = write_scenes(root, name, 20, [thing], [thing])
        args = "learn", paths["base"], "--data", labels_path, "--out", root / "runs" / name
        main([str(arg) for arg in (*args, *options)])
        paths[name] = root / "runs" / name / "step1" / "model_final.pth"
    return paths


@pytest.fixture
def predict(synthetic_dataset):
    """A function that returns all of a checkpoint's outputs on the validation images."""

    def predict_images(checkpoint_path):
        image_paths = load_panoptic_dataset(synthetic_dataset[1]).list_image_paths()
        return [
            (result.ids.tolist(), result.segments, result.semantic.tolist(), result.instances)
            for result in Predictor(checkpoint_path, ALL_OUTPUTS)(image_paths)
        ]

    return predict_images


@pytest.fixture
def list_classes(run_cli):
    return lambda path: {row["name"]: row for row in json.loads(run_cli("classes", path, "--json"))}


def test_merge_order_does_not_change_predictions(models, predict, list_classes, run_cli, tmp_path):
    run_cli("merge", models["star"], models["kite"], "--out", tmp_path / "a.pth")
    run_cli("merge", models["kite"], models["star"], "--out", tmp_path / "b.pth")
    predictions = predict(tmp_path / "a.pth")
    assert predictions == predict(tmp_path / "b.pth")
    assert {"sky", "star", "kite"} <= {i.name for *_, found in predictions for i in found} | {
        segment.name for _, segments, *_ in predictions for segment in segments
    }
    rows = list_classes(tmp_path / "a.pth")
    assert {row["heads"] for row in rows.values()} == {1}  # the base head is included once
    assert [rows[name]["size"] for name in ("sky", "star", "kite")] == [64, 64, 96]
    assert [rows[name]["threshold"] for name in ("sky", "star")] == [0.8, 0.5]
    assert (rows["sky"]["images"], rows["star"]["images"]) == (24, 16)


def test_removing_a_step_restores_the_earlier_model(models, predict, run_cli, tmp_path):
    run_cli("merge", models["star"], models["kite"], "--out", tmp_path / "both.pth")
    run_cli("classes", tmp_path / "both.pth", "--remove", "kite", "--out", tmp_path / "star.pth")
    assert predict(tmp_path / "star.pth") == predict(models["star"])
    run_cli("classes", tmp_path / "star.pth", "--remove", "Star", "--out", tmp_path / "base.pth")
    assert load_checkpoint(tmp_path / "base.pth").digest == load_checkpoint(models["base"]).digest
    assert predict(tmp_path / "base.pth") == predict(models["base"])


def test_class_of_two_models_has_both_heads(models, list_classes, run_cli, tmp_path):
    run_cli("merge", models["star"], models["other_star"], "--out", tmp_path / "model.pth")
    row = list_classes(tmp_path / "model.pth")["star"]
    assert (row["heads"], row["images"]) == (2, 32)


@pytest.mark.parametrize("name", ["base", "version 1"])
def test_removed_and_renamed_classes_of_a_head(name, models, predict, run_cli, tmp_path):
    path = models.get(name, CHECKPOINT)
    edits = "--remove", "grass", "--rename", "sky", "road", "--rename", "road", "=Straße"
    run_cli("classes", path, *edits, "--out", tmp_path / "edited.pth")
    before, after = (
        {segment.name for _, segments, *_ in predict(p) for segment in segments}
        for p in (path, tmp_path / "edited.pth")
    )
    assert {"sky", "grass", "road"} <= before
    assert {"road", "=Straße"} <= after and not {"sky", "grass"} & after


def test_removed_class_can_be_learned_again(models, list_classes, run_cli, tmp_path):
    run_cli("classes", models["base"], "--remove", "ball", "--out", tmp_path / "base.pth")
    labels_path = write_scenes(tmp_path, "balls", 5, ["ball"], ["ball"])
    args = "--data", labels_path, "--out", tmp_path / "run", "SOLVER.MAX_ITER", 1
    run_cli("learn", tmp_path / "base.pth", *args)
    row = list_classes(tmp_path / "run" / "step1" / "model_final.pth")["ball"]
    assert (row["step"], row["heads"]) == (1, 1)


def test_merge_rejects_other_trunk_and_conflicting_kind(models, run_cli, tmp_path):
    with pytest.raises(SystemExit, match=r"different trunks: MODEL.RESNETS.STEM_OUT_CHANNELS is"):
        run_cli("merge", models["star"], CHECKPOINT, "--out", tmp_path / "model.pth")
    with pytest.raises(SystemExit, match=r"'star' is (stuff|a thing) in .*model_final.pth, but"):
        run_cli("merge", models["star"], models["stuff_star"], "--out", tmp_path / "model.pth")
    assert not any(tmp_path.iterdir())


def test_merge_rejects_two_names_for_one_class_of_a_shared_head(models, run_cli, tmp_path):
    run_cli("classes", models["base"], "--rename", "sky", "zenith", "--out", tmp_path / "a.pth")
    with pytest.raises(SystemExit, match="named both 'sky' and 'zenith'"):
        run_cli("merge", models["star"], tmp_path / "a.pth", "--out", tmp_path / "model.pth")


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (["--remove", "bus"], "--remove bus: the model has no such class"),
        (["--rename", "sky", "road"], "another class's name"),
        (["--rename", "sky", " "], "is empty"),
        (["--remove", "sky", "--rename", "sky", "air"], "already removed"),
        ([], "--out needs one of them"),
    ],
)
def test_invalid_edit_is_rejected(edits, message, run_cli, tmp_path):
    with pytest.raises(SystemExit, match=re.escape(message)):
        run_cli("classes", CHECKPOINT, *edits, "--out", tmp_path / "model.pth")


def test_edit_replaces_neither_its_input_nor_a_trained_model(run_cli, tmp_path):
    trained_path, edited_path = shutil.copy(CHECKPOINT, tmp_path), tmp_path / "edited.pth"
    for name in ("sky", "road"):
        run_cli("classes", CHECKPOINT, "--remove", name, "--out", edited_path)
    with pytest.raises(SystemExit, match="is also an input"):
        run_cli("classes", edited_path, "--remove", "sky", "--out", edited_path)
    with pytest.raises(SystemExit, match="exists and is not an unmodified output"):
        run_cli("classes", CHECKPOINT, "--remove", "sky", "--out", trained_path)
