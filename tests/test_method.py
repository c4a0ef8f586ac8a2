"""Tests of ADAPT's parameter counts, distillation and fusion, against the paper's definitions."""

from math import log

import pytest
import torch

from adapt.config import get_config
from adapt.continual import ContinualMask2Former
from adapt.continual.distillation import attentive_distillation_loss, get_distillation_mask
from adapt.continual.fusion import fuse_probabilities, fuse_queries
from adapt.modeling.transformer_decoder import expand_classifier
from adapt.structures import QueryPredictions


@pytest.mark.parametrize(
    ("trainable_layers", "expected_count"),
    [
        ([], 288_663),
        (["ffn"], 9_751_191),
        (["self_attention"], 2_661_783),
        (["cross_attention"], 2_661_783),
        (["ffn", "self_attention"], 12_124_311),
        (None, 12_124_311),
        (["self_attention", "cross_attention"], 5_034_903),
        (["ffn", "self_attention", "cross_attention"], 14_497_431),
    ],
)
def test_trainable_parameter_count_matches_table_3(trainable_layers, expected_count):
    cfg = get_config({"MODEL.CLASSES": [[{"isthing": 1}] * n for n in (100, 50)]})
    if trainable_layers is not None:
        cfg.CONT.TRAINABLE = trainable_layers
    with torch.device("meta"):
        model = ContinualMask2Former(cfg)
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == expected_count


def test_attentive_distillation_loss_matches_equation_3():
    # One old and one new class. Query 2 is matched to the new class, so it is not distilled.
    teacher_probs = torch.tensor([[[0.9, 0.1], [0.5, 0.5], [0.8, 0.2]]])
    student_probs = torch.tensor([[[0.6, 0.3, 0.1], [0.25, 0.25, 0.5], [0.1, 0.8, 0.1]]])
    is_distilled = torch.tensor([[True, True, False]])
    query0_loss = -(0.9 * log(0.6) + 0.1 * log(0.1))
    query1_loss = -(0.5 * log(0.25) + 0.5 * log(0.5))

    def compute_loss(alpha, gamma):
        return attentive_distillation_loss(
            student_probs.log() + 7, teacher_probs, is_distilled, alpha, gamma
        ).item()

    assert compute_loss(4, 3) == pytest.approx(
        (4 * 0.729 * query0_loss + 4 * 0.125 * query1_loss) / 2
    )
    assert compute_loss(1, 0) == pytest.approx((query0_loss + query1_loss) / 2)  # Eq. 1
    is_distilled[:] = False
    assert compute_loss(4, 3) == 0


def test_distillation_mask_excludes_only_queries_matched_to_new_classes():
    labels = torch.tensor([[6, 2, 6, 5]])  # 6 is "no object", 2 is an old class, and 5 is new
    is_distilled = get_distillation_mask(labels, num_old_classes=5, num_classes=6)
    assert is_distilled.tolist() == [[True, True, True, False]]


# The paper's Figure 2: sky is the base class and airplane is new. Query 1 covers the airplane.
BASE_PREDICTIONS = QueryPredictions(
    torch.tensor([[[0.95, 0.05], [0.9, 0.1], [0.1, 0.9]]]), torch.tensor([[[1.0], [2], [3]]])
)
ADAPTED_PREDICTIONS = QueryPredictions(
    torch.tensor([[[0.9, 0.06, 0.04], [0.1, 0.85, 0.05], [0.2, 0.7, 0.1]]]),
    torch.tensor([[[4.0], [5], [6]]]),
)


def test_query_level_fusion_concatenates_queries():
    actual = fuse_queries(BASE_PREDICTIONS, ADAPTED_PREDICTIONS)
    expected = [
        [0.95, 0, 0.05],
        [0.9, 0, 0.1],
        [0.1, 0, 0.9],
        [0, 0.06, 0.04],
        [0, 0.85, 0.05],
        [0, 0.7, 0.1],
    ]
    assert torch.equal(actual.probabilities[0], torch.tensor(expected))
    is_kept = actual.probabilities[0, :, :-1].amax(-1) > 0.8
    assert actual.mask_embeddings[0, is_kept].flatten().tolist() == [1, 2, 5]


def test_probability_level_fusion_uses_base_class_scores_of_base_decoder():
    actual = fuse_probabilities(BASE_PREDICTIONS, ADAPTED_PREDICTIONS)
    expected = [[0.95, 0.06, 0.04], [0.9, 0.85, 0.05], [0.1, 0.7, 0.1]]
    assert torch.equal(actual.probabilities[0], torch.tensor(expected))
    assert actual.mask_embeddings.flatten().tolist() == [1, 2, 6]  # query 1 is classified as sky


def test_expand_classifier_copies_previous_class_and_no_object_rows():
    previous_weight, initial_weight = torch.randn(101, 8), torch.randn(104, 8)
    expanded_weight = expand_classifier(previous_weight, initial_weight)
    assert torch.equal(expanded_weight[:100], previous_weight[:100])
    assert torch.equal(expanded_weight[100:103], initial_weight[100:103])
    assert torch.equal(expanded_weight[103], previous_weight[100])
