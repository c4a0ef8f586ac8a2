"""Masked attention for few queries and many keys, on a CPU with AVX-512.

Based on Dao et al., "FlashAttention" (2022): keys are processed in blocks, so the scores stay in
the cache. Queries map to SIMD lanes, which makes the softmax over keys elementwise.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from adapt.ops.cpu.jit import jit_inline, jit_parallel, jit_serial
from adapt.ops.cpu.simd import add_scaled, fma, load, store, zeros

NUM_LANES = 16  # fp32 values per SIMD register
NUM_ACCUMULATORS = 8
BLOCK_SIZE = 64  # keys per block
ZERO, MASKED_LOGIT, LOG2_E = np.float32(0), np.float32(-1e30), np.float32(np.log2(np.e))
# Polynomial approximation of 2^x on [-0.5, 0.5], accurate to fp32 precision.
EXP2_POLYNOMIAL = np.polynomial.Chebyshev.interpolate(np.exp2, 6, [-0.5, 0.5])
EXP2_COEFFICIENTS = tuple(
    EXP2_POLYNOMIAL.convert(kind=np.polynomial.Polynomial).coef[::-1].astype(np.float32)
)


class MaskedAttentionFunction(torch.autograd.Function):
    """The CPU kernel of `attention`. See that function for the shapes."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, attn_mask: Tensor
    ) -> Tensor:
        ctx.num_queries, ctx.scale = queries.shape[1], queries.shape[3] ** -0.5
        packed_queries = _pack_queries(queries * ctx.scale)
        inputs = [packed_queries, *(t.detach().contiguous() for t in (keys, values, attn_mask))]
        output = torch.zeros_like(packed_queries)
        logsumexp = torch.empty_like(packed_queries[:, :, 0])
        _run_forward(*inputs, output, logsumexp)
        ctx.save_for_backward(*inputs, output, logsumexp)
        return output[..., : ctx.num_queries].permute(0, 3, 1, 2).contiguous()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        *inputs, output, logsumexp = ctx.saved_tensors
        d_output = _pack_queries(grad_outputs[0])
        d_queries, (batch_size, num_heads, head_dim, _) = torch.zeros_like(output), output.shape
        # Head-major layout, so that each thread writes contiguous memory.
        num_keys = inputs[1].shape[1]
        d_inputs = output.new_empty(
            2, batch_size, num_heads, -(-num_keys // BLOCK_SIZE), BLOCK_SIZE, head_dim
        )
        delta = (d_output * output).sum(2)
        _run_backward(*inputs, d_output, logsumexp, delta, d_queries, *d_inputs)
        d_keys, d_values = d_inputs.flatten(3, 4)[:, :, :, :num_keys].transpose(2, 3)
        d_queries = ctx.scale * d_queries[..., : ctx.num_queries].permute(0, 3, 1, 2)
        return d_queries, d_keys, d_values, None


def _pack_queries(x: Tensor) -> Tensor:
    """Permute [B, Q, num_heads, D] to [B, num_heads, D, Q]. Pad Q to a `NUM_LANES` multiple."""
    return F.pad(x.detach().permute(0, 2, 3, 1), (0, -x.shape[1] % NUM_LANES)).contiguous()


@jit_serial
def _matmul(out: Any, a: Any, b: Any, accumulate: bool) -> None:
    """Write `a` [m, k] @ `b` [k, n] to `out`, or add it if `accumulate`.

    Only `a` may be strided.
    """
    num_rows, num_columns = out.shape
    zero = zeros(NUM_LANES)
    for row in range(0, num_rows, NUM_ACCUMULATORS):
        a_rows = a[row : row + NUM_ACCUMULATORS]
        for column in range(0, num_columns, NUM_LANES):
            t0 = t1 = t2 = t3 = t4 = t5 = t6 = t7 = zero
            for k in range(np.uint64(len(b))):
                x = load(b, np.int64(k) * num_columns + column, zero)
                t0, t1 = add_scaled(t0, a_rows[0, k], x), add_scaled(t1, a_rows[1, k], x)
                t2, t3 = add_scaled(t2, a_rows[2, k], x), add_scaled(t3, a_rows[3, k], x)
                t4, t5 = add_scaled(t4, a_rows[4, k], x), add_scaled(t5, a_rows[5, k], x)
                t6, t7 = add_scaled(t6, a_rows[6, k], x), add_scaled(t7, a_rows[7, k], x)
            for i, total in enumerate((t0, t1, t2, t3, t4, t5, t6, t7)):
                offset = (row + i) * num_columns + column
                store(
                    out,
                    offset,
                    add_scaled(total, 1, load(out, offset, zero)) if accumulate else total,
                )


@jit_inline
def _copy_vector(destination: Any, source: Any) -> None:
    for start in range(0, len(destination), NUM_LANES):
        store(destination, start, load(source, start, zeros(NUM_LANES)))


@jit_inline
def _exp(x: Any) -> Any:
    """Return exp(x) for x <= 0. Unlike libm's, it vectorizes and returns no subnormal numbers."""
    exponent = np.rint(x * LOG2_E)
    fraction, result = x * LOG2_E - exponent, ZERO
    for coefficient in EXP2_COEFFICIENTS:
        result = fma(result, fraction, coefficient)
    power = np.int32((np.int32(exponent) + 127) << 23).view(np.float32)
    return ZERO if x < np.float32(-50) else result * power


@jit_serial
def _exponentiate_scores(scores: Any, shifts: Any) -> None:
    """Replace `scores` with exp(scores - shifts).

    It uses two passes, because a vectorized loop over short rows would have a scalar remainder.
    """
    for row in scores:
        for q in range(0, len(row), NUM_LANES):
            store(
                row,
                q,
                add_scaled(load(row, q, zeros(NUM_LANES)), -1, load(shifts, q, zeros(NUM_LANES))),
            )
    flat = scores.reshape(-1)
    for i in range(len(flat)):
        flat[i] = _exp(flat[i])


@jit_serial
def _compute_block_scores(
    scores: Any, k: Any, v: Any, start: int, queries: Any, inputs: Any, head: int
) -> None:
    """Fill `k`, `v` [BLOCK_SIZE, D] and `scores` [BLOCK_SIZE, Q] for the keys from `start`."""
    keys, values, attn_mask = inputs
    num_keys, num_queries = min(BLOCK_SIZE, len(keys) - start), attn_mask.shape[1]
    for s in range(num_keys):
        _copy_vector(k[s], keys[start + s, head])
        _copy_vector(v[s], values[start + s, head])
    _matmul(scores, k, queries, False)
    for s in range(num_keys):
        row, mask_row = scores[s], attn_mask[start + s].view(np.uint8)
        for q in range(num_queries):
            row[q] = row[q] if mask_row[q] else MASKED_LOGIT
    scores[num_keys:] = MASKED_LOGIT


@jit_parallel
def _run_forward(queries, keys, values, attn_mask, output, logsumexp):  # type: ignore[no-untyped-def]
    batch_size, num_heads, _, _ = queries.shape
    for task_index in prange(batch_size * num_heads):
        b, head = divmod(np.int64(task_index), num_heads)
        inputs = keys[b], values[b], attn_mask[b]
        _run_head_forward(queries[b, head], inputs, head, output[b, head], logsumexp[b, head])


@jit_serial
def _run_head_forward(queries: Any, inputs: Any, head: int, output: Any, logsumexp: Any) -> None:
    head_dim, num_queries = queries.shape
    scores = np.empty((BLOCK_SIZE, num_queries), np.float32)
    (k, v) = np.zeros((2, BLOCK_SIZE, head_dim), np.float32)
    running_max, running_sum = np.full(num_queries, MASKED_LOGIT), np.zeros(num_queries, np.float32)
    for start in range(0, len(inputs[0]), BLOCK_SIZE):
        _compute_block_scores(scores, k, v, start, queries, inputs, head)
        rescale_factor = running_max.copy()
        for s in range(BLOCK_SIZE):
            for q in range(num_queries):
                running_max[q] = scores[s, q] if scores[s, q] > running_max[q] else running_max[q]
        for q in range(num_queries):
            rescale_factor[q] = _exp(rescale_factor[q] - running_max[q])
            running_sum[q] *= rescale_factor[q]
        for d in range(head_dim):
            for q in range(num_queries):
                output[d, q] *= rescale_factor[q]
        _exponentiate_scores(scores, running_max)
        for s in range(BLOCK_SIZE):
            for q in range(num_queries):
                running_sum[q] += scores[s, q]
        _matmul(output, v.T, scores, True)
    for q in range(num_queries):
        logsumexp[q] = running_max[q] + np.log(running_sum[q])
        for d in range(head_dim):
            output[d, q] /= running_sum[q]


@jit_parallel
def _run_backward(  # type: ignore[no-untyped-def]
    queries, keys, values, attn_mask, d_output, logsumexp, delta, d_queries, d_keys, d_values
):
    batch_size, num_heads, _, _ = queries.shape
    for task_index in prange(batch_size * num_heads):
        b, head = divmod(np.int64(task_index), num_heads)
        output_terms = d_output[b, head], logsumexp[b, head], delta[b, head]
        gradients = d_queries[b, head], d_keys[b, head], d_values[b, head]
        _run_head_backward(
            queries[b, head], (keys[b], values[b], attn_mask[b]), head, output_terms, gradients
        )


@jit_serial
def _run_head_backward(
    queries: Any, inputs: Any, head: int, output_terms: Any, gradients: Any
) -> None:
    (head_dim, num_queries), (d_output, logsumexp, delta) = queries.shape, output_terms
    weights = np.empty((BLOCK_SIZE, num_queries), np.float32)
    d_scores = np.empty((BLOCK_SIZE, num_queries), np.float32)
    (d_queries, d_keys, d_values) = gradients
    (k, v) = np.zeros((2, BLOCK_SIZE, head_dim), np.float32)
    queries_transposed, d_output_transposed = queries.T.copy(), d_output.T.copy()
    for start in range(0, len(inputs[0]), BLOCK_SIZE):
        _compute_block_scores(weights, k, v, start, queries, inputs, head)
        _matmul(d_scores, v, d_output, False)
        _exponentiate_scores(weights, logsumexp)
        for s in range(BLOCK_SIZE):
            for q in range(num_queries):
                d_scores[s, q] = weights[s, q] * (d_scores[s, q] - delta[q])
        _matmul(d_queries, k.T, d_scores, True)
        _matmul(d_keys[start // BLOCK_SIZE], d_scores, queries_transposed, False)
        _matmul(d_values[start // BLOCK_SIZE], weights, d_output_transposed, False)
