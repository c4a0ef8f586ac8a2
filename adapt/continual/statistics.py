"""Class statistics of a frozen backbone's features, which are not in the paper.

A segment's descriptor is the backbone's output averaged inside its mask. While the backbone is
frozen, the class means and the shared covariance of descriptors can be accumulated one step at a
time, and equal those of all steps' data together. No image or per-image feature is stored.
"""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A backbone may replace these with its `descriptor_names`. res3 separates small objects.
DESCRIPTOR_NAMES = "res3", "res4", "res5"
MASK_STRIDE = 4
POOL_SIZES = 2, 4, 8  # each map's stride over that of the mask features
CELL_POOL_SIZE = 4
SHRINKAGE = 0.5  # of the mean variance, added to the covariance's diagonal
TEMPERATURE = 4.0  # descriptors are not Gaussian, so the discriminant's raw logits are too extreme
MASKED_LOGIT = -1e9  # a softmax over -inf alone would be NaN
MIN_VARIANCE = 1e-6
MIN_SIMILARITY_STD = 0.02  # a class with few or identical segments must not reject all others


def pool_descriptors(
    masks: Tensor, backbone_maps: Sequence[Tensor], pool_sizes: Sequence[int] = POOL_SIZES
) -> Tensor:
    """Return unit-length descriptors [B, N, D], or zeros for an empty mask.

    Args:
        masks: [B, N, h, w] in 0..1, at stride 4.
        backbone_maps: each [B, channels, h / pool_size, w / pool_size].
    """
    parts = []
    for pool_size, feature_map in zip(pool_sizes, backbone_maps, strict=True):
        sums = F.avg_pool2d(masks, pool_size).flatten(2) @ feature_map.float().flatten(2).mT
        parts.append(F.normalize(sums, dim=-1))
    return torch.cat(parts, dim=-1) / len(parts) ** 0.5


def compute_cell_descriptors(
    backbone_maps: Sequence[Tensor], pool_sizes: Sequence[int] = POOL_SIZES
) -> Tensor:
    """Return descriptors [B, h, w, D] of the cells at stride 16, which on a ViT are the tokens."""
    parts = []
    for pool_size, feature_map in zip(pool_sizes, backbone_maps, strict=True):
        if pool_size < CELL_POOL_SIZE:
            feature_map = F.avg_pool2d(feature_map, CELL_POOL_SIZE // pool_size)
        elif pool_size > CELL_POOL_SIZE:
            feature_map = F.interpolate(feature_map, scale_factor=pool_size // CELL_POOL_SIZE)
        parts.append(F.normalize(feature_map.float().permute(0, 2, 3, 1), dim=-1))
    return torch.cat(parts, dim=-1) / len(parts) ** 0.5


class ClassStatistics(nn.Module):
    """Descriptor statistics of K classes."""

    is_missing: Tensor  # [K] true for a class that was trained without collecting statistics
    counts: Tensor  # [K] segments
    means: Tensor  # [K, D]
    scatter: Tensor  # [D, D] the sum of outer products of deviations from the class means
    similarity_means: (
        Tensor  # [K] of a class's segments to its mean; see `compute_similarity_z_scores`
    )
    similarity_stds: Tensor  # [K]
    discriminant_weight: Tensor  # [K, D]
    discriminant_bias: Tensor  # [K]

    def __init__(
        self, num_classes: int, map_channels: Sequence[int], pool_sizes: Sequence[int] = POOL_SIZES
    ) -> None:
        super().__init__()
        self.map_channels, self.pool_sizes = tuple(map_channels), tuple(pool_sizes)
        dim = sum(map_channels)
        self.register_buffer("is_missing", torch.ones(num_classes, dtype=torch.bool))
        for name in ("counts", "similarity_means", "similarity_stds", "discriminant_bias"):
            self.register_buffer(name, torch.zeros(num_classes))
        for name in ("means", "discriminant_weight"):
            self.register_buffer(name, torch.zeros(num_classes, dim))
        self.register_buffer("scatter", torch.zeros(dim, dim))

    def add_classes(self, classes: range, descriptors: Tensor, labels: Tensor) -> Self:
        """Return a copy on the CPU that also has `classes`. Any skipped class is missing.

        `descriptors` [n, D] and `labels` [n] are all the segments of those classes.
        """
        result = type(self)(classes.stop, self.map_channels, self.pool_sizes)
        result.is_missing[classes.start :] = False
        for name, buffer in self.named_buffers():
            getattr(result, name)[: len(buffer)] = buffer.cpu()
        for label in labels.unique().tolist():
            rows = descriptors[labels == label]
            result.counts[label], result.means[label] = len(rows), rows.mean(0)
            deviations = rows - result.means[label]
            result.scatter.addmm_(deviations.T, deviations)
            # Leaving each segment out of the mean gives the similarity of an unseen segment.
            similarities = (
                self.normalize_last_map(rows) * self.normalize_last_map(rows.sum(0) - rows)
            ).sum(-1)
            result.similarity_means[label] = similarities.mean()
            result.similarity_stds[label] = similarities.std(correction=0)
        result._fit_discriminant()
        return result

    def compute_logits(self, descriptors: Tensor) -> Tensor:
        """Return the linear discriminant's logits [..., K]. An empty class has probability 0."""
        logits = F.linear(descriptors, self.discriminant_weight, self.discriminant_bias)
        return logits.masked_fill(self.counts == 0, MASKED_LOGIT)

    def compute_similarity_z_scores(self, descriptors: Tensor) -> Tensor:
        """Return z-scores [..., K] of the cosine similarity to each class mean.

        A z-score compares with that class's own segments, so it needs no other class's statistics.
        """
        similarities = self.normalize_last_map(descriptors) @ self.normalize_last_map(self.means).T
        stds = self.similarity_stds.clamp(min=MIN_SIMILARITY_STD)
        return (similarities - self.similarity_means) / stds

    def normalize_last_map(self, descriptors: Tensor) -> Tensor:
        """Return the last map's part, normalized. Earlier maps separate classes too little."""
        return F.normalize(descriptors[..., -self.map_channels[-1] :], dim=-1)

    def _fit_discriminant(self) -> None:
        covariance = self.scatter.double() / self.counts.sum().clamp(min=1)
        self.discriminant_weight, self.discriminant_bias = fit_discriminant(self.means, covariance)


def fit_discriminant(means: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return a linear discriminant's weight [K, D] and bias [K]. This changes `covariance`."""
    variances = covariance.diagonal()
    variances += SHRINKAGE * variances.mean() + MIN_VARIANCE
    weight = torch.linalg.solve(covariance, means.double().T).T / TEMPERATURE
    return weight.float().contiguous(), -0.5 * (weight * means).sum(-1).float()
