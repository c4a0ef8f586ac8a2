"""Measure a workload's run time, peak memory and FLOP count."""

import gc
import time
import warnings
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from adapt.bench.benchmark_config import Workload


def measure_time(workload: Workload, device: torch.device, num_calls: int = 1) -> float:
    """Return the mean duration in seconds of `num_calls` consecutive calls."""
    start = time.perf_counter()
    for _ in range(num_calls):
        workload()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / num_calls


def measure_peak_memory(
    build_workload: Callable[[], Workload], device: torch.device, num_calls: int
) -> tuple[Workload, int]:
    """Build a workload and call it `num_calls` times.

    Return the workload and its peak tensor memory in bytes, including the model weights.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        baseline_bytes = torch.cuda.memory_allocated()
        workload = _warm_up(build_workload(), num_calls)
        return workload, torch.cuda.max_memory_allocated() - baseline_bytes
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        workload = _warm_up(build_workload(), num_calls)
    events = trace.profiler.kineto_results.events()
    allocations = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return workload, max(accumulate(size for _, size in allocations))


def _warm_up(workload: Workload, num_calls: int) -> Workload:
    for _ in range(num_calls):
        workload()
    return workload


def count_flops(workload: Workload) -> int:
    """Return the FLOPs of the matrix products, convolutions and attention in one call."""
    with _FlopCounter() as counter:
        workload()
    return counter.num_flops


class _FlopCounter(TorchDispatchMode):
    """Counts FLOPs, including the fused CPU operators that `FlopCounterMode` omits."""

    num_flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mkldnn = torch.ops.mkldnn
        result, operation = func(*args, **(kwargs or {})), func.overloadpacket
        if operation is torch.ops.aten.convolution_backward:  # PyTorch's formula ignores groups
            gradient, weight, output_mask = args[0], args[2], args[-1][:2]
            self.num_flops += 2 * sum(output_mask) * gradient.numel() * weight[0].numel()
        elif operation in flop_registry:
            self.num_flops += flop_registry[operation](*args, **(kwargs or {}), out_val=result)
        elif operation is mkldnn._convolution_pointwise:
            weight = args[2 if func is operation.binary else 1]
            self.num_flops += 2 * result.numel() * weight.numel() // result.shape[1]
        elif operation is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self.num_flops += 4 * args[0].numel() * args[1].shape[2]
        elif operation is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward:
            self.num_flops += 10 * args[1].numel() * args[2].shape[2]
        return result
