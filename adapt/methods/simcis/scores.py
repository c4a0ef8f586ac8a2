"""The scores [..., K + 1] that SimCIS derives from class logits [..., K + 1].

A query is "no object" unless one of its sigmoids exceeds `threshold`.
"""

import torch
from torch import Tensor

SCORE_TEMPERATURE = 0.06
MIN_VOTE_SIGMOID = 0.1  # under a lower threshold, a query below this has less than one vote


def compute_sigmoid_scores(class_logits: Tensor, threshold: float) -> Tensor:
    sigmoids = class_logits[..., :-1].sigmoid()
    is_object = sigmoids.amax(-1, keepdim=True) > threshold
    return torch.cat([sigmoids * is_object, ~is_object], dim=-1)


def compute_scores(class_logits: Tensor, threshold: float) -> Tensor:
    """Return the published probabilities: a softmax of the sigmoids at a low temperature."""
    sigmoids, no_object = compute_sigmoid_scores(class_logits, threshold).tensor_split([-1], -1)
    return torch.cat([(sigmoids / SCORE_TEMPERATURE).softmax(-1) * (1 - no_object), no_object], -1)


def compute_voting_scores(class_logits: Tensor, threshold: float) -> Tensor:
    """Return the input of query voting, which scales these scores back to at most 1.

    Every object's probabilities sum to 1, so they would give a weak query's mask the weight of a
    confident one. These sum to the query's highest sigmoid, in units of `threshold`.
    """
    probabilities, no_object = compute_scores(class_logits, threshold).tensor_split([-1], -1)
    confidences = class_logits[..., :-1].amax(-1, keepdim=True).sigmoid()
    weights = confidences / max(threshold, MIN_VOTE_SIGMOID)
    return torch.cat([probabilities * weights, no_object], dim=-1)
