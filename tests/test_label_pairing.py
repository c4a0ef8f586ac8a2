"""Pairing of labels with images, and the YOLO, LabelMe and COCO rules that depend on it."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from label_files import (
    make_box_polygon,
    read_labels,
    read_segments,
    write_instances,
    write_random_image,
    write_text,
)
from pycocotools import mask as rle

from adapt.data.formats.coco_masks import MaskEncoder, encode_patch
from adapt.data.labels.pairing import LabelEntry, UnpairedImage, pair_labels
from adapt.data.labels.report import LabelReport
from adapt.data.labels.source import AnnotationSource
from adapt.data.labels.splits import split_train_val
from adapt.data.step_dataset import StepDataset
from adapt.errors import InputError

YOLO_LINE = "0 0.25 0.25 0.5 0.25 0.5 0.5 0.25 0.5"  # 16 x 12 pixels
YOLO_SEGMENTS = [("crate", "thing", 192)]


def pair_entries(labels, image_names, unpaired_image=UnpairedImage.SKIPPED):
    report = LabelReport(Path("labels"), strict=False)
    return pair_labels(labels, Path("photos"), image_names, report, unpaired_image), report


@pytest.mark.parametrize(
    ("label", "image_names", "expected"),
    [
        (LabelEntry("x", ["s1/a"]), ["s1/a.jpg", "s2/a.jpg"], "s1/a.jpg"),
        (LabelEntry("x", ["IMG"]), ["img.jpg"], "img.jpg"),
        (LabelEntry("x", ["A"]), ["a.jpg", "A.jpg"], "A.jpg"),
        (LabelEntry("x", ["caf\xe9"]), ["cafe\u0301.jpg"], "cafe\u0301.jpg"),
        (LabelEntry("x", ["a"], "a.jpg"), ["a.png", "a.jpg"], "a.jpg"),
        (LabelEntry("x", ["a"], "old.jpg"), ["a.jpg"], "a.jpg"),
        (LabelEntry("x", ["label"], "a.jpg"), ["a.jpg"], "a.jpg"),
    ],
)
def test_label_pairs_with_one_image(label, image_names, expected):
    names, report = pair_entries([label], image_names)
    assert (names, report.errors) == ([expected], [])
    unpaired_names = [name for items in report.items_by_reason.values() for name in items]
    assert unpaired_names == [name for name in image_names if name != expected]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([LabelEntry("x", ["a"])], "x may label photos/a.jpg or photos/a.png"),
        ([LabelEntry("x", ["s/b"], "s/c.jpg")], "s/c.jpg, but has the stem of photos/s/b.jpg"),
        ([LabelEntry("x", ["b"], "c.jpg")], "s/c.jpg, but has the stem of photos/s/b.jpg"),
        ([LabelEntry("x", ["s/b"]), LabelEntry("y", [], "b.jpg")], "x and y both label photos/s/b"),
        ([LabelEntry("x", ["t/b"])], "x has no image of the same name under photos"),
    ],
)
def test_conflict_or_orphan_is_an_error(labels, message):
    names, report = pair_entries(labels, ["a.jpg", "a.png", "s/b.jpg", "s/c.jpg"])
    (error,) = report.errors
    assert message in error
    assert not names[-1]


def write_yolo_split(directory, image_stem, line=YOLO_LINE):
    write_random_image(directory / "images" / f"{image_stem}.png")
    write_text(directory / "labels" / f"{image_stem}.txt", line)


def write_yolo_description(directory, text):
    write_text(directory / "data.yaml", f"names: [crate]\n{text}")
    return AnnotationSource(directory / "data.yaml")


@pytest.mark.parametrize(
    "keys", [("train", "validation"), ("Train", "Validation"), ("train", "valid")]
)
def test_yolo_split_keys(keys, tmp_path):
    write_yolo_split(tmp_path / "t", "a")
    write_yolo_split(tmp_path / "v", "b")
    source = write_yolo_description(tmp_path, f"{keys[0]}: t/images\n{keys[1]}: v\ntest:")
    assert source.has_val_split()
    assert read_segments(source) == {"a.png": YOLO_SEGMENTS}
    assert read_segments(source, is_validation=True) == {"b.png": YOLO_SEGMENTS}


def test_yolo_without_val_key_never_silently_scores_training_images(tmp_path, caplog):
    write_yolo_split(tmp_path, "a")
    read_labels(write_yolo_description(tmp_path, "train: images"), is_validation=True)
    assert "training splits that are scored" in caplog.text
    source = write_yolo_description(tmp_path, "train: images\ntest: other")
    with pytest.raises(InputError, match="has no `val` key, and may mean `train` or `test`"):
        read_labels(source, is_validation=True)


@pytest.mark.parametrize("text", ["", "default: default.txt\npath: ."])
def test_yolo_without_conventional_split(text, tmp_path):
    write_yolo_split(tmp_path, "a")
    write_text(tmp_path / "default.txt", "data/images/a.png")
    assert read_segments(write_yolo_description(tmp_path, text)) == {"a.png": YOLO_SEGMENTS}


def test_yolo_split_directories_require_split_keys(tmp_path):
    write_yolo_split(tmp_path, "val/a")
    with pytest.raises(InputError, match=r"no `train` or `val` key, but .*val is a split"):
        read_labels(write_yolo_description(tmp_path, ""))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("names: [010, 1_0, yes, null]", ["010", "1_0", "yes", "null"]),
        ("names:\n  0: 1.10\n  1: no", ["1.10", "no"]),
        ("nc: 2", ["class_0", "class_1"]),
    ],
)
def test_yolo_names_are_text(text, expected, tmp_path):
    write_yolo_split(tmp_path, "a")
    write_text(tmp_path / "data.yaml", f"{text}\ntrain: images\nval: null")
    dataset = read_labels(AnnotationSource(tmp_path / "data.yaml"))
    assert [category["name"] for category in dataset.categories] == expected


def test_nested_roboflow_export_reads_only_its_own_files(tmp_path):
    for directory, stem in {"train": "outer", "valid": "outer", "inner/train": "inner"}.items():
        write_yolo_split(tmp_path / directory, stem)
    text = "train: ../train/images\nval: ../valid/images"
    source = write_yolo_description(tmp_path / "inner", text)
    assert read_segments(source) == {"inner.png": YOLO_SEGMENTS}
    assert not source.has_val_split()
    source = write_yolo_description(tmp_path / "configs", text)
    assert read_segments(source) == {"outer.png": YOLO_SEGMENTS}


def test_yolo_path_is_relative_to_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_yolo_split(tmp_path / "data", "a")
    source = write_yolo_description(tmp_path / "configs", "path: data\ntrain: images")
    assert read_segments(source) == {"a.png": YOLO_SEGMENTS}
    write_yolo_split(tmp_path / "configs" / "data", "b")
    with pytest.raises(InputError, match=r"may refer to .*configs/data/images or .*/data/images"):
        read_labels(source)


@pytest.mark.parametrize("orphan_name", ["b (1).txt", "day1/b.txt"])
def test_yolo_orphan_label_stops_only_if_an_image_has_no_label(orphan_name, tmp_path, caplog):
    write_yolo_split(tmp_path, "a")
    write_text(tmp_path / "labels" / orphan_name, YOLO_LINE)
    write_text(tmp_path / "labels" / "classes.txt", "crate")
    source = write_yolo_description(tmp_path, "val: images")
    assert read_segments(source, is_validation=True) == {"a.png": YOLO_SEGMENTS}
    assert f"labels without an image, skipped: 1 ({tmp_path}/labels/{orphan_name})" in caplog.text
    write_random_image(tmp_path / "images" / "b.png")
    with pytest.raises(InputError, match=r"\.txt has no image .* such as b\.png"):
        read_labels(source, is_validation=True)


def test_yolo_lists_share_a_directory(tmp_path):
    for stem in "ab":
        write_yolo_split(tmp_path, stem)
    write_random_image(tmp_path / "images" / "c.png")
    write_text(tmp_path / "train.txt", "./images/a.png\n./images/c.png")
    source = write_yolo_description(tmp_path, "train: train.txt")
    assert read_segments(source) == {"a.png": YOLO_SEGMENTS, "c.png": []}


def list_training_images(source):
    dataset = read_labels(source)
    return dataset.image_names[StepDataset(dataset, [dataset.categories]).image_indices].tolist()


def test_yolo_negatives_are_trained_on(tmp_path):
    write_yolo_split(tmp_path, "a")
    write_yolo_split(tmp_path, "box", "0 0.5 0.5 0.2 0.2")
    write_yolo_split(tmp_path, "empty", "\n")
    write_yolo_split(tmp_path, "flat", "0 0.1 0.1 0.2 0.1 0.3 0.1")
    write_random_image(tmp_path / "images" / "missing.png")
    source = write_yolo_description(tmp_path, "train: images")
    assert list_training_images(source) == ["a.png", "empty.png", "missing.png"]


@pytest.mark.parametrize(
    ("contributor", "expected"), [("Roboflow", ["a.png", "b.png"]), ("CVAT", ["a.png"])]
)
def test_unannotated_coco_image_is_a_negative_for_roboflow(contributor, expected, tmp_path):
    source = write_instances(tmp_path, [{}], ["a.png", "b.png"], info={"description": contributor})
    assert list_training_images(source) == expected


def test_negatives_do_not_displace_objects_from_the_held_out_images(tmp_path):
    annotations = [{"image_id": image_id} for image_id in range(1, 6)]
    names = [f"{index}.png" for index in range(25)]
    dataset = read_labels(write_instances(tmp_path, annotations, names, info="Roboflow"))
    for seed in range(10):
        _, val_dataset = split_train_val(dataset, seed)
        assert (len(val_dataset), len(val_dataset.list_negative_indices())) == (5, 4)


def test_coco_images_and_classes_without_labels_are_named(tmp_path, caplog):
    source = write_instances(tmp_path, [{}], ["a.png", "b.png"], ["crate", "lid"])
    write_random_image(source.image_directory / "c.png")
    read_labels(source)
    assert "image files without labels, skipped: 1 (c.png)" in caplog.text
    assert "classes without labels: 1 (lid)" in caplog.text


def test_box_is_void_below_things_and_crowds_of_a_class_are_one_segment(tmp_path):
    annotations = [
        {},
        {"segmentation": [], "bbox": [18, 18, 20, 20]},
        {"segmentation": make_box_polygon(40, 0, 50, 5), "iscrowd": 1},
        {"segmentation": make_box_polygon(52, 0, 62, 5), "iscrowd": 1},
    ]
    source = write_instances(tmp_path, annotations)
    assert read_segments(source) == {"a.png": [("crate", "crowd", 100), ("crate", "thing", 400)]}
    assert np.count_nonzero(read_labels(source).read_id_map(0) == 0) == 400 - 100


def write_labelme_file(path, image_path, *shapes):
    """Write a rectangle for each of `shapes`, which are a label, a side length and a group id."""
    rectangles = [
        {"label": label, "points": [[0, 0], [side, side]], "shape_type": "rectangle"}
        | {"group_id": group_id}
        for label, side, group_id in shapes
    ]
    write_text(path, json.dumps({"imagePath": image_path, "shapes": rectangles}))


@pytest.mark.parametrize(
    ("directory", "prefix", "has_option"),
    [("labels", "", False), ("photos", "..\\photos\\", False), ("photos", "", True)],
)
def test_labelme_renamed_and_renumbered_pairs(directory, prefix, has_option, tmp_path):
    source = AnnotationSource(tmp_path / "labels", tmp_path / directory if has_option else None)
    for index in (1, 2):
        write_random_image(tmp_path / directory / f"{index}.png")
        write_labelme_file(
            source.path / f"{index}.json", f"{prefix}old.png", ("a", 5 * index, None)
        )
    segments = {Path(name).name: rows for name, rows in read_segments(source).items()}
    assert segments == {"1.png": [("a", "thing", 25)], "2.png": [("a", "thing", 100)]}
    write_labelme_file(source.path / "1.json", f"{prefix}2.png", ("a", 9, None))
    with pytest.raises(InputError, match=r"1\.json refers to .*2\.png, but has the stem of .*1\.p"):
        read_labels(source)


def test_labelme_image_path_takes_precedence_over_a_mask(tmp_path):
    write_random_image(tmp_path / "photos" / "a.png")
    write_random_image(tmp_path / "labels" / "a.png")
    write_labelme_file(tmp_path / "labels" / "a.json", "../photos/a.png", ("a", 9, None))
    dataset = read_labels(AnnotationSource(tmp_path / "labels"))
    assert dataset.list_image_paths() == [tmp_path / "photos" / "a.png"]


def test_labelme_draws_in_file_order(tmp_path):
    shapes = [("cat", 35, None), ("_background_", 40, None), ("rug", 30, None)]
    shapes += [("person", 20, 1), ("cat", 10, 1), ("person", 4, 1)]
    write_random_image(tmp_path / "labels" / "a.png")
    write_labelme_file(tmp_path / "labels" / "a.json", "a.png", *shapes)
    assert read_segments(AnnotationSource(tmp_path / "labels", None, ["rug"]))["a.png"] == [
        ("cat", "thing", 100 - 16),
        ("person", "thing", 400 - 100 + 16),
        ("rug", "stuff", 900 - 400),
    ]


def test_labelme_negative_needs_a_file_without_shapes(tmp_path, caplog):
    for stem in ("a", "empty", "point", "unsaved"):
        write_random_image(tmp_path / "labels" / f"{stem}.png")
    write_labelme_file(tmp_path / "labels" / "a.json", "a.png", ("a", 9, None))
    write_labelme_file(tmp_path / "labels" / "empty.json", "empty.png")
    point = {"label": "a", "points": [[1, 1]], "shape_type": "point"}
    write_text(tmp_path / "labels" / "point.json", json.dumps({"shapes": [point]}))
    assert list_training_images(AnnotationSource(tmp_path / "labels")) == ["a.png", "empty.png"]
    assert "image files without labels, skipped: 1 (unsaved.png)" in caplog.text


@given(arrays(bool, (9, 3)), st.integers(-10, 8), st.integers(-4, 7))
def test_encoded_patch_equals_pasted_patch(patch, top, left):
    canvas = np.zeros((30, 30), bool)
    canvas[10 + top : 19 + top, 10 + left : 13 + left] = patch
    encoded = MaskEncoder((7, 6)).encode(encode_patch(patch, top, left, (7, 6)), "")
    assert np.array_equal(rle.decode(encoded), canvas[10:17, 10:16])
