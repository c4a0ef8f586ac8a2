"""Tests of query voting."""

import torch

from adapt.continual.query_voting import merge_overlapping_queries
from adapt.structures import (
    QueryPredictions,
)

# With these mask features of a 1 x 6 image, a mask embedding equals its mask logits.
IDENTITY_FEATURES = torch.eye(6).view(1, 1, 6, 6)


def build_predictions(*queries):
    """Each query is a mask string, with "#" for foreground, followed by one score per class."""
    mask_logits = [[4.0 if pixel == "#" else -4.0 for pixel in mask] for mask, *_ in queries]
    probabilities = [[*scores, 1 - sum(scores)] for _, *scores in queries]
    return QueryPredictions(torch.tensor([probabilities]), torch.tensor([mask_logits]))


def test_voting_sums_scores_and_averages_masks_of_overlapping_queries():
    predictions = build_predictions(
        ("###...", 0.2, 0.0), ("####..", 0.5, 0.1), ("....##", 0.1, 0.6)
    )
    probabilities, mask_logits = merge_overlapping_queries(predictions, IDENTITY_FEATURES, 0.5)
    expected = [[0, 0, 1], [0.7, 0.1, 0.2], [0.1, 0.6, 0.3]]
    torch.testing.assert_close(probabilities[0], torch.tensor(expected))
    # The masks differ at pixel 3, whose merged logit is (0.6 * 4 - 0.2 * 4) / 0.8.
    torch.testing.assert_close(mask_logits[0, 1], torch.tensor([4.0, 4, 4, 2, -4, -4]))
    torch.testing.assert_close(mask_logits[0, 2], predictions.mask_embeddings[0, 2])


def test_voting_rescales_summed_scores_above_one():
    predictions = build_predictions(("##....", 0.9, 0.1), *[("##....", 0.1, 0.75)] * 2)
    probabilities = merge_overlapping_queries(predictions, IDENTITY_FEATURES, 0.5).probabilities[0]
    torch.testing.assert_close(probabilities[0], torch.tensor([1.1 / 1.6, 1, 0]))
    assert probabilities[1:, -1].tolist() == [1, 1]


def test_voting_ignores_empty_masks_and_iou_equal_to_threshold():
    predictions = build_predictions(
        ("......", 0.3, 0), ("......", 0.0, 0), ("##....", 0.4, 0), ("####..", 0.5, 0)
    )
    actual = merge_overlapping_queries(predictions, IDENTITY_FEATURES, 0.5)
    torch.testing.assert_close(actual, predictions)
