"""Tests of the fusion of independent heads, on masks of one row."""

import pytest
import torch

from adapt.data.augmentation import get_resized_shape
from adapt.methods.adapt_plus.head_fusion import (
    HeadQueries,
    concatenate_queries,
    correct_masks,
    fuse_heads,
)
from adapt.methods.adapt_plus.resizing import resample_masks, resize_input
from adapt.structures import ImageSizes

GROUND, BUS, TRAIN = range(3)
IS_THING = torch.tensor([False, True, True])


def build_query(mask, label, score, posteriors, similarity=1.0, has_statistics=True):
    """Return a head with one query and one class. `mask` has "#" for each foreground pixel."""
    one_hot = torch.eye(3)[None, label]
    return HeadQueries(
        one_hot * score,
        torch.tensor([[1 - score]]),
        torch.tensor([[[4.0 if pixel == "#" else -4.0 for pixel in mask]]]),
        torch.tensor([posteriors]),
        torch.full((1, 3), similarity),
        torch.zeros(1),
        one_hot.bool(),
        torch.tensor([has_statistics]),
        torch.tensor([True]),
        torch.tensor([[0.5, 0.5]]),
    )


def fuse_queries(*heads, is_shared_class=None):
    queries = concatenate_queries(heads)._replace(head_indices=torch.arange(len(heads)))
    fused = fuse_heads(queries, IS_THING, is_shared_class, is_vit=True)
    masks = ["".join(".#"[x > 0] for x in row) for (row,) in fused.mask_logits.tolist()]
    assert (fused.class_scores.sum(-1) + fused.no_object[:, 0]).tolist() == pytest.approx(
        [1] * len(heads)
    )
    return fused.class_scores.amax(-1).tolist(), masks


def test_statistics_choose_between_two_confident_heads():
    posteriors = [0.0, 0.9, 0.1]
    scores, _ = fuse_queries(
        *(build_query("##..", label, 1.0, posteriors) for label in (BUS, TRAIN))
    )
    assert scores == pytest.approx([0.9, 0.1])


@pytest.mark.parametrize(("similarity", "expected"), [(1.0, 0.9), (0.2, 0.0)])
def test_unclaimed_mask_is_suppressed_only_if_it_is_unlike_its_class(similarity, expected):
    posteriors = [0.0, 0.0, 1.0]
    bus = build_query("##..", BUS, 0.9, posteriors, similarity)
    scores, _ = fuse_queries(bus, build_query("...#", TRAIN, 0.9, posteriors))
    assert scores == pytest.approx([expected, 0.9], abs=0.01)


def test_heads_of_one_class_vote():
    posteriors = [0.0, 1.0, 0.0]
    heads = [
        build_query(mask, BUS, score, posteriors)
        for mask, score in [("###.", 0.4), ("##..", 0.3), ("...#", 0.2)]
    ]
    scores, masks = fuse_queries(*heads, is_shared_class=torch.tensor([False, True, False]))
    assert scores == pytest.approx([0.7, 0, 0.2]) and masks[0] == "###."


@pytest.mark.parametrize(("train_score", "expected"), [(0.9, "###."), (0.3, "####")])
@pytest.mark.parametrize("has_statistics", [True, False])
def test_accepted_thing_is_subtracted_from_stuff(has_statistics, train_score, expected):
    posteriors = [0.0, 0.0, 1.0]
    ground = build_query("####", GROUND, 1.0, posteriors, has_statistics=has_statistics)
    scores, masks = fuse_queries(ground, build_query("...#", TRAIN, train_score, posteriors))
    assert scores[0] == pytest.approx(1 - has_statistics * train_score / 4) and masks[0] == expected


@pytest.mark.parametrize(
    ("label", "expected"), [(BUS, [True, False, True]), (GROUND, [False, True, True])]
)
def test_correction_changes_only_uncertain_pixels_of_things(label, expected):
    logits = torch.tensor([-1.0, 1.0, 9.0]).repeat_interleave(4).expand(1, 4, -1)
    query = build_query("", label, 0.9, [0.0] * 3)._replace(mask_logits=logits)
    cell_posteriors = torch.eye(3)[[label, TRAIN, TRAIN]][None]
    actual = correct_masks(query, cell_posteriors, IS_THING).mask_logits
    assert (actual[0, 0, [0, 6, 11]] > 0).tolist() == expected


@pytest.mark.parametrize("size", [(448, 448), (336, 448), (448, 3), (97, 401)])
@pytest.mark.parametrize("limits", [(256, 256), (100, 300)])
def test_resized_input_has_the_size_of_the_mapper(size, limits):
    image = resize_input({"image": torch.zeros(3, *size, dtype=torch.uint8)}, limits)["image"]
    assert image.shape[1:] == get_resized_shape(size, *limits)


def test_resampled_mask_covers_the_same_part_of_the_image():
    source = ImageSizes((64, 96), (48, 80), (0, 0))
    target = ImageSizes((96, 160), (96, 160), (0, 0))
    logits = -torch.ones(1, 16, 24)
    logits[:, :6, 10:20] = 1  # the top right quarter of the image
    expected = torch.zeros(1, 24, 40, dtype=torch.bool)
    expected[:, :12, 20:38] = True  # beyond that column, the source's padding is blended in
    assert torch.equal(resample_masks(logits, source, target)[..., :38] > 0, expected[..., :38])
