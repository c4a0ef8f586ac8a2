"""Tests of the optimizer's parameter groups, the learning rate schedule and FREEZE_AT."""

import copy

import pytest
import torch
from torch import nn

from adapt.config import get_config, load_config
from adapt.engine.build import build_model
from adapt.engine.muon import orthogonalize
from adapt.engine.solver import build_lr_scheduler, build_optimizer
from adapt.errors import InputError

SOLVER_OVERRIDES = {
    "SOLVER.BASE_LR": 0.5,
    "SOLVER.BACKBONE_MULTIPLIER": 0.25,
    "SOLVER.WEIGHT_DECAY": 0.05,
}
BACKBONE_STAGES = ["stem", "res2", "res3", "res4", "res5"]


def build_demo_model(step, overrides):
    args = [str(arg) for pair in (SOLVER_OVERRIDES | overrides).items() for arg in pair]
    cfg = load_config(f"demo/step{step}.yaml", [*args, "MODEL.DEVICE", "cpu"])
    cfg.MODEL.CLASSES = [[{"isthing": 1}] * count for count in (6, 1)[: step + 1]]
    return cfg, build_model(cfg)


def get_hyperparameters(cfg, model):
    """Return the learning rate and weight decay of each optimized parameter, by name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names[parameter]: (group["lr"], group["weight_decay"])
        for group in build_optimizer(cfg, model).param_groups
        for parameter in group["params"]
    }


def compute_lr_schedule(overrides, num_iterations, start_iter=0):
    """Return the learning rates [num_iterations, 2] of a backbone and a decoder parameter."""
    cfg = get_config(SOLVER_OVERRIDES | {"MODEL.CLASSES": [[{}]]} | overrides)
    model = nn.ModuleDict({"backbone": nn.Linear(1, 1), "decoder": nn.Linear(1, 1)})
    optimizer = build_optimizer(cfg, model)
    scheduler = build_lr_scheduler(cfg, optimizer, start_iter)
    learning_rates = []
    for _ in range(num_iterations):
        learning_rates.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step()
    return torch.tensor(learning_rates)


def assert_lr_multipliers(learning_rates, expected_multipliers):
    expected = torch.tensor(expected_multipliers)[:, None] * torch.tensor([0.125, 0.5])
    torch.testing.assert_close(learning_rates, expected)


def test_backbone_multiplier_applies_only_to_backbone_parameters():
    cfg, model = build_demo_model(0, {})
    actual = {name: lr for name, (lr, _) in get_hyperparameters(cfg, model).items()}
    assert actual == {
        name: 0.125 if name.startswith("backbone.") else 0.5 for name, _ in model.named_parameters()
    }


@pytest.mark.parametrize(
    ("parameter_name", "expected"),
    [
        ("backbone.stem.conv1.weight", 0.05),
        ("backbone.stem.conv1.norm.weight", 0),  # BatchNorm2d
        ("pixel_decoder.input_proj.0.weight", 0.05),
        ("pixel_decoder.input_proj.0.norm.bias", 0),  # GroupNorm
        ("decoder.cross_attention.0.in_proj_weight", 0.05),
        ("decoder.classifier.bias", 0.05),
        ("decoder.norm.weight", 0),  # LayerNorm
        ("decoder.query_feat.weight", 0),
        ("decoder.query_embed.weight", 0),
        ("decoder.level_embed.weight", 0),
    ],
)
def test_weight_decay_is_zero_only_for_norms_and_embeddings(parameter_name, expected):
    _, weight_decay = get_hyperparameters(*build_demo_model(0, {}))[parameter_name]
    assert weight_decay == expected


def test_optimizer_excludes_frozen_parameters():
    cfg, model = build_demo_model(1, {})
    assert get_hyperparameters(cfg, model).keys() == {
        name
        for name, _ in model.named_parameters()
        if name.startswith("decoder.") and not name.startswith("decoder.self_attention.")
    }


@pytest.mark.parametrize("freeze_at", [0, 1, 2, 5])
def test_freeze_at_excludes_leading_stages_from_optimizer(freeze_at):
    cfg, model = build_demo_model(0, {"MODEL.BACKBONE.FREEZE_AT": freeze_at})
    names = get_hyperparameters(cfg, model)
    trained_stages = {name.split(".")[1] for name in names if name.startswith("backbone.")}
    assert trained_stages == set(BACKBONE_STAGES[freeze_at:])


def test_freeze_at_stops_batch_norm_updates_in_frozen_stages():
    _, model = build_demo_model(0, {"MODEL.BACKBONE.FREEZE_AT": 2})
    initial_weights = {key: tensor.clone() for key, tensor in model.backbone.state_dict().items()}
    model.train().backbone(torch.randn(2, 3, 64, 64))
    updated_stages = {
        key.split(".")[0]
        for key, tensor in model.backbone.state_dict().items()
        if not torch.equal(tensor, initial_weights[key])
    }
    assert updated_stages == {"res3", "res4", "res5"}


@pytest.mark.parametrize("backbone_name", ["Swin", "Timm"])
def test_freeze_at_with_unsupported_backbone_raises_input_error(backbone_name):
    with pytest.raises(InputError, match=f"FREEZE_AT must be 0 for {backbone_name}"):
        build_demo_model(0, {"MODEL.BACKBONE.FREEZE_AT": 1, "MODEL.BACKBONE.NAME": backbone_name})


def test_learning_rate_decays_polynomially_to_zero():
    # The default POLY_LR_POWER is 0.9: 0.75^0.9, 0.5^0.9 and 0.25^0.9.
    learning_rates = compute_lr_schedule({"SOLVER.MAX_ITER": 4}, 6)
    assert_lr_multipliers(learning_rates, [1, 0.771890, 0.535887, 0.287175, 0, 0])


@pytest.mark.parametrize("start_iter", [0, 1, 4])
def test_warmup_multiplies_decay_from_start_iter(start_iter):
    overrides = {"SOLVER.MAX_ITER": 10, "SOLVER.WARMUP_ITERS": 3, "SOLVER.POLY_LR_POWER": 2.0}
    expected = [0.25 * 1, 0.5 * 0.81, 0.75 * 0.64, 0.49, 0.36, 0.25][start_iter:]
    assert_lr_multipliers(compute_lr_schedule(overrides, len(expected), start_iter), expected)


@pytest.mark.parametrize(
    ("step", "expected"), [(0, [1, 0.8, 0.6]), (1, [0.5 * 1, 0.5 * 0.75, 0.5 * 0.5])]
)
def test_step_determines_schedule_length_and_lr_factor(step, expected):
    overrides = {
        "CONT.TASK": step,
        "MODEL.CLASSES": [[{}] * 3, [{}] * 2][: step + 1],
        "CONT.BASE_ITERS": 5,
        "CONT.ITERS_PER_CLASS": 2,
        "CONT.LR_FACTOR": 0.5,
        "SOLVER.POLY_LR_POWER": 1.0,
    }
    assert_lr_multipliers(compute_lr_schedule(overrides, 3), expected)


def test_orthogonalized_matrices_have_singular_values_near_one():
    for shape in ((3, 16, 40), (3, 40, 16)):
        matrices = torch.randn(shape) * torch.tensor([1e-4, 1, 1e3])[:, None, None]
        assert (torch.linalg.svdvals(orthogonalize(matrices)) - 1).abs().max() < 0.35


def test_muon_agrees_with_pytorch_and_skips_a_non_finite_update():
    model = nn.ModuleDict({"hidden": nn.Linear(24, 16), "classifier": nn.Linear(16, 3)})
    weight, initial = model.hidden.weight, model.hidden.weight.detach().clone()
    reference = nn.Parameter(initial.clone())
    optimizer = build_optimizer(
        get_config({"SOLVER.OPTIMIZER": "MUON", "SOLVER.BASE_LR": 0.1}), model
    )
    reference_optimizer = torch.optim.Muon([reference], 0.1, 0.05, adjust_lr_fn="match_rms_adamw")
    assert [g["params"] for g in optimizer.param_groups if g["is_matrix"]] == [[weight]]
    for _ in range(3):
        weight.grad = reference.grad = torch.randn_like(weight)
        optimizer.step()
        reference_optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert (weight - reference).norm() < 0.05 * (reference - initial).norm()

    expected, optimizer.found_inf = weight.detach().clone(), torch.ones(())
    weight.grad = torch.full_like(weight, torch.nan)
    optimizer.step()
    assert torch.equal(weight, expected)
