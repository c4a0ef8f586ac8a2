"""Selection of each mask's most uncertain points, by a k-th value search instead of a sort."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from adapt.ops.cpu.jit import jit_parallel
from adapt.ops.dispatch import can_use_triton

MAGNITUDE_MASK = 2**31 - 1  # without the sign bit, float bit patterns sort like their values
BIN_SHIFT = 18  # the bits from this position up are the histogram bin index


@torch.library.custom_op("adapt::select_points", mutates_args=())
def select_points(
    logits: Tensor, is_valid: Tensor, num_candidates: int, k: int, use_triton: bool
) -> Tensor:
    """Select per row the `k` candidates of smallest magnitude, then all non-candidate columns.

    Args:
        logits: [num_rows, num_columns]. The first `num_candidates` columns are the candidates.
        is_valid: [num_rows], false for padding rows, which get arbitrary distinct candidates.
        use_triton: use the fused kernel instead of `topk` on a GPU that supports it.

    Returns:
        int32 column indices [num_rows, k + num_columns - num_candidates]. The first `k` are
            unordered.
    """
    logits, is_valid = logits.float().contiguous(), is_valid.contiguous()
    indices = _allocate_output(logits, is_valid, num_candidates, k, use_triton)
    indices[:, k:] = torch.arange(num_candidates, logits.shape[1], device=logits.device)
    if logits.device.type == "cpu":
        _select_by_histogram(logits.view(torch.int32), is_valid, num_candidates, k, indices)
    elif use_triton and can_use_triton(logits.device):
        from adapt.ops.gpu import topk_triton

        topk_triton.select_points(logits, is_valid, num_candidates, k, indices)
    else:
        magnitudes = logits[:, :num_candidates].abs()
        indices[:, :k] = magnitudes.topk(k, largest=False, sorted=False).indices
    return indices


def _allocate_output(
    logits: Tensor, is_valid: Tensor, num_candidates: int, k: int, use_triton: bool
) -> Tensor:
    num_rows, num_columns = logits.shape
    return logits.new_empty((num_rows, k + num_columns - num_candidates), dtype=torch.int32)


select_points.register_fake(_allocate_output)


@jit_parallel
def _select_by_histogram(bits, is_valid, num_candidates, k, indices):  # type: ignore[no-untyped-def]
    for row in prange(len(bits)):
        if not is_valid[row]:
            indices[row, :k] = np.arange(k)
            continue
        magnitudes = bits[row, :num_candidates] & np.int32(MAGNITUDE_MASK)
        histogram = np.zeros((MAGNITUDE_MASK >> BIN_SHIFT) + 1, np.int32)
        for magnitude in magnitudes:
            histogram[np.uint32(magnitude) >> BIN_SHIFT] += 1
        last_bin = np.searchsorted(np.cumsum(histogram), k)  # contains the k-th value
        # Branchless compaction: always write the index, and advance the cursor conditionally.
        below = np.empty(num_candidates + 1, np.int32)
        tied = np.empty(num_candidates + 1, np.int32)
        num_below = num_tied = 0
        for i in range(num_candidates):
            below[np.uint32(num_below)] = tied[np.uint32(num_tied)] = i
            num_below += magnitudes[i] >> BIN_SHIFT < last_bin
            num_tied += magnitudes[i] >> BIN_SHIFT == last_bin
        indices[row, :num_below] = below[:num_below]
        indices[row, num_below:k] = tied[np.argsort(magnitudes[tied[:num_tied]])[: k - num_below]]
