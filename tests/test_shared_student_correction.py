"""Tests of arbitration on a ViT, whose class statistics also correct the masks."""

import pytest
import torch

from adapt.continual.statistics import ClassStatistics
from adapt.methods.shared_student.arbitration import rescore_queries
from adapt.structures import PixelDecoderOutput, QueryPredictions

BASE, STUDENT = range(2)  # the index of each decoder's query, and of its class


def run_arbitration(
    student_logits=(-9, -9, 9, 9, 9),
    base_logits=(9, 9, -9, -9, -9),
    objectness=0.9,
    first_class=0,
    is_base_thing=False,
    **kwargs,
):
    """Return the scores [2] and binary masks [2, 5] on five tokens of classes 0, 0, 1, 1, 1.

    The classes from `first_class` on have statistics.
    """
    labels = torch.arange(first_class, 2).repeat(20)
    descriptors = torch.eye(2)[labels] + 0.03 * torch.randn(len(labels), 2)
    statistics = ClassStatistics(0, [2], [4]).add_classes(
        range(first_class, 2), descriptors, labels
    )
    token_map = torch.eye(2)[[0, 0, 1, 1, 1]].T[None, :, None]
    mask_features = torch.eye(5).repeat_interleave(4, 0).expand(1, 4, -1, -1)
    probabilities, logits = rescore_queries(
        QueryPredictions(
            torch.tensor([[[1.0, 0, 0], [0, objectness, 1 - objectness]]]),
            torch.tensor([[base_logits, student_logits]]).float(),
        ),
        PixelDecoderOutput((), mask_features, (token_map,)),
        statistics,
        num_student_queries=1,
        is_student_class=torch.tensor([False, True]),
        is_thing=torch.tensor([is_base_thing, True]),
        score_threshold=0.5,
        **{"correct_masks": True} | kwargs,
    )
    return probabilities[0].diagonal().tolist(), (logits[0, 0, 1::4].T > 0).int().tolist()


@pytest.mark.parametrize(
    ("student_logits", "options", "expected"),
    [
        ([-9, 1, 9, 9, -1], {}, [0, 0, 1, 1, 1]),
        ([-9, -9, 9, 9, -9], {}, [0, 0, 1, 1, 0]),  # the last token is another instance
        ([-9, 1, 9, 9, -1], {"first_class": 1}, [0, 1, 1, 1, 0]),
        ([-9, 1, 9, 9, -1], {"correct_masks": False}, [0, 1, 1, 1, 0]),
    ],
)
def test_statistics_correct_only_uncertain_mask_pixels(student_logits, options, expected):
    assert run_arbitration(student_logits, **options)[1][STUDENT] == expected


@pytest.mark.parametrize(("is_thing", "expected"), [(True, [1, 1]), (False, [1, 0])])
def test_only_thing_masks_of_the_base_decoder_are_corrected(is_thing, expected):
    _, masks = run_arbitration(base_logits=[9, -1, -9, -9, -9], is_base_thing=is_thing)
    assert masks[BASE][:2] == expected


def test_objectness_power_applies_to_the_score():
    scores, _ = run_arbitration(objectness=0.36, objectness_power=0.5)
    assert scores[STUDENT] == pytest.approx(0.6)
