"""Winograd F(4 x 4, 3 x 3) convolution on the CPU, which needs 4x fewer multiplications.

Based on Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). For each 4 x 4
output tile, y = A' [(G g G') * (B' d B)] A, or 36 matrix products over all tiles and channels. The
gather and scatter kernels are adjoint, so both passes use the same two kernels.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange, uint64
from torch import Tensor

from adapt.ops.cpu.jit import jit_inline, jit_parallel
from adapt.ops.cpu.simd import fma
from adapt.ops.dispatch import split_into_chunks

TILE_SIZE, PATCH_SIZE = 4, 6
NUM_PLANES = PATCH_SIZE**2
B_T = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
G = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
A = torch.tensor(
    [[1.0, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]]
)


def count_tiles(batch_size: int, height: int, width: int) -> int:
    return batch_size * -(-height // TILE_SIZE) * -(-width // TILE_SIZE)


def transform_weight(weight: Tensor) -> Tensor:
    """Transform [out_channels, in_channels, 3, 3] to [36, out_channels, in_channels]."""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return (torch.kron(G, G) @ taps).unflatten(1, weight.shape[:2])


def winograd_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve fp32 `x` [B, C, h, w] with a `transform_weight` result, at stride 1, padding 1."""
    return _WinogradConv2dFunction.apply(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)


class _WinogradConv2dFunction(torch.autograd.Function):
    """Convolution of [B, h, w, C], in chunks of tile rows that fit in the cache."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.detach().contiguous()
        ctx.save_for_backward(x, weight)
        y = x.new_empty(*x.shape[:3], weight.shape[1])
        y = y.zero_() if bias is None else y.copy_(bias)
        for rows in _split_tile_rows(x):
            _scatter_tiles(_multiply_tiles(_gather_tiles(x, B_T, rows), weight), A, rows, y)
        return y

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        (x, weight), d_y = ctx.saved_tensors, grad_outputs[0].contiguous()
        d_x, d_weight = torch.zeros_like(x), torch.zeros_like(weight)
        transposed_weight = weight.mT.contiguous()
        for rows in _split_tile_rows(x):
            d_tiles = _gather_tiles(d_y, A, rows)
            _scatter_tiles(_multiply_tiles(d_tiles, transposed_weight), B_T, rows, d_x)
            d_weight.baddbmm_(d_tiles.permute(1, 2, 0), _gather_tiles(x, B_T, rows).transpose(0, 1))
        return d_x, d_weight, d_y.sum((0, 1, 2)) if ctx.needs_input_grad[2] else None


def _split_tile_rows(features: Tensor) -> tuple[Tensor, ...]:
    """Return chunks of tile row indices, which are numbered consecutively across the batch."""
    batch_size, height, width, num_channels = features.shape
    rows = torch.arange(count_tiles(batch_size, height, 1))
    return split_into_chunks(
        rows, values_per_row=NUM_PLANES * count_tiles(1, 1, width) * num_channels
    )


def _gather_tiles(features: Tensor, matrix: Tensor, rows: Tensor) -> Tensor:
    """Return T p T' [num_tiles, 36, C] for each tile's patch p, where T is `matrix` [6, n]."""
    tiles = features.new_empty(
        len(rows) * count_tiles(1, 1, features.shape[2]), NUM_PLANES, features.shape[3]
    )
    _build_gather_kernel(matrix.shape[1])(features, matrix, int(rows[0]), tiles)
    return tiles


def _scatter_tiles(tiles: Tensor, matrix: Tensor, rows: Tensor, features: Tensor) -> None:
    """Add T' m T of each tile m to its patch in `features`, the adjoint of `_gather_tiles`."""
    _build_scatter_kernel(matrix.shape[1])(
        tiles.contiguous(), matrix.T.contiguous(), int(rows[0]), features
    )


def _multiply_tiles(tiles: Tensor, weight: Tensor) -> Tensor:
    """Map [num_tiles, 36, in_channels] to [num_tiles, 36, out_channels].

    The products run as a grouped convolution, which dispatches to oneDNN.
    """
    image = tiles.view(1, 1, len(tiles), -1).permute(0, 3, 1, 2)
    y = F.conv2d(image, weight.reshape(-1, weight.shape[2], 1, 1), groups=NUM_PLANES)
    return y.permute(0, 2, 3, 1).reshape(len(tiles), NUM_PLANES, -1)


@jit_inline
def _transform_rows(
    output: Any,
    output_stride: Any,
    source: Any,
    source_stride: Any,
    matrix: Any,
    n: Any,
    row_size: Any,
) -> None:
    """Set row a of `output` to the sum over i < n of matrix[a, i] * row i of `source`."""
    for a in range(len(matrix)):
        for c in range(uint64(row_size)):
            total = np.float32(0)
            for i in range(n):
                total = fma(matrix[a, i], source[uint64(i * source_stride) + c], total)
            output[uint64(a * output_stride) + c] = total


@cache
def _build_gather_kernel(n: int) -> Callable[..., None]:
    def run_kernel(features, matrix, first_row, planes):  # type: ignore[no-untyped-def]
        _, height, width, dim = features.shape
        num_rows = -(-height // TILE_SIZE)
        num_columns = -(-width // TILE_SIZE)
        padding = (n - TILE_SIZE) // 2
        flat_planes = planes.reshape(-1)
        row_size = (TILE_SIZE * num_columns + 2 * padding) * dim
        for task_index in prange(len(planes) // num_columns):
            image, row = divmod(first_row + np.int64(task_index), num_rows)
            # Transform a padded row of tiles vertically, then each tile horizontally.
            input_rows = np.zeros(n * row_size, np.float32)
            intermediate = np.empty(PATCH_SIZE * row_size, np.float32)
            for i in range(n):
                y = row * TILE_SIZE - padding + i
                if 0 <= y < height:
                    source = features[image, y].ravel()
                    output = input_rows[i * row_size + padding * dim :]
                    for c in range(len(source)):
                        output[c] = source[c]
            _transform_rows(intermediate, row_size, input_rows, row_size, matrix, n, row_size)
            for column in range(num_columns):
                for a in range(PATCH_SIZE):
                    plane = ((task_index * num_columns + column) * PATCH_SIZE + a) * PATCH_SIZE
                    output = flat_planes[plane * dim :]
                    source = intermediate[a * row_size + column * TILE_SIZE * dim :]
                    _transform_rows(output, dim, source, dim, matrix, n, dim)

    return jit_parallel(run_kernel, n)


@cache
def _build_scatter_kernel(n: int) -> Callable[..., None]:
    def run_kernel(planes, matrix, first_row, features):  # type: ignore[no-untyped-def]
        _, height, width, dim = features.shape
        num_rows = -(-height // TILE_SIZE)
        num_columns = -(-width // TILE_SIZE)
        padding = (n - TILE_SIZE) // 2
        flat_planes, row_size = planes.reshape(-1), n * dim
        # Patches of adjacent tile rows overlap, so even and odd rows run in separate passes.
        for parity in range(2):
            for pair in prange((len(planes) // num_columns + 1 - parity) // 2):
                task_index = 2 * np.int64(pair) + parity
                image, row = divmod(first_row + task_index, num_rows)
                intermediate = np.empty(PATCH_SIZE * row_size, np.float32)
                patch = np.empty(n * row_size, np.float32)
                for column in range(num_columns):
                    for a in range(PATCH_SIZE):
                        plane = ((task_index * num_columns + column) * PATCH_SIZE + a) * PATCH_SIZE
                        source = flat_planes[plane * dim :]
                        tile_row = intermediate[a * row_size :]
                        _transform_rows(tile_row, dim, source, dim, matrix, PATCH_SIZE, dim)
                    _transform_rows(
                        patch, row_size, intermediate, row_size, matrix, PATCH_SIZE, row_size
                    )
                    top, left = row * TILE_SIZE - padding, column * TILE_SIZE - padding
                    x_start, x_end = max(left, 0), min(left + n, width)
                    for y in range(max(top, 0), min(top + n, height)):
                        output = features[image, y, x_start:x_end].ravel()
                        source = patch[(y - top) * row_size + (x_start - left) * dim :]
                        for c in range(len(output)):
                            output[c] += source[c]

    return jit_parallel(run_kernel, n)
