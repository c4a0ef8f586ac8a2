"""Tests of `Criterion`: its matching, losses and gradients, with transformers as the reference."""

import pytest
import torch
import torch.nn.functional as F
from transformers import Mask2FormerConfig
from transformers.models.mask2former.modeling_mask2former import Mask2FormerLoss

from adapt.config import get_config
from adapt.modeling.criterion import Criterion
from adapt.structures import QueryOutputs, Target, TargetBatch

NUM_LAYERS, NUM_QUERIES, NUM_CLASSES, NUM_POINTS = 3, 6, 4, 200


def build_batch(target_counts, embedding_scale=1.0):
    """Return random outputs, mask features and targets, with one image per target count."""
    shape = NUM_LAYERS, len(target_counts), NUM_QUERIES
    outputs = QueryOutputs(
        torch.randn(*shape, NUM_CLASSES + 1, requires_grad=True),
        (embedding_scale * torch.randn(*shape, 8)).requires_grad_(),
    )
    targets = []
    for target_count in target_counts:
        block_ids = torch.randperm(12).remainder(target_count + 1).view(3, 4).short()
        segment_map = block_ids.kron(torch.ones(8, 8).short())
        targets.append(Target(segment_map, torch.randint(NUM_CLASSES, (target_count,))))
    mask_features = torch.randn(len(target_counts), 6, 8, 8, requires_grad=True)
    return outputs, mask_features, TargetBatch.from_list(targets, min_length=16)


def build_criterion(**overrides):
    overrides["TRAIN_NUM_POINTS"] = NUM_POINTS
    return Criterion(get_config({"MODEL": {"MASK_FORMER": overrides}}))


def compute_gradients(losses, outputs, mask_features):
    inputs = outputs.class_logits, outputs.mask_embeddings, mask_features
    return torch.autograd.grad(sum(losses.values()), inputs)


@pytest.mark.parametrize(
    "target_counts", [(3, 5), (0, 2), (9, 1)], ids=["typical", "empty", "more_than_queries"]
)
@pytest.mark.parametrize("mode", ["trimmed", "padded", "chunked"])
def test_matching_losses_and_gradients_match_transformers(target_counts, mode, monkeypatch):
    if mode == "padded":  # as in a CUDA graph
        monkeypatch.setattr("adapt.modeling.criterion.allows_dynamic_shapes", lambda _: False)
    if mode == "chunked":
        monkeypatch.setattr("adapt.ops.dispatch.CPU_CHUNK_VALUES", 1)
    outputs, mask_features, target_batch = build_batch(target_counts)
    criterion = build_criterion()
    points = criterion.sample_point_coords(len(target_counts), mask_features.device)
    monkeypatch.setattr(criterion, "sample_point_coords", lambda *_: points)
    actual, match = criterion(outputs, mask_features, target_batch)

    config = Mask2FormerConfig(num_labels=NUM_CLASSES, train_num_points=NUM_POINTS)
    reference_criterion = Mask2FormerLoss(config, {})
    matcher, expected_indices = reference_criterion.matcher, []
    matcher.cost_class, matcher.cost_mask, matcher.cost_dice = 2, 5, 5
    matcher.register_forward_hook(lambda _, __, indices: expected_indices.append(indices))
    # transformers samples its points with `torch.rand`, which is patched to return the same ones.
    pair_counts = torch.tensor(target_counts).clamp(max=NUM_QUERIES)
    pair_points = [coords.repeat_interleave(pair_counts, dim=0) for coords in points[1:]]
    rand_results = iter([*points.matching.split(1), *pair_points] * NUM_LAYERS)
    monkeypatch.setattr(torch, "rand", lambda *_, **__: next(rand_results))
    targets = target_batch.to_list()
    target_masks = [
        F.one_hot(target.segment_map.long(), target_count + 1).permute(2, 0, 1)[1:].float()
        for target, target_count in zip(targets, target_counts, strict=True)
    ]
    target_classes = [target.classes for target in targets]
    expected = dict.fromkeys(actual, 0)
    for class_logits, embeddings in zip(outputs.class_logits, outputs.mask_embeddings, strict=True):
        mask_logits = torch.einsum("bqm,bhwm->bqhw", embeddings, mask_features)
        losses = reference_criterion(mask_logits, class_logits, target_masks, target_classes)
        expected["loss_ce"] += 2 * losses["loss_cross_entropy"]
        expected["loss_mask"] += 5 * losses["loss_mask"]
        expected["loss_dice"] += 5 * losses["loss_dice"]

    for layer, layer_indices in enumerate(expected_indices):
        for image_index, (query_indices, target_indices) in enumerate(layer_indices):
            is_valid = match.is_valid[image_index, layer]
            assert match.queries[image_index, layer, is_valid].tolist() == query_indices.tolist()
            assert match.targets[image_index, layer, is_valid].tolist() == target_indices.tolist()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        compute_gradients(actual, outputs, mask_features),
        compute_gradients(expected, outputs, mask_features),
    )


def test_batch_without_targets_has_gradients_for_all_inputs():
    outputs, mask_features, targets = build_batch((0, 0))
    losses, _ = build_criterion()(outputs, mask_features, targets)
    assert losses["loss_mask"] == losses["loss_dice"] == 0 < losses["loss_ce"]
    # DDP deadlocks if a parameter is absent from one rank's autograd graph.
    gradients = compute_gradients(losses, outputs, mask_features)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_losses_are_finite_for_large_fp16_features():
    outputs, mask_features, targets = build_batch((3, 2), embedding_scale=6e4)
    losses, _ = build_criterion()(outputs, (1e4 * mask_features).half(), targets)
    assert all(loss.isfinite() for loss in losses.values())


def test_only_last_layer_has_gradient_without_deep_supervision():
    outputs, mask_features, targets = build_batch((3, 2))
    losses, _ = build_criterion(DEEP_SUPERVISION=False)(outputs, mask_features, targets)
    sum(losses.values()).backward()
    assert [bool(gradient.any()) for gradient in outputs.class_logits.grad] == [False, False, True]
