"""ECLIPSE's decoder: the frozen base queries, and one group of prompts for each later step."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from adapt.modeling.layers import MLP
from adapt.modeling.state_dict import add_prefix, strip_prefix
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.structures import PixelDecoderOutput, QueryOutputs, QueryPredictions

MASKED_CLASS_SCORE = torch.tensor(-10.0).sigmoid().item()  # for the classes of other groups


class PromptGroup(nn.Module):
    """One step's prompts, per-layer position embeddings, and class and mask heads."""

    def __init__(
        self, num_prompts: int, num_classes: int, num_layers: int, hidden_dim: int, mask_dim: int
    ) -> None:
        super().__init__()
        self.content = nn.Embedding(num_prompts, hidden_dim)
        self.positions = nn.Embedding(num_layers * num_prompts, hidden_dim)
        self.classifier, self.mask_mlp = MLP(hidden_dim, num_classes), MLP(hidden_dim, mask_dim)


class PromptDecoder(MaskedTransformerDecoder):
    """`forward` runs only the newest group, for training. `predict` runs all groups."""

    @configurable
    def __init__(
        self,
        *,
        incremental_class_counts: Sequence[int],
        num_prompts: int,
        deltas: Sequence[float],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.deltas = [deltas[0], *[deltas[1]] * len(incremental_class_counts)]
        self.class_counts = [kwargs["num_classes"], *incremental_class_counts]
        group_args = kwargs["num_layers"], kwargs["hidden_dim"], kwargs["mask_dim"]
        self.groups: Any = nn.ModuleList(
            PromptGroup(max(num_prompts, num_classes), num_classes, *group_args)
            for num_classes in incremental_class_counts
        )
        self.no_object = MLP(kwargs["hidden_dim"], 1)

    @classmethod
    def from_config(cls, cfg: CfgNode, class_counts: Any) -> dict[str, Any]:
        """Return the constructor arguments. `class_counts` has the number of classes per step."""
        return super().from_config(cfg, class_counts[0]) | {
            "incremental_class_counts": class_counts[1:],
            "num_prompts": cfg.CONT.ECLIPSE.NUM_PROMPTS,
            "deltas": cfg.CONT.ECLIPSE.LOGIT_MANI_DELTAS,
        }

    def forward(self, features: PixelDecoderOutput) -> QueryOutputs:
        group = self.groups[-1]
        query_features, hidden_states, embeddings = self.forward_layers(
            features, *self._get_group_inputs(group), group.mask_mlp
        )
        return QueryOutputs(self._compute_class_logits(hidden_states), embeddings, query_features)

    def predict(self, features: PixelDecoderOutput) -> QueryPredictions:
        base_inputs = self.query_feat.weight, self.query_embed.weight.expand(len(self.ffn), -1, -1)
        content, positions = zip(
            base_inputs, *map(self._get_group_inputs, self.groups), strict=True
        )
        group_sizes = [len(queries) for queries in content]
        mlps = [self.mask_mlp, *(group.mask_mlp for group in self.groups)]

        def embed_masks(x: Tensor) -> Tensor:
            pairs = zip(mlps, x.split(group_sizes, dim=1), strict=True)
            return torch.cat([mlp(group_states) for mlp, group_states in pairs], dim=1)

        # All groups run in one pass to share the key projections. Self-attention is restricted to
        # each group.
        self_attn_mask = torch.block_diag(*(base_inputs[0].new_ones(n, n) for n in group_sizes)) > 0
        _, hidden_states, embeddings = self.forward_layers(
            features, torch.cat(content), torch.cat(positions, dim=1), embed_masks, self_attn_mask
        )
        scores = self._compute_class_logits(hidden_states[-1]).sigmoid().split(group_sizes, dim=1)
        manipulated = [
            manipulate_logits(group_scores, self.class_counts, step, self.deltas[step])
            for step, group_scores in enumerate(scores)
        ]
        return QueryPredictions(torch.cat(manipulated, dim=1), embeddings[-1])

    def expand_state_dict(self, previous: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Initialize new prompts to the mean base query, and new class rows to "no object"."""
        group = self.groups[-1]
        no_object = (
            strip_prefix(previous, "no_object.")
            or strip_prefix(previous, "classifier.no_object.")
            or self.no_object.state_dict()  # a stock base model has no such head
        )
        initial_values = {
            "content.weight": previous["query_feat.weight"].mean(0),
            "positions.weight": previous["query_embed.weight"].mean(0),
            **add_prefix(no_object, "classifier."),
            **add_prefix(strip_prefix(previous, "mask_mlp."), "mask_mlp."),
        }
        group_weights = {
            key: initial_values[key].expand_as(tensor) for key, tensor in group.state_dict().items()
        }
        prefix = f"groups.{len(self.groups) - 1}."
        return {
            **previous,
            **add_prefix(no_object, "no_object."),
            **add_prefix(group_weights, prefix),
        }

    def _get_group_inputs(self, group: PromptGroup) -> tuple[Tensor, Tensor]:
        return group.content.weight, group.positions.weight.unflatten(0, (len(self.ffn), -1))

    def _compute_class_logits(self, hidden_states: Tensor) -> Tensor:
        """Apply every step's head to every query, and return the logits of sigmoid scores."""
        base_logits = self.recipe.compute_class_log_odds(self.classifier(hidden_states))[..., :-1]
        group_logits = [group.classifier(hidden_states) for group in self.groups]
        return torch.cat(
            [base_logits, *group_logits, self.no_object(hidden_states)], dim=-1
        ).float()


def manipulate_logits(
    scores: Tensor, class_counts: Sequence[int], step: int, delta: float
) -> Tensor:
    """Restrict a group's sigmoid `scores` [..., K + 1] to the classes of `step`.

    The "no object" score becomes `delta` times the summed scores of the other steps' classes if
    `delta` is positive, and `-delta` times its previous value otherwise.
    """
    class_indices = torch.arange(sum(class_counts), device=scores.device)
    class_offset = sum(class_counts[:step])
    is_step_class = (class_indices >= class_offset) & (
        class_indices < class_offset + class_counts[step]
    )
    other_scores = (scores[..., :-1] * ~is_step_class).sum(-1, keepdim=True).clamp(max=1)
    no_object = delta * other_scores if delta > 0 else -delta * scores[..., -1:]
    return torch.cat(
        [scores[..., :-1].where(is_step_class, MASKED_CLASS_SCORE), no_object.clamp(0.001, 0.999)],
        -1,
    )
