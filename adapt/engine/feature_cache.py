"""A cache of a step's frozen computations: trunk features, teacher outputs and pseudo-labels.

A cache belongs to one model in one process and is discarded after its step. Its file is unnamed,
so a later run cannot read stale entries.
"""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from adapt.continual import ContinualMask2Former, Lesson
from adapt.data.build import MappedDataLoader
from adapt.data.dataset_mapper import SampleKey, TrainMapper, collate_examples
from adapt.modeling.inputs import get_replay_mask
from adapt.modeling.pixel_decoder import build_feature_levels
from adapt.ops.gpu.cuda_graphs import GraphCache
from adapt.structures import QueryOutputs, QueryPredictions, TargetBatch, TrainBatch

MIN_FREE_GPU_FRACTION = 0.5  # of the GPU's memory, which the cache leaves for training


class CachedBatch(NamedTuple):
    """A `Lesson` in its stored form, which has only tensors and so can be a CUDA graph's input."""

    targets: TargetBatch
    is_replayed: Tensor
    maps: list[Tensor]  # the mask features, then each level, as [B, h, w, channels]
    backbone_maps: list[Tensor]  # each [B, channels, h, w], if the student reads them
    teacher_tensors: list[Tensor]  # its prediction and then its outputs, if any; each [B, ...]

    def to_lesson(self) -> Lesson:
        mask_features, *pyramid = (tensor.float() for tensor in self.maps)
        backbone_maps = tuple(tensor.float() for tensor in self.backbone_maps)
        prediction, outputs = self.teacher_tensors[:2], self.teacher_tensors[2:]
        outputs = [tensor.transpose(0, 1) for tensor in outputs]
        return Lesson(
            replace(build_feature_levels(pyramid, mask_features), backbone_maps=backbone_maps),
            self.targets,
            QueryPredictions(*prediction) if prediction else None,
            teacher_outputs=QueryOutputs(*outputs) if outputs else None,
            is_replayed=self.is_replayed,
        )


class FeatureCache:
    """Loads the `CachedBatch` of each list of sample keys. The model's trunk must be frozen.

    Each sample is computed alone and rounded to fp16, so the results do not depend on `memory_gb`
    and `disk_gb`.
    """

    def __init__(
        self,
        model: ContinualMask2Former,
        mapper: TrainMapper,
        directory: Path,
        memory_gb: float,
        disk_gb: float,
        min_targets: int = 1,
    ) -> None:
        self.model, self.mapper, self.min_targets = model, mapper, min_targets
        self.num_backbone_maps = len(model.descriptor_names) * model.decoder.uses_backbone_maps
        self.graphs = GraphCache(model.device) if model.can_capture_training() else None
        self.free_memory_bytes, self.free_disk_bytes = memory_gb * 1e9, disk_gb * 1e9
        self.memory_entries: dict[SampleKey, list[Tensor]] = {}  # on the GPU or the host
        self.disk_entries: dict[SampleKey, tuple[int, int]] = {}  # byte offset and array count
        self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def load_batches(
        self, key_batches: Iterable[list[SampleKey]], num_micro_batches: int, num_workers: int
    ) -> Iterator[tuple[list[SampleKey], list[CachedBatch]]]:
        """Yield each list of keys with its micro-batches. Workers decode the uncached images."""
        key_batches, prefetched_batches = tee(key_batches)
        # Entries are never evicted, so a key that is cached at prefetch time is cached at its use.
        missing_batches, loader_batches = tee(map(self._list_missing_keys, prefetched_batches))
        collate = partial(_collate_separately, min_targets=self.min_targets)
        loader = MappedDataLoader(
            self.mapper, loader_batches, num_workers, collate, self.model.device
        )
        for keys, missing_keys, samples in zip(key_batches, missing_batches, loader, strict=True):
            samples_by_key = dict(zip(missing_keys, samples, strict=True))
            micro_batches = (keys[i::num_micro_batches] for i in range(num_micro_batches))
            yield keys, [self._build_batch(part, samples_by_key) for part in micro_batches]

    def _list_missing_keys(self, keys: Sequence[SampleKey]) -> list[SampleKey]:
        return [
            key
            for key in dict.fromkeys(keys)
            if key not in self.memory_entries and key not in self.disk_entries
        ]

    def _build_batch(
        self, keys: Sequence[SampleKey], samples: Mapping[SampleKey, TrainBatch]
    ) -> CachedBatch:
        device = self.model.device
        entries = [[tensor.to(device) for tensor in self._get_entry(key, samples)] for key in keys]
        classes, *columns = zip(*entries, strict=True)
        segment_map, num_targets, is_replayed, *tensors = map(torch.cat, columns)
        padded_classes = pad_sequence(list(classes), batch_first=True)
        num_maps = sum(tensor.dtype == torch.half for tensor in tensors)  # the teacher's are fp32
        targets = TargetBatch(segment_map, padded_classes, num_targets)
        backbone_maps = tensors[: self.num_backbone_maps]
        maps = tensors[self.num_backbone_maps : num_maps]
        return CachedBatch(targets, is_replayed, maps, backbone_maps, tensors[num_maps:])

    def _get_entry(self, key: SampleKey, samples: Mapping[SampleKey, TrainBatch]) -> list[Tensor]:
        if key in self.memory_entries:
            return self.memory_entries[key]
        if key in self.disk_entries:
            offset, num_arrays = self.disk_entries[key]
            self.file.seek(offset)
            return [torch.from_numpy(np.load(self.file)) for _ in range(num_arrays)]
        batch, compute_entry = samples[key], self._compute_entry
        tensors = self.graphs.run(compute_entry, batch) if self.graphs else compute_entry(batch)
        num_bytes = sum(tensor.nbytes for tensor in tensors)
        if self._has_free_gpu_memory():
            self.memory_entries[key] = tensors
        elif num_bytes <= self.free_memory_bytes:
            self.memory_entries[key] = [tensor.cpu() for tensor in tensors]
            self.free_memory_bytes -= num_bytes
        elif num_bytes <= self.free_disk_bytes:
            self.disk_entries[key] = self.file.seek(0, 2), len(tensors)
            for tensor in tensors:
                np.save(self.file, tensor.cpu().numpy())
            self.free_disk_bytes -= num_bytes
        return tensors

    def _has_free_gpu_memory(self) -> bool:
        if self.model.device.type != "cuda":
            return False
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.model.device)
        return free_bytes > MIN_FREE_GPU_FRACTION * total_bytes

    def _compute_entry(self, batch: TrainBatch) -> list[Tensor]:
        lesson = self.model.prepare_batch(batch)
        levels = [level.values.unflatten(1, level.size) for level in lesson.features.levels]
        backbone_maps = lesson.features.backbone_maps[: self.num_backbone_maps]
        maps = [
            tensor.half() for tensor in (*backbone_maps, lesson.features.mask_features, *levels)
        ]
        outputs = [t.transpose(0, 1) for t in lesson.teacher_outputs or () if t is not None]
        teacher_tensors = [tensor.float() for tensor in (*(lesson.teacher or ()), *outputs)]
        segment_map, classes, num_targets = lesson.targets
        is_replayed = get_replay_mask(batch, self.model.device)
        tensors = classes[0], segment_map, num_targets, is_replayed, *maps, *teacher_tensors
        # Copies, since a view would keep the outputs of all decoder layers allocated.
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _collate_separately(examples: Sequence[dict[str, Any]], min_targets: int) -> list[TrainBatch]:
    return collate_examples(examples, len(examples), min_targets)
