"""Activations that convert logits to scores and masks, and the corresponding losses.

Mask2Former's recipe is the default. CoMFormer and ECLIPSE were published with different recipes,
which they use in every step, including the base step.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapt.modeling.layers import MLP, Linear
from adapt.modeling.shares import batch_mean
from adapt.ops.lazy_masks import compute_softmax_log_odds

FOCAL_ALPHA = 5  # with an exponent of 1, in both focal losses


class LossWeights(NamedTuple):
    """Weights of the three matching cost and loss terms, and the "no object" class weight."""

    classification: float = 2.0
    mask: float = 5.0
    dice: float = 5.0
    no_object: float = 0.1


class Recipe:
    """Softmax scores with cross-entropy, and sigmoid masks with BCE and Dice losses."""

    use_softmax_masks = False  # whether masks are a per-pixel softmax over a decoder's queries

    def build_classifier(self, hidden_dim: int, num_classes: int) -> nn.Module:
        return Linear(hidden_dim, num_classes + 1)

    def compute_scores(self, class_logits: Tensor) -> Tensor:
        return class_logits.softmax(-1)

    def compute_class_log_odds(self, class_logits: Tensor) -> Tensor:
        """Return the log-odds whose sigmoid equals `compute_scores(class_logits)`."""
        return compute_softmax_log_odds(class_logits, -1)

    def compute_matching_cost(
        self, probability: Tensor, bce: Tensor, dice: Tensor, weights: LossWeights
    ) -> Tensor:
        """Return the cost [B, L, Q, N] of each query-target pair, from inputs of that shape."""
        return weights.mask * bce + weights.dice * dice - weights.classification * probability

    def class_loss(self, logits: Tensor, labels: Tensor, weights: LossWeights) -> Tensor:
        """Return the loss summed over L, from `logits` [L, B, Q, K + 1], `labels` [L, B, Q]."""
        class_weights = torch.where(labels == logits.shape[-1] - 1, weights.no_object, 1.0)
        # All predictions match the same number of queries, so they share one normalizer.
        loss = (_cross_entropy(logits, labels) * class_weights).sum()
        return loss / batch_mean(class_weights[0].sum(), 1e-6)

    def point_loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        """Return the elementwise loss of `logits` against target `masks` at the same points."""
        return F.binary_cross_entropy_with_logits(logits, masks, reduction="none")


class ComformerRecipe(Recipe):
    """Softmax scores with a focal loss, and masks that are a softmax over the queries."""

    use_softmax_masks = True

    def compute_matching_cost(
        self, probability: Tensor, bce: Tensor, dice: Tensor, weights: LossWeights
    ) -> Tensor:
        return -2 * probability * (1 - dice) / (probability + 1 - dice)

    def class_loss(self, logits: Tensor, labels: Tensor, weights: LossWeights) -> Tensor:
        return _focal_loss(_cross_entropy(logits, labels)).mean((1, 2)).sum()

    def point_loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        return -masks * F.logsigmoid(logits)


class EclipseRecipe(Recipe):
    """Sigmoid scores from MLP heads with a focal loss, and Mask2Former's masks."""

    def build_classifier(self, hidden_dim: int, num_classes: int) -> nn.Module:
        return SplitClassifier(hidden_dim, num_classes)

    def compute_scores(self, class_logits: Tensor) -> Tensor:
        return class_logits.sigmoid()

    def compute_class_log_odds(self, class_logits: Tensor) -> Tensor:
        return class_logits

    def class_loss(self, logits: Tensor, labels: Tensor, weights: LossWeights) -> Tensor:
        one_hot_labels = F.one_hot(labels, logits.shape[-1]).float()
        bce = F.binary_cross_entropy_with_logits(logits, one_hot_labels, reduction="none")
        return 50 * _focal_loss(bce).mean((1, 2, 3)).sum()


class SplitClassifier(nn.Module):
    """One head for the classes and another for "no object"."""

    def __init__(self, hidden_dim: int, num_classes: int) -> None:
        super().__init__()
        self.classes, self.no_object = MLP(hidden_dim, num_classes), MLP(hidden_dim, 1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.classes(x), self.no_object(x)], dim=-1)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def _focal_loss(neg_log_prob: Tensor) -> Tensor:
    """Return alpha * (1 - p) * -log(p), where `neg_log_prob` is -log(p)."""
    return FOCAL_ALPHA * -torch.expm1(-neg_log_prob) * neg_log_prob


RECIPES = {"stock": Recipe(), "comformer": ComformerRecipe(), "eclipse": EclipseRecipe()}
