"""Mask logits at the output size, computed in chunks of rows to bound peak memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.ops.dispatch import split_into_chunks
from adapt.ops.linear import linear
from adapt.structures import ImageSizes


def compute_softmax_log_odds(logits: Tensor, dim: int) -> Tensor:
    """Return the log-odds whose sigmoid equals `logits.softmax(dim)`."""
    log_probs = logits.float().log_softmax(dim)
    return log_probs - torch.log1p(-log_probs.exp().clamp(max=1 - 1e-6))


class LazyMasks(NamedTuple):
    """One image's masks, stored as embeddings and features and evaluated on demand."""

    embeddings: Tensor  # [Q, M]
    features: Tensor  # [h, w, M]
    image_sizes: ImageSizes
    softmax_group_size: int = 0  # consecutive queries that share a softmax; 0 for sigmoid masks

    def iter_logit_chunks(
        self, query_indices: Tensor | list[int] | slice
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's row slice and the logits [num_rows, n, W] of n `query_indices`."""
        device, (height, width, _) = self.features.device, self.features.shape
        y_matrix, x_matrix = (
            _build_resize_matrix(input_size, *sizes)
            for input_size, *sizes in zip((height, width), *self.image_sizes, strict=True)
        )
        embeddings = self.embeddings if self.softmax_group_size else self.embeddings[query_indices]
        logits = embeddings @ self.features.float().transpose(1, 2)  # [h, n, w]
        x_resized = linear(logits, x_matrix.to(device)).flatten(1)  # [h, n * W]
        start = 0
        # Callers allocate several temporaries of the chunk's size.
        for matrix in split_into_chunks(y_matrix.to(device), values_per_row=4 * x_resized.shape[1]):
            rows = slice(start, start := start + len(matrix))
            source_indices = y_matrix[rows].any(0).nonzero()
            source_rows = slice(int(source_indices[0]), int(source_indices[-1]) + 1)
            chunk = matrix[:, source_rows] @ x_resized[source_rows]
            chunk = chunk.unflatten(1, (len(embeddings), -1))
            if self.softmax_group_size:
                chunk = self.apply_group_softmax(chunk)[:, query_indices]
            yield rows, chunk

    def compute_feature_logits(self) -> Tensor:
        """Return the logits [Q, h, w] at the size of the features."""
        logits = torch.einsum("qm,hwm->qhw", self.embeddings, self.features.float())
        return self.apply_group_softmax(logits[None])[0]

    def apply_group_softmax(self, logits: Tensor) -> Tensor:
        """Convert `logits` [n, Q, ...] to log-odds of the per-group softmax, if there is one."""
        if not self.softmax_group_size:
            return logits
        grouped_logits = logits.unflatten(1, (-1, self.softmax_group_size))
        return compute_softmax_log_odds(grouped_logits, 2).flatten(1, 2)

    def transpose(self) -> Self:
        image_sizes = ImageSizes(*((width, height) for height, width in self.image_sizes))
        return self._replace(features=self.features.transpose(0, 1), image_sizes=image_sizes)


@dataclass(frozen=True)
class LazyMaskBatch:
    """The masks of images with equal `image_sizes`. Iteration yields each image's `LazyMasks`."""

    embeddings: Tensor  # [B, Q, M]
    features: Tensor  # [B, h, w, M]
    image_sizes: ImageSizes
    softmax_group_size: int = 0  # consecutive queries that share a softmax; 0 for sigmoid masks
    use_triton: bool = False  # whether `assign_pixels` may use its GPU kernel

    def __iter__(self) -> Iterator[LazyMasks]:
        for embeddings, features in zip(self.embeddings, self.features, strict=True):
            yield LazyMasks(embeddings, features, self.image_sizes, self.softmax_group_size)


@lru_cache(maxsize=8)
def _build_resize_matrix(
    input_size: int, padded_size: int, image_size: int, output_size: int
) -> Tensor:
    """Return the matrix [output_size, input_size] that upsamples, crops and resizes one axis."""
    upsampled = F.interpolate(torch.eye(input_size)[None], padded_size, mode="linear")
    return F.interpolate(upsampled[..., :image_size], output_size, mode="linear")[0].T.contiguous()
