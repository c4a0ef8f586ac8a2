"""Query-level fusion of independent heads, for one image.

A head has seen only its own classes, so it also gives their names to other objects. The class
statistics, which compare all classes, say whether a mask shows one of its head's classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.continual.query_voting import compute_votes, find_overlaps
from adapt.continual.statistics import CELL_POOL_SIZE

MATCH_IOU = 0.5  # above it, two masks show one segment
PRIOR_WEIGHT = 0.25  # the exponent of the heads' own scores, as a prior of the discriminant
PRIOR_FLOOR = 0.005  # bounds the prior of an overconfident head
CORRECTION_WEIGHT = 0.5
LOG_ODDS_BIAS = 1.0  # the discriminant is fitted to segment means, so a cell's log-odds are too low
MAX_LOG_ODDS = 4.0  # so that a mask still excludes other instances of its class
BACKGROUND_LOGIT = -1e4  # a mask logit; unlike -inf, it can be interpolated


class HeadQueries(NamedTuple):
    """The Q queries of one head, or of several."""

    class_scores: Tensor  # [Q, K]
    no_object: Tensor  # [Q, 1]
    mask_logits: Tensor  # [Q, h, w]
    posteriors: Tensor  # [Q, K] the discriminant's probabilities for each mask
    is_own_class: Tensor  # [Q, K] true for the classes of the query's head
    has_statistics: Tensor  # [Q] whether the discriminant knows all of those classes
    thresholds: Tensor  # [Q, 2] of the score and of the overlap


def concatenate_queries(heads: Sequence[HeadQueries]) -> HeadQueries:
    return HeadQueries._make(map(torch.cat, zip(*heads, strict=True)))


def scale_scores(queries: HeadQueries, factors: Tensor) -> HeadQueries:
    """Multiply the class scores by `factors`, and move what they lose to "no object"."""
    class_scores = queries.class_scores * factors
    lost_scores = (queries.class_scores - class_scores).sum(-1, keepdim=True)
    return queries._replace(class_scores=class_scores, no_object=queries.no_object + lost_scores)


def fuse_heads(
    queries: HeadQueries, is_thing: Tensor, is_shared_class: Tensor | None
) -> HeadQueries:
    """Return `queries` after gating, voting and subtraction.

    Args:
        is_thing: [K].
        is_shared_class: [K], true for a class of several heads. None if there is no such class.
    """
    masks = (queries.mask_logits > 0).flatten(1).float()
    is_match = find_overlaps(masks, MATCH_IOU)  # [Q, Q]
    queries = _gate_queries(queries, is_match)
    if is_shared_class is not None:
        queries = _vote_across_heads(queries, is_match, is_shared_class)
    return _subtract_from_stuff(queries, is_thing)


def correct_masks(queries: HeadQueries, cell_posteriors: Tensor, is_thing: Tensor) -> HeadQueries:
    """Add to each thing's mask the log-odds of its class, from `cell_posteriors` [h, w, K]."""
    labels = queries.class_scores.argmax(-1)
    log_odds = cell_posteriors.permute(2, 0, 1)[labels].logit(1e-6)
    log_odds = F.interpolate(log_odds[None], scale_factor=CELL_POOL_SIZE, mode="bilinear")[0]
    corrections = (log_odds + LOG_ODDS_BIAS).clamp(-MAX_LOG_ODDS, MAX_LOG_ODDS)
    weights = CORRECTION_WEIGHT * is_thing[labels, None, None]
    return queries._replace(mask_logits=queries.mask_logits + weights * corrections)


def _gate_queries(queries: HeadQueries, is_match: Tensor) -> HeadQueries:
    """Multiply each query's scores by the probability that its mask is of its own head's classes.

    The prior favors the classes that any head predicts for the same mask. A class therefore takes
    little from another head's segment unless its own head finds that segment too.
    """
    prior = (is_match @ queries.class_scores).clamp(max=1)
    weights = queries.posteriors * (prior + PRIOR_FLOOR) ** PRIOR_WEIGHT
    gates = (weights * queries.is_own_class).sum(-1) / weights.sum(-1).clamp(min=1e-12)
    return scale_scores(queries, gates.where(queries.has_statistics, 1)[:, None])


def _vote_across_heads(
    queries: HeadQueries, is_match: Tensor, is_shared_class: Tensor
) -> HeadQueries:
    """Merge the queries that predict one segment of a class that several heads have."""
    labels = queries.class_scores.argmax(-1)
    is_voter = is_shared_class[labels]
    is_same_class = (labels[:, None] == labels) & is_voter
    adjacency = (is_match * is_same_class).maximum(torch.eye(len(labels), device=labels.device))
    probabilities, weights = compute_votes(queries.class_scores, adjacency)
    return queries._replace(
        class_scores=probabilities[:, :-1].where(is_voter[:, None], queries.class_scores),
        no_object=probabilities[:, -1:].where(is_voter[:, None], queries.no_object),
        mask_logits=torch.einsum("pq,qhw->phw", weights, queries.mask_logits),
    )


def _subtract_from_stuff(queries: HeadQueries, is_thing: Tensor) -> HeadQueries:
    """Subtract verified segments from the stuff of heads that the statistics cannot gate.

    Such stuff can cover a new object with a score that no query of that object exceeds.
    """
    scores, labels = queries.class_scores.max(-1)
    is_accepted = (scores > queries.thresholds[:, 0]) & (scores > queries.no_object[:, 0])
    is_verified = (is_accepted & queries.has_statistics)[:, None, None]
    verified_logits = queries.mask_logits.where(is_verified, BACKGROUND_LOGIT).amax(0)
    is_covering = (~is_thing[labels] & ~queries.has_statistics)[:, None, None]
    subtracted_logits = queries.mask_logits.minimum(-verified_logits)
    return queries._replace(mask_logits=subtracted_logits.where(is_covering, queries.mask_logits))
