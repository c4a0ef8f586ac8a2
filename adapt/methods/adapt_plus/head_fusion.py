"""Query-level fusion of independent heads, for one image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class HeadQueries(NamedTuple):
    probabilities: Tensor  # [Q, K + 1]
    mask_logits: Tensor  # [Q, h, w]
    posteriors: Tensor  # [Q, K]
    is_own_class: Tensor  # [K]
    score_threshold: float


def fuse_heads(heads: Sequence[HeadQueries], is_thing: Tensor) -> tuple[Tensor, Tensor]:
    probabilities = []
    for head in heads:
        gate = (head.posteriors * head.is_own_class).sum(-1, keepdim=True)
        scores, no_object = head.probabilities[:, :-1], head.probabilities[:, -1:]
        no_object = no_object + (1 - gate) * scores.sum(-1, keepdim=True)
        probabilities.append(torch.cat([scores * gate, no_object], dim=-1))
    return torch.cat(probabilities), torch.cat([head.mask_logits for head in heads])


def correct_masks(
    mask_logits: Tensor, probabilities: Tensor, cell_posteriors: Tensor, is_thing: Tensor
) -> Tensor:
    labels = probabilities[:, :-1].argmax(-1)
    log_odds = cell_posteriors.permute(2, 0, 1)[labels].logit(1e-6)
    log_odds = torch.nn.functional.interpolate(log_odds[None], scale_factor=4, mode="bilinear")[0]
    return mask_logits + 0.5 * (log_odds + 1).clamp(-4, 4) * is_thing[labels, None, None]
