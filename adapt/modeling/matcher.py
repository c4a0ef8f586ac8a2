"""Hungarian matching of queries to target segments, for every prediction of a batch at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.modeling.point_sampling import sample_features, sample_targets
from adapt.modeling.recipes import LossWeights, Recipe
from adapt.ops.assignment import solve_assignment
from adapt.ops.dispatch import map_in_chunks
from adapt.ops.execution import compilable
from adapt.ops.linear import batched_linear
from adapt.structures import MatchIndices, QueryOutputs, TargetBatch


def dice_loss(intersection: Tensor, total_area: Tensor) -> Tensor:
    return 1 - (2 * intersection + 1) / (total_area + 1)


@torch.no_grad()
def match_queries(
    outputs: QueryOutputs,
    mask_features: Tensor,
    targets: TargetBatch,
    points: Tensor,
    recipe: Recipe,
    weights: LossWeights,
    use_triton: bool,
    extra_cost: Tensor | None = None,
) -> MatchIndices:
    """Match queries to targets at minimum cost, for each image and prediction.

    Args:
        outputs: class logits [L, B, Q, K + 1] and mask embeddings [L, B, Q, M].
        mask_features: [B, h, w, M].
        points: [B, P, 2], the coordinates at which the mask costs are evaluated.
        use_triton: solve the assignment on the GPU if it supports Triton.
        extra_cost: [B, L, Q, N] or with more padding, added to the cost.
    """
    class_logits, embeddings = (tensor.transpose(0, 1) for tensor in outputs[:2])  # [B, L, Q, ...]
    _, num_layers, num_queries, num_outputs = class_logits.shape

    def compute_costs(
        embeddings: Tensor, features: Tensor, masks: Tensor, points: Tensor
    ) -> Tensor:
        point_features = sample_features(features, points)
        return _compute_mask_costs(embeddings, point_features, masks, recipe.use_softmax_masks)

    inputs = embeddings, mask_features, sample_targets(targets, points), points
    num_logits = num_layers * num_queries * points.shape[1]
    bce, dice = map_in_chunks(compute_costs, inputs, num_logits).unbind(-1)
    classes = targets.classes[:, None, None].expand_as(bce)
    cost = recipe.compute_matching_cost(
        class_logits.softmax(-1).gather(3, classes), bce, dice, weights
    )
    if extra_cost is not None:
        cost = cost + extra_cost[..., : cost.shape[-1]]
    target_indices = solve_assignment(cost.mT, targets.num_targets, use_triton)  # [B, L, Q]

    is_unmatched = target_indices < 0
    labels = targets.classes.gather(1, target_indices.clamp(min=0).flatten(1))
    labels = labels.view_as(is_unmatched).masked_fill(is_unmatched, num_outputs - 1)
    query_indices = is_unmatched.byte().argsort(dim=2, stable=True)[..., : classes.shape[3]]
    paired_targets = target_indices.gather(2, query_indices)
    return MatchIndices(
        labels.transpose(0, 1), query_indices, paired_targets.clamp(min=0), paired_targets >= 0
    )


@compilable
def _compute_mask_costs(
    embeddings: Tensor, features: Tensor, masks: Tensor, use_softmax_masks: bool
) -> Tensor:
    """Return the BCE and Dice costs [B, L, Q, N, 2].

    The inputs are `embeddings` [B, L, Q, M], `features` [B, P, M] and `masks` [B, N, P]. Since
    BCE(x, y) = softplus(x) - x y, each target requires only a matrix product.
    """
    pooled_features, areas = masks @ features, masks.sum(-1)[:, None]
    num_queries, num_points = embeddings.shape[2], features.shape[1]

    def compute_layer_costs(layer_embeddings: Tensor) -> Tensor:
        flat_embeddings = layer_embeddings.flatten(1, 2)
        logits = batched_linear(flat_embeddings, features)  # [B, L Q, P]
        bce = (
            F.softplus(logits).sum(-1, keepdim=True) - flat_embeddings @ pooled_features.mT
        ) / num_points
        if use_softmax_masks:
            probabilities = logits.unflatten(1, (-1, num_queries)).softmax(2).flatten(1, 2)
        else:
            probabilities = logits.sigmoid_()
        dice = dice_loss(
            batched_linear(probabilities, masks), probabilities.sum(-1, keepdim=True) + areas
        )
        return torch.stack([bce, dice], dim=-1).unflatten(1, (-1, num_queries))

    values_per_layer = len(embeddings) * num_queries * num_points
    return map_in_chunks(compute_layer_costs, [embeddings], values_per_layer, dim=1)
