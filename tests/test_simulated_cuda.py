"""Tests that the simulated device raises exactly where CUDA does."""

import copy

import numpy as np
import pytest
import torch
from simulated_cuda import simulate_cuda

from adapt.ops.cpu.topk_numba import select_by_histogram

pytestmark = pytest.mark.simulated_cuda
ERROR_PATTERN = "cuda|CUDA|generator|memory location"
INVALID_CALLS = {
    "add": lambda x: x + torch.ones(3),
    "stack_scalar": lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
    "cpu_scalar_output": lambda x: torch.tensor(1.0).add_(x.sum()),
    "cuda_index": lambda x: torch.ones(3)[x.long()],
    "gather": lambda x: x.gather(0, torch.tensor([0])),
    "index_put": lambda x: x.__setitem__([0, 1], torch.ones(2)),
    "numpy": lambda x: x[1:].numpy(),
    "asarray": lambda x: np.asarray(copy.deepcopy(x)),
    "cpu_generator": lambda x: torch.rand(3, device="cuda", generator=torch.Generator()),
    "cpu_generator_in_place": lambda x: x.uniform_(generator=torch.Generator()),
    "cuda_generator": lambda x: torch.rand(3, generator=torch.Generator("cuda")),
    "pin_memory": lambda x: x.pin_memory(),
    "pin_expanded": lambda x: torch.ones(1).expand(3).pin_memory(),
    "numba": lambda x: select_by_histogram(x[None].int(), x.bool(), 3, 1, x[None].int()),
    "onednn": lambda x: x.to_mkldnn(),
    "integer_matmul": lambda x: x.long() @ x.long(),
    "module": lambda x: torch.nn.Linear(3, 3)(x),
}


@pytest.mark.parametrize("name", INVALID_CALLS)
def test_invalid_call_raises(name):
    with simulate_cuda(), pytest.raises((RuntimeError, TypeError), match=ERROR_PATTERN):
        INVALID_CALLS[name](torch.ones(3, device="cuda"))


@simulate_cuda()
def test_valid_calls_pass():
    layer, x = torch.nn.Linear(3, 3).to("cuda"), torch.ones(3).to("cuda")
    x[:2] = torch.zeros(2)
    layer(x * torch.tensor(2.0))[torch.tensor([0, 2])].sum().backward()
    assert layer.weight.grad.is_cuda
    assert x.cpu().numpy().tolist() == [0, 0, 1]
