"""Compilation of CPU kernels with numba, and calls to them with tensors.

No kernel uses `fastmath`. numba optimizes a kernel again when it writes it to the disk cache, so
with reassociation the first process on a machine would round differently from all later ones.
Kernels call `simd.fma` and `simd.dot` instead, which have a fixed order of operations.
"""

from collections.abc import Callable
from typing import Any

import numba
import torch
from torch import Tensor

# PyTorch's OpenMP threads spin between operations, so a second pool would compete for the cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]

jit_inline: Any = numba.njit(inline="always")
jit_serial: Any = numba.njit(error_model="numpy")


def jit_parallel(function: Callable[..., None], variant: int = 0) -> Callable[..., None]:
    """Return a function of tensors that runs the `prange` loop `function` on their arrays.

    It compiles on the first call and is cached on disk. `variant` distinguishes closures of one
    function, which would otherwise race for the same cache file names in concurrent processes.
    """
    function.__qualname__ += f"_{variant}"
    compiled = numba.njit(parallel=True, cache=True, error_model="numpy")(function)

    def run_kernel(*arguments: Any) -> None:
        num_threads = torch.get_num_threads()
        numba.set_num_threads(min(num_threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        compiled(*(a.numpy() if isinstance(a, Tensor) else a for a in arguments))
        if torch.get_num_threads() != num_threads:  # starting numba's pool resets OpenMP's count
            torch.set_num_threads(num_threads)

    return run_kernel
