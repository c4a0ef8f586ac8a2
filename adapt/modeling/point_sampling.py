"""Bilinear sampling of mask features and targets at random points."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.structures import TargetBatch


class PointCoords(NamedTuple):
    """Uniformly sampled x, y in [0, 1], shared by all masks and predictions of an image."""

    matching: Tensor  # [B, P, 2]
    candidates: Tensor  # [B, oversample_ratio * P, 2]; each pair uses the most uncertain
    uniform: Tensor  # [B, (1 - importance_sample_ratio) * P, 2]; each pair uses all


def sample_features(features: Tensor, points: Tensor) -> Tensor:
    """Sample `features` [B, h, w, M] at `points` [B, P, 2], and return [B, P, M]."""
    batch_size, height, width, _ = features.shape
    indices, weights = _get_corners(points, height, width)
    indices = (
        indices + height * width * torch.arange(batch_size, device=indices.device)[:, None, None]
    )
    indices, weights = (tensor.mT.reshape(-1, 4) for tensor in (indices, weights))
    table = features.float().flatten(0, 2)
    sampled = F.embedding_bag(indices, table, per_sample_weights=weights, mode="sum")
    return sampled.unflatten(0, points.shape[:2])


def sample_targets(targets: TargetBatch, points: Tensor) -> Tensor:
    """Sample each segment's mask at `points` [B, P, 2], and return [B, N, P]."""
    indices, weights = _get_corners(points, *targets.segment_map.shape[1:])
    segment_ids = targets.segment_map.flatten(1).gather(1, indices.flatten(1)).view_as(indices)
    masks = weights.new_zeros(len(points), targets.classes.shape[1] + 1, points.shape[1])
    return masks.scatter_add_(1, segment_ids.long(), weights)[:, 1:]


def _get_corners(points: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return each point's flat neighbor indices and weights [B, 4, P], 0 if out of bounds."""

    def get_neighbors(coordinates: Tensor, size: int) -> tuple[Tensor, Tensor]:
        positions = coordinates[:, None] * size - 0.5
        lower = positions.floor()
        neighbors = torch.cat([lower, lower + 1], dim=1)
        clamped = neighbors.clamp(0, size - 1)
        return clamped.long(), (1 - (positions - neighbors).abs()) * (clamped == neighbors)

    x, x_weights = get_neighbors(points[..., 0], width)
    y, y_weights = get_neighbors(points[..., 1], height)
    indices = y[:, :, None] * width + x[:, None]
    weights = y_weights[:, :, None] * x_weights[:, None]
    return indices.flatten(1, 2), weights.flatten(1, 2)
