"""Batched linear assignment of queries to padded targets."""

import torch
from torch import Tensor

from adapt.ops.dispatch import can_use_triton

MAX_COST = 1e9


@torch.library.custom_op("adapt::solve_assignment", mutates_args=())
def solve_assignment(cost: Tensor, num_targets: Tensor, use_triton: bool) -> Tensor:
    """Return the minimum-cost matching for each image and prediction.

    Args:
        cost: [B, L, N, Q]. Non-finite entries are replaced, so that the solver terminates.
        num_targets: [B], the number of rows along N that are not padding. It may exceed Q.
        use_triton: solve on the GPU if it supports Triton. Otherwise SciPy solves on the host.

    Returns:
        [B, L, Q]: each query's target index, or -1 if it is unmatched.
    """
    cost = cost.float().nan_to_num(0, MAX_COST, -MAX_COST).contiguous()
    if use_triton and can_use_triton(cost.device):
        from adapt.ops.gpu import assignment_triton

        return assignment_triton.solve_assignment(cost, num_targets)
    from scipy.optimize import linear_sum_assignment  # slow to import

    target_indices = torch.full(cost[:, :, 0].shape, -1)
    per_image = zip(cost.cpu().numpy(), num_targets.tolist(), target_indices.numpy(), strict=True)
    for matrices, num_image_targets, outputs in per_image:
        for matrix, output in zip(matrices, outputs, strict=True):
            query_indices, matched_targets = linear_sum_assignment(matrix[:num_image_targets].T)
            output[query_indices] = matched_targets
    return target_indices.to(cost.device)


@solve_assignment.register_fake
def _allocate_output(cost: Tensor, num_targets: Tensor, use_triton: bool) -> Tensor:
    return cost.new_empty(cost[:, :, 0].shape, dtype=torch.int64)
