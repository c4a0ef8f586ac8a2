"""Tests of the losses and teachers of MiB, PLOP and CoMFormer."""

from math import log, sqrt

import pytest
import torch

from adapt.checkpoint.serialization import load_checkpoint
from adapt.config import get_config, load_config, load_preset_overrides
from adapt.continual.distillation import adaptive_distillation_loss, unbiased_distillation_loss
from adapt.data.builtin import get_model_classes
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.dataset_mapper import build_inference_input
from adapt.engine.build import build_model
from adapt.methods import PLOP, Adapt, CoMFormer, MiB
from adapt.methods.mib import merge_old_classes
from adapt.methods.plop import local_pod_loss
from adapt.structures import Target

# Two queries. The teacher has one class, and the student has one additional class.
TEACHER_PROBS = torch.tensor([[[0.9, 0.1], [0.5, 0.5]]])
STUDENT_PROBS = torch.tensor([[[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]]])
KL_DIVERGENCES = (
    0.9 * log(0.9 / 0.6) + 0.1 * log(0.1 / 0.4),
    0.5 * log(0.5 / 0.2) + 0.5 * log(0.5 / 0.8),
)


def test_unbiased_distillation_merges_new_classes_into_no_object():
    actual = unbiased_distillation_loss(STUDENT_PROBS.log() + 3, TEACHER_PROBS)
    assert actual[0].tolist() == pytest.approx(KL_DIVERGENCES)


def test_adaptive_distillation_weights_queries_by_squared_objectness():
    expected = (0.81 * KL_DIVERGENCES[0] + 0.25 * KL_DIVERGENCES[1]) / (0.81 + 0.25)
    actual = adaptive_distillation_loss(STUDENT_PROBS.log(), TEACHER_PROBS)
    assert actual.item() == pytest.approx(expected)


def test_mib_merges_old_classes_into_no_object():
    actual = merge_old_classes(STUDENT_PROBS.log(), num_old_classes=1).softmax(-1)
    torch.testing.assert_close(actual, torch.tensor([[[0, 0.3, 0.7], [0, 0.3, 0.7]]]))


def test_local_pod_loss_equals_distance_of_cell_row_and_column_means():
    student_maps, teacher_maps = torch.randn(2, 3, 2, 8, 12)

    def pool_cells(x):
        cells = [cell for n in (1, 2, 4) for row in x.chunk(n, 1) for cell in row.chunk(n, 2)]
        return torch.cat([cell.mean(axis).flatten() for cell in cells for axis in (1, 2)])

    expected = [
        (pool_cells(student_map) - pool_cells(teacher_map)).norm()
        for student_map, teacher_map in zip(student_maps, teacher_maps, strict=True)
    ]
    torch.testing.assert_close(local_pod_loss(student_maps, teacher_maps), torch.stack(expected))


def test_kd_weight_defaults_to_published_value_and_can_be_overridden():
    cfg = get_config({"MODEL.CLASSES": [[{}] * 100, [{}] * 10, [{}] * 10]})
    assert [method(cfg).kd_weight for method in (Adapt, MiB, CoMFormer)] == [1, 200, 10]
    assert PLOP(cfg).pod_weight == pytest.approx(0.001 * sqrt(10 / 120))
    cfg.CONT.DIST.KD_WEIGHT = 0.0
    assert MiB(cfg).kd_weight == PLOP(cfg).pod_weight == 0


@pytest.mark.parametrize(
    ("method", "has_teacher_trunk", "loss_name"),
    [
        ("adapt", False, "loss_kd"),
        ("mib", True, "loss_kd"),
        ("comformer", True, "loss_kd"),
        ("plop", True, "loss_pod"),
    ],
)
def test_teacher_has_separate_trunk_only_if_student_trunk_trains(
    trained_run, synthetic_dataset, method, has_teacher_trunk, loss_name
):
    cfg = load_checkpoint(trained_run.get_final_checkpoint_path(1)).cfg
    cfg.CONT.METHOD = method
    model = build_model(cfg)
    base_weights = load_checkpoint(trained_run.get_final_checkpoint_path(0)).weights
    model.load_previous_step(base_weights, "step 0")
    image = load_panoptic_dataset(synthetic_dataset[0]).read_sample(0)[0]
    empty_target = Target(torch.zeros(64, 64, dtype=torch.int16), torch.zeros(0, dtype=torch.int64))
    batch = [build_inference_input(image, 64, 64) | {"target": empty_target}]
    initial_lesson = model.prepare_batch(batch)
    assert (model.teacher_trunk is not None) == has_teacher_trunk
    assert bool(initial_lesson.targets.num_targets) == (method != "mib")  # MiB has no pseudo-labels

    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    sum(model(batch).values()).backward()
    optimizer.step()
    updated_lesson = model.prepare_batch(batch)
    torch.testing.assert_close(updated_lesson.teacher, initial_lesson.teacher)
    torch.testing.assert_close(updated_lesson.targets, initial_lesson.targets)
    has_same_features = torch.equal(
        updated_lesson.features.mask_features, initial_lesson.features.mask_features
    )
    assert has_same_features != has_teacher_trunk
    assert model(batch)[loss_name] > 0


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("ade20k/100-50", 5),
        ("ade20k_semantic/100-50", 0.5),
        ("ade20k/100-10", 10),
        ("ade20k_semantic/100-5", 10),
    ],
)
def test_comformer_defaults_to_published_weight_of_protocol(protocol, expected):
    cfg = load_config(f"{protocol}/step1.yaml", load_preset_overrides("comformer"))
    cfg.MODEL.CLASSES = get_model_classes(cfg)
    assert CoMFormer(cfg).kd_weight == expected
    cfg.CONT.DIST.KD_WEIGHT = 3
    assert CoMFormer(cfg).kd_weight == 3
