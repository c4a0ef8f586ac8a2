"""Tests of the data loader: batch order, worker processes and shared memory errors."""

import multiprocessing
import resource
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

from adapt.data import build as data_build
from adapt.data.augmentation import TrainAugmentation
from adapt.data.build import MappedDataLoader, sample_train_batches
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.dataset_mapper import SampleKey, TrainMapper
from adapt.data.step_dataset import StepDataset
from adapt.data.synthetic import CATEGORIES
from adapt.errors import InputError


class FileSizeLimitedMapper:
    """Limits its worker's file size, which applies to shared memory too."""

    def __getitem__(self, key):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        return {"image": torch.zeros(3, 64, 64)}


def test_failed_shared_memory_allocation_raises_input_error():
    with pytest.raises(InputError, match=r"allocate shared memory.*DATALOADER.NUM_WORKERS 0"):
        list(data_build.MappedDataLoader(FileSizeLimitedMapper(), [[0]], num_workers=1))


def test_full_shared_memory_raises_input_error(monkeypatch):
    monkeypatch.setattr(data_build, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(InputError, match="/dev/shm is full"):
        list(data_build.MappedDataLoader([{"image": torch.zeros(3, 64, 64)}], [[0]], num_workers=1))


def test_batch_order_is_resumable_and_independent_of_worker_count(synthetic_dataset):
    step_dataset = StepDataset(load_panoptic_dataset(synthetic_dataset[0]), [CATEGORIES])
    batches = list(islice(sample_train_batches(step_dataset.image_indices, [1], 5), 12))
    assert (
        list(islice(sample_train_batches(step_dataset.image_indices, [1], 5, start_iter=7), 5))
        == batches[7:]
    )
    assert sorted(key for batch in batches for key in batch if not key.view_index) == [
        SampleKey(example, 0) for example in range(24)
    ]
    mapper = TrainMapper(
        step_dataset,
        TrainAugmentation(crop_size=48, scale_range=(0.5, 2), use_color_jitter=True),
        (1,),
    )
    expected, actual = (
        [
            example["image"].tolist()
            for batch in MappedDataLoader(mapper, batches[:2], num_workers)
            for example in batch
        ]
        for num_workers in (0, 2)
    )
    assert expected == actual


def test_workers_start_when_default_start_method_is_spawn(synthetic_dataset, monkeypatch):
    """With --num-gpus the start method is spawn, which cannot pickle an infinite sampler."""
    monkeypatch.setattr(
        multiprocessing.context._default_context,
        "_actual_context",
        multiprocessing.get_context("spawn"),
    )
    step_dataset = StepDataset(load_panoptic_dataset(synthetic_dataset[0]), [CATEGORIES])
    loader = MappedDataLoader(
        TrainMapper(step_dataset, TrainAugmentation(crop_size=32), (0,)),
        sample_train_batches(step_dataset.image_indices, [0], 3),
        1,
    )
    assert len(next(iter(loader))) == 3
