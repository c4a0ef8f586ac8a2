"""Tests of chunked postprocessing, against Mask2Former's algorithms on full-size masks."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as rle

from adapt.modeling.postprocessing.panoptic import assign_queries, panoptic_inference
from adapt.modeling.postprocessing.semantic_instance import (
    compute_class_map,
    instance_inference,
    semantic_inference,
)
from adapt.ops import lazy_masks
from adapt.ops.lazy_masks import LazyMaskBatch, LazyMasks
from adapt.structures import ImageSizes

IS_THING = [True, False, True, False]
given_random_inputs = given(
    seed=st.integers(0, 10**6),
    image_size=st.tuples(st.integers(9, 32), st.integers(9, 64)),
    output_size=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    softmax_group_size=st.sampled_from([0, 0, 15]),
)


def generate_queries(seed, image_size, output_size, softmax_group_size):
    """Return class probabilities, lazy masks, and the mask logits of Mask2Former's resizing."""
    torch.manual_seed(seed)
    probabilities, embeddings = (3 * torch.randn(30, 5)).softmax(-1), torch.randn(30, 6)
    features = F.interpolate(torch.randn(1, 6, 3, 4), (8, 16), mode="bicubic")[0].permute(1, 2, 0)
    logits = torch.einsum("qm,hwm->qhw", embeddings, features)[None]
    logits = F.interpolate(logits, (32, 64), mode="bilinear")[..., : image_size[0], : image_size[1]]
    logits = F.interpolate(logits, output_size, mode="bilinear")[0]
    if softmax_group_size:
        groups = logits.split(softmax_group_size)
        logits = torch.cat([group.double().softmax(0).logit() for group in groups])
    image_sizes = ImageSizes((32, 64), image_size, output_size)
    masks = LazyMasks(embeddings, features, image_sizes, softmax_group_size)
    return probabilities, masks, logits.float()


@given_random_inputs
def test_panoptic_inference_matches_reference(seed, image_size, output_size, softmax_group_size):
    probabilities, masks, logits = generate_queries(
        seed, image_size, output_size, softmax_group_size
    )
    scores, labels = probabilities.max(-1)
    keep = (labels < 4) & (scores > 0.85)
    mask_probs = logits[keep].sigmoid()
    expected_id_map, expected_classes = torch.zeros(output_size, dtype=torch.int32), []
    for query_index, label in enumerate(labels[keep].tolist()):
        is_assigned = (scores[keep, None, None] * mask_probs).argmax(0) == query_index
        is_inside = mask_probs[query_index] >= 0.5
        if (is_assigned & is_inside).any() and int(is_assigned.sum()) / int(is_inside.sum()) >= 0.3:
            if IS_THING[label] or label not in expected_classes:
                expected_classes.append(label)
            expected_id_map[is_assigned & is_inside] = (
                len(expected_classes) if IS_THING[label] else expected_classes.index(label) + 1
            )

    mask_batch = LazyMaskBatch(
        masks.embeddings[None], masks.features[None], masks.image_sizes, softmax_group_size
    )
    assignment = assign_queries(probabilities[None], mask_batch, 0.85)
    ((id_map, segments),) = panoptic_inference(assignment, torch.tensor(IS_THING), 0.3).to_list()
    assert torch.equal(id_map, expected_id_map)
    assert [segment["category_id"] for segment in segments] == expected_classes


@given_random_inputs
def test_semantic_inference_matches_reference(seed, image_size, output_size, softmax_group_size):
    probabilities, masks, logits = generate_queries(
        seed, image_size, output_size, softmax_group_size
    )
    expected_scores = torch.einsum("qc,qhw->chw", probabilities[:, :-1], logits.sigmoid())
    actual_scores = semantic_inference(probabilities, masks)
    torch.testing.assert_close(actual_scores, expected_scores, atol=1e-4, rtol=1e-4)
    class_map = compute_class_map(probabilities, masks)
    selected_scores = expected_scores.gather(0, class_map.long()[None])[0]
    torch.testing.assert_close(selected_scores, expected_scores.amax(0))


def test_class_map_keeps_a_class_that_wins_only_where_two_masks_overlap():
    probabilities = torch.tensor([[0.5, 0, 0.4, 0.05, 0.05], [0, 0.5, 0.4, 0.05, 0.05]])
    features = torch.tensor([[[9.0, -9]] * 10 + [[9, 9]] + [[-9, 9]] * 9])
    masks = LazyMasks(torch.eye(2), features, ImageSizes(*[(1, 20)] * 3))
    assert compute_class_map(probabilities, masks).tolist() == [[0] * 10 + [2] + [1] * 9]


@given_random_inputs
def test_instance_inference_matches_reference(seed, image_size, output_size, softmax_group_size):
    probabilities, masks, logits = generate_queries(
        seed, image_size, output_size, softmax_group_size
    )
    scores, flat_indices = probabilities[:, :-1].flatten().topk(100)
    is_thing = flat_indices % 2 == 0
    detections = instance_inference(probabilities, masks, IS_THING)
    for detection, score, flat_index in zip(
        detections, scores[is_thing], flat_indices[is_thing], strict=True
    ):
        query_logits = logits[flat_index // 4]
        mask = torch.from_numpy(rle.decode(detection["segmentation"])).bool()
        assert (query_logits[mask != (query_logits > 0)].abs() < 1e-4).all()
        assert detection["category_id"] == flat_index % 4
        expected_score = score * query_logits[mask].sigmoid().mean().nan_to_num()
        assert abs(detection["score"] - expected_score) < 1e-4


def test_concatenated_logit_chunks_match_full_size_logits(monkeypatch):
    _, masks, expected = generate_queries(0, (30, 50), (77, 41), 0)
    monkeypatch.setattr(lazy_masks, "split_into_chunks", lambda x, values_per_row: x.split(5))
    actual = torch.zeros_like(expected)
    for rows, chunk in masks.iter_logit_chunks(slice(None)):
        actual[:, rows] = chunk.transpose(0, 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
