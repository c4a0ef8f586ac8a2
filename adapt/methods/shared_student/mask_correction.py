"""Correction of mask logits by class statistics, which is not in the paper.

A student's mask of a class degrades in later steps, but that class's statistics do not. A single
token of a ViT is a valid descriptor, so the discriminant also gives a coarse mask of each class.
"""

import torch.nn.functional as F
from torch import Tensor

from adapt.continual.statistics import ClassStatistics
from adapt.ops.lazy_masks import compute_softmax_log_odds
from adapt.structures import PixelDecoderOutput

LOG_ODDS_BIAS = 1.0  # the discriminant is fitted to segment means, so token log-odds are too low
MAX_CORRECTION = 4.0  # a mask logit below -4 still excludes other instances of the class


def compute_mask_corrections(
    class_scores: Tensor, features: PixelDecoderOutput, statistics: ClassStatistics
) -> Tensor:
    """Return logits [B, h w, Q] to add to the masks of queries with `class_scores` [B, Q, K].

    They are each token's log-odds of the query's top class, resized to the mask features.
    """
    (token_map,), map_size = features.backbone_maps, features.mask_features.shape[1:3]
    logits = statistics.compute_logits(F.normalize(token_map.float(), dim=1).flatten(2).mT)
    log_odds = compute_softmax_log_odds(logits[..., : class_scores.shape[-1]], 2)  # [B, S, K]
    labels = class_scores.argmax(-1)[:, None].expand(-1, log_odds.shape[1], -1)
    log_odds = log_odds.gather(2, labels).mT.unflatten(2, token_map.shape[2:])
    log_odds = F.interpolate(log_odds, map_size, mode="bilinear").flatten(2).mT
    return (log_odds + LOG_ODDS_BIAS).clamp(-MAX_CORRECTION, MAX_CORRECTION)
