"""Mask2Former's semantic and instance inference, from one image's probabilities [Q, K + 1]."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.structures import BitMasks, Instances
from pycocotools import mask as rle
from torch import Tensor

from adapt.ops.lazy_masks import LazyMasks
from adapt.structures import Size

TILE_WIDTH = 8
BOUND_TOLERANCE = 0.005  # covers the rounding of TF32 products
MAX_DETECTIONS = 100
MAX_MASK_BYTES = 2**27  # memory budget for one chunk of full-size instance masks


def semantic_inference(probabilities: Tensor, masks: LazyMasks) -> Tensor:
    """Return class scores [K, H, W]: class times mask probability, summed over the queries."""
    chunks = [
        logits.sigmoid_().mT @ probabilities[:, :-1]  # [rows, W, K]
        for _, logits in masks.iter_logit_chunks(slice(None))
    ]
    return torch.cat(chunks).permute(2, 0, 1)


def compute_class_map(probabilities: Tensor, masks: LazyMasks) -> Tensor:
    """Return the argmax [H, W] of `semantic_inference`, without computing all of its scores."""
    class_map = probabilities.new_empty(masks.image_sizes.output, dtype=torch.int16)
    for rows, logits in masks.iter_logit_chunks(slice(None)):
        mask_probs = logits.sigmoid_()
        classes = _find_candidate_classes(probabilities[:, :-1], mask_probs)
        class_map[rows] = classes[(mask_probs.mT @ probabilities[:, classes]).max(-1).indices]
    return class_map


def _find_candidate_classes(class_probs: Tensor, mask_probs: Tensor) -> Tensor:
    """Return the ascending indices of the classes that can have the highest score at any pixel.

    Within a tile of `mask_probs` [rows, Q, W], the extremes of each mask bound the score of every
    class in `class_probs` [Q, K]. A tile excludes a class that is below another's lower bound.
    """
    extremes = torch.stack([mask_probs.amax(0), -mask_probs.amin(0)])  # [2, Q, W]
    upper, lower = F.max_pool1d(extremes, TILE_WIDTH, ceil_mode=True).abs().mT @ class_probs
    is_excluded = upper < (1 - BOUND_TOLERANCE) * lower.amax(-1, keepdim=True)  # [tiles, K]
    return (~is_excluded.all(0)).nonzero()[:, 0]


def decode_instances(detections: Sequence[dict[str, Any]], image_size: Size) -> Instances:
    """Convert the results of `instance_inference` to Detectron2's `Instances`, on the CPU."""
    masks = torch.empty(len(detections), *image_size, dtype=torch.bool)
    for mask, detection in zip(masks, detections, strict=True):
        mask.copy_(torch.from_numpy(rle.decode(detection["segmentation"])))
    return Instances(
        image_size,
        pred_masks=masks,
        pred_boxes=BitMasks(masks).get_bounding_boxes(),
        pred_classes=torch.tensor([d["category_id"] for d in detections], dtype=torch.int64),
        scores=torch.tensor([detection["score"] for detection in detections]),
    )


def instance_inference(
    probabilities: Tensor, masks: LazyMasks, is_thing: Sequence[bool]
) -> list[dict[str, Any]]:
    """Return the thing instances among the top-scoring (query, class) pairs, with RLE masks."""
    scores = probabilities[:, :-1].flatten()
    scores, flat_indices = scores.topk(min(MAX_DETECTIONS, len(scores)))
    detections = [
        (score, *divmod(flat_index, len(is_thing)))
        for score, flat_index in zip(scores.tolist(), flat_indices.tolist(), strict=True)
        if is_thing[flat_index % len(is_thing)]
    ]
    query_indices = sorted({query for _, query, _ in detections})
    chunk_size = max(1, MAX_MASK_BYTES // math.prod(masks.image_sizes.output))
    chunks = (
        query_indices[start : start + chunk_size]
        for start in range(0, len(query_indices), chunk_size)
    )
    results = (result for chunk in chunks for result in _encode_masks(masks, chunk))
    encoded = dict(zip(query_indices, results, strict=True))
    return [
        {
            "category_id": label,
            "score": score * encoded[query][1],
            "segmentation": encoded[query][0],
        }
        for score, query, label in detections
    ]


def _encode_masks(masks: LazyMasks, query_indices: list[int]) -> list[tuple[dict[str, Any], float]]:
    """Return each mask's RLE and the mean probability inside it."""
    transposed = masks.transpose()  # COCO's RLE is column-major
    binary_masks = np.empty((len(query_indices), *transposed.image_sizes.output), np.uint8)
    totals = masks.embeddings.new_zeros(2, len(query_indices), dtype=torch.float64)
    for columns, logits in transposed.iter_logit_chunks(query_indices):
        is_inside = logits > 0
        binary_masks[:, columns] = is_inside.transpose(0, 1).cpu().numpy()
        totals += torch.stack(
            [logits.sigmoid_().mul_(is_inside).sum((0, 2)), is_inside.sum((0, 2))]
        )
    encoded = [
        {"size": mask["size"], "counts": mask["counts"].decode()}
        for mask in rle.encode(binary_masks.T)
    ]
    return list(zip(encoded, (totals[0] / (totals[1] + 1e-6)).tolist(), strict=True))
