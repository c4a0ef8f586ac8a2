"""Tensor containers that several packages share.

Shapes throughout the code use one legend:

    B  images            Q  queries             K  classes seen; index K is "no object"
    L  predictions: one from the initial queries, then one after each decoder layer
    C  hidden channels   M  mask channels       S  tokens of one or more feature levels
    N  target segments   P  sample points       H, W  input size      h, w  feature map size
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class FeatureLevel:
    """One scale of the feature pyramid, as the input of cross-attention."""

    size: Size
    values: Tensor  # [B, S, C]
    keys: Tensor  # [B, S, C] the values plus their sine position embedding
    mask_features: Tensor  # [B, S, M] resized to this level, for attention masks


@dataclass(frozen=True)
class PixelDecoderOutput:
    """The output of the trunk, which is the backbone and the pixel decoder."""

    levels: tuple[FeatureLevel, ...]  # strides 32, 16, 8
    mask_features: Tensor  # [B, h, w, M] at stride 4
    backbone_maps: tuple[Tensor, ...] = ()  # each [B, channels, h, w], for class statistics


class QueryPredictions(NamedTuple):
    """The last layer's outputs of one decoder, or of two after fusion."""

    probabilities: Tensor  # [B, Q, K + 1]
    mask_embeddings: Tensor  # [B, Q, M]


class QueryOutputs(NamedTuple):
    """A decoder's outputs. Mask logits are the product of mask embeddings and mask features."""

    class_logits: Tensor  # [L, B, Q, K + 1]
    mask_embeddings: Tensor  # [L, B, Q, M]
    query_features: Tensor | None = None  # [L, B, Q, C] before the decoder's output norm


class Target(NamedTuple):
    """One image's segments. They do not overlap, so one map holds all their masks."""

    segment_map: Tensor  # [H, W] int16: n + 1 on segment n, and 0 elsewhere
    classes: Tensor  # [N] indices of classifier outputs

    def select_segments(self, is_selected: Tensor) -> "Target":
        """Return the segments in `is_selected` [N]. The pixels of the others become unlabelled."""
        new_ids = F.pad(is_selected.cumsum(0) * is_selected, (1, 0)).to(self.segment_map.dtype)
        return Target(new_ids[self.segment_map.long()], self.classes[is_selected])


class TargetBatch(NamedTuple):
    """A batch's targets, padded to one length N of at least 1."""

    segment_map: Tensor  # [B, H, W] int16, as in `Target`
    classes: Tensor  # [B, N]; padding is 0
    num_targets: Tensor  # [B]

    @classmethod
    def from_list(cls, targets: Sequence[Target], min_length: int = 1) -> "TargetBatch":
        """Stack `targets`, whose segment maps have one size, with N of at least `min_length`."""
        segment_maps, classes = zip(*targets, strict=True)
        counts = [len(labels) for labels in classes]
        length = max(min_length, *counts)
        padded = torch.stack([F.pad(labels, (0, length - len(labels))) for labels in classes])
        return cls(torch.stack(segment_maps), padded, torch.tensor(counts).to(padded.device))

    def to_list(self) -> list[Target]:
        """Return each image's target without padding. This reads `num_targets` on the host."""
        rows = zip(self.segment_map, self.classes, self.num_targets.tolist(), strict=True)
        return [Target(segment_map, classes[:count]) for segment_map, classes, count in rows]


class TrainBatch(NamedTuple):
    """Collated training examples of one size."""

    images: Tensor  # [B, H, W, 3] RGB
    targets: TargetBatch
    is_replayed: Tensor | None = None  # [B] true for a `ReplaySample`


class MatchIndices(NamedTuple):
    """A batch's bipartite matchings, as R = min(N, Q) padded pairs for each prediction."""

    labels: Tensor  # [L, B, Q] the class of each query's target, or K if it has none
    queries: Tensor  # [B, L, R] distinct, and ascending over the valid pairs
    targets: Tensor  # [B, L, R]
    is_valid: Tensor  # [B, L, R] false on padding


class ImageSizes(NamedTuple):
    """The sizes that map mask features back to one image."""

    padded: Size  # of the padded batch, which the features cover
    image: Size  # of the resized image, without padding
    output: Size  # of the returned masks
