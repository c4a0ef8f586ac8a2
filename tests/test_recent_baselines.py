"""BalConpas and SimCIS: their losses against values worked by hand, and whole protocols."""

import json
import math

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert, generalized_box_iou

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint
from adapt.config import get_config, load_config, load_preset_overrides
from adapt.continual import Lesson
from adapt.methods import BalConpas, SimCIS
from adapt.methods.balconpas import backtrace_loss, balanced_class_loss, select_proportional_images
from adapt.methods.simcis.boxes import compute_target_boxes, giou_loss
from adapt.methods.simcis.decoder import SelectionDecoder, SelectionOutputs
from adapt.methods.simcis.losses import focal_loss, selection_loss
from adapt.methods.simcis.scores import compute_scores
from adapt.modeling.criterion import Criterion
from adapt.structures import PixelDecoderOutput, QueryOutputs, QueryPredictions, Target, TargetBatch
from adapt.workflows.protocol_runner import run_protocol


def read_losses(run, step):
    return json.loads((run.get_step_directory(step) / "metrics.json").read_text().splitlines()[-1])


def test_backtrace_loss_averages_selected_queries_and_sums_layers():
    student = torch.tensor([[1.0, 3.0], [2.0, 2.0], [9.0, 9.0]]).expand(2, 1, 3, 2)
    loss = backtrace_loss(student, torch.zeros(2, 1, 3, 2), torch.tensor([[True, True, False]]))
    assert loss == pytest.approx(2 * (5 + 4) / 2)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_balconpas_distils_queries_that_match_an_old_class(is_replayed):
    cfg = get_config({"CONT.BALCONPAS.MEMORY_IMAGES": 1, "MODEL.MASK_FORMER.TRAIN_NUM_POINTS": 16})
    # The queries predict the old class, the new class and "no object", with equal masks.
    class_logits, embeddings = 20 * torch.eye(3)[None, None], torch.zeros(1, 1, 3, 4)
    query_features = torch.tensor([2.0, 7, 9]).view(1, 1, 3, 1)
    student = QueryOutputs(class_logits, embeddings, query_features)
    lesson = Lesson(
        PixelDecoderOutput((), torch.zeros(1, 2, 2, 4)),
        TargetBatch.from_list([Target(torch.tensor([[1, 2]] * 2).short(), torch.tensor([0, 1]))]),
        QueryPredictions(torch.full((1, 3, 2), 0.5), embeddings[0]),
        teacher_outputs=student._replace(query_features=torch.zeros_like(query_features)),
        is_replayed=torch.tensor([is_replayed]),
    )
    assert BalConpas(cfg).losses(Criterion(cfg), lesson, student)["loss_kd"] == 5 * 2**2


def test_balanced_loss_moves_no_object_weight_off_replayed_images():
    probabilities = torch.tensor([[[0.5, 0.5], [0.9, 0.1]], [[0.8, 0.2], [0.75, 0.25]]])
    labels, is_replayed = torch.tensor([[[0, 1], [0, 1]]]), torch.tensor([True, False])
    # Two queries are unmatched and one is supervised, so its weight is 0.1 * 2 / 1.
    expected = -(math.log(0.5) + math.log(0.8) + 0.2 * math.log(0.25)) / (2 + 0.1 * 2)
    actual = balanced_class_loss(probabilities.log()[None], labels, is_replayed, 0.1)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_memory_selection_follows_class_proportions_in_each_stage():
    counts, target_counts = np.array([[4, 0], [0, 2], [2, 2], [0, 9], [1, 0]]), np.array([3, 1])
    is_old = np.array([True, True, False, False, False])
    actual = select_proportional_images(counts, target_counts, [(is_old, 1), (~is_old, 2)])
    assert np.flatnonzero(actual).tolist() == [0, 2]  # 6 and 2 segments


def test_selected_segments_are_renumbered():
    target = Target(torch.tensor([[0, 1, 2, 3]]), torch.tensor([7, 8, 9]))
    segment_map, classes = target.select_segments(torch.tensor([True, False, True]))
    assert (segment_map.tolist(), classes.tolist()) == ([[0, 1, 0, 2]], [7, 9])


@pytest.mark.parametrize("memory_size", [0, 7])
def test_balconpas_runs_from_a_shared_base(memory_size, make_overrides, trained_run, tmp_path):
    overrides = "CONT.METHOD", "balconpas", "CONT.BALCONPAS.MEMORY_IMAGES", memory_size
    overrides = make_overrides(tmp_path, *overrides, "SOLVER.BASE_LR", 1e-4)
    run = run_protocol("demo", overrides, trained_run.get_final_checkpoint_path(0))
    first, second = (
        load_checkpoint(run.get_final_checkpoint_path(step)).weights["method.memory"]
        for step in (1, 2)
    )
    assert len(first[:, 0].unique()) == len(second[:, 0].unique()) == memory_size
    assert not first[:, 1].any() and second[:, 1].any() == bool(memory_size)
    assert set(second[second[:, 1] == 0, 0].tolist()) <= set(first[:, 0].tolist())
    assert read_losses(run, 1)["loss_kd"] > 0


def test_focal_loss_has_no_positive_for_no_object():
    logits = torch.tensor([[0.8, 0.5], [0.1, 0.5]]).logit()
    negatives = 0.75 * (2 * 0.5**2 * -math.log(0.5) + 0.1**2 * -math.log(0.9))
    expected = 0.25 * 0.2**2 * -math.log(0.8) + negatives
    assert focal_loss(logits, torch.tensor([0, 2])) == pytest.approx(expected, rel=1e-5)


def test_selection_loss_sums_positions_over_old_classes():
    student, teacher = torch.tensor([1.0, 1.0, 9.0]), torch.tensor([0.75, 0.25]).log()
    expected = 3 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert selection_loss(student.expand(2, 3, 3), teacher.expand(2, 3, 2)) == pytest.approx(
        expected, rel=1e-5
    )


def test_scores_apply_the_threshold_before_the_softmax():
    scores = compute_scores(torch.tensor([[0.46, 0.4, 0.5], [0.2, 0.1, 0.5]]).logit(), 0.3)
    expected = [[1 / (1 + math.exp(-1)), 1 / (1 + math.e), 0], [0, 0, 1]]
    torch.testing.assert_close(scores, torch.tensor(expected))


def test_target_boxes_and_giou():
    segment_map = torch.tensor([[[1, 1, 0, 0], [0, 1, 0, 2]]])
    boxes = compute_target_boxes(TargetBatch(segment_map, torch.zeros(1, 3), torch.tensor([2])))[0]
    assert boxes.tolist() == [[0.25, 0.5, 0.5, 1], [0.875, 0.75, 0.25, 0.5], [0, 0, 0, 0]]
    boxes = torch.rand(6, 4) + 0.01
    corners = box_convert(boxes, "cxcywh", "xyxy")
    torch.testing.assert_close(
        giou_loss(boxes[:, None], boxes), 1 - generalized_box_iou(corners, corners)
    )


def test_queue_retains_the_latest_tokens():
    cfg = get_config({"MODEL.MASK_FORMER.HIDDEN_DIM": 32})
    cfg.MODEL.CLASSES = [[{}, {}]]
    method, outputs = SimCIS(cfg), SelectionOutputs(*[None] * 8)
    for start in (0, 90):
        tokens = (start + torch.arange(92.0)).view(1, 1, -1, 1).expand(1, 1, -1, 32)
        labels = torch.tensor([[0] * 90 + [1, 2]])
        method.update_state(None, outputs._replace(query_features=tokens, matched_labels=labels))
    assert method.queue_counts.tolist() == [180, 2]
    assert sorted(method.queues[0, :, 0].tolist()) == list(range(100, 180))
    assert method.queues[1, :3, 0].tolist() == [90, 180, 0]


def test_simcis_learns_and_retains_classes(make_overrides, synthetic_dataset, tmp_path):
    overrides = make_overrides(
        tmp_path,
        *("CONT.METHOD", "simcis", "CONT.SIMCIS.DISTILL_LAST_LAYER", True, "CONT.LR_FACTOR", 0.1),
        *("SOLVER.MAX_ITER", 0, "CONT.BASE_ITERS", 200, "CONT.ITERS_PER_CLASS", 5),
        *("CONT.SIMCIS.SCORE_THRESHOLD", 0.2, "MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD", 0.0),
        *("CONT.SIMCIS.TEACHER_VOTE_IOU", 0.5, "CONT.SIMCIS.SEMANTIC_PSEUDO_LABELS", True),
        *("SOLVER.BASE_LR", 0.002, "SOLVER.WARMUP_ITERS", 20),
    )
    run = run_protocol("demo", overrides)
    base_pq = [step["pq"]["base"] for step in run.load_results()["steps"]]
    assert base_pq[0] > 25 and base_pq[2] > 0.7 * base_pq[0]
    assert all(read_losses(run, 2)[f"loss_{name}"] > 0 for name in ("box", "giou", "kd", "virtual"))
    image_path = synthetic_dataset[1].parent.parent / "val" / "val_0001.png"
    assert Predictor(run.get_final_checkpoint_path(2))(image_path).segments


@pytest.mark.parametrize(("dataset", "expected"), [("ade20k", 0.3), ("ade20k_semantic", 0.0)])
def test_simcis_preset_selects_queries_only_by_their_sigmoid(dataset, expected):
    cfg = load_config(f"{dataset}/100-10/step0.yaml", load_preset_overrides("simcis"))
    assert SelectionDecoder(cfg, 100).score_threshold == expected
    assert cfg.MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD == 0
