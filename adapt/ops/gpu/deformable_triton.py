"""The fused GPU kernel of `deformable_attention`. See that function for the shapes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS_PER_PROGRAM, NUM_WARPS = 32, 4


def forward(*tensors: Tensor) -> None:
    _launch_kernel(*tensors, None, None, None)


def backward(*tensors: Tensor) -> None:
    _launch_kernel(*tensors)


def _launch_kernel(values: Tensor, offsets: Tensor, *tensors: Tensor | None) -> None:
    batch_size, num_tokens, num_heads, num_levels, num_points, _ = offsets.shape
    head_dim = values.shape[-1]
    grid = triton.cdiv(num_tokens, TOKENS_PER_PROGRAM) * num_heads, batch_size
    sizes = num_tokens, num_heads, num_levels, num_points, head_dim, TOKENS_PER_PROGRAM
    block_sizes = map(triton.next_power_of_2, (head_dim, num_levels * num_points))
    with torch.cuda.device_of(values):
        sampling_kernel[grid](values, offsets, *tensors, *sizes, *block_sizes, num_warps=NUM_WARPS)


@triton.jit(do_not_specialize=["num_tokens"])
def sampling_kernel(  # type: ignore[no-untyped-def]
    values,
    offsets,
    logits,
    reference_points,
    level_table,
    output,  # or, in the backward pass, its gradient
    d_values,  # the three gradients are None in the forward pass
    d_offsets,
    d_logits,
    num_tokens,
    NUM_HEADS: tl.constexpr,
    NUM_LEVELS: tl.constexpr,
    NUM_POINTS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
):
    """Process one block of tokens for one head of one image per program, in fp32."""
    first_token, head = tl.program_id(1).to(tl.int64) * num_tokens, tl.program_id(0) % NUM_HEADS
    token = tl.program_id(0) // NUM_HEADS * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    in_range = token < num_tokens
    token = tl.minimum(token, num_tokens - 1)  # so that loads need no mask
    channel, sample = tl.arange(0, BLOCK_CHANNELS)[None, :], tl.arange(0, BLOCK_SAMPLES)[None, :]
    channel_mask, sample_mask = in_range & (channel < HEAD_DIM), sample < NUM_LEVELS * NUM_POINTS
    row = (first_token + token) * NUM_HEADS + head
    first_sample = row * (NUM_LEVELS * NUM_POINTS)
    first_value = (first_token * NUM_HEADS + head) * HEAD_DIM
    ref_x, ref_y = tl.load(reference_points + 2 * token), tl.load(reference_points + 2 * token + 1)

    scores = tl.load(logits + first_sample + sample, mask=sample_mask, other=float("-inf"))
    scores = scores.to(tl.float32)
    max_score = tl.max(scores, 1, keep_dims=True)
    normalizer = 1 / tl.sum(tl.exp(scores - max_score), 1, keep_dims=True)
    accumulator = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
    d_weights = tl.zeros((BLOCK_TOKENS, BLOCK_SAMPLES), tl.float32)
    if d_values is not None:
        d_output = tl.load(output + row * HEAD_DIM + channel, mask=channel_mask, other=0.0)
        d_output = d_output.to(tl.float32)

    for index in range(NUM_LEVELS * NUM_POINTS):
        level_ptr = level_table + 3 * (index // NUM_POINTS)
        width, height = tl.load(level_ptr).to(tl.int32), tl.load(level_ptr + 1).to(tl.int32)
        level_start = tl.load(level_ptr + 2).to(tl.int32)
        offset = 2 * (first_sample + index)
        x = ref_x * width + tl.load(offsets + offset).to(tl.float32) - 0.5
        y = ref_y * height + tl.load(offsets + offset + 1).to(tl.float32) - 0.5
        weight = tl.exp(tl.load(logits + first_sample + index).to(tl.float32) - max_score)
        weight *= normalizer
        d_weight = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
        d_x, d_y = d_weight, d_weight
        for corner in tl.static_range(4):
            pixel_x, pixel_y = tl.floor(x) + corner % 2, tl.floor(y) + corner // 2
            is_inside = (pixel_x >= 0) & (pixel_x < width) & (pixel_y >= 0) & (pixel_y < height)
            weight_x, weight_y = 1 - tl.abs(x - pixel_x), 1 - tl.abs(y - pixel_y)
            pixel = level_start + pixel_y.to(tl.int32) * width + pixel_x.to(tl.int32)
            address, mask = pixel * (NUM_HEADS * HEAD_DIM) + channel, channel_mask & is_inside
            value = tl.load(values + first_value + address, mask=mask, other=0.0).to(tl.float32)
            scale = weight * weight_x * weight_y
            if d_values is None:
                accumulator += scale * value
            else:
                tl.atomic_add(d_values + first_value + address, scale * d_output, mask, "relaxed")
                d_weight += weight_x * weight_y * value
                d_x += (2 * (corner % 2) - 1) * weight_y * value
                d_y += (2 * (corner // 2) - 1) * weight_x * value
        if d_values is not None:
            d_weights += tl.where(sample == index, _dot_rows(d_weight, d_output), 0.0)
            tl.store(d_offsets + offset, weight * _dot_rows(d_x, d_output), mask=in_range)
            tl.store(d_offsets + offset + 1, weight * _dot_rows(d_y, d_output), mask=in_range)

    if d_values is None:
        tl.store(output + row * HEAD_DIM + channel, accumulator, mask=channel_mask)
    else:
        weights = tl.exp(scores - max_score) * normalizer
        d_scores = weights * (d_weights - _dot_rows(weights, d_weights))
        tl.store(d_logits + first_sample + sample, d_scores, mask=in_range & sample_mask)


@triton.jit
def _dot_rows(first, second):  # type: ignore[no-untyped-def]
    return tl.sum(first * second, 1, keep_dims=True)
