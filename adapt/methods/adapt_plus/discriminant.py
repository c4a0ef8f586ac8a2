"""The linear discriminant of all heads' class statistics together."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapt.continual.statistics import ClassStatistics, fit_discriminant

MIN_SIMILARITY = 0.5  # assumed within a class; that of a single segment is stored as 0


class PooledDiscriminant(nn.Module):
    """Gaussian components with one covariance: n in all, one for each class of each head.

    It is derived from the heads' statistics, so it is not part of a state dict.
    """

    means: Tensor  # [n, D]
    weight: Tensor  # [n, D]
    bias: Tensor  # [n]
    directions: Tensor  # [n, C] unit means of the last map, over their classes' mean similarities
    membership: Tensor  # [n, K] one-hot
    components: Tensor  # [K, m] each class's components, padded with its first
    has_statistics: Tensor  # [K]

    def __init__(
        self, means: Tensor, covariance: Tensor, directions: Tensor, membership: Tensor
    ) -> None:
        super().__init__()
        weight, bias = fit_discriminant(means, covariance)
        buffers = {"means": means, "weight": weight, "bias": bias, "membership": membership}
        is_member, components = membership.T.topk(int(membership.sum(0).max()))
        buffers["components"] = components.where(is_member.bool(), components[:, :1])
        buffers |= {"directions": directions, "has_statistics": membership.any(0)}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    @classmethod
    def fit(
        cls,
        statistics_by_head: Sequence[ClassStatistics | None],
        labels_by_head: Sequence[Sequence[int | None]],
    ) -> Self | None:
        """Return the discriminant, or None if no class has statistics.

        Args:
            labels_by_head: The model's class of each output of each head; None if it is ignored.
        """
        means, directions, labels, scatter, segment_count = [], [], [], torch.zeros(()), 0.0
        for statistics, head_labels in zip(statistics_by_head, labels_by_head, strict=True):
            counts = statistics.counts.tolist() if statistics else []
            rows = [row for row, n in enumerate(counts) if n and head_labels[row] is not None]
            if statistics and rows:
                means.append(statistics.means[rows].cpu())
                similarities = (
                    statistics.similarity_means[rows, None].cpu().clamp(min=MIN_SIMILARITY)
                )
                directions.append(statistics.normalize_last_map(means[-1]) / similarities)
                labels += [head_labels[row] for row in rows]
                scatter = scatter + statistics.scatter.cpu().double()
                segment_count += sum(counts)
        if not labels:
            return None
        num_classes = len({label for head in labels_by_head for label in head} - {None})
        membership = F.one_hot(torch.tensor(labels), num_classes).float()
        return cls(torch.cat(means), scatter / segment_count, torch.cat(directions), membership)

    def forward(self, descriptors: Tensor) -> Tensor:
        """Return the class probabilities [..., K] of `descriptors` [..., D]."""
        return F.linear(descriptors, self.weight, self.bias).softmax(-1) @ self.membership

    def compute_similarities(self, descriptors: Tensor) -> Tensor:
        """Return [..., K]: the cosine similarity to each class, relative to its own segments'."""
        last_map = F.normalize(descriptors[..., -self.directions.shape[1] :], dim=-1)
        return (last_map @ self.directions.T)[..., self.components].amax(-1)

    def estimate_confusion(self) -> Tensor:
        """Return [K, K]: the probability that a segment of one class is classified as another.

        It is the error of the two-class discriminant between the classes' nearest components, at
        the temperature that inference uses. It is 0 for a class without statistics.
        """
        logits = F.linear(self.means, self.weight, self.bias)
        margins = logits.diagonal()[:, None] - logits  # half the squared Mahalanobis distance
        errors = torch.special.ndtr(-(margins.clamp(min=0) / 2).sqrt())
        labels, num_classes = self.membership.argmax(1), self.membership.shape[1]
        pair_indices = (labels[:, None] * num_classes + labels).flatten()
        confusion = errors.new_zeros(num_classes**2)
        confusion.scatter_reduce_(0, pair_indices, errors.flatten(), "amax")
        return confusion.view(num_classes, num_classes).fill_diagonal_(0)
