"""Boxes as center x, center y, width and height, in fractions of the padded image."""

import math

import torch
from torch import Tensor

from adapt.structures import TargetBatch


def compute_target_boxes(targets: TargetBatch) -> Tensor:
    """Return each segment's box [B, N, 4], which is zero for padding and for an empty mask."""
    ids, num_ids = targets.segment_map.long(), targets.classes.shape[1] + 1
    centers, sizes = [], []
    for axis_ids in (ids, ids.mT):  # the last axis is x, and then y
        length = axis_ids.shape[-1]
        is_present = ids.new_zeros(len(ids), num_ids, length).scatter_(1, axis_ids, 1)[:, 1:]
        start, end = is_present.argmax(-1), length - is_present.flip(-1).argmax(-1)
        scale = is_present.amax(-1) / length
        centers.append((start + end) / 2 * scale)
        sizes.append((end - start) * scale)
    return torch.stack([*centers, *sizes], dim=-1)


def giou_loss(predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Return 1 minus the generalized IoU [...] of boxes [..., 4], which are broadcast."""
    (predicted_min, predicted_max), (target_min, target_max) = (
        (box[..., :2] - box[..., 2:] / 2, box[..., :2] + box[..., 2:] / 2)
        for box in (predicted_boxes, target_boxes)
    )
    intersection = (predicted_max.minimum(target_max) - predicted_min.maximum(target_min)).clamp(
        min=0
    )
    hull = (
        (predicted_max.maximum(target_max) - predicted_min.minimum(target_min))
        .prod(-1)
        .clamp(min=1e-9)
    )
    union = (
        predicted_boxes[..., 2:].prod(-1) + target_boxes[..., 2:].prod(-1) - intersection.prod(-1)
    )
    return 2 - intersection.prod(-1) / union.clamp(min=1e-9) - union / hull


def encode_boxes(boxes: Tensor, hidden_dim: int) -> Tensor:
    """Return the sine encoding [..., 2 * hidden_dim] of `boxes` [..., 4]."""
    num_frequencies = hidden_dim // 4
    wavelengths = 10000 ** (torch.arange(num_frequencies, device=boxes.device) / num_frequencies)
    angles = 2 * math.pi * boxes[..., None] / wavelengths
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-3)
