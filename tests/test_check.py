"""Tests of `adapt check` and of the validation of label files before training."""

import json
import shutil

import pytest
from PIL import Image

from adapt.utils.image_io import read_id_map, write_id_map


@pytest.fixture
def labels_path(synthetic_dataset, tmp_path):
    """The JSON path of a copy of the synthetic training set, which a test may modify."""
    root = shutil.copytree(synthetic_dataset[0].parent.parent, tmp_path / "data")
    return root / "annotations" / synthetic_dataset[0].name


def test_check_prints_image_and_segment_counts_by_step_and_class(
    synthetic_dataset, make_overrides, run_cli, tmp_path
):
    stdout = run_cli("check", "demo", *make_overrides(tmp_path))
    annotations = json.loads(synthetic_dataset[0].read_text())["annotations"]
    kite_counts = [sum(s["category_id"] == 8 for s in a["segments_info"]) for a in annotations]
    rows = [line.split() for line in stdout.splitlines()]
    assert ["2", "kite", str(sum(map(bool, kite_counts))), str(sum(kite_counts))] in rows
    assert f"{synthetic_dataset[1]}: 7 images" in stdout
    assert stdout.endswith("No errors.\n")


def test_check_reports_every_invalid_file(labels_path, run_cli, capsys):
    image_directory, png_directory = (
        labels_path.parent.parent / "train",
        labels_path.with_suffix(""),
    )
    (image_directory / "train_0000.png").unlink()
    Image.new("RGB", (10, 64)).save(image_directory / "train_0001.png")
    (png_directory / "train_0002.png").write_bytes(
        (png_directory / "train_0002.png").read_bytes()[:90]
    )
    id_map = read_id_map(png_directory / "train_0003.png")
    id_map[id_map == 1] = 777
    write_id_map(png_directory / "train_0003.png", id_map)
    contents = json.loads(labels_path.read_text())
    contents["images"][4]["width"] = 65
    contents["categories"].append({"id": 9, "name": "moon", "isthing": 1})
    labels_path.write_text(json.dumps(contents))

    with pytest.raises(SystemExit, match="did not pass the check"):
        run_cli("check", labels_path, "CONT.BASE_CLS", 8)
    stdout = capsys.readouterr().out
    for expected in (
        "train_0000.png, which is not under",
        "train_0001.png is 10 x 64",
        "train_0002.png is truncated",
        "train_0003.png: ids [777] are only in the PNG; ids [1] are only in the JSON",
        "specifies 65 x 64",
        "has no image that shows moon",
    ):
        assert expected in stdout


def test_missing_png_of_later_step_fails_before_training(
    labels_path, make_overrides, run_cli, tmp_path
):
    contents = json.loads(labels_path.read_text())
    last_step_annotation = next(
        a for a in contents["annotations"] if any(s["category_id"] == 8 for s in a["segments_info"])
    )
    last_step_annotation["segments_info"] = [
        s for s in last_step_annotation["segments_info"] if s["category_id"] == 8
    ]
    labels_path.write_text(json.dumps(contents))
    (labels_path.with_suffix("") / last_step_annotation["file_name"]).unlink()
    with pytest.raises(SystemExit, match=f"{last_step_annotation['file_name']}, which is missing"):
        run_cli(
            "protocol", "demo", *make_overrides(tmp_path / "run", "DATASETS.TRAIN", labels_path)
        )
    assert not (tmp_path / "run").exists()


def test_traversal_in_file_name_writes_only_to_output_directory(
    trained_run, labels_path, make_overrides, run_cli, tmp_path
):
    contents = json.loads(labels_path.read_text())
    contents["images"][0]["file_name"] = "../../data/train/train_0000.png"
    contents["annotations"][0]["file_name"] = str(labels_path.with_suffix("") / "train_0000.png")
    labels_path.write_text(json.dumps(contents))

    def get_external_mtimes():
        return {
            path: path.stat().st_mtime_ns
            for path in tmp_path.rglob("*")
            if output_directory not in (path, *path.parents)
        }

    output_directory = tmp_path / "run"
    expected_mtimes = get_external_mtimes()
    overrides = (
        "DATASETS.TEST",
        labels_path,
        "MODEL.WEIGHTS",
        trained_run.get_final_checkpoint_path(0),
    )
    run_cli(
        "train",
        "--config-file",
        "demo/step0.yaml",
        "--eval-only",
        *make_overrides(output_directory, *overrides),
    )
    assert get_external_mtimes() == expected_mtimes
    assert (output_directory / "step0" / "inference" / "panoptic" / "train_0000.png").is_file()
