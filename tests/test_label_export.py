"""`adapt predict --format`: polygons for labelling tools."""

import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from label_files import CHECKPOINT, read_file_tree, read_labels, write_random_image, write_text
from pycocotools import mask as rle

from adapt.categories import Category
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.formats.label_writers import LABEL_WRITERS, ImageSource
from adapt.data.formats.polygons import join_rings, trace_segments
from adapt.data.labels.source import AnnotationSource

formats = pytest.mark.parametrize("format_name", LABEL_WRITERS)


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@given(arrays(np.int32, (7, 9), elements=st.integers(0, 2)), st.sampled_from([1, 5]))
def test_one_polygon_reproduces_any_segment(cells, scale):
    id_map = cells.repeat(scale, 0).repeat(scale, 1)
    parts_by_id = trace_segments(id_map)
    assert parts_by_id.keys() == set(id_map.flat) - {0}
    for segment_id, parts in parts_by_id.items():
        polygon = join_rings([join_rings(part) for part in parts]).ravel().tolist()
        mask = rle.decode(rle.frPyObjects([polygon], *id_map.shape))[..., 0] > 0
        assert compute_iou(mask, id_map == segment_id) > 0.96


def test_outline_is_simplified_and_specks_are_removed():
    id_map = cv2.circle(np.zeros((200, 300), np.int32), (150, 100), 80, 1, -1)
    id_map[100:103, 150:153], id_map[:3, :3] = 0, 1
    ((outline,),) = trace_segments(id_map)[1]
    assert len(outline) < 40


@formats
def test_holes_parts_and_names_are_read_back(format_name, tmp_path):
    id_map = cv2.circle(np.zeros((120, 160), np.int32), (60, 60), 50, 1, -1)
    id_map[40:80, 40:80], id_map[50:70, 50:70] = 0, 2
    id_map[5:25, 130:150] = id_map[90:, 140:] = 3
    names = ["no", "010", "caf\u00e9: #1"]
    categories = [Category(id=i, name=n, isthing=1, color=[0] * 3) for i, n in enumerate(names)]
    writer_class = LABEL_WRITERS[format_name]
    writer = writer_class(tmp_path / writer_class.default_name, categories)
    image, pixels = ImageSource("a.jpg", "a"), np.zeros((120, 160, 3), np.uint8)
    image.write_copy(writer.image_directory or tmp_path, pixels)
    segments = [{"id": i + 1, "category_id": i, "score": 0.9} for i in range(3)]
    writer.write_index([writer.write_labels(image, id_map, segments)])
    dataset = read_labels(AnnotationSource(writer.path))
    name_by_id = {category["id"]: category["name"] for category in dataset.categories}
    ids, category_ids, *_ = dataset.get_segments(0)
    assert sorted(map(name_by_id.get, category_ids)) == sorted(names)
    for segment_id, category_id in zip(ids, category_ids, strict=True):
        expected = id_map == names.index(name_by_id[category_id]) + 1
        assert compute_iou(dataset.read_id_map(0) == segment_id, expected) > 0.96


@formats
def test_model_scores_over_90_on_its_export(
    format_name, trained_run, synthetic_dataset, run_cli, tmp_path
):
    checkpoint_path = trained_run.get_final_checkpoint_path(2)
    image_root = load_panoptic_dataset(synthetic_dataset[1]).image_root
    run_cli("predict", checkpoint_path, image_root, "--out", tmp_path, "--format", format_name)
    args = ["--data", tmp_path / LABEL_WRITERS[format_name].default_name, "--out", tmp_path]
    args += ["--images", image_root] * (format_name == "coco")
    scores = json.loads(run_cli("evaluate", checkpoint_path, *args, "--json"))
    assert scores["All"]["pq"] > 0.95 and scores["Things"]["n"] and scores["Stuff"]["n"]


@formats
def test_corrected_labels_are_never_replaced(format_name, run_cli, tmp_path):
    write_random_image(tmp_path / "photos" / "a.png")
    args = "predict", CHECKPOINT, tmp_path / "photos", "--out", tmp_path / "out"
    for _ in range(2):
        run_cli(*args, "--format", format_name)
    name = {"coco": "coco.json", "yolo": "yolo/labels/train/a.txt", "labelme": "labelme/a.json"}
    (tmp_path / "out" / name[format_name]).write_text("corrected")
    files = read_file_tree(tmp_path)
    (tmp_path / "photos" / "a.png").rename(tmp_path / "photos" / "b.png")
    with pytest.raises(SystemExit, match=name[format_name]):
        run_cli(*args, "--format", format_name)
    (tmp_path / "photos" / "b.png").rename(tmp_path / "photos" / "a.png")
    run_cli(*args)
    assert read_file_tree(tmp_path) == files


@pytest.mark.parametrize(
    ("label_name", "output_name"),
    [
        ("photos/a.json", "photos"),
        ("photos/a.txt", "photos/out"),
        ("data/data.yaml", "data"),
        ("data/labelme/other.json", "data"),
    ],
)
def test_nothing_is_written_beside_labels(label_name, output_name, run_cli, tmp_path):
    write_random_image(tmp_path / "photos" / "a.png")
    write_text(tmp_path / label_name, "labels")
    files = read_file_tree(tmp_path)
    args = "predict", CHECKPOINT, tmp_path / "photos", "--out", tmp_path / output_name
    with pytest.raises(SystemExit, match=f"beside .*{label_name}"):
        run_cli(*args, "--format", "labelme")
    assert read_file_tree(tmp_path) == files


def test_images_are_copied_or_converted_and_not_predicted_again(run_cli, tmp_path):
    for name in ("day1/a.png", "day2/a.png", "b.tif"):
        write_random_image(tmp_path / name)
    write_text(tmp_path / "settings.yaml", "no label of an image")
    for _ in range(2):
        run_cli("predict", CHECKPOINT, tmp_path, "--out", tmp_path / "out", "--format", "yolo")
    copies = read_file_tree(tmp_path / "out" / "yolo" / "images")
    assert sorted(path.name for path in copies) == ["a-2.png", "a.png", "b.jpg"]
    assert (tmp_path / "day1" / "a.png").read_bytes() in copies.values()
