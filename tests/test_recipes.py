"""Tests of the CoMFormer and ECLIPSE loss recipes, and of MODEL.MASK_FORMER.RECIPE validation."""

from math import exp, log

import pytest
import torch

from adapt.config import get_config
from adapt.modeling.criterion import Criterion
from adapt.modeling.point_sampling import PointCoords
from adapt.modeling.recipes import RECIPES, LossWeights
from adapt.structures import QueryOutputs, Target, TargetBatch


def test_comformer_matching_and_losses_match_closed_form(monkeypatch):
    """Two queries and two pixels, sampled at their centers. The target is the left pixel."""
    criterion = Criterion(
        get_config(), recipe=RECIPES["comformer"], num_points=2, importance_sample_ratio=0
    )
    pixel_centers = torch.tensor([[[0.25, 0.5], [0.75, 0.5]]])
    points = PointCoords(pixel_centers, pixel_centers.repeat(1, 3, 1), pixel_centers)
    monkeypatch.setattr(criterion, "sample_point_coords", lambda *_: points)
    class_probs = torch.tensor([[[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]]])
    mask_probs = torch.tensor([[0.2, 0.7], [0.8, 0.3]])  # [Q, num_pixels], a softmax over Q
    outputs = QueryOutputs(class_probs.log()[None], torch.eye(2)[None, None])
    target = Target(torch.tensor([[1, 0]], dtype=torch.int16), torch.tensor([0]))
    mask_features = mask_probs.log().T[None, None] + 2
    losses, match = criterion(outputs, mask_features, TargetBatch.from_list([target]))

    # The Dice scores are 1.4 / 2.9 and 2.6 / 3.1. Their harmonic means with the class probabilities
    # 0.6 and 0.2 are 0.54 and 0.32.
    assert match.queries.tolist() == [[[0]]]
    expected = {
        "loss_ce": 5 * 0.4 * -log(0.6) + 5 * 0.5 * -log(0.5),
        "loss_mask": 5 * -log(0.2) / 2,
        "loss_dice": 5 * 1.5 / 2.9,
    }
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-4)


def test_eclipse_class_loss_matches_closed_form():
    logits, labels = torch.tensor([[[[1.0, -2.0]]]]), torch.tensor([[[0]]])
    target_probs = [1 / (1 + exp(-1)), 1 - 1 / (1 + exp(2))]
    expected = 50 * sum(5 * (1 - p) * -log(p) for p in target_probs) / 2
    actual = RECIPES["eclipse"].class_loss(logits, labels, LossWeights())
    assert actual.item() == pytest.approx(expected)


def test_recipe_unsupported_by_method_is_rejected(make_overrides, run_cli, tmp_path):
    overrides = make_overrides(tmp_path, "MODEL.MASK_FORMER.RECIPE", "eclipse")
    message = r"adapt needs MODEL.MASK_FORMER.RECIPE stock or comformer"
    with pytest.raises(SystemExit, match=message):
        run_cli("protocol", "demo", *overrides)
