"""Tests of the images and targets that `StepDataset` selects for a step."""

import json

import numpy as np
import pytest

from adapt.config import load_config
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.dataset_mapper import TrainMapper
from adapt.data.step_dataset import StepDataset
from adapt.data.synthetic import CATEGORIES
from adapt.protocol import split_classes_by_step
from adapt.utils.image_io import read_id_map


@pytest.fixture(scope="module")
def coco_dataset(reference_data_directory):
    return load_panoptic_dataset(
        reference_data_directory / "data" / "coco" / "annotations" / "panoptic_train2017.json"
    )


@pytest.mark.parametrize(("step", "disjoint"), [(0, False), (0, True), (2, False), (4, True)])
def test_targets_exclude_old_future_and_crowd_segments(coco_dataset, step, disjoint):
    classes_by_step = split_classes_by_step(coco_dataset.categories, "coco", 83, 10)[: step + 1]
    seen_ids = [category["id"] for classes in classes_by_step for category in classes]
    current_ids = {category["id"] for category in classes_by_step[-1]}
    step_dataset, expected_indices = StepDataset(coco_dataset, classes_by_step, disjoint), []
    for index, annotation in enumerate(json.loads(coco_dataset.path.read_text())["annotations"]):
        segments = annotation["segments_info"]
        expected_segments = [
            s for s in segments if s["category_id"] in current_ids and not s["iscrowd"]
        ]
        if expected_segments and not (
            disjoint and any(s["category_id"] not in seen_ids for s in segments)
        ):
            expected_indices.append(index)
            id_map = read_id_map(coco_dataset.get_panoptic_path(index))
            segment_map, classes = step_dataset.build_target(index, id_map)
            assert [seen_ids[label] for label in classes] == [
                s["category_id"] for s in expected_segments
            ]
            assert np.array_equal(
                np.array([0, *(s["id"] for s in expected_segments)])[segment_map],
                id_map * np.isin(id_map, [s["id"] for s in expected_segments]),
            )
    assert step_dataset.image_indices.tolist() == expected_indices


def test_segments_outside_crop_are_dropped_by_default(synthetic_dataset):
    dataset = load_panoptic_dataset(synthetic_dataset[0])
    step_dataset, id_map = StepDataset(dataset, [CATEGORIES]), dataset.read_sample(0)[1]
    target = step_dataset.build_target(0, np.where(id_map == 3, 3, 0))
    assert target.classes.tolist() == [2]
    assert np.array_equal(target.segment_map, id_map == 3)
    assert not len(step_dataset.build_target(0, np.zeros_like(id_map)).classes)


def test_keep_empty_retains_segments_outside_crop(synthetic_dataset):
    dataset = load_panoptic_dataset(synthetic_dataset[0])
    step_dataset, id_map = StepDataset(dataset, [CATEGORIES]), dataset.read_id_map(0)
    uncropped_target = step_dataset.build_target(0, id_map)
    assert len(uncropped_target.classes) > 1
    for is_visible in (id_map == 3, np.zeros_like(id_map, bool)):
        target = step_dataset.build_target(0, id_map * is_visible, keep_empty=True)
        assert target.classes.tolist() == uncropped_target.classes.tolist()
        assert np.array_equal(target.segment_map, uncropped_target.segment_map.numpy() * is_visible)


@pytest.mark.parametrize("keep_empty", [False, True])
def test_keep_empty_targets_key_controls_training_targets(
    make_overrides, run_cli, tmp_path, monkeypatch, keep_empty
):
    get_example, empty_counts = TrainMapper.__getitem__, []

    def record_empty_count(mapper, key):
        example = get_example(mapper, key)
        segment_map, classes = example["target"]
        empty_counts.append(len(classes) - len(segment_map[segment_map > 0].unique()))
        return example

    monkeypatch.setattr(TrainMapper, "__getitem__", record_empty_count)
    overrides = "INPUT.IMAGE_SIZE", 32, "INPUT.KEEP_EMPTY_TARGETS", keep_empty
    run_cli("train", "--config-file", "demo/step0.yaml", *make_overrides(tmp_path, *overrides))
    assert (max(empty_counts) > 0) == keep_empty


@pytest.mark.parametrize(
    ("dataset", "expected"), [("ade20k", True), ("coco", True), ("ade20k_semantic", False)]
)
def test_only_the_papers_configs_keep_empty_targets(dataset, expected):
    assert load_config(f"{dataset}/joint/step0.yaml").INPUT.KEEP_EMPTY_TARGETS is expected
