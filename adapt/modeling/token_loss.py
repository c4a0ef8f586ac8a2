"""Auxiliary losses that classify each token, which are not part of Mask2Former.

Matching supervises only a few queries in each image. These losses give the classifier a label at
every token from the first iteration, which shortens training.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.modeling.shares import batch_mean
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.structures import FeatureLevel, TargetBatch

IGNORE_INDEX = -1


def token_class_loss(
    decoder: MaskedTransformerDecoder, level: FeatureLevel, targets: TargetBatch
) -> Tensor:
    """Return the mean cross-entropy of the decoder's classifier on the labelled tokens."""
    logits, segment_ids = _classify_tokens(decoder, level, targets)
    labels = F.pad(targets.classes, (1, 0), value=IGNORE_INDEX).gather(1, segment_ids)
    return _compute_cross_entropy(logits, labels)


def token_objectness_loss(
    decoder: MaskedTransformerDecoder, level: FeatureLevel, targets: TargetBatch
) -> Tensor:
    """Return the mean cross-entropy of any class inside the targets, and "no object" outside."""
    logits, segment_ids = _classify_tokens(decoder, level, targets)
    logits = torch.stack([logits[..., :-1].logsumexp(-1), logits[..., -1]], dim=-1)
    return _compute_cross_entropy(logits, (segment_ids == 0).long())


def _classify_tokens(
    decoder: MaskedTransformerDecoder, level: FeatureLevel, targets: TargetBatch
) -> tuple[Tensor, Tensor]:
    """Return the logits [B, S, K + 1], and the segment id [B, S] at each token's center."""
    stride = targets.segment_map.shape[1] // level.size[0]
    segment_ids = targets.segment_map[:, stride // 2 :: stride, stride // 2 :: stride]
    return decoder.classifier(decoder.norm(level.values.float())), segment_ids.flatten(1).long()


def _compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    loss = F.cross_entropy(logits.mT, labels, ignore_index=IGNORE_INDEX, reduction="sum")
    return loss / batch_mean((labels != IGNORE_INDEX).sum().float())
