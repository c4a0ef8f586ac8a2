"""The GPU kernel of `select_points`. See that function for the shapes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_CHUNK_SIZE = 4096  # so that two per-chunk counts fit in the 16-bit halves of an int32


def select_points(
    logits: Tensor, is_valid: Tensor, num_candidates: int, k: int, indices: Tensor
) -> None:
    """Fill the first `k` columns of `indices`."""
    head_size = triton.next_power_of_2(num_candidates + 1) // 2
    tail_size = triton.next_power_of_2(max(1, num_candidates - head_size))
    tensors = logits.view(torch.int32), is_valid, indices
    sizes = (
        logits.shape[1],
        indices.shape[1],
        num_candidates,
        k,
        head_size,
        tail_size,
        min(head_size, MAX_CHUNK_SIZE),
    )
    with torch.cuda.device_of(logits):
        selection_kernel[(len(logits),)](*tensors, *sizes, num_warps=16 if head_size > 8192 else 4)


@triton.jit
def _load_magnitudes(bits_ptr, columns, num_candidates):  # type: ignore[no-untyped-def]
    return tl.load(bits_ptr + columns, mask=columns < num_candidates, other=-1) & 0x7FFFFFFF


@triton.jit
def selection_kernel(  # type: ignore[no-untyped-def]
    bits_ptr,
    is_valid_ptr,
    indices_ptr,
    bits_stride,
    indices_stride,
    num_candidates,
    k,
    HEAD_SIZE: tl.constexpr,
    TAIL_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
):
    """Bisect the bits of the k-th magnitude, then write the indices up to it.

    During the bisection the row stays in registers, as two blocks with power-of-two sizes.
    """
    row = tl.program_id(0).to(tl.int64)
    bits_ptr += row * bits_stride
    indices_ptr += row * indices_stride
    if tl.load(is_valid_ptr + row):
        head = _load_magnitudes(bits_ptr, tl.arange(0, HEAD_SIZE), num_candidates)
        tail = _load_magnitudes(bits_ptr, HEAD_SIZE + tl.arange(0, TAIL_SIZE), num_candidates)
        threshold = tl.zeros((), tl.int32)
        tied_cursor = tl.zeros((), tl.int32)  # ties are written after the values below `threshold`
        bit = tl.full((), 1 << 30, tl.int32)
        for _ in range(31):
            pivot = threshold | bit
            num_below = tl.sum((head < pivot).to(tl.int32)) + tl.sum((tail < pivot).to(tl.int32))
            threshold = tl.where(num_below < k, pivot, threshold)
            tied_cursor = tl.where(num_below < k, num_below, tied_cursor)
            bit = bit >> 1
        below_cursor = tl.zeros((), tl.int32)
        for start in range(0, num_candidates, CHUNK_SIZE):
            columns = start + tl.arange(0, CHUNK_SIZE)
            magnitudes = _load_magnitudes(bits_ptr, columns, num_candidates)
            is_below, is_tied = magnitudes < threshold, magnitudes == threshold
            flags = is_below.to(tl.int32) + (is_tied.to(tl.int32) << 16)
            ranks, totals = tl.cumsum(flags, 0) - flags, tl.sum(flags)
            slots = tl.where(is_below, below_cursor + (ranks & 0xFFFF), tied_cursor + (ranks >> 16))
            tl.store(indices_ptr + slots, columns, mask=(is_below | is_tied) & (slots < k))
            below_cursor += totals & 0xFFFF
            tied_cursor += totals >> 16
    else:
        for start in range(0, k, CHUNK_SIZE):
            columns = start + tl.arange(0, CHUNK_SIZE)
            tl.store(indices_ptr + columns, columns, mask=columns < k)
