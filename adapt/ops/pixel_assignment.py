"""Assignment of each pixel to the query with the highest score times mask probability."""

from itertools import batched

import torch
from torch import Tensor

from adapt.ops.dispatch import can_use_triton
from adapt.ops.lazy_masks import LazyMaskBatch, LazyMasks
from adapt.structures import ImageSizes


def assign_pixels(
    masks: LazyMaskBatch, scores: Tensor, is_counted: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Assign each pixel at the output size to one of the queries with `scores` [B, Q] above 0.

    Returns:
        codes: int32 [B, H, W], 2 * the query index, plus 1 if the pixel is inside that query's
            mask.
        areas: int32 [B, Q, 3], each query's assigned pixel count outside and inside its mask, both
            restricted to `is_counted` [B, H, W], and its total mask area.
    """
    flat_sizes = [length for size in masks.image_sizes for length in size]
    inputs = masks.embeddings.float(), masks.features, scores.float(), is_counted
    return _assign_pixels(*inputs, flat_sizes, masks.softmax_group_size, masks.use_triton)


@torch.library.custom_op("adapt::assign_pixels", mutates_args=())
def _assign_pixels(
    embeddings: Tensor,
    features: Tensor,
    scores: Tensor,
    is_counted: Tensor | None,
    flat_sizes: list[int],
    softmax_group_size: int,
    use_triton: bool,
) -> tuple[Tensor, Tensor]:
    codes, areas = _allocate_outputs(embeddings, features, scores, is_counted, flat_sizes)
    image_sizes = ImageSizes._make(batched(flat_sizes, 2))
    masks = LazyMaskBatch(embeddings, features, image_sizes, softmax_group_size)
    if use_triton and can_use_triton(features.device):
        from adapt.ops.gpu import pixel_assignment_triton

        pixel_assignment_triton.assign_pixels(masks, scores, is_counted, codes, areas)
        return codes, areas
    num_bins = 2 * scores.shape[1]
    for index, image_masks in enumerate(masks):
        if len(query_indices := (scores[index] > 0).nonzero()[:, 0]):
            areas[index, query_indices, 2] = _assign_in_chunks(
                image_masks, query_indices, scores[index, query_indices], codes[index]
            )
            bins = codes[index]
            bins = bins if is_counted is None else bins.where(is_counted[index], num_bins)
            areas[index, :, :2] = bins.flatten().bincount(minlength=num_bins)[:num_bins].view(-1, 2)
    return codes, areas


def _allocate_outputs(
    embeddings: Tensor,
    features: Tensor,
    scores: Tensor,
    is_counted: Tensor | None,
    flat_sizes: list[int],
    *_: object,
) -> tuple[Tensor, Tensor]:
    codes = scores.new_zeros((len(scores), *flat_sizes[-2:]), dtype=torch.int32)
    return codes, scores.new_zeros((*scores.shape, 3), dtype=torch.int32)


_assign_pixels.register_fake(_allocate_outputs)


def _assign_in_chunks(
    masks: LazyMasks, query_indices: Tensor, scores: Tensor, codes: Tensor
) -> Tensor:
    """Fill one image's `codes` [H, W] from `query_indices` [n], and return mask areas [n]."""
    num_queries = len(query_indices)
    # `amax` is several times faster than `argmax`, so the index is recovered from a rank.
    ranks = torch.arange(num_queries, 0, -1, device=codes.device, dtype=torch.float32)[:, None]
    mask_areas = codes.new_zeros(num_queries)
    for rows, logits in masks.iter_logit_chunks(query_indices):
        weighted_scores = logits.sigmoid().mul_(scores[:, None])
        is_maximum = weighted_scores.ge_(weighted_scores.amax(1, keepdim=True))
        # The clamp keeps the index in range if the scores are NaN.
        argmax = (num_queries - is_maximum.mul_(ranks).amax(1).long()).clamp_(max=num_queries - 1)
        is_inside = logits.ge_(0)
        mask_areas += is_inside.sum(2).int().sum(0)
        codes[rows] = 2 * query_indices.take(argmax) + is_inside.gather(1, argmax[:, None])[:, 0]
    return mask_areas
