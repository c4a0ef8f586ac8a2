"""Conversion of Detectron2's list of dicts, or a collated batch, to padded device tensors."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.structures import ImageSizes, Size, Target, TargetBatch, TrainBatch

BatchedInputs = Sequence[dict[str, Any]]
SIZE_DIVISIBILITY = 32  # the stride of the coarsest level


def get_padded_size(batch: BatchedInputs | TrainBatch) -> Size:
    """Return the largest image size in `batch`, rounded up to `SIZE_DIVISIBILITY`."""
    if isinstance(batch, TrainBatch):
        height, width = batch.images.shape[1:3]
    else:
        height, width = (max(item["image"].shape[axis] for item in batch) for axis in (1, 2))
    stride = SIZE_DIVISIBILITY
    return (height + stride - 1) // stride * stride, (width + stride - 1) // stride * stride


def get_image_sizes(batched_inputs: BatchedInputs) -> list[ImageSizes]:
    """Return each image's sizes. The output size is its `height` and `width`, if present."""
    padded_size, image_sizes = get_padded_size(batched_inputs), []
    for item in batched_inputs:
        _, height, width = item["image"].shape
        output_size = item.get("height", height), item.get("width", width)
        image_sizes.append(ImageSizes(padded_size, (height, width), output_size))
    return image_sizes


def prepare_images(batch: BatchedInputs | TrainBatch, mean: Tensor, std: Tensor) -> Tensor:
    """Return images [B, 3, H, W] on the device of `mean`, normalized and then zero-padded."""
    if isinstance(batch, TrainBatch):
        groups = [batch.images.to(mean.device, non_blocking=True)]
    else:
        images = (item["image"].to(mean.device, non_blocking=True) for item in batch)
        groups_by_size = groupby((image.permute(1, 2, 0) for image in images), key=Tensor.size)
        groups = [torch.stack(list(group)) for _, group in groups_by_size]
    height, width = get_padded_size(batch)
    padded = [
        F.pad((x - mean) / std, (0, 0, 0, width - x.shape[2], 0, height - x.shape[1]))
        for x in groups
    ]
    # The channels-last memory format lets later layers view feature maps as token sequences.
    return (torch.cat(padded) if len(padded) > 1 else padded[0]).permute(0, 3, 1, 2)


def prepare_targets(batch: BatchedInputs | TrainBatch, device: torch.device) -> TargetBatch:
    """Return the batch's targets on `device`, with the segment map padded like the images."""
    height, width = get_padded_size(batch)

    def pad_map(id_map: Tensor) -> Tensor:
        padding = 0, width - id_map.shape[-1], 0, height - id_map.shape[-2]
        return F.pad(id_map, padding) if any(padding) else id_map

    if isinstance(batch, TrainBatch):
        targets = batch.targets
    else:
        pairs = (item["target"] for item in batch)
        targets = TargetBatch.from_list([Target(pad_map(ids), classes) for ids, classes in pairs])
    segment_map, classes, num_targets = (t.to(device, non_blocking=True) for t in targets)
    return TargetBatch(pad_map(segment_map), classes, num_targets)


def get_replay_mask(batch: BatchedInputs | TrainBatch, device: torch.device) -> Tensor:
    """Return [B] on `device`, true for the images that are replay samples."""
    if not isinstance(batch, TrainBatch):
        return torch.tensor([item.get("is_replayed", False) for item in batch], device=device)
    if batch.is_replayed is None:
        return torch.zeros(len(batch.images), dtype=torch.bool, device=device)
    return batch.is_replayed.to(device, non_blocking=True)
