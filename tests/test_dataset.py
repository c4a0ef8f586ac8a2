"""Tests of loading and validating COCO panoptic data sets."""

import json
import shutil

import numpy as np
import pytest

from adapt.data.builtin import load_dataset
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.synthetic import CATEGORIES
from adapt.errors import InputError


@pytest.mark.parametrize(
    ("edit_contents", "message"),
    [
        (lambda c: c["annotations"][0].pop("segments_info"), "appears to be COCO instance JSON"),
        (lambda c: c["annotations"][1]["segments_info"][0].pop("id"), r"annotations\[1\]"),
        (
            lambda c: c["annotations"][0]["segments_info"][0].update(id=2),
            "2 of image 0 is listed twice",
        ),
        (lambda c: c["annotations"][0]["segments_info"][0].update(id=0), "needs an id from 1"),
        (lambda c: c["annotations"].append(c["annotations"][3]), "annotations for image 3 2 times"),
        (lambda c: c["categories"].pop(0), "unlisted category 1"),
        (lambda c: c["categories"][0].pop("isthing"), "'sky' has no `isthing`"),
        (lambda c: c["categories"][0].update(name=" "), "invalid name"),
        (lambda c: c["categories"][0].update(name="\x1b[31msky"), "invalid name"),
    ],
)
def test_invalid_json_error_names_file_and_cause(
    synthetic_dataset, tmp_path, edit_contents, message
):
    contents = json.loads(synthetic_dataset[0].read_text())
    edit_contents(contents)
    (tmp_path / "labels.json").write_text(json.dumps(contents))
    with pytest.raises(InputError, match=f"labels.json.*{message}"):
        load_panoptic_dataset(tmp_path / "labels.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_decoded(synthetic_dataset, tmp_path, encoding):
    (tmp_path / "labels.json").write_text(synthetic_dataset[0].read_text(), encoding)
    assert load_panoptic_dataset(tmp_path / "labels.json").categories == CATEGORIES


def test_integers_written_as_floats_are_accepted(synthetic_dataset, tmp_path):
    (tmp_path / "a.json").write_text(
        json.dumps(json.loads(synthetic_dataset[0].read_text(), parse_int=float))
    )
    actual = load_panoptic_dataset(tmp_path / "a.json")
    expected = load_panoptic_dataset(synthetic_dataset[0])
    assert actual.categories == expected.categories
    assert np.array_equal(actual.all_segments, expected.all_segments)


def test_load_dataset_supports_both_coco_layouts_and_detectron2_catalog(
    synthetic_dataset, tmp_path, monkeypatch
):
    from detectron2.data.datasets import register_coco_panoptic

    root, image_directory = tmp_path / "coco", synthetic_dataset[1].parent.parent / "val"
    png_directory = synthetic_dataset[1].with_suffix("")
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    with pytest.raises(
        InputError, match=r"panoptic_val2017.json, which is missing. Set DETECTRON2"
    ):
        load_dataset("coco_2017_val_panoptic")
    shutil.copytree(image_directory, root / "val2017")
    shutil.copytree(png_directory, root / "annotations" / "panoptic_val2017")
    shutil.copy(synthetic_dataset[1], root / "annotations" / "panoptic_val2017.json")
    assert load_dataset("coco_2017_val_panoptic").get_panoptic_path(0).is_file()
    (root / "annotations" / "panoptic_val2017").rename(root / "panoptic_val2017")
    assert load_dataset("coco_2017_val_panoptic").get_panoptic_path(0).is_file()
    register_coco_panoptic(
        "registered_dataset",
        {},
        str(image_directory),
        str(png_directory),
        str(synthetic_dataset[1]),
    )
    assert load_dataset("registered_dataset").read_sample(0)[1].shape == (64, 64)
