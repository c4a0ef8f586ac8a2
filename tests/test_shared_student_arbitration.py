"""Tests of arbitration between the base decoder's queries and the student's mask proposals."""

import pytest
import torch

from adapt.continual.statistics import ClassStatistics
from adapt.methods.shared_student.arbitration import rescore_queries
from adapt.structures import PixelDecoderOutput, QueryPredictions

CLASS_NAMES = "ground", "bus", "train"  # ground is stuff, and train is the student's class
CELL_SIZE = 8  # the side of one res5 cell, in mask feature pixels


def run_arbitration(cell_classes, base_queries, student_mask, classes_with_statistics=CLASS_NAMES):
    """Return the (mask, class name) pair of each query whose top class is an object.

    The image is one row of res5 cells, whose class names are `cell_classes`. A mask is a string
    with one character per cell, and "#" for foreground.
    """
    labels = torch.tensor([CLASS_NAMES.index(name) for name in classes_with_statistics]).repeat(20)
    descriptors = torch.eye(3)[labels].repeat(1, 3) / 3**0.5 + 0.03 * torch.randn(len(labels), 9)
    statistics = ClassStatistics(0, [3, 3, 3]).add_classes(range(labels[0], 3), descriptors, labels)
    res5 = torch.eye(3)[[CLASS_NAMES.index(name) for name in cell_classes]].T[None, :, None]
    backbone_maps = tuple(res5.repeat_interleave(n, 2).repeat_interleave(n, 3) for n in (4, 2, 1))
    row_features = torch.eye(len(cell_classes)).repeat_interleave(CELL_SIZE, 0)
    queries = [*base_queries, (student_mask, "train")]
    embeddings = [[4.0 if cell == "#" else -4.0 for cell in mask] for mask, _ in queries]
    scores = [[*(0.99 * (name == label) for name in CLASS_NAMES), 0.01] for _, label in queries]
    probabilities, logits = rescore_queries(
        QueryPredictions(torch.tensor([scores]), torch.tensor([embeddings])),
        PixelDecoderOutput((), row_features.expand(1, CELL_SIZE, -1, -1), backbone_maps),
        statistics,
        num_student_queries=1,
        is_student_class=torch.tensor([False, False, True]),
        is_thing=torch.tensor([False, True, True]),
        score_threshold=0.5,
    )
    torch.testing.assert_close(probabilities.sum(-1), torch.ones(1, len(queries)))
    binary_masks = (logits[0, 0, ::CELL_SIZE].T > 0).tolist()
    masks = ["".join(".#"[is_inside] for is_inside in row) for row in binary_masks]
    pairs = zip(masks, probabilities[0].argmax(-1).tolist(), strict=True)
    return [(mask, CLASS_NAMES[label]) for mask, label in pairs if label < len(CLASS_NAMES)]


@pytest.mark.parametrize("classes_with_statistics", [CLASS_NAMES, ["train"]])
def test_proposal_on_base_class_object_is_rejected(classes_with_statistics):
    base_queries = [("#.", "ground"), (".#", "bus")]
    actual = run_arbitration(["ground", "bus"], base_queries, ".#", classes_with_statistics)
    assert actual == base_queries


def test_verified_proposal_replaces_high_score_base_thing():
    actual = run_arbitration(["ground", "train"], [("#.", "ground"), (".#", "bus")], ".#")
    assert actual == [("#.", "ground"), (".#", "train")]


def test_base_query_on_new_class_object_is_relabelled_without_proposal():
    actual = run_arbitration(["ground", "train"], [(".#", "bus")], "#.")
    assert actual == [(".#", "train")]


def test_base_thing_without_statistics_is_not_replaced():
    actual = run_arbitration(["ground", "train"], [(".#", "bus")], ".#", ["train"])
    assert actual == [(".#", "bus"), (".#", "train")]


@pytest.mark.parametrize("classes_with_statistics", [CLASS_NAMES, ["train"]])
def test_verified_proposal_is_subtracted_from_base_stuff(classes_with_statistics):
    cell_classes = ["ground", "train", "train"]
    actual = run_arbitration(cell_classes, [("###", "ground")], ".##", classes_with_statistics)
    assert actual == [("#..", "ground"), (".##", "train")]
