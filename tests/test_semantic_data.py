"""Reading class-map PNGs: descriptions, invalid files, the index cache and the built-in names."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import yaml
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image, PngImagePlugin

from adapt.config import BUILTIN_CONFIG_DIRECTORY
from adapt.data.builtin import get_model_classes, load_dataset, register_class_map_dataset
from adapt.data.formats import class_map_index
from adapt.data.step_dataset import StepDataset
from adapt.errors import InputError
from adapt.workflows.check_data import check_data
from adapt.workflows.protocol_runner import load_protocol

CLASS_NAMES = ["ground", "road", "car", "bus"]


def save_image(path, pixels, dtype=np.uint8, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, dtype)).save(path, **options)


def save_palette_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.asarray(pixels, np.uint8))
    image.putpalette(np.random.default_rng(0).bytes(768))
    image.save(path)


def write_dataset(root, class_maps, **keys):
    """Write `class_maps` with black images, and return the path of their description."""
    for index, class_map in enumerate(class_maps):
        save_image(root / "masks" / f"{index}.png", class_map)
        save_image(root / "images" / f"{index}.jpg", np.zeros((*np.shape(class_map), 3)))
    description = {"images": "images", "class_maps": "masks", "classes": CLASS_NAMES} | keys
    (root / "data.yaml").write_text(yaml.safe_dump(description))
    return str(root / "data.yaml")


def read_category_map(dataset, index=0):
    """Return each pixel's category id as nested lists, with -1 for void."""
    segments, id_map = dataset.get_segments(index), dataset.read_sample(index)[1]
    assert segments.areas.tolist() == [(id_map == i).sum() for i in segments.ids]
    category_ids = dict(zip(segments.ids, segments.category_ids, strict=True)) | {0: -1}
    return [[category_ids[segment_id] for segment_id in row] for row in id_map]


def read_target_classes(step_dataset, index):
    """Return the target class of each pixel in the first row, with -1 where there is none."""
    segment_map, classes = step_dataset.build_target(index, step_dataset.read_sample(index)[1])
    assert len(classes) == step_dataset.segment_counts[index]
    return np.append(-1, classes)[segment_map[0]].tolist()


def test_each_class_is_one_stuff_segment(tmp_path):
    dataset = load_dataset(write_dataset(tmp_path, [[[2, 0, 2, 255]], [[255]], [[3]]]))
    assert [read_category_map(dataset, i) for i in range(3)] == [[[2, 0, 2, -1]], [[-1]], [[3]]]
    assert dataset.segment_offsets.tolist() == [0, 2, 2, 3]
    assert not any(category["isthing"] for category in dataset.categories)


def test_class_list_skips_ignore_value(tmp_path):
    dataset = load_dataset(write_dataset(tmp_path, [[[0, 1, 4]]], ignore_value=0))
    assert {c["id"]: c["name"] for c in dataset.categories} == dict(enumerate(CLASS_NAMES, 1))
    assert read_category_map(dataset) == [[-1, 1, 4]]


def test_values_with_one_name_are_merged(tmp_path):
    keys = {"classes": {7: "road", 26: "car", 9: "road"}, "ignore_value": [0, 1]}
    dataset = load_dataset(write_dataset(tmp_path, [[[0, 1, 7, 9, 26]]], **keys))
    assert [category["name"] for category in dataset.categories] == ["road", "car"]
    assert read_category_map(dataset) == [[-1, -1, 7, 7, 26]]


def test_16_bit_values_are_not_truncated(tmp_path):
    keys = {"classes": {0: "a", 256: "b", 65535: "c"}, "ignore_value": 1000}
    path = write_dataset(tmp_path, [[[0] * 4]], **keys)
    save_image(tmp_path / "masks/0.png", [[0, 256, 65535, 1000]], np.uint16)
    assert read_category_map(load_dataset(path)) == [[0, 256, 65535, -1]]


def test_palette_and_1_bit_pngs_give_stored_values(tmp_path):
    path = write_dataset(tmp_path, [[[0, 0]]] * 2)
    save_palette_image(tmp_path / "masks/0.png", [[3, 255]])
    save_image(tmp_path / "masks/1.png", [[0, 1]], bool)
    assert [read_category_map(load_dataset(path), i) for i in range(2)] == [[[3, -1]], [[0, 1]]]


@pytest.mark.parametrize(("bit_depth", "row"), [(2, b"\x1b"), (4, b"\x01\x23")])
def test_low_bit_depth_grayscale_is_not_scaled(tmp_path, bit_depth, row):
    path = write_dataset(tmp_path, [[[0] * 4]])
    with (tmp_path / "masks/0.png").open("wb") as stream:
        stream.write(b"\x89PNG\r\n\x1a\n")
        PngImagePlugin.putchunk(stream, b"IHDR", struct.pack(">IIB4x", 4, 1, bit_depth))
        PngImagePlugin.putchunk(stream, b"IDAT", zlib.compress(b"\0" + row))
        PngImagePlugin.putchunk(stream, b"IEND")
    assert read_category_map(load_dataset(path)) == [[0, 1, 2, 3]]


def test_nested_files_are_paired_and_hidden_files_are_skipped(tmp_path, monkeypatch):
    write_dataset(tmp_path, [[[0]]])
    save_image(tmp_path / "masks/city/a.b.png", [[1]])
    save_image(tmp_path / "images/city/a.b.PNG", [[0]])
    (tmp_path / "masks/._0.png").write_text("metadata")
    monkeypatch.chdir(tmp_path)
    dataset = load_dataset("data.yaml")
    assert dataset.image_ids == ["0", "city/a.b"]
    assert read_category_map(dataset, 1) == [[1]]


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: save_image(path, np.zeros((1, 1, 3))), r"1\.png has RGB pixels"),
        (lambda path: save_image(path, [[4]]), r"1\.png has the value 4, .* 1 of 2 PNGs"),
        (lambda path: save_image(path, [[258]], np.uint16), r"1\.png has the value 258"),
        (lambda path: save_image(path, [[1]], format="JPEG"), r"1\.png contains JPEG data"),
        (lambda path: save_image(path, [[1, 1]]), r"1\.jpg is 1 x 1, .*1\.png are 2 x 1"),
        (lambda path: path.write_bytes(path.read_bytes()[:42]), r"1\.png is truncated"),
        (lambda path: path.unlink(), r"1\.jpg has no label file"),
        (lambda path: save_image(path.with_stem("2"), [[1]]), r"2\.png has no image"),
        (lambda path: save_image(path.parents[1] / "images/1.bmp", [[1]]), "the same stem"),
    ],
)
def test_invalid_file_is_named(tmp_path, corrupt_file, message):
    path = write_dataset(tmp_path, [[[0]], [[1]]])
    corrupt_file(tmp_path / "masks/1.png")
    with pytest.raises(InputError, match=message):
        load_dataset(path).read_sample(1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ignore": 0}, "unknown field `ignore`"),
        ({"ignore_value": -1}, "ignore_value"),
        ({"classes": []}, "lists no classes"),
        ({"classes": [" "]}, "invalid name"),
        ({"classes": {255: "sky"}}, "255 is both the class 'sky'"),
        ({"background": "sky"}, "'sky' is not in `classes`"),
        ({"images": "absent"}, "absent is not a directory"),
    ],
)
def test_invalid_description_is_rejected(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_dataset(tmp_path, [[[0]]], **keys))


def test_class_names_are_text(tmp_path):
    path = write_dataset(tmp_path, [[[0, 1]]])
    Path(path).write_text("images: images\nclass_maps: masks\nclasses: [no, 010]\nbackground: no")
    dataset = load_dataset(path)
    assert ([c["name"] for c in dataset.categories], dataset.background_id) == (["no", "010"], 0)


def test_check_accepts_description(tmp_path):
    path = write_dataset(tmp_path, [[[0, 1]], [[2, 3]]])
    assert not check_data(path, "", []).errors
    save_image(tmp_path / "images/1.jpg", [[0]])
    (error,) = check_data(path, "", []).errors
    assert "1.jpg is 1 x 1" in error


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """The index cache, enabled for data sets of any size and age."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(class_map_index, "MIN_CACHED_FILE_COUNT", 0)
    monkeypatch.setattr(class_map_index, "TIMESTAMP_RESOLUTION_NS", -1)
    return tmp_path / "cache/adapt/class_maps"


def test_cached_index_needs_no_decoding(tmp_path, cache_directory, monkeypatch):
    path = write_dataset(tmp_path, [[[0, 1]]])
    load_dataset(path)
    monkeypatch.delattr(class_map_index, "read_class_map")
    assert read_category_map(load_dataset(path)) == [[0, 1]]


def test_edit_with_same_size_and_mtime_invalidates_cache(tmp_path, cache_directory):
    path, png_path = write_dataset(tmp_path, [[[1]]]), tmp_path / "masks/0.png"
    load_dataset(path)
    previous = png_path.stat()
    while png_path.stat().st_ctime_ns == previous.st_ctime_ns:
        save_image(png_path, [[2]])
        os.utime(png_path, ns=(previous.st_atime_ns, previous.st_mtime_ns))
    assert png_path.stat().st_size == previous.st_size
    assert read_category_map(load_dataset(path)) == [[2]]
    assert len(list(cache_directory.iterdir())) == 1


def test_recently_written_files_are_not_cached(tmp_path, cache_directory, monkeypatch):
    monkeypatch.setattr(class_map_index, "TIMESTAMP_RESOLUTION_NS", 10**12)
    load_dataset(write_dataset(tmp_path, [[[1]]]))
    assert not cache_directory.exists()


def test_corrupt_or_unwritable_cache_is_not_an_error(tmp_path, cache_directory, monkeypatch):
    path = write_dataset(tmp_path, [[[1]]])
    load_dataset(path)
    (cache_path,) = cache_directory.iterdir()
    for contents in (cache_path.read_bytes()[:100], b"", b"text"):
        cache_path.write_bytes(contents)
        assert read_category_map(load_dataset(path)) == [[1]]
    monkeypatch.setenv("XDG_CACHE_HOME", path)
    assert read_category_map(load_dataset(path)) == [[1]]


@pytest.mark.parametrize(
    ("keys", "has_palette", "is_compatible"),
    [({}, False, True), ({}, True, False), ({"ignore_value": 0}, False, False)],
)
def test_sem_seg_file_name_requires_detectron2_values(
    tmp_path, request, keys, has_palette, is_compatible
):
    name = request.node.name
    register_class_map_dataset(name, write_dataset(tmp_path, [[[1, 2]]], **keys))
    request.addfinalizer(lambda: (DatasetCatalog.remove(name), MetadataCatalog.remove(name)))
    if has_palette:
        save_palette_image(tmp_path / "masks/0.png", [[1, 2]])
    (record,) = DatasetCatalog.get(name)
    assert ("sem_seg_file_name" in record) == is_compatible
    assert MetadataCatalog.get(name).get("ignore_label") == (255 if is_compatible else None)
    assert MetadataCatalog.get(name).stuff_classes == CLASS_NAMES


def test_ade20k_is_read_without_preparation(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    with pytest.raises(InputError, match="DETECTRON2_DATASETS"):
        load_dataset("ade20k_semantic_val")
    save_image(tmp_path / "ADEChallengeData2016/annotations/validation/a.png", [[0, 1, 150]])
    save_image(tmp_path / "ADEChallengeData2016/images/validation/a.jpg", [[0, 0, 0]])
    paths = set(tmp_path.rglob("*"))
    dataset = load_dataset("ade20k_semantic_val")
    assert read_category_map(dataset) == [[-1, 0, 149]]
    assert set(tmp_path.rglob("*")) == paths
    (cfg,) = load_protocol("ade20k_semantic/joint").values()
    assert get_model_classes(cfg) == [dataset.categories]
    (record,) = DatasetCatalog.get("ade20k_semantic_val")
    assert "sem_seg_file_name" not in record


def test_voc_adds_sbd_images_outside_validation_split(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    root = tmp_path / "VOC2012"
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    for stem in ("train", "val", "extra"):
        (root / f"ImageSets/Segmentation/{stem}.txt").write_text(stem)
        save_image(root / f"JPEGImages/{stem}.jpg", [[0, 0, 0]])
        save_palette_image(root / f"SegmentationClass/{stem}.png", [[0, 20, 255]])
        save_image(root / f"SegmentationClassAug/{stem}.png", [[0, 1, 1]])
    dataset = load_dataset("voc_2012_semantic_train_aug")
    assert (dataset.image_ids, dataset.background_id) == (["train", "extra"], 0)
    assert [read_category_map(dataset, i) for i in range(2)] == [[[0, 20, -1]], [[0, 1, 1]]]


@pytest.mark.parametrize("dataset_name", ["ade20k_semantic", "voc_semantic"])
def test_protocols_end_with_all_classes(dataset_name):
    for directory in (BUILTIN_CONFIG_DIRECTORY / dataset_name).glob("*-*"):
        num_base_classes, increment = map(int, directory.name.split("-"))
        *_, cfg = load_protocol(directory).values()
        first_count, *counts = map(len, get_model_classes(cfg))
        is_voc = dataset_name == "voc_semantic"
        assert (first_count, set(counts)) == (num_base_classes + is_voc, {increment})
        assert first_count + sum(counts) == (21 if is_voc else 150)
        assert cfg.MODEL.MASK_FORMER.TEST.SEMANTIC_ON


BACKGROUND_MAPS = [[[0, 1, 2, 3, 255]], [[0, 2]], [[1, 3]], [[0, 1]], [[0]]]


def test_future_classes_are_background_in_base_step(tmp_path):
    dataset = load_dataset(write_dataset(tmp_path, BACKGROUND_MAPS, background="ground"))
    step_dataset = StepDataset(dataset, [dataset.categories[:2]])
    assert step_dataset.image_indices.tolist() == [0, 2, 3]
    assert read_target_classes(step_dataset, 0) == [0, 1, 0, 0, -1]
    assert read_target_classes(step_dataset, 2) == [1, 0]
    disjoint_dataset = StepDataset(dataset, [dataset.categories[:2]], disjoint=True)
    assert disjoint_dataset.image_indices.tolist() == [3]


def test_background_has_no_target_in_later_steps(tmp_path):
    dataset = load_dataset(write_dataset(tmp_path, BACKGROUND_MAPS, background="ground"))
    step_dataset = StepDataset(dataset, [dataset.categories[:2], dataset.categories[2:3]])
    assert step_dataset.image_indices.tolist() == [0, 1]
    assert read_target_classes(step_dataset, 0) == [-1, -1, 2, -1, -1]
    with pytest.raises(InputError, match="must be in the base step"):
        StepDataset(dataset, [dataset.categories[1:]])
