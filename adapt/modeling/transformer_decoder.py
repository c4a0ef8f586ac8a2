"""The transformer decoder, which maps queries to class logits and mask embeddings."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from adapt.modeling.layers import MLP, FFNLayer, Linear
from adapt.modeling.pixel_decoder import LEVEL_NAMES
from adapt.modeling.recipes import RECIPES, Recipe
from adapt.modeling.state_dict import expand_tensors
from adapt.ops.attention import attention
from adapt.ops.dispatch import can_use_cpu_kernels
from adapt.ops.lazy_masks import compute_softmax_log_odds
from adapt.ops.linear import batched_linear, linear
from adapt.structures import FeatureLevel, PixelDecoderOutput, QueryOutputs, QueryPredictions


class AttentionLayer(nn.Module):
    """Post-norm residual multi-head attention, with `nn.MultiheadAttention`'s weight layout."""

    def __init__(self, hidden_dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.in_proj_weight = nn.Parameter(
            nn.init.xavier_uniform_(torch.empty(3 * hidden_dim, hidden_dim))
        )
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * hidden_dim))
        self.out_proj = Linear(hidden_dim, hidden_dim)
        self.norm = nn.LayerNorm(hidden_dim)
        nn.init.xavier_uniform_(self.out_proj.weight)
        nn.init.zeros_(self.out_proj.bias)

    def forward_attention(
        self, x: Tensor, inputs: tuple[Tensor, ...], bias: Tensor, attn_mask: Tensor | None = None
    ) -> Tensor:
        """Return norm(x + attention) for `x` [B, Q, C] and `inputs` (queries, keys, values)."""
        q, k, v = (
            linear(*projection).unflatten(-1, (self.num_heads, -1))
            for projection in zip(inputs, self.in_proj_weight.chunk(3), bias.chunk(3), strict=True)
        )
        attn_output = attention(q, k, v, attn_mask).flatten(2)
        return self.norm(x + self.out_proj(attn_output))


class SelfAttentionLayer(AttentionLayer):
    def forward(self, x: Tensor, query_pos: Tensor, attn_mask: Tensor | None) -> Tensor:
        x_with_pos = x + query_pos
        return self.forward_attention(x, (x_with_pos, x_with_pos, x), self.in_proj_bias, attn_mask)


class CrossAttentionLayer(AttentionLayer):
    def forward(
        self,
        x: Tensor,
        query_pos: Tensor,
        level: FeatureLevel,
        level_embedding: Tensor,
        attn_mask: Tensor,
    ) -> Tensor:
        # The level embedding is added to every key and value. Folding it into the projection biases
        # leaves the level's tokens unmodified, so that all decoders can share them.
        hidden_dim = len(level_embedding)
        level_bias = F.pad(self.in_proj_weight[hidden_dim:] @ level_embedding, (hidden_dim, 0))
        inputs = x + query_pos, level.keys, level.values
        return self.forward_attention(x, inputs, self.in_proj_bias + level_bias, attn_mask)


class MaskedTransformerDecoder(nn.Module):
    uses_backbone_maps = False  # whether `adapt_features` reads them

    @configurable
    def __init__(
        self,
        *,
        num_classes: int,
        num_queries: int,
        hidden_dim: int,
        mask_dim: int,
        num_layers: int,
        num_heads: int,
        dim_feedforward: int,
        recipe: Recipe = RECIPES["stock"],
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.query_feat = nn.Embedding(num_queries, hidden_dim)
        self.query_embed = nn.Embedding(num_queries, hidden_dim)
        self.level_embed = nn.Embedding(len(LEVEL_NAMES), hidden_dim)
        self.cross_attention = nn.ModuleList(
            CrossAttentionLayer(hidden_dim, num_heads) for _ in range(num_layers)
        )
        self.self_attention = nn.ModuleList(
            SelfAttentionLayer(hidden_dim, num_heads) for _ in range(num_layers)
        )
        self.ffn = nn.ModuleList(FFNLayer(hidden_dim, dim_feedforward) for _ in range(num_layers))
        self.norm = nn.LayerNorm(hidden_dim)
        self.classifier = recipe.build_classifier(hidden_dim, num_classes)
        self.mask_mlp = MLP(hidden_dim, mask_dim)

    @classmethod
    def from_config(cls, cfg: CfgNode, num_classes: int) -> dict[str, Any]:
        mask_former_cfg = cfg.MODEL.MASK_FORMER
        return {
            "num_classes": num_classes,
            "num_queries": mask_former_cfg.NUM_OBJECT_QUERIES,
            "hidden_dim": mask_former_cfg.HIDDEN_DIM,
            "mask_dim": cfg.MODEL.SEM_SEG_HEAD.MASK_DIM,
            "num_layers": mask_former_cfg.DEC_LAYERS - 1,  # DEC_LAYERS counts predictions
            "num_heads": mask_former_cfg.NHEADS,
            "dim_feedforward": mask_former_cfg.DIM_FEEDFORWARD,
            "recipe": RECIPES[mask_former_cfg.RECIPE],
        }

    def adapt_features(self, features: PixelDecoderOutput) -> PixelDecoderOutput:
        """Return the features that this decoder attends to, and computes its masks from."""
        return features

    def forward(self, features: PixelDecoderOutput) -> QueryOutputs:
        position_embeddings = self.query_embed.weight.expand(len(self.ffn), -1, -1)
        query_features, hidden_states, embeddings = self.forward_layers(
            features, self.query_feat.weight, position_embeddings, self.mask_mlp
        )
        return QueryOutputs(self.classifier(hidden_states).float(), embeddings, query_features)

    def predict(self, features: PixelDecoderOutput) -> QueryPredictions:
        return self.get_predictions(self(features))

    def get_predictions(self, outputs: QueryOutputs) -> QueryPredictions:
        """Return the class probabilities and mask embeddings of the last layer of `outputs`."""
        probabilities = self.recipe.compute_scores(outputs.class_logits[-1])
        return QueryPredictions(probabilities, outputs.mask_embeddings[-1])

    def forward_layers(
        self,
        features: PixelDecoderOutput,
        queries: Tensor,
        position_embeddings: Tensor,
        embed_masks: Callable[[Tensor], Tensor],
        self_attn_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run all decoder layers.

        Args:
            queries: [Q, C].
            position_embeddings: [L - 1, Q, C], one set for each layer.
            embed_masks: maps hidden states [B, Q, C] to mask embeddings [B, Q, M].
            self_attn_mask: [Q, Q], true where self-attention is allowed.

        Returns:
            Query features [L, B, Q, C] before and after the output norm, and mask embeddings
            [L, B, Q, M].
        """
        x = queries.expand(len(features.mask_features), -1, -1)
        query_features, hidden_states = [x], [self.norm(x)]
        embeddings = [embed_masks(hidden_states[-1])]
        for layer, query_pos in enumerate(position_embeddings):
            level_index = layer % len(features.levels)
            level = features.levels[level_index]
            level_embedding = self.level_embed.weight[level_index]
            attn_mask = compute_attention_mask(embeddings[-1], level, self.recipe.use_softmax_masks)
            x = self.cross_attention[layer](x, query_pos, level, level_embedding, attn_mask)
            x = self.self_attention[layer](x, query_pos, self_attn_mask)
            x = self.ffn[layer](x)
            query_features.append(x)
            hidden_states.append(self.norm(x))
            embeddings.append(embed_masks(hidden_states[-1]))
        return (
            torch.stack(query_features),
            torch.stack(hidden_states),
            torch.stack(embeddings).float(),
        )

    def expand_state_dict(self, previous: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return this decoder's initial weights, from the `previous` step's decoder weights.

        A tensor that `previous` lacks keeps its initial value.
        """
        weights = self.state_dict()
        classifier = {
            key: expand_classifier(previous[key], weights[key].cpu())
            for key in weights.keys() & previous
            if key.startswith("classifier.")
        }
        return expand_tensors({**previous, **classifier}, weights)


def expand_classifier(previous: Tensor, initial: Tensor) -> Tensor:
    """Return `previous` with the new classes' rows of `initial` inserted before "no object"."""
    return torch.cat([previous[:-1], initial[len(previous) - 1 : -1], previous[-1:]])


@torch.no_grad()
def compute_attention_mask(
    mask_embeddings: Tensor, level: FeatureLevel, use_softmax_masks: bool
) -> Tensor:
    """Return [B, S, Q], true inside each query's mask, or everywhere if that mask is empty."""
    if can_use_cpu_kernels(mask_embeddings):
        logits = batched_linear(level.mask_features, mask_embeddings)
    else:  # PyTorch's attention kernels read the keys as the contiguous dimension
        logits = (mask_embeddings @ level.mask_features.mT).mT
    logits = compute_softmax_log_odds(logits, 2) if use_softmax_masks else logits
    is_inside = logits >= 0
    return is_inside | ~is_inside.any(1, keepdim=True)
