"""Labels that have boxes, and the masks that a model makes from them."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from label_files import (
    CHECKPOINT,
    HEIGHT,
    WIDTH,
    build_learn_command,
    make_box_polygon,
    read_labels,
    read_segments,
    write_instances,
    write_random_image,
    write_text,
)
from pycocotools import mask as rle

from adapt.data.formats.coco_masks import MaskEncoder, encode_patch
from adapt.data.labels.boxes import BoxOptions, save_model_labels
from adapt.data.labels.source import AnnotationSource
from adapt.errors import InputError
from adapt.evaluation.semantic_instance import BoxEvaluator
from adapt.inference.box_masks import SamBoxSegmenter, encode_box_mask, group_boxes_by_window

BOX = {"segmentation": [], "bbox": [32, 8, 20, 10]}


class LeftHalfSegmenter:
    """Each mask is the left half of its box."""

    def check_available(self):
        pass

    def segment_boxes(self, image_path, boxes):
        return [
            encode_patch(np.ones((height, width // 2), bool), top, left, (HEIGHT, WIDTH))
            for left, top, width, height in np.round(boxes).astype(int).tolist()
        ]


OPTIONS = BoxOptions(LeftHalfSegmenter())


@pytest.fixture(scope="module")
def sam_directory(tmp_path_factory):
    """A tiny SAM 2 model with random weights."""
    import torch
    from transformers import Sam2Config, Sam2Model

    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "image_size": [64, 64],
        "embed_dim_per_stage": [8, 16, 32, 64],
        "blocks_per_stage": [1, 1, 1, 1],
        "global_attention_blocks": [],
    }
    config = Sam2Config(
        vision_config={
            "backbone_config": backbone,
            "backbone_channel_list": [64, 32, 16, 8],
            "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
            "fpn_hidden_size": 32,
        },
        prompt_encoder_config={"hidden_size": 32, "image_size": 64},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "iou_head_hidden_dim": 32},
    )
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("sam")
    Sam2Model(config).save_pretrained(directory)
    return directory


def write_voc(path, *objects):
    template = (
        "<object><name>{}</name><part><bndbox><xmin>0</xmin></bndbox></part><bndbox><xmin>{}</xmin>"
        "<ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox><difficult>{}</difficult></object>"
    )
    elements = "".join(template.format(*values) for values in objects)
    size = "<size><width>0</width><height>0</height></size>"
    write_text(path, f"<annotation><filename>old.jpg</filename>{size}{elements}</annotation>")


def test_coco_boxes_and_polygons_are_mixed(tmp_path):
    annotations = [{}, BOX, BOX | {"image_id": 2, "bbox": [54, -10, 20, 20]}]
    source = write_instances(tmp_path, annotations, ["a.png", "b.png"])
    assert read_segments(source) == {"a.png": [("crate", "thing", 400)]}
    assert read_segments(replace(source, box_options=OPTIONS)) == {
        "a.png": [("crate", "thing", 100), ("crate", "thing", 400)],
        "b.png": [("crate", "thing", 50)],
    }


def test_yolo_boxes_get_masks(tmp_path):
    write_random_image(tmp_path / "images" / "a.png")
    write_text(tmp_path / "labels" / "a.txt", "0 0.5 0.5 0.25 0.5")
    write_text(tmp_path / "data.yaml", "names: [crate]")
    dataset = read_labels(AnnotationSource(tmp_path / "data.yaml", box_options=OPTIONS))
    assert dataset.prompt_boxes == {(0, 1): (24, 12, 16, 24)}
    assert dataset.all_segments.areas.tolist() == [8 * 24]


@pytest.mark.parametrize(
    ("label_name", "image_name", "argument"),
    [
        ("Annotations", "JPEGImages", ""),
        ("annotations", "images", "annotations"),
        ("", "", ""),
        ("", "images", ""),
    ],
)
def test_voc_xml_layouts(tmp_path, label_name, image_name, argument):
    root = tmp_path / "data"
    for name in ("a.png", "empty.png", "unlabelled.png"):
        write_random_image(root / image_name / name)
    objects = ("R&amp;D", 1, 1, 20, 10, 0), ("R&amp;D", 31, 1, 40, 5, 1)
    write_voc(root / label_name / "a.xml", *objects)
    write_voc(root / label_name / "empty.xml")
    assert read_segments(AnnotationSource(root / argument, box_options=OPTIONS)) == {
        "a.png": [("R&D", "crowd", 50), ("R&D", "thing", 100)],
        "empty.png": [],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<annotation><object>", r"a\.xml is not valid XML"),
        ("<annotation><object/></annotation>", r"a\.xml: object 1 has no `name`"),
        ("<annotation><object><name>a</name></object></annotation>", "number in `bndbox/xmin`"),
        ("<annotation><size><width>nan</width></size></annotation>", "number in `size/width`"),
        ("<annotation/>", "has no `object`"),
    ],
)
def test_invalid_voc_xml_is_refused(tmp_path, text, message):
    write_random_image(tmp_path / "data" / "a.png")
    write_text(tmp_path / "data" / "a.xml", text)
    with pytest.raises(InputError, match=message):
        read_labels(AnnotationSource(tmp_path / "data", box_options=OPTIONS))


def test_voc_splits_are_not_merged(tmp_path):
    for split in ("train", "valid"):
        write_voc(tmp_path / split / "a.xml")
    with pytest.raises(InputError, match="contains splits"):
        read_labels(AnnotationSource(tmp_path))


@pytest.mark.parametrize(("includes_rectangles", "area"), [(False, 200), (True, 100)])
def test_labelme_rectangle_is_a_box_only_on_request(tmp_path, includes_rectangles, area):
    write_random_image(tmp_path / "data" / "a.png")
    shape = {"label": "crate", "shape_type": "rectangle", "points": [[30, 20], [10, 10]]}
    write_text(tmp_path / "data" / "a.json", json.dumps({"shapes": [shape]}))
    options = replace(OPTIONS, includes_rectangles=includes_rectangles)
    source = AnnotationSource(tmp_path / "data", box_options=options)
    assert read_segments(source) == {"a.png": [("crate", "thing", area)]}


def test_normalized_coco_box_is_refused(tmp_path):
    source = write_instances(tmp_path, [BOX | {"bbox": [0.1, 0.1, 0.5, 0.5]}])
    with pytest.raises(InputError, match=r"annotation 1 .* is normalized"):
        read_labels(replace(source, box_options=OPTIONS))


def test_saved_masks_are_read_without_a_model_and_edits_are_kept(tmp_path):
    source = write_instances(tmp_path, [{}, BOX], ["a.png", "negative.png"], info="roboflow")
    source = replace(source, box_options=OPTIONS)
    expected, dataset = read_segments(source), read_labels(source)
    save_model_labels(dataset, tmp_path, "train", "learn")
    saved = AnnotationSource(tmp_path / "train_model_labelled.json", source.image_directory)
    assert read_segments(saved) == expected and expected["negative.png"] == []
    assert [*read_labels(saved).prompt_boxes.values()] == [(32, 8, 20, 10)]
    saved.path.write_text(text := saved.path.read_text().replace("crate", "case"))
    with pytest.raises(InputError, match="To use your edits"):
        save_model_labels(read_labels(source), tmp_path, "train", "learn")
    assert saved.path.read_text() == text


@pytest.mark.parametrize(("right", "expected"), [(52, 100), (41, 0)])
def test_box_ap_is_measured_against_the_labelled_box(tmp_path, right, expected):
    dataset = read_labels(replace(write_instances(tmp_path, [BOX]), box_options=OPTIONS))
    (mask,) = rle.frPyObjects(make_box_polygon(32, 8, right, 18), HEIGHT, WIDTH)
    evaluator = BoxEvaluator(dataset, [dataset.categories])
    evaluator.reset()
    detection = {"category_id": 0, "score": 1, "segmentation": mask}
    evaluator.process_image(0, {"detections": [detection]})
    assert evaluator.evaluate()["box_ap"]["all"] == pytest.approx(expected)


def test_mask_is_mapped_from_its_window_and_clipped_to_its_box():
    logits = np.full((16, 16), -1, np.float32)
    logits[4:8, 2:] = 1  # rows 18 to 26, and the columns from 28 on
    mask = encode_box_mask(logits, (20, 10, 84, 42), (22, 12, 18, 30), (50, 90))
    assert rle.toBbox(MaskEncoder((50, 90)).encode(mask, "")).tolist() == [28, 18, 12, 8]


def test_only_small_boxes_of_large_images_get_a_window():
    small_box, large_box = (3000, 1015, 20, 20), (0, 0, 900, 900)
    (window, boxes), other = group_boxes_by_window([small_box, large_box], (3000, 4000)).items()
    assert boxes == [small_box] and other == ((0, 0, 4000, 3000), [large_box])
    assert (np.subtract([3000, 1015, 3020, 1035], window) * [1, 1, -1, -1] >= 100).all()
    assert [*group_boxes_by_window([(5, 5, 9, 9)], (900, 1200))] == [(0, 0, 1200, 900)]


def test_interrupted_run_resumes_and_only_changes_are_recomputed(
    sam_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    compute_logits, computed_boxes = SamBoxSegmenter._compute_logits, []

    def record_boxes(self, image, window, boxes):
        computed_boxes.append(boxes)
        if len(computed_boxes) == 2:
            raise KeyboardInterrupt
        return compute_logits(self, image, window, boxes)

    def read_boxes(*boxes):
        annotations = [BOX | {"image_id": image_id, "bbox": box} for image_id, box in boxes]
        source = write_instances(tmp_path, [{}, *annotations], ["a.png", "b.png"])
        options = BoxOptions(SamBoxSegmenter(str(sam_directory), "cpu"))
        return read_segments(replace(source, box_options=options))

    monkeypatch.setattr(SamBoxSegmenter, "_compute_logits", record_boxes)
    first, second = (30, 0, 30, 40), (0, 0, 40, 40)
    with pytest.raises(KeyboardInterrupt):
        read_boxes((1, first), (2, second))
    assert read_boxes((1, first), (2, second)) == read_boxes((1, first), (2, second))
    read_boxes((1, first), (2, second), (2, first))
    write_random_image(tmp_path / "other.png", seed=9)
    SamBoxSegmenter(str(sam_directory), "cpu").segment_boxes(tmp_path / "other.png", [second])
    assert computed_boxes == [[first], [second], [second], [first], [second]]


def test_learn_and_evaluate_say_that_masks_are_model_labelled(sam_directory, run_cli, tmp_path):
    annotations = [BOX | {"image_id": i, "bbox": [2, 2, 60, 40]} for i in range(1, 6)]
    source = write_instances(tmp_path, annotations, [f"{i}.png" for i in range(5)])
    model_args = "--box-model", sam_directory
    stdout = run_cli(*build_learn_command(source, tmp_path / "run"), *model_args)
    assert "1 of the 1 scored masks are model-labelled" in stdout
    (saved_path,) = (tmp_path / "run").glob("*/labels/train_model_labelled.json")
    assert len(json.loads(saved_path.read_text())["annotations"]) == 5
    checkpoint_path = saved_path.parent.with_name("model_final.pth")
    data_args = "--data", source.path, "--images", source.image_directory
    stdout = run_cli("evaluate", checkpoint_path, *data_args, *model_args, "--out", tmp_path)
    for text in (stdout, (tmp_path / "evaluation.html").read_text()):
        assert "5 of the 5 scored masks are model-labelled" in text and "box AP50" in text


def test_missing_extra_or_weights_give_one_line(run_cli, tmp_path, monkeypatch, caplog):
    source = write_instances(tmp_path, [BOX])
    args = "evaluate", CHECKPOINT, "--data", source.path, "--images", source.image_directory
    with pytest.raises(SystemExit, match=r"has no config\.json"):
        run_cli(*args, "--box-model", tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SystemExit, match=r"\A.*`hf download nobody/sam --local-dir DIR`.*\Z"):
        run_cli(*args, "--box-model", "nobody/sam")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=re.escape("pip install '.[boxes]'")):
        run_cli(*args)
    source = write_instances(tmp_path, [{}, BOX])  # its polygon needs no model
    source = replace(source, box_options=BoxOptions(SamBoxSegmenter("nobody/sam")))
    assert read_segments(source) == {"a.png": [("crate", "thing", 400)]}
    assert "boxes are ignored" in caplog.text
