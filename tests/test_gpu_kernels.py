"""Tests of the custom operators' CPU, Triton and PyTorch kernels, against reference code.

Triton kernels run on the GPU if one is available, and otherwise in Triton's interpreter.
"""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

from adapt.ops import assignment, deformable, dispatch, pixel_assignment
from adapt.ops.gpu import deformable_triton
from adapt.ops.gpu.topk_triton import select_points as select_points_with_triton
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.ops.topk import select_points
from adapt.structures import ImageSizes

HAS_GPU = torch.cuda.is_available()
TRITON_BACKEND = pytest.param("triton", marks=[pytest.mark.gpu] * HAS_GPU)
PYTORCH_GPU_BACKEND = pytest.param("pytorch_gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", TRITON_BACKEND, PYTORCH_GPU_BACKEND])
def backend(request):
    return request.param


@pytest.fixture
def device(backend, monkeypatch):
    if backend == "triton" and not HAS_GPU:
        for module in (assignment, deformable, pixel_assignment):
            monkeypatch.setattr(module, "can_use_triton", lambda _: True)
        monkeypatch.setattr(deformable, "_import_kernels", lambda _: deformable_triton)
    return "cuda" if HAS_GPU and backend != "cpu" else "cpu"


@pytest.mark.parametrize("head_dim", [12, 32])
def test_deformable_sampling_matches_grid_sample(backend, device, head_dim):
    spatial_shapes, shape = ((1, 2), (3, 4), (4, 6)), (2, 38, 2)
    # With this offset scale, many samples are partly or fully out of bounds.
    tensors = torch.randn(*shape, head_dim), 2 * torch.randn(*shape, 3, 2, 2)
    inputs = [t.to(device).requires_grad_() for t in (*tensors, torch.randn(*shape, 3, 2))]
    actual = deformable.deformable_attention(*inputs, spatial_shapes, backend == "triton")
    weights = inputs[2].exp() / inputs[2].exp().sum((3, 4), keepdim=True)
    expected = deformable.ms_deform_attn_core_pytorch(*inputs[:2], weights, spatial_shapes)
    grad_output = torch.randn_like(expected)
    results = [[y, *torch.autograd.grad(y, inputs, grad_output)] for y in (actual, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_ties", [False, True])
def test_assignment_has_minimum_cost(backend, device, has_ties):
    target_counts, num_queries = [0, 1, 5, 9, 20], 9
    cost = torch.randn(len(target_counts), 2, 20, num_queries)
    cost = cost.round() if has_ties else cost
    inputs = cost.to(device), torch.tensor(target_counts, device=device)
    indices = assignment.solve_assignment(*inputs, backend == "triton").cpu()
    for target_count, matrices, rows in zip(target_counts, cost, indices, strict=True):
        for matrix, row in zip(matrices, rows, strict=True):
            targets = row[row >= 0]
            assert len(targets.unique()) == len(targets) == min(target_count, num_queries)
            assert (targets < target_count).all()
            expected = matrix[linear_sum_assignment(matrix[:target_count])].sum()
            torch.testing.assert_close(matrix[targets, row >= 0].sum(), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_assignment_terminates_on_non_finite_cost(backend, device, value):
    cost = torch.randn(1, 1, 4, 4).masked_fill(torch.rand(4, 4) < 0.7, value).to(device)
    indices = assignment.solve_assignment(cost, torch.tensor([4]).to(device), backend == "triton")
    assert sorted(indices.flatten().tolist()) == [0, 1, 2, 3]


@pytest.mark.parametrize(("num_candidates", "k"), [(300, 0), (300, 77), (300, 300), (37632, 9408)])
def test_point_selection_matches_sort(backend, device, num_candidates, k):
    logits = torch.randn(6, num_candidates + 20) * torch.tensor([1, 1e-30, 1e30, 0, 1, 1])[:, None]
    logits[4] = logits[4].round()  # many ties
    logits, is_valid = logits.to(device), torch.arange(6, device=device) < 5
    indices = select_points(logits, is_valid, num_candidates, k, backend == "triton")
    if backend == "triton" and not HAS_GPU:
        indices[:, :k] = -1
        select_points_with_triton(logits, is_valid, num_candidates, k, indices)
    assert all(len(row.unique()) == k + 20 for row in indices)
    assert (indices[:, k:].cpu() == torch.arange(20) + num_candidates).all()
    actual = logits.gather(1, indices[:, :k]).abs().sort().values
    assert torch.equal(actual[:5], logits[:5, :num_candidates].abs().sort().values[:, :k])


@pytest.mark.parametrize(
    ("image_size", "output_size", "group_size"),
    [((16, 32), (16, 32), 0), ((13, 27), (20, 37), 0), ((15, 32), (7, 9), 3), ((9, 1), (1, 5), 0)],
)
def test_pixel_assignment_matches_argmax(backend, device, image_size, output_size, group_size):
    embeddings, features = torch.randn(3, 6, 5), torch.randn(3, 4, 8, 5)
    scores, is_counted = torch.rand(3, 6), torch.rand(3, *output_size) < 0.7
    scores[0, ::2] = scores[2] = 0  # the last image has no selected query
    logits = F.interpolate(
        torch.einsum("bqm,bhwm->bqhw", embeddings, features), (16, 32), None, "bilinear"
    )
    logits = F.interpolate(
        logits[..., : image_size[0], : image_size[1]], output_size, None, "bilinear"
    )
    if group_size:
        mask_probs = logits.unflatten(1, (2, 3)).softmax(2).flatten(1, 2)
    else:
        mask_probs = logits.sigmoid()
    is_inside = (mask_probs >= 0.5) & (scores > 0)[..., None, None]
    argmax = (scores[..., None, None] * mask_probs).argmax(1, keepdim=True)
    is_assigned = (argmax == torch.arange(6)[:, None, None]) & is_counted[:, None]
    is_assigned &= (scores > 0)[..., None, None]
    regions = is_assigned & ~is_inside, is_assigned & is_inside, is_inside

    image_sizes = ImageSizes((16, 32), image_size, output_size)
    options = image_sizes, group_size, backend == "triton"
    masks = LazyMaskBatch(embeddings.to(device), features.to(device), *options)
    codes, areas = pixel_assignment.assign_pixels(masks, scores.to(device), is_counted.to(device))
    assert codes.tolist() == (2 * argmax + is_inside.gather(1, argmax))[:, 0].tolist()
    assert areas.tolist() == torch.stack([region.sum((2, 3)) for region in regions], -1).tolist()


@pytest.mark.parametrize(
    ("capability", "compiler", "unmet_requirement"),
    [((8, 0), sys.executable, ""), ((7, 5), sys.executable, "8.0"), ((9, 0), "absent", "compiler")],
)
def test_triton_requires_ampere_and_c_compiler(
    capability, compiler, unmet_requirement, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(dispatch, "_find_triton_launch_error", lambda _: "")
    monkeypatch.setattr(dispatch, "_is_triton_supported", dispatch._is_triton_supported.__wrapped__)
    monkeypatch.setattr(dispatch, "logger", logger := Mock())
    assert dispatch.can_use_triton(torch.device("cuda")) == (not unmet_requirement)
    assert unmet_requirement in str(logger.warning.call_args)


@pytest.mark.integration
def test_kernels_compile_for_ampere_and_hopper():
    # TRITON_INTERPRET takes effect when the kernels are imported, so this requires a subprocess.
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    script_path = Path(__file__).with_name("compile_kernels.py")
    stdout = subprocess.check_output([sys.executable, script_path], env=environment, text=True)
    assert stdout.count("sm_80") == stdout.count("sm_90") == 7
