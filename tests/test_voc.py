"""Tests of the PASCAL VOC reader, on synthetic and real files, and of the VOC protocols."""

import numpy as np
import pytest
from PIL import Image

from adapt.config import load_config, load_preset_overrides, resolve_config_path
from adapt.data.builtin import load_dataset
from adapt.data.formats.voc import CATEGORIES
from adapt.errors import InputError
from adapt.protocol import split_classes_by_step
from adapt.workflows.protocol_runner import list_step_configs

OBJECT_MAP = [[0, 1, 1, 255, 2, 0], [0, 1, 255, 3, 3, 0]]
CLASS_MAP = [[0, 17, 17, 255, 17, 0], [0, 17, 255, 20, 20, 0]]


def write_png(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.array(rows, np.uint8))
    image.putpalette([value for index in range(256) for value in (index, 0, 255 - index)])
    image.save(path)


@pytest.fixture
def voc_root(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    root = tmp_path / "VOCdevkit" / "VOC2012"
    for directory in ("JPEGImages", "ImageSets/Segmentation"):
        (root / directory).mkdir(parents=True)
    for split, stem in {"train": "a", "val": "b"}.items():
        (root / "ImageSets" / "Segmentation" / f"{split}.txt").write_text(f"{stem}\r\n\r\n")
        Image.new("RGB", (6, 2)).save(root / "JPEGImages" / f"{stem}.jpg")
        write_png(root / "SegmentationObject" / f"{stem}.png", OBJECT_MAP)
        write_png(root / "SegmentationClass" / f"{stem}.png", CLASS_MAP)
    return root


def test_objects_become_segments_and_borders_become_void(voc_root):
    paths_before = set(voc_root.rglob("*"))
    dataset = load_dataset("voc_2012_panoptic_train_aug")
    assert dataset.read_sample(0)[1].tolist() == [[1, 2, 2, 0, 3, 1], [1, 2, 0, 4, 4, 1]]
    segments = dataset.get_segments(0)
    assert segments.category_ids.tolist() == [0, 17, 17, 20]
    assert segments.areas.tolist() == [4, 3, 1, 2]
    assert [c["name"] for c in dataset.categories if not c["isthing"]] == ["background"]
    assert set(voc_root.rglob("*")) == paths_before


def test_sbd_adds_training_images_and_excludes_validation_images(voc_root):
    for stem in "abc":
        rows = [[5, 5, 0, 5, 255, 8], [0, 0, 0, 5, 0, 8]]
        write_png(voc_root / "SegmentationClassAug" / f"{stem}.png", rows)
    dataset = load_dataset("voc_2012_panoptic_train_aug")
    assert dataset.image_ids == ["a", "c"]
    assert dataset.get_segments(0).category_ids.tolist() == [0, 17, 17, 20]
    assert dataset.get_segments(1).category_ids.tolist() == [0, 5, 5, 8]
    assert dataset.read_id_map(1).tolist() == [[2, 2, 1, 3, 0, 4], [1, 1, 1, 3, 1, 4]]
    assert load_dataset("voc_2012_panoptic_train").image_ids == ["a"]
    val_dataset = load_dataset("voc_2012_panoptic_val")
    assert val_dataset.get_segments(0).category_ids.tolist() == [0, 17, 17, 20]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0, 17, 3, 255, 17, 0], CLASS_MAP[1]], r"object 1 of .*a\.png has several classes"),
        ([[0, 17, 17, 255, 21, 0], CLASS_MAP[1]], r"a\.png has the class index 21"),
        (CLASS_MAP[:1], r"has shape \(2, 6\), but .*a\.png has \(1, 6\)"),
    ],
)
def test_inconsistent_class_png_raises_input_error(voc_root, rows, message):
    write_png(voc_root / "SegmentationClass" / "a.png", rows)
    with pytest.raises(InputError, match=message):
        load_dataset("voc_2012_panoptic_train")


def test_missing_directory_raises_input_error(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    with pytest.raises(InputError, match=r"VOCdevkit/VOC2012, and both are missing"):
        load_dataset("voc_2012_panoptic_val")


def test_real_segments_reproduce_class_pngs(reference_data_directory, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(reference_data_directory / "data"))
    dataset = load_dataset("voc_2012_panoptic_val")
    for index in range(0, len(dataset), 20):
        segments, class_by_id = dataset.get_segments(index), np.full(256, 255)
        class_by_id[segments.ids] = segments.category_ids
        path = dataset.panoptic_root / "SegmentationClass" / f"{dataset.image_ids[index]}.png"
        assert np.array_equal(class_by_id[dataset.read_id_map(index)], Image.open(path))


@pytest.mark.parametrize(
    ("name", "class_counts"),
    [
        ("15-5", [16, 5]),
        ("15-1", [16, *[1] * 5]),
        ("10-1", [11, *[1] * 10]),
        ("19-1", [20, 1]),
        ("joint", [21]),
    ],
)
def test_protocol_has_standard_class_split(name, class_counts):
    config_paths = list_step_configs(resolve_config_path(f"voc/{name}"))
    cfg = load_config(config_paths[-1])
    classes_by_step = split_classes_by_step(
        CATEGORIES, cfg.CONT.ORDER, cfg.CONT.BASE_CLS, cfg.CONT.INC_CLS
    )
    assert [len(step) for step in classes_by_step] == class_counts
    assert cfg.CONT.TASK + 1 == len(config_paths) == len(classes_by_step)
    assert cfg.MODEL.MASK_FORMER.TEST.SEMANTIC_ON
    assert cfg.MODEL.RESNETS.DEPTH == 50
    assert (
        load_config(config_paths[-1], load_preset_overrides("resnet18_cpu")).MODEL.RESNETS.DEPTH
        == 18
    )
