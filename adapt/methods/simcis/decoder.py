"""SimCIS's decoder, whose queries are the image tokens with the highest class logits."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from adapt.errors import InputError
from adapt.methods.simcis.boxes import encode_boxes
from adapt.methods.simcis.scores import compute_scores, compute_voting_scores
from adapt.modeling.layers import MLP, Linear
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder, compute_attention_mask
from adapt.ops.deformable import get_reference_points
from adapt.structures import PixelDecoderOutput, QueryPredictions

MASKED_LOGIT = -1e4  # SimCIS has no "no object" class, so that output is constant
# The initial score of a later step's class. SimCIS has those outputs from the base step on, and has
# trained them as negatives.
ADDED_CLASS_PRIOR = 0.01
ANCHOR_SIZE = 0.05  # on the coarsest level; it doubles with each finer one


class SelectionOutputs(NamedTuple):
    """The fields of `QueryOutputs`, and those of SimCIS."""

    class_logits: Tensor  # [L, B, Q, K + 1]
    mask_embeddings: Tensor  # [L, B, Q, M]
    query_features: Tensor  # [L, B, Q, C]; the first are the selected tokens
    boxes: Tensor  # [L, B, Q, 4]
    token_indices: Tensor  # [B, Q]
    token_logits: Tensor  # [B, S, K]
    matched_labels: Tensor  # [B, Q]; the loss fills it, for the update of the queues
    decoder: "SelectionDecoder"  # for the losses that run it again


class SelectionDecoder(MaskedTransformerDecoder):
    @configurable
    def __init__(
        self,
        *,
        score_threshold: float,
        prior_probability: float,
        uses_voting: bool,
        is_legacy: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        del self.query_feat, self.query_embed
        hidden_dim, self.num_queries = kwargs["hidden_dim"], kwargs["num_queries"]
        self.score_threshold, self.is_legacy = score_threshold, is_legacy
        self.uses_voting_scores = uses_voting and not is_legacy
        self.token_proj = nn.Sequential(Linear(hidden_dim, hidden_dim), nn.LayerNorm(hidden_dim))
        self.box_mlp = MLP(hidden_dim, 4)
        self.position_mlp, self.scale_mlp = (
            nn.Sequential(Linear(input_dim, hidden_dim), nn.ReLU(), Linear(hidden_dim, hidden_dim))
            for input_dim in (2 * hidden_dim, hidden_dim)
        )
        for parameter in self.box_mlp[-1].parameters():
            nn.init.zeros_(parameter)
        prior_logit = math.log(prior_probability / (1 - prior_probability))
        nn.init.constant_(self.classifier.get_parameter("bias"), prior_logit)

    @classmethod
    def from_config(cls, cfg: CfgNode, num_classes: int) -> dict[str, Any]:
        simcis_cfg = cfg.CONT.SIMCIS
        if not 0 < (prior := simcis_cfg.PRIOR_PROBABILITY) < 1:
            raise InputError(f"CONT.SIMCIS.PRIOR_PROBABILITY must be in (0, 1), not {prior}")
        return super().from_config(cfg, num_classes) | {
            "score_threshold": simcis_cfg.SCORE_THRESHOLD,
            "prior_probability": ADDED_CLASS_PRIOR if len(cfg.MODEL.CLASSES) > 1 else prior,
            "uses_voting": (cfg.CONT.VOTE_IOU or 1) < 1,
            "is_legacy": simcis_cfg.LEGACY_DECODER,
        }

    def forward(  # type: ignore[override]
        self, features: PixelDecoderOutput, token_indices: Tensor | None = None
    ) -> SelectionOutputs:
        """Decode the top-scoring tokens, or those at `token_indices` [B, Q]."""
        levels = list(zip(features.levels, self.level_embed.weight, strict=False))
        tokens = self.token_proj(
            torch.cat([level.values + embed for level, embed in levels], dim=1)
        )
        token_logits = self.classify(tokens)
        if token_indices is None:
            num_queries = min(self.num_queries, tokens.shape[1])
            token_indices = token_logits.amax(-1).topk(num_queries).indices
        x = tokens.take_along_dim(token_indices[..., None], dim=1)
        box_logits = build_anchors(features, self.is_legacy)[token_indices].logit()

        predictions: list[tuple[Tensor, ...]] = []
        for layer in range(len(self.ffn) + 1):
            if layer:
                level, level_embedding = levels[(layer - 1) % len(levels)]
                position = self.position_mlp(encode_boxes(box_logits.sigmoid(), x.shape[-1]))
                position = position * self.scale_mlp(x)
                attn_mask = compute_attention_mask(predictions[-1][0], level, False)
                x = self.self_attention[layer - 1](x, position, None)
                x = self.cross_attention[layer - 1](x, position, level, level_embedding, attn_mask)
                x = self.ffn[layer - 1](x)
            hidden_state = self.norm(x)
            box_logits = box_logits + self.box_mlp(hidden_state)
            predictions.append((self.mask_mlp(hidden_state), x, box_logits.sigmoid()))
            # Only the first prediction's gradient reaches the selected tokens.
            x, box_logits = x if layer else x.detach(), box_logits.detach()
        embeddings, query_features, boxes = (
            torch.stack(tensors).float() for tensors in zip(*predictions, strict=True)
        )
        class_logits = F.pad(self.classify(query_features), (0, 1), value=MASKED_LOGIT)
        selection = token_indices, token_logits, torch.empty_like(token_indices)
        return SelectionOutputs(class_logits, embeddings, query_features, boxes, *selection, self)

    def classify(self, query_features: Tensor) -> Tensor:
        """Return class logits [..., K] of `query_features` [..., C]."""
        return self.classifier(self.norm(query_features))[..., :-1].float()

    def classify_virtual_queries(self, queries: Tensor) -> Tensor:
        """Return logits [L, n, K] of `queries` [n, C], which skip both kinds of attention."""
        query_features = [queries]
        for ffn in self.ffn:
            query_features.append(ffn(query_features[-1]))
        return self.classify(torch.stack(query_features))

    def get_predictions(self, outputs: Any) -> QueryPredictions:
        score_function = compute_voting_scores if self.uses_voting_scores else compute_scores
        scores = score_function(outputs.class_logits[-1], self.score_threshold)
        return QueryPredictions(scores, outputs.mask_embeddings[-1])


def build_anchors(features: PixelDecoderOutput, is_reversed: bool = False) -> Tensor:
    """Return each token's initial box [S, 4]. `is_reversed` reverses the levels' box sizes."""
    shapes = tuple(level.size for level in features.levels)
    centers, _ = get_reference_points(shapes, features.mask_features.device)
    exponents = sorted(range(len(shapes)), reverse=is_reversed)
    sizes = [
        centers.new_full((height * width, 2), ANCHOR_SIZE * 2**exponent)
        for exponent, (height, width) in zip(exponents, shapes, strict=True)
    ]
    return torch.cat([centers, torch.cat(sizes)], dim=-1)
