"""The comparison of an ONNX graph, run by onnxruntime, with the `Predictor` that it came from."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from onnxruntime import InferenceSession

from adapt.data.dataset_mapper import build_inference_input
from adapt.inference.predictor import Predictor
from adapt.inference.stitching import match_segments
from adapt.steps import get_size_limits, list_size_limits, read_steps
from adapt.utils.image_io import RGBImage

MAX_PROBABILITY_ERROR = 0.02  # rounding can flip a bit of an attention mask
MAX_MASK_ERROR_RATE = 0.002
MIN_PIXEL_AGREEMENT = 0.96
MIN_SEGMENT_AGREEMENT = 0.85  # small objects have too few pixels to affect the other measure


class Agreement(NamedTuple):
    """Two segments match if they have one class and an IoU above 0.5."""

    pixels: float  # the share that is in matching segments, or in none in both; a mean over images
    segments: float  # the share of both sides' segments that have a match

    def __str__(self) -> str:
        return f"{self.pixels:.1%} of pixels and {self.segments:.1%} of segments"


MIN_AGREEMENT = Agreement(MIN_PIXEL_AGREEMENT, MIN_SEGMENT_AGREEMENT)


def measure_agreement(
    session: InferenceSession, predictor: Predictor, images: Iterable[RGBImage]
) -> Agreement:
    pixel_shares, matched_count, segment_count = [], 0, 0
    for image in images:
        id_map, category_ids = session.run(["ids", "category_ids"], {"image": image})
        expected = predictor(image)
        expected_categories = {segment.id: segment.category_id for segment in expected.segments}
        matching_ids = np.array([0] + [-1] * len(category_ids), np.int32)
        for segment_id, expected_id in match_segments(id_map, expected.ids):
            if category_ids[segment_id - 1] == expected_categories[expected_id]:
                matching_ids[segment_id] = expected_id
        pixel_shares.append(np.mean(matching_ids[id_map] == expected.ids))
        matched_count += 2 * int((matching_ids > 0).sum())
        segment_count += len(category_ids) + len(expected.segments)
    segment_share = matched_count / segment_count if segment_count else 1.0
    return Agreement(float(np.mean(pixel_shares)), segment_share)


@torch.no_grad()
def has_equal_queries(session: InferenceSession, predictor: Predictor, tile_size: int) -> bool:
    """Return whether the queries agree on noise, in which a model may find no segment."""
    limits, head_limits = (
        get_size_limits(predictor.cfg),
        list_size_limits(read_steps(predictor.cfg)),
    )
    sizes = [(40, 30), (20, 41)]
    if tile_size:
        limits, head_limits, sizes = (tile_size, tile_size), [], [(tile_size, tile_size)]
    for size in sizes:
        image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        probabilities, logits = session.run(["probabilities", "mask_logits"], {"image": image})
        item = build_inference_input(image, *limits, head_limits) | {"tile_size": tile_size}
        expected = next(predictor.model.predict_queries([item]))
        expected_logits = next(iter(expected.masks)).compute_feature_logits().numpy()
        if not (
            logits.shape == expected_logits.shape
            and np.abs(probabilities - expected.probabilities.numpy()).max()
            <= MAX_PROBABILITY_ERROR
            and np.mean((logits > 0) != (expected_logits > 0)) <= MAX_MASK_ERROR_RATE
        ):
            return False
    return True
