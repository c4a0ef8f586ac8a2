"""Kernel dispatch by device, compute dtype and gradient mode."""

import importlib.util
import logging
import os
import shutil
import sysconfig
import textwrap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from adapt.ops.execution import retain_for_graph

logger = logging.getLogger(__name__)

CPU_CHUNK_VALUES = 2**21


def any_requires_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def get_compute_dtype(x: Tensor) -> torch.dtype:
    device_type = x.device.type
    is_autocast = not x.is_meta and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_autocast else x.dtype


def autocast_bf16(device: torch.device, enabled: bool) -> AbstractContextManager[object]:
    """Return a bf16 autocast context, which is disabled unless `enabled` and supported."""
    if device.type == "meta":
        return nullcontext()
    enabled = enabled and is_bf16_supported(device)
    return torch.autocast(device.type, torch.bfloat16 if enabled else None, enabled)


@cache
def is_bf16_supported(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulating them is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.cpu._is_avx512_bf16_supported()
    )


def can_use_cpu_kernels(x: Tensor) -> bool:
    """Return whether `x` can use the custom CPU kernels, which cannot be traced for export."""
    is_eager = not torch.compiler.is_compiling()
    return is_eager and x.device.type == "cpu" and torch.backends.mkldnn.is_available()


def can_use_onednn(x: Tensor) -> bool:
    """Return whether oneDNN supports the compute dtype of `x`. It has no bf16 kernels for AVX2."""
    if not can_use_cpu_kernels(x):
        return False
    dtype = get_compute_dtype(x)
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


@torch.compiler.assume_constant_result
def can_use_triton(device: torch.device) -> bool:
    """Return whether `device` supports Triton. The meta device runs fake implementations."""
    return device.type == "meta" or (device.type == "cuda" and _is_triton_supported(device))


@cache
def _is_triton_supported(device: torch.device) -> bool:
    if problem := _find_unmet_triton_requirement(device) or _find_triton_launch_error(device):
        logger.warning("MODEL.TRITON %s; using PyTorch's slower operators", problem)
    return not problem


def _find_unmet_triton_requirement(device: torch.device) -> str:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    requirements = {
        "a GPU of compute capability 8.0": torch.cuda.get_device_capability(device) >= (8, 0),
        "the triton package": importlib.util.find_spec("triton") is not None,
        "a C compiler": any(map(shutil.which, compilers)),
        "Python's C headers": Path(sysconfig.get_path("include"), "Python.h").is_file(),
    }
    return next((f"needs {name}" for name, is_met in requirements.items() if not is_met), "")


def _find_triton_launch_error(device: torch.device) -> str:
    """Describe the failure of a kernel launch, such as a link error without `libcuda.so`."""
    try:
        from adapt.ops.gpu.probe_triton import launch_probe_kernel

        launch_probe_kernel(device)
    except torch.OutOfMemoryError:  # it is transient, so the result must not be cached
        raise
    except Exception as error:  # Triton raises anything from AssertionError to CalledProcessError
        return f"cannot build a kernel: {textwrap.shorten(f'{type(error).__name__}: {error}', 200)}"
    return ""


def cache_in_eager_mode[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap `function` in an LRU cache that is bypassed during tracing, where sizes are symbolic."""
    cached_function = lru_cache(maxsize=12)(function)

    @wraps(function)
    def wrapper(*arguments: Any) -> Result:
        if torch.compiler.is_compiling():
            return function(*arguments)
        return retain_for_graph(cached_function(*arguments))

    return wrapper


def split_into_chunks(x: Tensor, values_per_row: int) -> tuple[Tensor, ...]:
    """Split `x` along dimension 0 so that each chunk's temporaries fit the device's budget."""
    max_values = CPU_CHUNK_VALUES if x.device.type == "cpu" else 2**26
    return x.tensor_split(max(1, min(len(x), -(-len(x) * values_per_row // max_values))))


def map_in_chunks(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], values_per_row: int, dim: int = 0
) -> Tensor:
    """Return `function(*inputs)`, where `function` processes rows along `dim` independently.

    On a CPU it runs on chunks of rows whose temporaries fit in the cache.
    """
    if not can_use_cpu_kernels(inputs[0]):
        return function(*inputs)
    num_rows = max(1, CPU_CHUNK_VALUES // values_per_row)
    chunks = zip(*(tensor.split(num_rows, dim) for tensor in inputs), strict=True)
    outputs = [function(*chunk) for chunk in chunks]
    return torch.cat(outputs, dim) if len(outputs) > 1 else outputs[0]
