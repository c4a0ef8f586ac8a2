"""Query voting, which is not in the paper: duplicate queries of one object sum their scores.

A decoder with a short training schedule predicts several queries per object. Either each score is
below the score threshold, or each query's assigned area is below the overlap threshold.
"""

import torch
from torch import Tensor

from adapt.ops.dispatch import autocast_bf16
from adapt.structures import QueryPredictions


def merge_overlapping_queries(
    prediction: QueryPredictions, mask_features: Tensor, min_iou: float
) -> QueryPredictions:
    """Merge queries whose binary masks have an IoU above `min_iou`.

    The highest-scoring query of a group gets the weighted mean mask embedding and the summed class
    scores, scaled to at most 1. The others become "no object". `mask_features` is [B, h, w, M].
    """
    probabilities, embeddings = prediction
    with autocast_bf16(embeddings.device, False):  # bf16 cannot represent pixel counts exactly
        masks = (embeddings @ mask_features.float().flatten(1, 2).mT > 0).float()  # [B, Q, h w]
        adjacency = find_overlaps(masks, min_iou)
        probabilities, weights = compute_votes(probabilities[..., :-1], adjacency)
        return QueryPredictions(probabilities, weights @ embeddings)


def find_overlaps(masks: Tensor, min_iou: float) -> Tensor:
    """Return [..., Q, Q]: 1 on the diagonal, and where `masks` [..., Q, S] exceed `min_iou`."""
    intersections, areas = masks @ masks.mT, masks.sum(-1, keepdim=True)
    indices = torch.arange(masks.shape[-2], device=masks.device)
    is_overlapping = intersections > min_iou * (areas + areas.mT - intersections)
    return (is_overlapping | (indices[:, None] == indices)).float()


def compute_votes(class_scores: Tensor, adjacency: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities [..., Q, K + 1], and the weights [..., Q, Q] of each mean mask."""
    weights = adjacency * class_scores.sum(-1).clamp(min=1e-9)[..., None, :]
    indices = torch.arange(weights.shape[-1], device=weights.device)
    is_representative = weights.argmax(-1) == indices
    votes = (adjacency @ class_scores) * is_representative[..., None]
    votes = votes / votes.amax(-1, keepdim=True).clamp(min=1)
    no_object = (1 - votes.sum(-1, keepdim=True)).clamp(min=0)
    return torch.cat([votes, no_object], dim=-1), weights / weights.sum(-1, keepdim=True)
