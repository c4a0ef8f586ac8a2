"""Tests of the CPU operators' outputs and gradients, against PyTorch reference code."""

import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from adapt.modeling.layers import ConvNormAct
from adapt.ops.attention import attention
from adapt.ops.conv import ConvParams, conv2d
from adapt.ops.cpu import winograd
from adapt.ops.cpu.attention_numba import MaskedAttentionFunction
from adapt.ops.deformable import deformable_attention, ms_deform_attn_core_pytorch
from adapt.ops.linear import linear

SPATIAL_SHAPES = (2, 3), (4, 5), (7, 9)


def assert_matches_reference(function, reference_function, inputs, tolerance=1e-4):
    """Compare the outputs, with and without autograd, and the gradients of all `inputs`."""
    inputs = [tensor.requires_grad_() for tensor in inputs]
    reference_output, output = reference_function(*inputs), function(*inputs)
    with torch.no_grad():
        no_grad_output = function(*inputs)
    grad_output = torch.randn_like(reference_output)
    gradients = (torch.autograd.grad(y, inputs, grad_output) for y in (output, reference_output))
    output_pairs = (output, reference_output), (no_grad_output, reference_output)
    for actual, expected in [*output_pairs, *zip(*gradients, strict=True)]:
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def generate_deformable_inputs(head_dim):
    shape = 2, sum(h * w for h, w in SPATIAL_SHAPES), 3
    # With this offset scale, many samples are partly or fully out of bounds.
    return torch.randn(*shape, head_dim), 2 * torch.randn(*shape, 3, 4, 2), torch.rand(*shape, 3, 4)


@pytest.mark.parametrize("head_dim", [12, 32])
def test_deformable_attention_matches_grid_sample(head_dim):
    def compute_reference(values, offsets, logits):
        weights = logits.exp() / logits.exp().sum((3, 4), keepdim=True)
        return ms_deform_attn_core_pytorch(values, offsets, weights, SPATIAL_SHAPES)

    assert_matches_reference(
        lambda *inputs: deformable_attention(*inputs, SPATIAL_SHAPES),
        compute_reference,
        generate_deformable_inputs(head_dim),
    )


@pytest.mark.parametrize(
    ("num_queries", "num_keys", "head_dim"), [(100, 400, 32), (5, 131, 16), (16, 40, 8)]
)
def test_masked_attention_matches_reference(num_queries, num_keys, head_dim):
    """The numba kernel is called directly, since `attention` selects it on some CPUs only."""
    attn_mask = torch.rand(2, num_keys, num_queries) < torch.rand(num_queries)
    attn_mask[:, :70, 0] = False  # masks an entire key block for query 0
    attn_mask[:, -1] = True

    def compute_reference(q, k, v):
        scores = torch.einsum("bqhd,bshd->hbsq", q, k).where(attn_mask, -torch.inf) / head_dim**0.5
        return torch.einsum("hbsq,bshd->bqhd", scores.softmax(2), v)

    inputs = [
        3 * torch.randn(2, length, 3, head_dim) for length in (num_queries, num_keys, num_keys)
    ]
    for function in (
        [attention, MaskedAttentionFunction.apply] if head_dim % 16 == 0 else [attention]
    ):
        assert_matches_reference(
            lambda *x, f=function: f(*x, attn_mask), compute_reference, inputs, 2e-5
        )
        assert function(inputs[0] * torch.nan, *inputs[1:], attn_mask).isnan().all()


def test_deformable_attention_returns_zero_for_invalid_offsets():
    values, offsets, weights = generate_deformable_inputs(16)
    for invalid_offset in (torch.nan, torch.inf, -1e30):
        assert not deformable_attention(
            values, offsets.fill_(invalid_offset), weights, SPATIAL_SHAPES
        ).any()


@pytest.mark.parametrize(
    ("shape", "out_channels", "kernel_size", "stride"),
    [
        pytest.param((3, 64, 23, 18), 24, 3, 1, id="winograd"),
        pytest.param((3, 64, 81, 70), 8, 3, 1, id="winograd_chunked"),
        pytest.param((1, 64, 1, 297), 8, 3, 1, id="winograd_single_row"),
        pytest.param((2, 8, 20, 21), 8, 3, 2, id="direct"),
        pytest.param((2, 3, 20, 21), 8, 7, 2, id="stem"),
    ],
)
def test_conv2d_matches_pytorch(shape, out_channels, kernel_size, stride, request, monkeypatch):
    winograd_spy = Mock(wraps=winograd.winograd_conv2d)
    monkeypatch.setattr(winograd, "winograd_conv2d", winograd_spy)
    inputs = [
        torch.randn(shape),
        torch.randn(out_channels, shape[1], kernel_size, kernel_size),
        torch.randn(out_channels),
    ]
    inputs.append(torch.randn_like(F.conv2d(*inputs, stride, kernel_size // 2)))
    assert_matches_reference(
        lambda x, w, b, residual: conv2d(x, ConvParams(w, b), stride, True, residual),
        lambda x, w, b, residual: F.relu(F.conv2d(x, w, b, stride, kernel_size // 2) + residual),
        inputs,
    )
    assert winograd_spy.called == ("winograd" in request.node.name)


@pytest.mark.parametrize("num_rows", [5, 7000])
def test_linear_matches_pytorch(num_rows):
    assert_matches_reference(
        lambda *inputs: linear(*inputs, relu=True),
        lambda *inputs: F.relu(F.linear(*inputs)),
        [torch.randn(2, num_rows, 24), torch.randn(40, 24), torch.randn(40)],
    )


def test_explicit_attention_matches_pytorch(monkeypatch):
    monkeypatch.setattr("adapt.ops.attention._is_explicit_attention_faster", lambda _: True)
    assert_matches_reference(
        lambda *inputs: attention(*inputs, None),
        lambda *inputs: F.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in inputs)
        ).transpose(1, 2),
        [torch.randn(2, 400, 2, 32) for _ in range(3)],
    )


@pytest.mark.parametrize("norm", ["FrozenBN", "BN"])
def test_folded_norm_cache_is_invalidated_by_loading_and_training(norm):
    conv, x = ConvNormAct(4, 6, 3, norm=norm), torch.randn(2, 4, 8, 8)

    @torch.no_grad()
    def assert_matches_unfolded():
        expected = conv.norm(F.conv2d(x, conv.weight, padding=1))
        torch.testing.assert_close(conv(x), expected, atol=1e-4, rtol=1e-4)

    conv.eval()
    assert_matches_unfolded()
    conv.load_state_dict({k: v + torch.rand(v.shape) for k, v in conv.state_dict().items()})
    assert_matches_unfolded()
    for name in ("bias", "weight", "running_mean", "running_var"):
        getattr(conv.norm, name).detach().add_(1)
        assert_matches_unfolded()
    conv.norm.bias = torch.nn.Parameter(torch.randn(6))
    assert_matches_unfolded()
    conv.train()(x).square().sum().backward()
    torch.optim.AdamW(conv.parameters(), lr=0.5, fused=True).step()
    conv.eval()
    assert_matches_unfolded()


BF16_SCRIPT = """
import torch
from adapt.ops.conv import ConvParams, conv2d
from adapt.ops.linear import linear

x, weight = torch.randn(1, 16, 8, 8), torch.randn(16, 16, 3, 3) / 12
rows, matrix = torch.randn(4096, 256), torch.randn(256, 256) / 16
def run_operators():
    return conv2d(x, ConvParams(weight), 1, True, x.clone()).float(), linear(rows, matrix).float()
with torch.autocast("cpu", torch.bfloat16):
    actual = run_operators()
torch.testing.assert_close(actual, run_operators(), atol=0.06, rtol=0.02)
"""


def test_bf16_autocast_runs_on_avx2():
    # PyTorch and oneDNN read these variables once, so this requires a subprocess.
    isa_variables = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", BF16_SCRIPT], env=os.environ | isa_variables, check=True)


OUTPUT_HASH_SCRIPT = """
import torch
from adapt.ops.deformable import deformable_attention
torch.manual_seed(0)
shapes = (2, 38, 2, 16), (2, 38, 2, 3, 4, 2), (2, 38, 2, 3, 4)
inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
output = deformable_attention(*inputs, ((1, 2), (3, 4), (4, 6)))
gradients = torch.autograd.grad(output, inputs, torch.randn_like(output))
print([hash(tuple(tensor.flatten().tolist())) for tensor in (output, *gradients)])
"""


@pytest.mark.integration
def test_newly_compiled_kernel_matches_cached_kernel_bitwise(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = sys.executable, "-c", OUTPUT_HASH_SCRIPT
    expected = subprocess.check_output(command, env=environment)
    assert list(tmp_path.rglob("*.nbc"))
    assert subprocess.check_output(command, env=environment) == expected
