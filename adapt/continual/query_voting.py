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
        intersections, areas = masks @ masks.mT, masks.sum(-1, keepdim=True)
        indices = torch.arange(embeddings.shape[1], device=embeddings.device)
        is_overlapping = intersections > min_iou * (areas + areas.mT - intersections)
        adjacency = (is_overlapping | (indices[:, None] == indices)).float()  # [B, Q, Q]

        class_scores = probabilities[..., :-1]
        weights = adjacency * class_scores.sum(-1).clamp(min=1e-9)[:, None]
        is_representative = weights.argmax(-1) == indices
        votes = (adjacency @ class_scores) * is_representative[..., None]
        votes = votes / votes.amax(-1, keepdim=True).clamp(min=1)
        no_object = (1 - votes.sum(-1, keepdim=True)).clamp(min=0)
        mean_embeddings = weights / weights.sum(-1, keepdim=True) @ embeddings
    return QueryPredictions(torch.cat([votes, no_object], dim=-1), mean_embeddings)
