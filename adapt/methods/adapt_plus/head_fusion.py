"""Query-level fusion of independent heads, for one image.

A head has seen only its own classes, so it also gives their names to other objects. The class
statistics, which compare all classes, decide whether a mask shows one of its head's classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.continual.query_voting import compute_votes, find_overlaps
from adapt.continual.statistics import CELL_POOL_SIZE

MATCH_IOU = 0.5  # above it, two masks show one segment
TYPICAL_SIMILARITY, SIMILARITY_SCALE = 0.7, 0.05  # see `PooledDiscriminant.compute_similarities`
MAX_NESTED_AREA = 0.5  # of a stuff mask; other stuff up to this area lies on top of it
CORRECTION_WEIGHT = 0.5
LOG_ODDS_BIAS = 1.0  # the discriminant is fitted to segment means, so a cell's log-odds are too low
MAX_LOG_ODDS = 4.0  # so that a mask still excludes other instances of its class
MAX_LOGIT = 30.0  # its exponential is finite in fp32


class HeadQueries(NamedTuple):
    """The Q queries of one head, or of several."""

    class_scores: Tensor  # [Q, K]
    no_object: Tensor  # [Q, 1]
    mask_logits: Tensor  # [Q, h, w]
    posteriors: Tensor  # [Q, K] the discriminant's probabilities for each mask
    similarities: Tensor  # [Q, K] of each mask to each class
    # The other fields are equal within a head.
    head_indices: Tensor  # [Q]
    is_own_class: Tensor  # [Q, K]
    has_statistics: Tensor  # [Q] whether the discriminant knows all of the head's classes
    subtracts_from_stuff: Tensor  # [Q] CONT.ADAPT_PLUS.SUBTRACT_FROM_STUFF
    thresholds: Tensor  # [Q, 2] of the score, which may differ by class, and of the overlap


def concatenate_queries(heads: Sequence[HeadQueries]) -> HeadQueries:
    return HeadQueries._make(map(torch.cat, zip(*heads, strict=True)))


def scale_scores(queries: HeadQueries, factors: Tensor) -> HeadQueries:
    """Multiply the class scores by `factors`, and move what they lose to "no object"."""
    class_scores = queries.class_scores * factors
    lost_scores = (queries.class_scores - class_scores).sum(-1, keepdim=True)
    return queries._replace(class_scores=class_scores, no_object=queries.no_object + lost_scores)


def fuse_heads(
    queries: HeadQueries, is_thing: Tensor, is_shared_class: Tensor | None, is_vit: bool
) -> HeadQueries:
    """Return `queries` after gating, voting and subtraction.

    Args:
        is_thing: [K].
        is_shared_class: [K], true for a class of several heads. None if there is no such class.
        is_vit: Whether the descriptors are a ViT's; see `_relax_gates`.
    """
    masks = (queries.mask_logits > 0).flatten(1).float()
    queries = _gate_queries(queries, masks, is_vit)
    if is_shared_class is not None:
        queries = _vote_across_heads(queries, masks, is_shared_class)
    return _subtract_from_stuff(queries, masks.sum(-1), is_thing)


def correct_masks(queries: HeadQueries, cell_posteriors: Tensor, is_thing: Tensor) -> HeadQueries:
    """Add to each thing's mask the log-odds of its class, from `cell_posteriors` [h, w, K]."""
    labels = queries.class_scores.argmax(-1)
    log_odds = cell_posteriors.permute(2, 0, 1)[labels].logit(1e-6)
    log_odds = F.interpolate(log_odds[None], scale_factor=CELL_POOL_SIZE, mode="bilinear")[0]
    corrections = (log_odds + LOG_ODDS_BIAS).clamp(-MAX_LOG_ODDS, MAX_LOG_ODDS)
    weights = CORRECTION_WEIGHT * is_thing[labels, None, None]
    return queries._replace(mask_logits=queries.mask_logits + weights * corrections)


def _gate_queries(queries: HeadQueries, masks: Tensor, is_vit: bool) -> HeadQueries:
    """Scale each query's scores by the probability that its mask shows a class of its head."""
    gates = (queries.posteriors * queries.is_own_class).sum(-1, keepdim=True)
    if is_vit:
        gates = _relax_gates(queries, masks, gates)
    return scale_scores(queries, gates.where(queries.has_statistics[:, None], 1))


def _relax_gates(queries: HeadQueries, masks: Tensor, own_probs: Tensor) -> Tensor:
    """Raise `own_probs` [Q, 1] as far as a mask is typical, and no other head predicts its pixels.

    A ViT's token also encodes the rest of the image, so every mask in a step's kind of image
    resembles that step's classes. The probability alone would suppress other heads' segments there.
    """
    coverage = masks @ masks.T / masks.sum(-1, keepdim=True).clamp(min=1)  # [Q, Q]
    other_scores = (coverage @ queries.class_scores).clamp(max=1) * ~queries.is_own_class  # [Q, K]
    pairwise_probs = queries.posteriors / (queries.posteriors + own_probs).clamp(min=1e-37)
    conflict_probs = (other_scores * pairwise_probs).sum(-1, keepdim=True)
    similarities = queries.similarities.gather(1, queries.class_scores.argmax(-1, keepdim=True))
    outlier_probs = ((TYPICAL_SIMILARITY - similarities) / SIMILARITY_SCALE).sigmoid()
    return (1 - conflict_probs.maximum(outlier_probs * (1 - own_probs))).maximum(own_probs)


def _vote_across_heads(queries: HeadQueries, masks: Tensor, is_shared_class: Tensor) -> HeadQueries:
    """Merge the queries that predict one segment of a class that several heads have."""
    labels = queries.class_scores.argmax(-1)
    is_voter = is_shared_class[labels]
    is_candidate = (labels[:, None] == labels) & is_voter & _pair_other_heads(queries)
    identity = torch.eye(labels.shape[0], device=labels.device)
    adjacency = find_overlaps(masks, MATCH_IOU) * is_candidate + identity
    probabilities, weights = compute_votes(queries.class_scores, adjacency)
    return queries._replace(
        class_scores=probabilities[:, :-1].where(is_voter[:, None], queries.class_scores),
        no_object=probabilities[:, -1:].where(is_voter[:, None], queries.no_object),
        mask_logits=torch.einsum("pq,qhw->phw", weights, queries.mask_logits),
    )


def _subtract_from_stuff(queries: HeadQueries, areas: Tensor, is_thing: Tensor) -> HeadQueries:
    """Subtract accepted things, and accepted smaller stuff, from the stuff of other heads.

    Stuff covers the objects that its head does not know, often with a score that none exceeds.
    """
    scores, labels = queries.class_scores.max(-1)
    is_accepted = scores > queries.thresholds[:, 0].maximum(queries.no_object[:, 0])
    is_nested = is_thing[labels] | (areas < MAX_NESTED_AREA * areas[:, None])
    # Stuff without statistics is never gated, so nothing else would remove it from a new object.
    is_enabled = queries.subtracts_from_stuff | ~queries.has_statistics[:, None]
    is_above = is_nested & is_accepted & is_enabled & _pair_other_heads(queries)
    is_above = is_above & ~is_thing[labels, None]  # [Q, Q]: the column lies on the row
    # A sum of odds stands in for each row's maximum logit, which would need [Q, Q, h, w] values.
    odds = torch.einsum(
        "pq,qhw->phw", is_above.float(), queries.mask_logits.clamp(max=MAX_LOGIT).exp()
    )
    return queries._replace(mask_logits=queries.mask_logits.minimum(-odds.log()))


def _pair_other_heads(queries: HeadQueries) -> Tensor:
    """Return [Q, Q], true for two queries of different heads."""
    return queries.head_indices[:, None] != queries.head_indices
