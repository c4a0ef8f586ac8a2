"""Selection of each mask's most uncertain points, by a k-th value search instead of a sort."""

import torch
from torch import Tensor

from adapt.ops.dispatch import can_use_triton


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
        from adapt.ops.cpu.topk_numba import select_by_histogram  # numba is slow to import

        select_by_histogram(logits.view(torch.int32), is_valid, num_candidates, k, indices)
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
