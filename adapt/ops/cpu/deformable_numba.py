"""Fused CPU kernels for `deformable_attention`. See that function for the shapes.

The softmax is fused, because PyTorch's is slow over a short dimension. `head_dim` is a compile-time
constant, so that the channels of a head form one SIMD vector.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from adapt.ops.cpu.jit import jit_inline, jit_parallel
from adapt.ops.cpu.simd import add_scaled, dot, load, store, zeros

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
TOKENS_PER_TASK = 64


def forward(values: Tensor, *tensors: Tensor) -> None:
    _build_forward_kernel(values.shape[-1])(values, *tensors)


def backward(values: Tensor, *tensors: Tensor) -> None:
    batch_size, _, num_heads, head_dim = values.shape
    num_groups = min(num_heads, -(-torch.get_num_threads() // batch_size))
    _build_backward_kernel(head_dim)(values, *tensors, num_groups)


@jit_inline
def _softmax(logits: Any, start: Any, weights: Any) -> None:
    max_logit, total = logits[start], ZERO
    for i in range(len(weights)):
        max_logit = max(max_logit, logits[np.uint64(start + i)])
    for i in range(len(weights)):
        weights[i] = np.exp(logits[np.uint64(start + i)] - max_logit)
        total += weights[i]
    for i in range(len(weights)):
        weights[i] *= ONE / total


@jit_inline
def _get_neighbors(reference: Any, offset: Any, size: Any, stride: Any) -> tuple[Any, ...]:
    """Return the offsets, weights and weight derivatives of a sample's neighbors on one axis."""
    position = reference * np.float32(size) + offset - HALF
    position = position if position >= -ONE else -ONE - ONE  # NaN is out of bounds too
    position = position if position < np.float32(size) else np.float32(size)
    floor = np.floor(position)
    low, fraction = int(floor), position - floor
    has_low, has_high = np.uint64(low) < np.uint64(size), np.uint64(low + 1) < np.uint64(size)
    low_mask, high_mask = np.float32(has_low), np.float32(has_high)
    low_offset, high_offset = low * stride * has_low, (low + 1) * stride * has_high
    low_weight, high_weight = (ONE - fraction) * low_mask, fraction * high_mask
    return low_offset, high_offset, low_weight, high_weight, -low_mask, high_mask


@cache
def _build_forward_kernel(head_dim: int) -> Callable[..., None]:
    def run_kernel(values, offsets, logits, reference_points, level_table, output):  # type: ignore[no-untyped-def]
        batch_size, num_tokens, num_heads, num_levels, num_points = logits.shape
        flat_offsets = offsets.reshape(-1)
        flat_logits = logits.reshape(-1)
        stride = num_heads * head_dim
        num_blocks = -(-num_tokens // TOKENS_PER_TASK)
        for task_index in prange(batch_size * num_blocks):
            b, block = divmod(np.int64(task_index), num_blocks)
            weights = np.empty(num_levels * num_points, np.float32)
            for s in range(block * TOKENS_PER_TASK, min((block + 1) * TOKENS_PER_TASK, num_tokens)):
                ref_x, ref_y = reference_points[s, 0], reference_points[s, 1]
                for head in range(num_heads):
                    row = (b * num_tokens + s) * num_heads + head
                    _softmax(flat_logits, row * len(weights), weights)
                    total = zeros(head_dim)
                    for level in range(num_levels):
                        w = level_table[level, 0]
                        h = level_table[level, 1]
                        start = level_table[level, 2]
                        base = (b * num_tokens + start) * stride + head * head_dim
                        for i in range(level * num_points, (level + 1) * num_points):
                            index = 2 * (row * len(weights) + i)
                            dx = flat_offsets[np.uint64(index)]
                            dy = flat_offsets[np.uint64(index + 1)]
                            x0, x1, wx0, wx1, _, _ = _get_neighbors(ref_x, dx, w, stride)
                            y0, y1, wy0, wy1, _, _ = _get_neighbors(ref_y, dy, h, w * stride)
                            top = _interpolate_row(
                                values, base + y0, x0, x1, wx0, wx1, zeros(head_dim)
                            )
                            bottom = _interpolate_row(
                                values, base + y1, x0, x1, wx0, wx1, zeros(head_dim)
                            )
                            weight = weights[np.uint64(i)]
                            total = add_scaled(total, weight * wy0, top)
                            total = add_scaled(total, weight * wy1, bottom)
                    store(output, row * head_dim, total)

    return jit_parallel(run_kernel, head_dim)


@jit_inline
def _interpolate_row(
    values: Any, row_offset: Any, x0: Any, x1: Any, w0: Any, w1: Any, zero: Any
) -> Any:
    left = add_scaled(zero, w0, load(values, row_offset + x0, zero))
    return add_scaled(left, w1, load(values, row_offset + x1, zero))


@cache
def _build_backward_kernel(head_dim: int) -> Callable[..., None]:
    def run_kernel(  # type: ignore[no-untyped-def]
        values,
        offsets,
        logits,
        reference_points,
        level_table,
        d_output,
        d_values,
        d_offsets,
        d_logits,
        num_groups,
    ):
        batch_size, num_tokens, num_heads, num_levels, num_points = logits.shape
        flat_offsets = offsets.reshape(-1)
        flat_logits = logits.reshape(-1)
        stride = num_heads * head_dim
        flat_d_offsets, flat_d_logits = d_offsets.reshape(-1), d_logits.reshape(-1)
        # Tasks process disjoint heads of an image, so gradient updates do not race.
        for task_index in prange(batch_size * num_groups):
            b, group = divmod(np.int64(task_index), num_groups)
            weights = np.empty(num_levels * num_points, np.float32)
            d_weights = np.empty(num_levels * num_points, np.float32)
            for s in range(num_tokens):
                ref_x, ref_y = reference_points[s, 0], reference_points[s, 1]
                for head in range(
                    group * num_heads // num_groups, (group + 1) * num_heads // num_groups
                ):
                    row = (b * num_tokens + s) * num_heads + head
                    _softmax(flat_logits, row * len(weights), weights)
                    grad, weighted_sum = load(d_output, row * head_dim, zeros(head_dim)), ZERO
                    for level in range(num_levels):
                        w = level_table[level, 0]
                        h = level_table[level, 1]
                        start = level_table[level, 2]
                        base = (b * num_tokens + start) * stride + head * head_dim
                        for i in range(level * num_points, (level + 1) * num_points):
                            index = 2 * (row * len(weights) + i)
                            dx = flat_offsets[np.uint64(index)]
                            dy = flat_offsets[np.uint64(index + 1)]
                            x0, x1, wx0, wx1, sx0, sx1 = _get_neighbors(ref_x, dx, w, stride)
                            y0, y1, wy0, wy1, sy0, sy1 = _get_neighbors(ref_y, dy, h, w * stride)
                            weight = weights[np.uint64(i)]
                            row0, row1 = base + y0, base + y1
                            w0, w1 = weight * wy0, weight * wy1
                            tl = _backprop_corner(values, d_values, row0 + x0, grad, w0 * wx0)
                            tr = _backprop_corner(values, d_values, row0 + x1, grad, w0 * wx1)
                            bl = _backprop_corner(values, d_values, row1 + x0, grad, w1 * wx0)
                            br = _backprop_corner(values, d_values, row1 + x1, grad, w1 * wx1)
                            top, bottom = wx0 * tl + wx1 * tr, wx0 * bl + wx1 * br
                            left, right = wy0 * tl + wy1 * bl, wy0 * tr + wy1 * br
                            flat_d_offsets[np.uint64(index)] = weight * (sx0 * left + sx1 * right)
                            flat_d_offsets[np.uint64(index + 1)] = weight * (
                                sy0 * top + sy1 * bottom
                            )
                            d_weights[np.uint64(i)] = wy0 * top + wy1 * bottom
                            weighted_sum += weight * (wy0 * top + wy1 * bottom)
                    for i in range(len(weights)):
                        index = row * len(weights) + i
                        flat_d_logits[np.uint64(index)] = weights[i] * (d_weights[i] - weighted_sum)

    return jit_parallel(run_kernel, head_dim)


@jit_inline
def _backprop_corner(values: Any, d_values: Any, offset: Any, gradient: Any, weight: Any) -> Any:
    """Add `weight * gradient` to `d_values` at `offset`, and return dot(gradient, value)."""
    store(d_values, offset, add_scaled(load(d_values, offset, gradient), weight, gradient))
    return dot(gradient, load(values, offset, gradient))
