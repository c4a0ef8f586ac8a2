"""The GPU kernel of `solve_assignment`. See that function for the shapes."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def solve_assignment(cost: Tensor, num_targets: Tensor) -> Tensor:
    batch_size, num_layers, max_targets, num_queries = cost.shape
    output = cost.new_empty((batch_size, num_layers, num_queries), dtype=torch.int64)
    block_size = triton.next_power_of_2(max(max_targets, num_queries))
    arguments = cost, num_targets.contiguous(), output, num_layers, max_targets, num_queries
    with torch.cuda.device_of(cost):
        assignment_kernel[(batch_size * num_layers,)](*arguments, block_size, num_warps=1)
    return output


@triton.jit
def _read_lane(vector, lanes, index):  # type: ignore[no-untyped-def]
    return tl.sum(tl.where(lanes == index, vector, 0))


@triton.jit(do_not_specialize=["num_layers", "max_targets", "num_queries"])
def assignment_kernel(  # type: ignore[no-untyped-def]
    cost_ptr,
    num_targets_ptr,
    output_ptr,
    num_layers,
    max_targets,
    num_queries,
    BLOCK_SIZE: tl.constexpr,
):
    """Solve by shortest augmenting paths (Jonker and Volgenant), with one lane per column.

    The rows are the targets, or the queries if there are more targets than queries.
    """
    problem_index = tl.program_id(0)
    num_targets = tl.load(num_targets_ptr + problem_index // num_layers).to(tl.int32)
    is_transposed = num_targets > num_queries
    row_stride = tl.where(is_transposed, 1, num_queries)
    columns = tl.arange(0, BLOCK_SIZE)
    in_range = columns < tl.maximum(num_targets, num_queries)
    cost_ptr += problem_index.to(tl.int64) * max_targets * num_queries
    first_row_ptr = cost_ptr + columns * tl.where(is_transposed, num_queries, 1)
    dual = tl.zeros((BLOCK_SIZE,), tl.float32)
    assigned_rows = tl.full((BLOCK_SIZE,), -1, tl.int32)
    for new_row in range(tl.minimum(num_targets, num_queries)):
        distances = tl.load(first_row_ptr + new_row * row_stride, mask=in_range, other=0.0) - dual
        predecessors = tl.full((BLOCK_SIZE,), -1, tl.int32)
        is_unvisited = in_range
        frontier = tl.where(is_unvisited, distances, float("inf"))
        min_distance, column = tl.min(frontier, 0, return_indices=True)
        row = _read_lane(assigned_rows, columns, column)
        while row >= 0:
            is_unvisited = is_unvisited & (columns != column)
            reduced_costs = (
                tl.load(first_row_ptr + row * row_stride, mask=in_range, other=0.0) - dual
            )
            candidates = min_distance + (reduced_costs - _read_lane(reduced_costs, columns, column))
            is_shorter = is_unvisited & (candidates < distances)
            predecessors = tl.where(is_shorter, column, predecessors)
            distances = tl.where(is_shorter, candidates, distances)
            frontier = tl.where(is_unvisited, distances, float("inf"))
            min_distance, column = tl.min(frontier, 0, return_indices=True)
            row = _read_lane(assigned_rows, columns, column)
        dual += tl.where(in_range & ~is_unvisited, distances - min_distance, 0.0)
        while column >= 0:
            previous_column = _read_lane(predecessors, columns, column)
            path_row = tl.where(
                previous_column < 0, new_row, _read_lane(assigned_rows, columns, previous_column)
            )
            assigned_rows = tl.where(columns == column, path_row, assigned_rows)
            column = previous_column
    output_ptr += problem_index * num_queries
    if is_transposed:
        tl.store(output_ptr + assigned_rows, columns, mask=assigned_rows >= 0)
    else:
        tl.store(output_ptr + columns, assigned_rows, mask=in_range)
