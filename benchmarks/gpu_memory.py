"""Estimate the peak tensor memory of a GPU training iteration for each config, without a GPU.

The model runs on the meta device in fp32. Usage: python benchmarks/gpu_memory.py [KEY VALUE ...]
"""

import sys
import weakref
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from tabulate import tabulate
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import adapt.methods  # noqa: F401  (registers the methods)
from adapt.config import load_config
from adapt.continual import ContinualMask2Former
from adapt.data.dataset_mapper import collate_examples
from adapt.structures import Target

BATCH_SIZES = 16, 8, 1


class Case(NamedTuple):
    config_name: str
    class_counts: list[int]  # of each step
    target_count: int  # in the batch's most crowded image


CASES = [
    Case("ade20k/100-10/step0.yaml", [100], 40),
    Case("ade20k/100-10/step0.yaml", [100], 100),
    Case("ade20k/100-10/step1.yaml", [100, 10], 10),
    Case("coco/83-10/step0.yaml", [83], 40),
    Case("coco/83-10/step1.yaml", [83, 10], 10),
    Case("learn/starter_cuda.yaml", [5], 24),
]


class MemoryTracker(TorchDispatchMode):
    """Records the peak size of the live storages on the meta device."""

    def __init__(self) -> None:
        super().__init__()
        self.storage_sizes: dict[int, int] = {}
        self.peak_bytes = 0

    def add_tensors(self, values: Any) -> None:
        for tensor in tree_leaves(values):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if storage._cdata not in self.storage_sizes:
                    self.storage_sizes[storage._cdata] = storage.nbytes()
                    weakref.finalize(storage, self.storage_sizes.pop, storage._cdata)

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.add_tensors(result := operator(*args, **(kwargs or {})))
        workspace_bytes = count_workspace_bytes(operator.overloadpacket.__name__, args)
        self.peak_bytes = max(self.peak_bytes, sum(self.storage_sizes.values()) + workspace_bytes)
        return result


def count_workspace_bytes(operator_name: str, args: Any) -> int:
    """Return the size of the large temporaries that an operator's CUDA kernel allocates."""
    if operator_name == "native_group_norm":  # it copies a channels-last input
        return int(args[0].nbytes)
    if operator_name == "index":  # it expands several indices to contiguous int64 tensors
        shapes = [index.shape for index in args[1] if index is not None]
        return 8 * len(shapes) * torch.broadcast_shapes(*shapes).numel() if shapes[1:] else 0
    return 0


def run_efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **_: Any
) -> Tensor:
    """Run CUDA's attention operator. On the meta device, PyTorch would materialize the scores."""
    if attn_mask is not None:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).expand(*q.shape[:3], k.shape[2])
    operator = torch.ops.aten._scaled_dot_product_efficient_attention
    return operator(q, k, v, attn_mask, q.requires_grad)[0]


def estimate_peak_bytes(case: Case, overrides: list[str]) -> list[int]:
    """Return the peak for each of `BATCH_SIZES`, with the weights and the optimizer's state."""
    cfg = load_config(case.config_name, overrides)
    cfg.MODEL.CLASSES = [[{"name": "", "isthing": 1}] * count for count in case.class_counts]
    model = ContinualMask2Former(cfg).to("meta")
    optimizer_bytes = 2 * sum(p.nbytes for p in model.parameters() if p.requires_grad)
    shape, peaks = (cfg.INPUT.IMAGE_SIZE,) * 2, []
    target = Target(torch.zeros(shape, dtype=torch.int16), torch.zeros(case.target_count).long())
    example = {"image": torch.zeros(3, *shape, dtype=torch.uint8), "target": target}
    for batch_size in BATCH_SIZES:
        model.zero_grad()
        (batch,) = collate_examples([example] * batch_size)
        with MemoryTracker() as tracker:
            tracker.add_tensors([*model.parameters(), *model.buffers()])
            sum(model(batch).values()).backward()
        peaks.append(tracker.peak_bytes + optimizer_bytes)
    return peaks


if __name__ == "__main__":
    rows = []
    with patch("torch.nn.functional.scaled_dot_product_attention", run_efficient_attention):
        for case in CASES:
            peaks = estimate_peak_bytes(case, sys.argv[1:])
            rows.append([case.config_name, case.target_count, *(peak / 2**30 for peak in peaks)])
    headers = ["Config", "Targets", *(f"GiB at batch {size}" for size in BATCH_SIZES)]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))
