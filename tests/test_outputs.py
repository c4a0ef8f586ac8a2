"""Tests that a command replaces only the files that a previous run of it wrote."""

import errno
import fcntl
import json
import os
import re
import shutil

import numpy as np
import pytest
from label_files import (
    CHECKPOINT,
    build_learn_command,
    read_file_tree,
    write_instances,
    write_random_image,
)

from adapt.checkpoint.serialization import load_checkpoint, save_checkpoint
from adapt.data.synthetic import write_synthetic_dataset
from adapt.run_directory import RunDirectory
from adapt.utils.image_io import read_id_map
from adapt.utils.output_files import OutputSet
from adapt.workflows.run_context import lock_run_directory

ALL_OUTPUT_ARGS = [
    arg
    for key in ("SEMANTIC_ON", "INSTANCE_ON")
    for arg in ("--set", f"MODEL.MASK_FORMER.TEST.{key}", True)
]


@pytest.fixture
def image_path(tmp_path):
    write_random_image(tmp_path / "image_root" / "a.png")
    return tmp_path / "image_root" / "a.png"


@pytest.fixture
def assert_rejected(run_cli, tmp_path):
    """A function that asserts that `command` fails on `path` and modifies no file."""

    def assert_command_rejected(path, *command):
        expected = read_file_tree(tmp_path)
        with pytest.raises(SystemExit, match=re.escape(f"{path} exists and is not")):
            run_cli(*command)
        assert read_file_tree(tmp_path) == expected

    return assert_command_rejected


@pytest.mark.parametrize(
    ("command", "relative_path"),
    [
        ("predict", "panoptic.json"),
        ("predict", "panoptic/a.png"),
        ("predict", "overlays"),
        ("report", "report.tex"),
        ("demo", "scenes/annotations/panoptic_val.json"),
        ("demo", "comparison.png"),
        ("demo", "finetune/step0/metrics.json"),
        ("learn", "step2/labels/train.json"),
        ("protocol", "step1/inference/panoptic.json"),
        ("export", "model.onnx"),
        ("convert", "model.pth"),
    ],
)
def test_existing_user_file_is_not_overwritten(
    assert_rejected, make_overrides, image_path, tmp_path, command, relative_path
):
    output_directory = tmp_path / "output"
    (output_directory / relative_path).parent.mkdir(parents=True)
    (output_directory / relative_path).write_text("user file")
    commands = {
        "predict": ("predict", CHECKPOINT, image_path, "--out", output_directory),
        "report": ("report", CHECKPOINT.parent, "--out", output_directory),
        "demo": ("demo", "--out", output_directory),
        "learn": build_learn_command(write_instances(tmp_path, [{}]), output_directory),
        "protocol": ("protocol", "demo", *make_overrides(output_directory)),
        "export": ("export", CHECKPOINT, "--out", output_directory / relative_path),
        "convert": ("convert", tmp_path, "--out", output_directory / relative_path),
    }
    assert_rejected(output_directory / relative_path, *commands[command])


def test_trained_checkpoint_and_ground_truth_are_not_overwritten(
    assert_rejected, image_path, tmp_path
):
    other_checkpoint = shutil.copy(CHECKPOINT, tmp_path / "other.pth")
    for command in ("export", "convert"):
        assert_rejected(other_checkpoint, command, CHECKPOINT, "--out", other_checkpoint)
    ground_truth_path = write_synthetic_dataset(tmp_path, "a", 1, 32, seed=0).rename(
        tmp_path / "panoptic.json"
    )
    assert_rejected(ground_truth_path, "predict", CHECKPOINT, image_path, "--out", tmp_path)


def test_second_prediction_removes_stale_files(run_cli, image_path, tmp_path):
    output_directory = tmp_path / "output"
    run_cli("predict", CHECKPOINT, image_path, "--out", output_directory, *ALL_OUTPUT_ARGS)
    (output_directory / "panoptic" / "notes.txt").touch()
    run_cli(
        "predict",
        CHECKPOINT,
        image_path.rename(image_path.with_stem("b")),
        "--out",
        output_directory,
    )
    assert {
        path.relative_to(output_directory).as_posix() for path in output_directory.rglob("[!.]*")
    } == {
        *("panoptic.json", "panoptic", "panoptic/b.png", "panoptic/notes.txt"),
        *("overlays", "overlays/b.jpg"),
    }


def test_edited_output_is_not_replaced(run_cli, assert_rejected, tmp_path):
    command = "report", CHECKPOINT.parent, "--out", tmp_path
    run_cli(*command)
    run_cli(*command)
    with (tmp_path / "report.csv").open("a") as stream:
        stream.write("user row\n")
    assert_rejected(tmp_path / "report.csv", *command)


def test_manifest_cannot_delete_outside_output_directory(image_path, tmp_path):
    (tmp_path / "output").mkdir()
    manifest = {"../image_root/a.png": None, str(image_path): None}
    (tmp_path / "output" / ".adapt-predict.json").write_text(json.dumps(manifest))
    with OutputSet(tmp_path / "output", "predict", []).replace_files():
        assert image_path.exists()


def test_learn_and_protocol_cannot_share_output_directory(
    run_cli, assert_rejected, make_overrides, tmp_path
):
    labels = write_instances(tmp_path, [{}])
    protocol_run = shutil.copytree(CHECKPOINT.parent, tmp_path / "protocol")
    assert_rejected(protocol_run / "results.json", *build_learn_command(labels, protocol_run))
    output_directory = tmp_path / "learn"
    run_cli(*build_learn_command(labels, output_directory))
    assert_rejected(
        output_directory / "step2" / "log.txt",
        "protocol",
        "demo",
        *make_overrides(output_directory),
    )
    run_cli(*build_learn_command(labels, output_directory))


def test_run_starts_on_file_system_without_locks(tmp_path, monkeypatch, caplog):
    def raise_enosys(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", raise_enosys)
    with lock_run_directory(RunDirectory(tmp_path)):
        assert "does not support file locks" in caplog.text


def test_semantic_png_ids_match_json_category_ids(run_cli, image_path, tmp_path):
    large_id_checkpoint = load_checkpoint(CHECKPOINT)
    for category in (
        category for step in large_id_checkpoint.cfg.MODEL.CLASSES for category in step
    ):
        category["id"] += 2**24 if category["id"] % 2 else 2**32
    save_checkpoint(
        tmp_path / "large.pth",
        large_id_checkpoint.cfg,
        large_id_checkpoint.weights,
        large_id_checkpoint.sources,
    )

    def predict_class_names(checkpoint, output_directory):
        run_cli("predict", checkpoint, image_path, "--out", output_directory, *ALL_OUTPUT_ARGS)
        categories = json.loads((output_directory / "panoptic.json").read_text())["categories"]
        names = {category["id"]: category["name"] for category in categories}
        return [
            names[i]
            for i in np.ravel(read_id_map(output_directory / "semantic" / "a.png")).tolist()
        ]

    expected = predict_class_names(CHECKPOINT, tmp_path / "small")
    assert predict_class_names(tmp_path / "large.pth", tmp_path / "large") == expected


def test_manifest_records_a_name_that_is_not_utf_8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.png")
    with OutputSet(tmp_path, "predict", [path]).replace_files():
        path.write_text("output")
    assert OutputSet(tmp_path, "predict", [path]).previous_paths == {path}
