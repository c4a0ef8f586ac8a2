"""Tests of SimCIS's published settings, its pseudo-labels and voting, and its older checkpoints."""

import math

import pytest
import torch

from adapt.checkpoint.compatibility import get_training_config
from adapt.checkpoint.migration import migrate_contents
from adapt.config import get_config, load_config, load_preset_overrides
from adapt.continual import Lesson
from adapt.continual.decoders import run_decoder
from adapt.errors import InputError
from adapt.methods import SimCIS
from adapt.methods.simcis.decoder import SelectionDecoder, build_anchors
from adapt.methods.simcis.losses import selection_loss
from adapt.methods.simcis.method import merge_same_class_targets
from adapt.modeling.pixel_decoder import build_feature_levels
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.structures import ImageSizes, PixelDecoderOutput, QueryOutputs, Target, TargetBatch

# With these mask features of a 1 x 8 image, a mask embedding equals its mask logits.
IDENTITY_FEATURES = torch.eye(8).view(1, 1, 8, 8)
SMALL_DECODER = {
    "MODEL.MASK_FORMER": {"HIDDEN_DIM": 32, "DIM_FEEDFORWARD": 32, "DEC_LAYERS": 2},
    "MODEL.SEM_SEG_HEAD.MASK_DIM": 8,
}


def build_outputs(mask_logits, sigmoids):
    """Return one layer's outputs for one image, from [Q, 8] logits and [Q, K] sigmoids."""
    class_logits = torch.tensor([[*row, 1e-6] for row in sigmoids]).logit()
    return QueryOutputs(class_logits[None, None], torch.tensor([[mask_logits]]).float())


def compute_pseudo_labels(outputs, **simcis_values):
    """Return the segment map and the classes of an image that has no labels."""
    empty_target = Target(torch.zeros(1, 8).short(), torch.zeros(0).long())
    lesson = Lesson(None, TargetBatch.from_list([empty_target]), None, teacher_outputs=outputs)
    sizes = ImageSizes._make([(1, 8)] * 3)
    masks = LazyMaskBatch(outputs.mask_embeddings[-1], IDENTITY_FEATURES, sizes)
    (target,) = SimCIS(get_config({"CONT.SIMCIS": simcis_values})).targets(lesson, masks).to_list()
    return target.segment_map[0].tolist(), target.classes.tolist()


def build_features():
    levels = [torch.randn(1, size, size, 32) for size in (1, 2, 4)]
    return build_feature_levels(levels, torch.randn(1, 8, 8, 8))


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("ade20k/100-10", (4, 0.35, False, 1, None)),
        ("ade20k_semantic/100-10", (2, 0, True, 1, 4)),
        ("ade20k_semantic/100-5", (2, 0, True, 3, 2)),
        ("ade20k_semantic/100-50", (2, 0, True, 1, None)),
        ("voc_semantic/15-1", (2, 0, True, 1, 4)),
    ],
)
def test_preset_has_published_recipe_of_protocol(protocol, expected):
    method = SimCIS(load_config(f"{protocol}/step1.yaml", load_preset_overrides("simcis")))
    assert method.teacher_vote_iou == 1
    assert expected == (
        method.class_weight,
        method.teacher_threshold,
        method.uses_semantic_pseudo_labels,
        method.num_virtual_queries,
        method.last_layer_temperature if method.distills_last_layer else None,
    )


@pytest.mark.parametrize(("step_count", "expected"), [(1, 0.5), (2, 0.01)])
def test_preset_has_a_prior_only_for_added_classes(step_count, expected):
    cfg = load_config("demo/step0.yaml", load_preset_overrides("simcis"))
    cfg.MODEL.CLASSES = [[{}]] * step_count
    actual = SelectionDecoder(cfg, step_count).classifier.bias[step_count - 1].sigmoid()
    assert actual.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [("PRIOR_PROBABILITY", 0), ("PRIOR_PROBABILITY", 1), ("LAST_LAYER_TEMPERATURE", 0)],
)
def test_invalid_value_error_names_key(name, value):
    cfg = get_config({f"CONT.SIMCIS.{name}": value})
    with pytest.raises(InputError, match=f"CONT.SIMCIS.{name} must be"):
        SimCIS(cfg).decoder(cfg, [1])


def test_anchors_are_smallest_on_coarsest_level():
    expected = torch.tensor([0.05] + [0.1] * 4 + [0.2] * 16)
    torch.testing.assert_close(build_anchors(build_features())[:, 2:].T, expected.expand(2, -1))


def test_selection_loss_divides_logits_by_temperature():
    teacher_logits = 4 * torch.tensor([[[0.75, 0.25]]]).log()
    student_logits = 4 * torch.tensor([[[0.6, 0.4]]]).log()
    expected = 0.75 * math.log(0.75 / 0.6) + 0.25 * math.log(0.25 / 0.4)
    assert selection_loss(student_logits, teacher_logits, 4) == pytest.approx(expected, rel=1e-4)


def test_semantic_pseudo_labels_rank_by_sigmoid_and_merge_by_class():
    left, middle, right = [9] * 2 + [-9] * 6, [-9] * 2 + [9] * 3 + [-9] * 3, [-9] * 5 + [9] * 3
    # The last query has the higher sigmoid of the two on the right, but the lower softmax.
    outputs = build_outputs(
        [left, middle, right, right], [[0.9, 0.01], [0.2, 0.01], [0.5, 0.01], [0.59, 0.6]]
    )
    actual = compute_pseudo_labels(outputs, TEACHER_THRESHOLD=0, SEMANTIC_PSEUDO_LABELS=True)
    assert actual == ([1] * 5 + [2] * 3, [0, 1])
    actual = compute_pseudo_labels(outputs, TEACHER_THRESHOLD=0)
    assert actual == ([1] * 2 + [2] * 3 + [3] * 3, [0, 0, 0])


def test_merging_keeps_labelled_instances_and_padding():
    targets = TargetBatch.from_list(
        [
            Target(torch.tensor([[1, 2, 3, 4, 5, 0]]).short(), torch.tensor([7, 7, 0, 3, 0])),
            Target(torch.tensor([[0, 0, 0, 0, 0, 1]]).short(), torch.tensor([7])),
        ]
    )
    segment_map, classes, num_targets = merge_same_class_targets(targets, torch.tensor([2, 1]))
    assert segment_map[:, 0].tolist() == [[1, 2, 3, 4, 3, 0], [0, 0, 0, 0, 0, 1]]
    assert classes.tolist() == [[7, 7, 0, 3, 0], [7, 0, 0, 0, 0]]
    assert num_targets.tolist() == [4, 1]


def test_teacher_voting_recovers_object_that_duplicate_queries_divide():
    mask_logits = [[4] * 3 + [2] * 3 + [-9] * 2, [2] * 3 + [4] * 3 + [-9] * 2]
    outputs = build_outputs(mask_logits, [[0.4, 0.01], [0.5, 0.01]])
    assert compute_pseudo_labels(outputs) == ([0] * 8, [])
    assert compute_pseudo_labels(outputs, TEACHER_VOTE_IOU=0.5) == ([1] * 6 + [0] * 2, [0])


@pytest.mark.parametrize(
    ("is_legacy", "expected_logit"), [(False, (0.9 * -4 + 0.16 * 4) / 1.06), (True, 0)]
)
def test_voting_weights_masks_by_sigmoid(is_legacy, expected_logit, monkeypatch):
    simcis_values = {"SCORE_THRESHOLD": 0.15, "LEGACY_DECODER": is_legacy}
    cfg = get_config(SMALL_DECODER | {"CONT": {"VOTE_IOU": 0.5, "SIMCIS": simcis_values}})
    decoder = SelectionDecoder(cfg, 1)
    mask_logits = [[4] * 4 + [-4] * 4, [4] * 5 + [-4] * 3, [-4] * 5 + [4] * 3, [4] * 8]
    outputs = build_outputs(mask_logits, [[0.9], [0.16], [0.16], [0.14]])
    monkeypatch.setattr(decoder, "forward", lambda _: outputs)
    prediction, _ = run_decoder(decoder, PixelDecoderOutput((), IDENTITY_FEATURES), 0.5)
    assert prediction.probabilities[0].tolist() == [[1, 0], [0, 1], [1, 0], [0, 1]]
    assert prediction.mask_embeddings[0, 0, 4].item() == pytest.approx(expected_logit, abs=1e-5)


@pytest.mark.parametrize(
    ("version", "config", "expected_sizes"),
    [
        (1, {"CONT.METHOD": "simcis"}, [0.2, 0.05]),
        (2, {"CONT.METHOD": "simcis"}, [0.2, 0.05]),
        (2, {"CONT.METHOD": "adapt_plus", "MODEL.FROZEN_METHOD": "simcis"}, [0.2, 0.05]),
        (3, {"CONT.METHOD": "simcis"}, [0.05, 0.2]),
    ],
)
def test_checkpoint_keeps_anchors_that_it_was_trained_with(version, config, expected_sizes):
    contents = {"format_version": version, "config": config, "classes": [[], []], "model": {}}
    decoder = SelectionDecoder(get_config(SMALL_DECODER | migrate_contents(contents)["config"]), 1)
    outputs = decoder(build_features(), torch.tensor([[0, 20]]))  # the coarsest and finest levels
    assert outputs.boxes[0, 0, :, 2].tolist() == pytest.approx(expected_sizes)


@pytest.mark.parametrize(("method", "expected"), [("adapt", False), ("simcis", True)])
def test_simcis_keys_describe_only_its_own_training(method, expected):
    cfg = get_config({"CONT.TASK": 1, "CONT.METHOD": method})
    assert ("CONT.SIMCIS.TEACHER_THRESHOLD" in get_training_config(cfg)) == expected
