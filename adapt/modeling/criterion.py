"""Mask2Former's supervised loss: class cross-entropy, and BCE and Dice on sampled points."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor

from adapt.modeling.matcher import dice_loss, match_queries
from adapt.modeling.point_sampling import PointCoords, sample_features, sample_targets
from adapt.modeling.recipes import RECIPES, LossWeights, Recipe
from adapt.modeling.shares import batch_mean, sample_uniform_points
from adapt.ops.dispatch import map_in_chunks
from adapt.ops.execution import allows_dynamic_shapes, compilable
from adapt.ops.lazy_masks import compute_softmax_log_odds
from adapt.ops.linear import batched_linear
from adapt.ops.topk import select_points
from adapt.structures import MatchIndices, QueryOutputs, TargetBatch


class Criterion:
    """Matches queries to targets and computes the classification and mask losses."""

    @configurable
    def __init__(
        self,
        *,
        recipe: Recipe,
        weights: LossWeights,
        num_points: int,
        oversample_ratio: float,
        importance_sample_ratio: float,
        deep_supervision: bool,
        use_triton: bool = False,
    ) -> None:
        self.recipe, self.weights = recipe, weights
        self.deep_supervision, self.use_triton = deep_supervision, use_triton
        self.num_uncertain_points = int(importance_sample_ratio * num_points)
        num_candidates = int(oversample_ratio * num_points)
        self.point_counts = num_points, num_candidates, num_points - self.num_uncertain_points

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        mask_former_cfg = cfg.MODEL.MASK_FORMER
        term_weights = (
            mask_former_cfg.CLASS_WEIGHT,
            mask_former_cfg.MASK_WEIGHT,
            mask_former_cfg.DICE_WEIGHT,
        )
        return {
            "recipe": RECIPES[mask_former_cfg.RECIPE],
            "weights": LossWeights(*term_weights, mask_former_cfg.NO_OBJECT_WEIGHT),
            "num_points": mask_former_cfg.TRAIN_NUM_POINTS,
            "oversample_ratio": mask_former_cfg.OVERSAMPLE_RATIO,
            "importance_sample_ratio": mask_former_cfg.IMPORTANCE_SAMPLE_RATIO,
            "deep_supervision": mask_former_cfg.DEEP_SUPERVISION,
            "use_triton": cfg.MODEL.TRITON,
        }

    def sample_point_coords(self, batch_size: int, device: torch.device) -> PointCoords:
        return PointCoords(
            *(sample_uniform_points(batch_size, n, device) for n in self.point_counts)
        )

    def __call__(
        self,
        outputs: QueryOutputs,
        mask_features: Tensor,
        targets: TargetBatch,
        extra_cost: Tensor | None = None,
    ) -> tuple[dict[str, Tensor], MatchIndices]:
        """Compute the supervised losses.

        Args:
            outputs: class logits [L, B, Q, K + 1] and mask embeddings [L, B, Q, M].
            mask_features: [B, h, w, M].
            targets: the padded ground truth.
            extra_cost: [B, L, Q, N], added to the matching cost of the supervised predictions.

        Returns:
            The weighted losses by name, each summed over the predictions, and the matched indices.
        """
        if not self.deep_supervision:
            outputs = QueryOutputs(outputs.class_logits[-1:], outputs.mask_embeddings[-1:])
        mask_features, targets = mask_features.float(), _trim_padding(targets)
        points = self.sample_point_coords(len(mask_features), mask_features.device)
        match = match_queries(
            outputs,
            mask_features,
            targets,
            points.matching,
            self.recipe,
            self.weights,
            self.use_triton,
            extra_cost,
        )

        loss_points = torch.cat([points.candidates, points.uniform], dim=1)
        embeddings, masks = outputs.mask_embeddings, sample_targets(targets, loss_points)
        inputs = embeddings.transpose(0, 1), mask_features, loss_points, masks, *match[1:]
        num_logits = match.queries[0].numel() * loss_points.shape[1]
        loss_sums = map_in_chunks(self._compute_mask_losses, inputs, num_logits).sum(0)
        bce, dice = loss_sums / batch_mean(targets.num_targets.sum().float())
        class_loss = self.recipe.class_loss(outputs.class_logits, match.labels, self.weights)
        losses = {
            "loss_ce": self.weights.classification * class_loss,
            "loss_mask": self.weights.mask * bce,
            "loss_dice": self.weights.dice * dice,
        }
        return losses, match

    def _compute_mask_losses(
        self, embeddings: Tensor, mask_features: Tensor, points: Tensor, *target_args: Tensor
    ) -> Tensor:
        # Sampling is linear, so the features are sampled once and no full mask is computed.
        return self._compute_point_losses(
            embeddings, sample_features(mask_features, points), *target_args
        )

    @compilable
    def _compute_point_losses(
        self,
        embeddings: Tensor,  # [B, L, Q, M]
        features: Tensor,  # [B, num_points, M] at the candidates, then at the uniform points
        target_masks: Tensor,  # [B, N, num_points]
        query_indices: Tensor,  # this and the next two parameters are fields of `MatchIndices`
        target_indices: Tensor,
        is_valid: Tensor,
    ) -> Tensor:
        """Return each image's BCE and Dice losses [B, 2], summed over its matched pairs."""
        if self.recipe.use_softmax_masks:
            logits = batched_linear(embeddings.flatten(1, 2), features)
            logits = compute_softmax_log_odds(logits.unflatten(1, embeddings.shape[1:3]), 2)
            logits = _gather_queries(logits, query_indices)
        else:
            logits = batched_linear(
                _gather_queries(embeddings, query_indices).flatten(1, 2), features
            )
        logits = logits.flatten(0, -2)  # [B L R, num_points]
        point_indices = select_points(
            logits.detach(),
            is_valid.flatten(),
            self.point_counts[1],
            self.num_uncertain_points,
            self.use_triton,
        )
        logits = logits.gather(1, point_indices).unflatten(0, query_indices.shape)
        batch_indices = torch.arange(len(target_indices), device=target_indices.device)[
            :, None, None, None
        ]
        masks = target_masks[
            batch_indices, target_indices[..., None], point_indices.view_as(logits)
        ]

        bce, probabilities = self.recipe.point_loss(logits, masks).mean(-1), logits.sigmoid()
        dice = dice_loss((probabilities * masks).sum(-1), probabilities.sum(-1) + masks.sum(-1))
        return (torch.stack([bce, dice], dim=-1) * is_valid[..., None]).sum((1, 2))


def _gather_queries(x: Tensor, query_indices: Tensor) -> Tensor:
    """Gather the rows `query_indices` [B, L, R] of `x` [B, L, Q, C], as [B, L, R, C]."""
    return x.gather(2, query_indices[..., None].expand(-1, -1, -1, x.shape[3]))


def _trim_padding(targets: TargetBatch) -> TargetBatch:
    if not allows_dynamic_shapes(targets.num_targets):
        return targets
    return targets._replace(classes=targets.classes[:, : max(1, int(targets.num_targets.max()))])
