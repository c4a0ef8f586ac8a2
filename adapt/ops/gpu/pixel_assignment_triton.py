"""The GPU kernel of `assign_pixels`. It interpolates logits without materializing the masks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from adapt.ops.lazy_masks import LazyMaskBatch

BLOCK_Y, BLOCK_X = 16, 32


def assign_pixels(
    masks: LazyMaskBatch, scores: Tensor, is_counted: Tensor | None, codes: Tensor, areas: Tensor
) -> None:
    """Fill `codes`, and add to `areas`."""
    logits = masks.embeddings @ masks.features.float().flatten(1, 2).mT  # [B, Q, h w]
    batch_size, height, width = codes.shape
    y_sizes, x_sizes = zip(masks.features.shape[1:3], *masks.image_sizes, strict=True)
    is_counted = None if is_counted is None else is_counted.contiguous()
    tensors = logits, scores.contiguous(), is_counted, codes, areas
    constants = scores.shape[1], masks.softmax_group_size, BLOCK_Y, BLOCK_X
    grid = triton.cdiv(width, BLOCK_X), triton.cdiv(height, BLOCK_Y), batch_size
    with torch.cuda.device_of(logits):
        pixel_assignment_kernel[grid](*tensors, *y_sizes, *x_sizes, *constants)


@triton.jit
def _get_source_index(index, input_size, output_size):  # type: ignore[no-untyped-def]
    """Return the lower source index of a bilinear resize, and the weight of the upper one."""
    scale = tl.div_rn(input_size.to(tl.float32), output_size.to(tl.float32))
    position = tl.maximum((index + 0.5) * scale - 0.5, 0.0)
    lower = tl.minimum(position.to(tl.int32), input_size - 1)
    return lower, tl.where(lower < input_size - 1, position - lower, 0.0)


@triton.jit
def _get_taps(index, map_size, padded_size, image_size, output_size):  # type: ignore[no-untyped-def]
    """Return the 3 source indices and weights of upsampling, cropping and resizing one axis."""
    pixel, fraction = _get_source_index(index, image_size, output_size)
    source, first_fraction = _get_source_index(pixel, map_size, padded_size)
    second_source, second_fraction = _get_source_index(pixel + 1, map_size, padded_size)
    first_weight = (1 - fraction) * (1 - first_fraction)
    first_weight += tl.where(second_source == source, fraction * (1 - second_fraction), 0.0)
    third_weight = tl.where(second_source == source, 0.0, fraction * second_fraction)
    indices = source, tl.minimum(source + 1, map_size - 1), tl.minimum(source + 2, map_size - 1)
    return indices, (first_weight, 1 - first_weight - third_weight, third_weight)


@triton.jit
def _interpolate_logit(logits_ptr, width, y_indices, y_weights, x_indices, x_weights):  # type: ignore[no-untyped-def]
    total = 0.0 * y_weights[0] * x_weights[0]
    for i in tl.static_range(3):
        row_ptr = logits_ptr + y_indices[i] * width
        for j in tl.static_range(3):
            total += y_weights[i] * x_weights[j] * tl.load(row_ptr + x_indices[j])
    return total


@triton.jit(do_not_specialize=range(5, 13))  # avoids recompilation for each image size
def pixel_assignment_kernel(  # type: ignore[no-untyped-def]
    logits_ptr,
    scores_ptr,
    is_counted_ptr,
    codes_ptr,
    areas_ptr,
    map_height,
    padded_height,
    image_height,
    height,
    map_width,
    padded_width,
    image_width,
    width,
    NUM_QUERIES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # queries per softmax, or 0 for sigmoid masks
    BLOCK_Y: tl.constexpr,
    BLOCK_X: tl.constexpr,
):
    image_index, map_size = tl.program_id(2).to(tl.int64), map_height * map_width
    logits_ptr += image_index * NUM_QUERIES * map_size
    scores_ptr += image_index * NUM_QUERIES
    areas_ptr += image_index * NUM_QUERIES * 3
    lanes = tl.arange(0, BLOCK_Y * BLOCK_X)
    y = tl.program_id(1) * BLOCK_Y + lanes // BLOCK_X
    x = tl.program_id(0) * BLOCK_X + lanes % BLOCK_X
    in_range = (y < height) & (x < width)
    y_indices, y_weights = _get_taps(y, map_height, padded_height, image_height, height)
    x_indices, x_weights = _get_taps(x, map_width, padded_width, image_width, width)

    best_score = tl.full(lanes.shape, -1.0, tl.float32)
    codes = tl.zeros(lanes.shape, tl.int32)
    log_normalizer = tl.zeros(lanes.shape, tl.float32)
    for query in range(NUM_QUERIES):
        if GROUP_SIZE > 0:  # noqa: SIM102 (resolved at compile time)
            if query % GROUP_SIZE == 0:
                log_normalizer = tl.full(lanes.shape, -1e30, tl.float32)
                for member in range(query, query + GROUP_SIZE):
                    member_ptr = logits_ptr + member * map_size
                    member_logit = _interpolate_logit(
                        member_ptr, map_width, y_indices, y_weights, x_indices, x_weights
                    )
                    difference = tl.abs(member_logit - log_normalizer)
                    log_normalizer = tl.maximum(member_logit, log_normalizer)
                    log_normalizer += tl.log(1 + tl.exp(-difference))
        score = tl.load(scores_ptr + query)
        if score > 0:
            query_ptr = logits_ptr + query * map_size
            logit = _interpolate_logit(
                query_ptr, map_width, y_indices, y_weights, x_indices, x_weights
            )
            if GROUP_SIZE > 0:
                probability = tl.exp(logit - log_normalizer)
                is_inside = (probability >= 0.5).to(tl.int32)
            else:
                probability = tl.sigmoid(logit)
                is_inside = (logit >= 0).to(tl.int32)
            codes = tl.where(score * probability > best_score, 2 * query + is_inside, codes)
            best_score = tl.maximum(best_score, score * probability)
            area = tl.sum(tl.where(in_range, is_inside, 0))
            if area > 0:
                tl.atomic_add(areas_ptr + 3 * query + 2, area, sem="relaxed")

    pixel_offsets = (image_index * height + y) * width + x
    tl.store(codes_ptr + pixel_offsets, codes, mask=in_range)
    is_pending = in_range & (best_score >= 0)
    if is_counted_ptr is not None:
        is_pending &= tl.load(is_counted_ptr + pixel_offsets, mask=in_range, other=0) != 0
    # A tile holds few distinct codes, so each is counted with one atomic operation.
    code = tl.max(tl.where(is_pending, codes, -1))
    while code >= 0:
        num_pixels = tl.sum((is_pending & (codes == code)).to(tl.int32))
        tl.atomic_add(areas_ptr + 3 * (code // 2) + code % 2, num_pixels, sem="relaxed")
        code = tl.max(tl.where(is_pending & (codes < code), codes, -1))
