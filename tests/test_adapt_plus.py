"""Tests of ADAPT+: query voting, IoU-aware targets, pseudo-labels and weight averaging."""

from math import log
from types import SimpleNamespace

import pytest
import torch

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint
from adapt.continual import Lesson
from adapt.continual.iou_aware_loss import iou_aware_class_loss
from adapt.continual.query_voting import merge_overlapping_queries
from adapt.engine.build import build_model
from adapt.errors import InputError
from adapt.structures import (
    MatchIndices,
    PixelDecoderOutput,
    QueryOutputs,
    QueryPredictions,
    Target,
    TargetBatch,
)
from adapt.workflows.protocol_runner import run_protocol

# With these mask features of a 1 x 6 image, a mask embedding equals its mask logits.
IDENTITY_FEATURES = torch.eye(6).view(1, 1, 6, 6)


def build_predictions(*queries):
    """Each query is a mask string, with "#" for foreground, followed by one score per class."""
    mask_logits = [[4.0 if pixel == "#" else -4.0 for pixel in mask] for mask, *_ in queries]
    probabilities = [[*scores, 1 - sum(scores)] for _, *scores in queries]
    return QueryPredictions(torch.tensor([probabilities]), torch.tensor([mask_logits]))


def build_step_model(run, step):
    return build_model(load_checkpoint(run.get_final_checkpoint_path(step)).cfg).cpu()


@pytest.fixture(scope="module")
def adapt_plus_run(trained_run, make_overrides, tmp_path_factory):
    overrides = make_overrides(tmp_path_factory.mktemp("adapt_plus"), "CONT.METHOD", "adapt_plus")
    return run_protocol("demo", overrides, base_path=trained_run.get_final_checkpoint_path(0))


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


def test_voting_is_enabled_by_default_in_adapt_plus_but_not_adapt(adapt_plus_run, trained_run):
    assert Predictor(adapt_plus_run.get_final_checkpoint_path(2)).model.vote_iou == 0.5
    assert Predictor(trained_run.get_final_checkpoint_path(2)).model.vote_iou == 1


@pytest.mark.parametrize(
    ("mask", "label_weight"), [("####..", 1), ("###...", 1), ("#...#.", 0.2 / 0.6)]
)
def test_class_target_is_scaled_by_mask_iou(mask, label_weight):
    probabilities, embeddings = build_predictions((mask, 0.2, 0.5), ("......", 0.1, 0.1))
    target = Target(torch.tensor([[1, 1, 1, 1, 0, 0]], dtype=torch.int16), torch.tensor([1]))
    pixel_centers = torch.tensor([[[(x + 0.5) / 6, 0.5] for x in range(6)]])
    indices = torch.zeros(1, 1, 1, dtype=torch.int64)
    match = MatchIndices(torch.tensor([[[1, 2]]]), indices, indices, is_valid=indices == 0)
    outputs = QueryOutputs(probabilities.log()[None], embeddings[None])
    loss = iou_aware_class_loss(
        outputs, IDENTITY_FEATURES, TargetBatch.from_list([target]), match, pixel_centers, 0.1
    )
    expected = -(label_weight * log(0.5) + (1 - label_weight) * log(0.3) + 0.1 * log(0.8)) / 1.1
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_training_updates_all_student_tensors_and_no_others(adapt_plus_run):
    base_weights, final_weights = (
        load_checkpoint(adapt_plus_run.get_final_checkpoint_path(step)).weights for step in (0, 2)
    )
    added_keys = final_weights.keys() - base_weights.keys()
    assert {key.split(".")[0] for key in added_keys} == {"base_decoder"}
    assert torch.equal(final_weights["statistics.means"][:6], base_weights["statistics.means"])
    for key, base_tensor in base_weights.items():
        if key.startswith("statistics."):
            continue
        assert torch.equal(final_weights[key], base_tensor) != key.startswith("decoder."), key
        assert torch.equal(final_weights.get(f"base_{key}", base_tensor), base_tensor)


@pytest.mark.parametrize(("pseudo_label_count", "student_weight"), [(0, 0.5), (2, 0.7), (9, 1.0)])
def test_student_averaging_weight_increases_with_pseudo_label_count(
    adapt_plus_run, pseudo_label_count, student_weight, monkeypatch
):
    model = build_step_model(adapt_plus_run, 2)
    previous_weights = load_checkpoint(adapt_plus_run.get_final_checkpoint_path(1)).weights
    model.load_previous_step(previous_weights, "step 1")
    model.statistics = model.build_statistics(8)
    model.statistics.counts[:] = 10
    for decoder, value in ((model.teacher, 0), (model.decoder, 1)):
        for tensor in decoder.state_dict().values():
            tensor.fill_(value)
    classes = torch.tensor([7] + [6] * pseudo_label_count)
    targets = TargetBatch.from_list([Target(torch.zeros(1, 1, dtype=torch.int16), classes)])
    monkeypatch.setattr(model, "prepare_batch", lambda _: Lesson(None, targets, None))
    step_context = SimpleNamespace(
        step_dataset=SimpleNamespace(current_labels=[7]), load_examples=lambda _: [{}]
    )
    model.method.finish_step(model, step_context)
    assert model.decoder.norm.bias.unique().tolist() == pytest.approx([student_weight])
    expected_bias = [student_weight] * 7 + [1, student_weight]  # the teacher has no class 7
    assert model.decoder.classifier.bias.tolist() == pytest.approx(expected_bias)


def test_teacher_exists_only_after_first_incremental_step(adapt_plus_run):
    assert build_step_model(adapt_plus_run, 1).teacher is None
    assert build_step_model(adapt_plus_run, 2).teacher is not None


def test_pseudo_labels_are_incremental_classes_of_fused_teacher(adapt_plus_run, monkeypatch):
    model = build_step_model(adapt_plus_run, 2)
    # The first two queries are duplicates. The third is a false positive on base class 2.
    queries = ("##....", 0.3), ("##....", 0.4), ("..##..", 0.6)
    teacher_predictions = build_predictions(*[(mask, *[0] * 6, score) for mask, score in queries])
    base_predictions = build_predictions(("..##..", 0, 0, 0.9, 0, 0, 0))
    monkeypatch.setattr(model.teacher, "predict", lambda _: teacher_predictions)
    monkeypatch.setattr(model.base_decoder, "predict", lambda _: base_predictions)
    features = PixelDecoderOutput((), IDENTITY_FEATURES)
    monkeypatch.setattr(model, "extract_features", lambda _: features)
    monkeypatch.setattr("adapt.modeling.inputs.get_padded_size", lambda _: (1, 6))
    ground_truth = Target(torch.tensor([[0, 0, 0, 0, 1, 1]], dtype=torch.int16), torch.tensor([7]))
    batch = [{"image": torch.zeros(3, 1, 6), "target": ground_truth}]
    (target,) = model.prepare_batch(batch).targets.to_list()
    assert target.segment_map.tolist() == [[2, 2, 0, 0, 1, 1]]
    assert target.classes.tolist() == [7, 6]


def test_fusion_other_than_qlf_raises_input_error(adapt_plus_run):
    with pytest.raises(InputError, match=r"needs CONT\.FUSION qlf"):
        Predictor(adapt_plus_run.get_final_checkpoint_path(2), {"CONT.FUSION": "none"})
