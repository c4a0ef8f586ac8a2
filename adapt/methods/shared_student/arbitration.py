"""Arbitration between the base decoder's and the student's queries, which is not in the paper.

A student trained on images of one class predicts that class for objects of all other classes, so it
is used only for mask proposals. Class statistics verify each proposal, and a verified proposal
replaces the base decoder's prediction for the same pixels. The statistics can also relabel a base
query as a new class with a higher posterior, but never as another base class.
"""

import torch
from torch import Tensor

from adapt.continual.statistics import ClassStatistics, pool_descriptors
from adapt.methods.shared_student.mask_correction import compute_mask_corrections
from adapt.ops.lazy_masks import compute_softmax_log_odds
from adapt.structures import PixelDecoderOutput, QueryPredictions

PRIOR_WEIGHT = 0.25  # weight of the decoders' log-probabilities, added to the discriminant logits
PRIOR_FLOOR = 0.005  # bounds the log-prior of an overconfident decoder
GATE_THRESHOLD, GATE_SLOPE = -1.0, 3.0  # on the z-score from `compute_similarity_z_scores`
THING_MATCH_IOU = 0.5
STUFF_MATCH_COVERAGE = 0.8  # fraction of the base mask; below it, the segments stay separate
BASE_CORRECTION_WEIGHT = 0.5  # scales the base queries' corrections; their masks do not degrade
BACKGROUND_LOGIT = -1e4  # a mask logit; unlike -inf, it can be interpolated


def rescore_queries(
    fused: QueryPredictions,
    features: PixelDecoderOutput,
    statistics: ClassStatistics,
    *,
    num_student_queries: int,
    is_student_class: Tensor,
    is_thing: Tensor,
    score_threshold: float,
    objectness_power: float = 1.0,
    correct_masks: bool = False,
    base_softmax_size: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return updated probabilities [B, Q, K + 1] and mask logits [B, h, w, Q].

    Args:
        fused: the output of QLF: the base decoder's queries, then the student's.
        features: must include `backbone_maps`.
        statistics: must cover at least the K classes.
        is_student_class: [K], true for the classes that the student has trained on.
        is_thing: [K] or longer.
        score_threshold: the score above which a student mask is subtracted from base stuff masks.
        objectness_power: the exponent of the student's objectness in its scores.
        correct_masks: whether to apply `compute_mask_corrections`, except to base stuff masks.
        base_softmax_size: the number of base queries per softmax; 0 for sigmoid masks.
    """
    probabilities, embeddings = fused
    map_size, num_classes = features.mask_features.shape[1:3], probabilities.shape[-1] - 1
    split_sizes = [probabilities.shape[1] - num_student_queries, num_student_queries]
    base_probs, student_probs = probabilities.split(split_sizes, dim=1)
    logits = features.mask_features.float().flatten(1, 2) @ embeddings.mT  # [B, h w, Q]
    base_logits, student_logits = logits.split(split_sizes, dim=2)
    if base_softmax_size:
        base_logits = compute_softmax_log_odds(
            base_logits.unflatten(2, (-1, base_softmax_size)), 3
        ).flatten(2)

    masks = (torch.cat([base_logits, student_logits], dim=2) > 0).float().mT  # [B, Q, h w]
    base_masks, student_masks = masks.split(split_sizes, dim=1)
    is_base_stuff = ~is_thing[base_probs[..., :-1].argmax(-1)]
    is_match = _match_masks(student_masks, base_masks, is_base_stuff)
    descriptors = pool_descriptors(
        masks.unflatten(2, map_size), features.backbone_maps, statistics.pool_sizes
    )
    base_descriptors, student_descriptors = descriptors.split(split_sizes, dim=1)
    # A base label can be overridden only if every class has statistics.
    has_all_statistics = ~statistics.is_missing[:num_classes].any()

    base_prior = (is_match.float() @ base_probs[..., :-1]).clamp(max=1)
    verified_scores = _verify_proposals(
        student_probs, base_prior, student_descriptors, statistics, objectness_power
    )
    student_probs = _append_no_object(verified_scores * is_student_class)
    scores = student_probs[..., :-1].amax(-1)

    # The frozen base decoder segments many new objects, but labels them as base classes.
    class_scores = base_probs[..., :-1]
    posterior = _compute_posterior(class_scores, base_descriptors, statistics) * is_student_class
    posterior = posterior * (has_all_statistics & ~is_base_stuff)[..., None]
    object_scores = class_scores.sum(-1, keepdim=True)
    class_scores = (
        class_scores * (1 - posterior.sum(-1, keepdim=True))
        + object_scores.clamp(max=1) * posterior
    )
    replacement_weights = (is_match * scores[..., None]).amax(1)[..., None] * has_all_statistics
    base_probs = torch.cat(
        [
            class_scores * (1 - replacement_weights),
            base_probs[..., -1:] + object_scores * replacement_weights,
        ],
        dim=-1,
    )

    if correct_masks:
        all_scores = torch.cat([class_scores, verified_scores], dim=1)
        corrections = compute_mask_corrections(all_scores, features, statistics)
        base_corrections, student_corrections = corrections.split(split_sizes, dim=2)
        base_weights = BASE_CORRECTION_WEIGHT * (has_all_statistics & ~is_base_stuff)
        base_logits = base_logits + base_corrections * base_weights[:, None]
        student_logits = student_logits + student_corrections * has_all_statistics

    # Base stuff masks can cover new objects with a score that no student query exceeds, so subtract
    # the accepted proposals from them.
    is_accepted = (scores > score_threshold) & (scores > student_probs[..., -1])
    proposal_logits = student_logits.where(is_accepted[:, None], BACKGROUND_LOGIT).amax(
        2, keepdim=True
    )
    should_subtract = is_base_stuff & ~(is_match & is_accepted[..., None]).any(1)
    base_logits = torch.minimum(base_logits, -proposal_logits).where(
        should_subtract[:, None], base_logits
    )
    mask_logits = torch.cat([base_logits, student_logits], dim=2).unflatten(1, map_size)
    return torch.cat([base_probs, student_probs], dim=1), mask_logits


def _match_masks(student_masks: Tensor, base_masks: Tensor, is_base_stuff: Tensor) -> Tensor:
    """Return [B, Qs, Qb], true where binary masks [B, Qs, S] and [B, Qb, S] match."""
    intersections, base_areas = student_masks @ base_masks.mT, base_masks.sum(-1)[:, None]
    unions = student_masks.sum(-1, keepdim=True) + base_areas - intersections
    stuff_thresholds = torch.maximum(STUFF_MATCH_COVERAGE * base_areas, THING_MATCH_IOU * unions)
    return intersections > stuff_thresholds.where(is_base_stuff[:, None], THING_MATCH_IOU * unions)


def _compute_posterior(prior: Tensor, descriptors: Tensor, statistics: ClassStatistics) -> Tensor:
    """Return the posterior [B, n, K], from the decoders' `prior` [B, n, K] and `descriptors`."""
    logits = statistics.compute_logits(descriptors)[..., : prior.shape[-1]]
    return (logits + PRIOR_WEIGHT * (prior + PRIOR_FLOOR).log()).softmax(-1)


def _verify_proposals(
    student_probs: Tensor,  # [B, Qs, K + 1], with zeros for the base classes
    base_prior: Tensor,  # [B, Qs, K] the base decoder's probabilities for the same segment
    descriptors: Tensor,  # [B, Qs, D]
    statistics: ClassStatistics,
    objectness_power: float,
) -> Tensor:
    """Return class scores [B, Qs, K]: the student's objectness times each class's posterior."""
    class_scores, objectness = student_probs[..., :-1], 1 - student_probs[..., -1:]
    has_statistics = ~statistics.is_missing[: class_scores.shape[-1]]
    prior = base_prior + class_scores / objectness.clamp(min=1e-6)
    # The discriminant cannot predict a class that has no statistics. A proposal that is atypical of
    # its predicted class is then likely to be an object of such a class.
    typicality = statistics.compute_similarity_z_scores(descriptors)[..., : class_scores.shape[-1]]
    gate = (GATE_SLOPE * (typicality - GATE_THRESHOLD)).sigmoid().where(~has_statistics.all(), 1)
    posterior = _compute_posterior(prior, descriptors, statistics)
    verified_scores = objectness.clamp(min=0) ** objectness_power * posterior * gate
    return verified_scores.where(has_statistics, class_scores)


def _append_no_object(class_scores: Tensor) -> Tensor:
    return torch.cat([class_scores, (1 - class_scores.sum(-1, keepdim=True)).clamp(min=0)], dim=-1)
