"""Tests of the feature cache: its values, its size limits and when training uses it."""

import os

import pytest
import torch

from adapt.checkpoint.serialization import load_checkpoint
from adapt.data.augmentation import TrainAugmentation
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.dataset_mapper import SampleKey, TrainMapper
from adapt.data.step_dataset import StepDataset
from adapt.engine.build import build_model
from adapt.engine.feature_cache import FeatureCache
from adapt.workflows.protocol_runner import run_protocol_step


@pytest.fixture
def step1_inputs(trained_run, synthetic_dataset):
    """The initial model of step 1, its training mapper and three sample keys."""
    cfg = load_checkpoint(trained_run.get_final_checkpoint_path(1)).cfg
    base_weights = load_checkpoint(trained_run.get_final_checkpoint_path(0)).weights
    model = build_model(cfg)
    model.load_previous_step(base_weights, "step 0")
    step_dataset = StepDataset(load_panoptic_dataset(synthetic_dataset[0]), cfg.MODEL.CLASSES)
    sample_keys = [SampleKey(image_index, 0) for image_index in step_dataset.image_indices[:3]]
    return model, TrainMapper(step_dataset, TrainAugmentation(cfg), (0,)), sample_keys


def load_lessons(cache, *key_batches, num_workers=0):
    return [batch.to_lesson() for _, (batch,) in cache.load_batches(key_batches, 1, num_workers)]


def test_cached_batch_matches_uncached_batch(step1_inputs, tmp_path):
    model, mapper, sample_keys = step1_inputs
    (actual,) = load_lessons(FeatureCache(model, mapper, tmp_path, 1, 0), sample_keys)
    expected = model.prepare_batch([mapper[key] for key in sample_keys])
    torch.testing.assert_close(actual.targets, expected.targets)
    torch.testing.assert_close(actual.teacher, expected.teacher, atol=1e-3, rtol=1e-3)
    actual_logits = model.decoder(actual.features).class_logits
    expected_logits = model.decoder(expected.features).class_logits
    assert (actual_logits - expected_logits).abs().mean() < 0.01


@pytest.mark.parametrize(
    ("memory_gb", "disk_gb", "expected_call_count"),
    [(1, 0, 3), (0, 1, 3), (1e-4, 1e-4, 4), (0, 0, 6)],
)
def test_size_limits_affect_recomputation_but_not_values(
    step1_inputs, tmp_path, memory_gb, disk_gb, expected_call_count
):
    model, mapper, sample_keys = step1_inputs
    backbone_calls, cache = [], FeatureCache(model, mapper, tmp_path, memory_gb, disk_gb)
    model.backbone.register_forward_hook(lambda *_: backbone_calls.append(1))
    expected, actual = load_lessons(cache, sample_keys, sample_keys)
    assert len(backbone_calls) == expected_call_count
    assert cache.file.seek(0, os.SEEK_END) <= disk_gb * 1e9
    assert not list(tmp_path.iterdir())
    assert torch.equal(actual.features.mask_features, expected.features.mask_features)
    torch.testing.assert_close(
        (actual.targets, actual.teacher), (expected.targets, expected.teacher), atol=0, rtol=0
    )


@pytest.mark.parametrize("memory_gb", [0, 1])
def test_workers_decode_every_miss(step1_inputs, tmp_path, monkeypatch, memory_gb):
    model, mapper, (first, second, third) = step1_inputs
    key_batches = [[first, first], [second, first], [third, second], *[[first, third]] * 3]
    expected = load_lessons(FeatureCache(model, mapper, tmp_path, 1, 0), *key_batches)
    load_example, main_process_id = TrainMapper.__getitem__, os.getpid()

    def load_in_worker(self, key):
        assert os.getpid() != main_process_id
        return load_example(self, key)

    monkeypatch.setattr(TrainMapper, "__getitem__", load_in_worker)
    cache = FeatureCache(model, mapper, tmp_path, memory_gb, 0)
    actual = load_lessons(cache, *key_batches, num_workers=1)
    for lesson, expected_lesson in zip(actual, expected, strict=True):
        assert torch.equal(lesson.features.mask_features, expected_lesson.features.mask_features)


@pytest.mark.parametrize(("method", "uses_cache"), [("adapt", True), ("finetune", False)])
def test_training_uses_cache_only_with_frozen_trunk(
    trained_run, make_overrides, tmp_path, monkeypatch, method, uses_cache
):
    loaded_keys, load_example = [], TrainMapper.__getitem__
    monkeypatch.setattr(
        TrainMapper,
        "__getitem__",
        lambda self, key: loaded_keys.append(key) or load_example(self, key),
    )
    args = "CONT.METHOD", method, "CONT.CACHE.VIEWS", 1, "SOLVER.MAX_ITER", 8
    args += "CONT.WEIGHTS", trained_run.get_final_checkpoint_path(0)
    run_protocol_step("demo/step1.yaml", make_overrides(tmp_path, *args))
    num_images = len({key.image_index for key in loaded_keys})
    assert num_images < 8 * 4
    assert len(loaded_keys) == (num_images if uses_cache else 8 * 4)
