"""`adapt learn --update`, which trains on further labels of an existing class."""

import json

import pytest
from scenes import write_scenes

from adapt import Predictor
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.synthetic import write_synthetic_dataset


def get_table_rows(stdout):
    """Return the PQ before and after, by class name."""
    rows = (line.split() for line in stdout.splitlines())
    return {row[0]: row[1:] for row in rows if len(row) == 3}


def test_update_improves_a_weak_class_beside_a_new_one(trained_run, run_cli, tmp_path):
    labels_path = write_synthetic_dataset(tmp_path / "data", "more", 60, 64, seed=5)
    args = "--data", labels_path, "--out", tmp_path / "run"
    first_path = trained_run.get_final_checkpoint_path(1)
    stdout = run_cli("learn", first_path, *args, "--update", "Star", "SOLVER.MAX_ITER", 200)
    rows = get_table_rows(stdout)
    assert float(rows["star"][1]) > float(rows["star"][0]) + 5
    assert rows["kite"][0] == "n/a"
    assert "star is now predicted by" in stdout
    with pytest.raises(SystemExit, match=r"no new class to learn.*--update NAME"):
        run_cli("learn", tmp_path / "run" / "step2" / "model_final.pth", *args)


def test_update_with_wrong_labels_leaves_predictions_unchanged(trained_run, run_cli, tmp_path):
    labels_path = write_scenes(tmp_path, "wrong", 10, ["ball"], ["grass"])
    contents = json.loads(labels_path.read_text())
    contents["categories"][0]["name"] = "sky"
    labels_path.write_text(json.dumps(contents))
    val_path = write_scenes(tmp_path, "val", 6, ["ball"], ["sky", "grass", "road"])
    first_path = trained_run.get_final_checkpoint_path(0)
    args = "--data", labels_path, "--val", val_path, "--out", tmp_path / "run", "--update", "sky"
    stdout = run_cli("learn", first_path, *args, "SOLVER.MAX_ITER", 60)
    assert "sky is unchanged" in stdout
    image_paths = load_panoptic_dataset(val_path).list_image_paths()
    expected, actual = (
        [(result.ids.tolist(), result.segments) for result in Predictor(path)(image_paths)]
        for path in (first_path, tmp_path / "run" / "step1" / "model_final.pth")
    )
    assert actual == expected
    assert run_cli("learn", first_path, *args, "SOLVER.MAX_ITER", 60) == stdout
    with pytest.raises(SystemExit, match=r"OBJECT_MASK_THRESHOLD 0.5, not 0.9: pass the key"):
        threshold_args = "MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD", 0.9
        run_cli("learn", first_path, *args, "SOLVER.MAX_ITER", 60, *threshold_args)


def test_update_on_tiles_prints_the_scores_of_evaluate(
    trained_run, synthetic_dataset, run_cli, tmp_path
):
    first_path = trained_run.get_final_checkpoint_path(2)
    args = "--data", synthetic_dataset[0], "--val", synthetic_dataset[1], "--out", tmp_path / "run"
    args += "--tile", 32, "SOLVER.MAX_ITER", 10
    rows = get_table_rows(run_cli("learn", first_path, *args, "--update", "sky"))
    for column, path in enumerate([first_path, tmp_path / "run" / "step3" / "model_final.pth"]):
        stdout = run_cli(
            "evaluate", path, "--data", synthetic_dataset[1], "--out", tmp_path, "--json"
        )
        for row in json.loads(stdout)["per_class"].values():
            assert float(rows[row["name"]][column]) == pytest.approx(100 * row["pq"], abs=0.051)
    with pytest.raises(SystemExit, match="trained from other"):
        run_cli("learn", first_path, *args, "--update", "grass")


def test_update_without_held_out_images_is_rejected(trained_run, run_cli, tmp_path):
    labels_path = write_scenes(tmp_path, "few", 3, ["ball"], ["ball"])
    args = "--data", labels_path, "--out", tmp_path / "run", "--update", "ball"
    with pytest.raises(SystemExit, match="no held-out image has that class"):
        run_cli("learn", trained_run.get_final_checkpoint_path(0), *args)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--update", "bus"], "no such class"),
        (["--update", "sky", "CONT.METHOD", "adapt"], "adapt_plus"),
    ],
)
def test_invalid_update_is_rejected(
    args, message, trained_run, synthetic_dataset, run_cli, tmp_path
):
    with pytest.raises(SystemExit, match=message):
        run_cli(
            "learn",
            trained_run.get_final_checkpoint_path(0),
            "--data",
            synthetic_dataset[0],
            "--out",
            tmp_path,
            *args,
        )
