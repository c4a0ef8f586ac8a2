"""The comparison of an ONNX graph, run by onnxruntime, with the `Predictor` that it came from."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from onnxruntime import InferenceSession

from adapt.data.dataset_mapper import build_inference_input
from adapt.inference.predictor import Predictor
from adapt.inference.stitching import match_segments
from adapt.steps import get_size_limits, list_size_limits, read_steps
from adapt.utils.image_io import IdMap, RGBImage

PROBABILITY_TOLERANCE = 0.02
# Rounding can flip one pixel of a mask, and with it an attention mask or the outcome of a vote.
MAX_QUERY_ERROR_RATE, MAX_MASK_ERROR_RATE = 0.1, 0.005


class Agreement(NamedTuple):
    """Two segments match if they have one class and an IoU above 0.5."""

    pixels: float  # the share that is in matching segments, or in none in both; a mean over images
    segments: float  # the share of both sides' segments that have a match

    def __str__(self) -> str:
        return f"{self.pixels:.1%} of pixels and {self.segments:.1%} of segments"


# Small objects have too few pixels to affect the first value, so segments have a limit too.
MIN_AGREEMENT = Agreement(pixels=0.96, segments=0.85)


class SegmentMap(NamedTuple):
    ids: IdMap
    category_ids: NDArray[np.int64]  # of each segment, from id 1


def run_session(session: InferenceSession, image: RGBImage) -> SegmentMap:
    return SegmentMap(*session.run(SegmentMap._fields, {"image": image}))


def run_predictor(predictor: Predictor, image: RGBImage) -> SegmentMap:
    result = predictor(image)
    segments = sorted(result.segments, key=lambda segment: segment.id)
    return SegmentMap(result.ids, np.array([s.category_id for s in segments], np.int64))


def compute_agreement(pairs: Iterable[tuple[SegmentMap, SegmentMap]]) -> Agreement:
    """Return the agreement of two results for each image, whatever their segments' order."""
    pixel_shares, matched_count, segment_count = [], 0, 0
    for actual, expected in pairs:
        matching_ids = np.array([0] + [-1] * len(actual.category_ids), np.int32)
        for actual_id, expected_id in match_segments(actual.ids, expected.ids):
            if actual.category_ids[actual_id - 1] == expected.category_ids[expected_id - 1]:
                matching_ids[actual_id] = expected_id
        pixel_shares.append(np.mean(matching_ids[actual.ids] == expected.ids))
        matched_count += 2 * int((matching_ids > 0).sum())
        segment_count += len(actual.category_ids) + len(expected.category_ids)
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
        expected_probabilities = expected.probabilities[0].numpy()
        if (probabilities.shape, logits.shape) != (
            expected_probabilities.shape,
            expected_logits.shape,
        ):
            return False
        is_close = np.abs(probabilities - expected_probabilities).max(1) <= PROBABILITY_TOLERANCE
        mask_error_rate = np.mean((logits > 0) != (expected_logits > 0))
        if np.mean(~is_close) > MAX_QUERY_ERROR_RATE or mask_error_rate > MAX_MASK_ERROR_RATE:
            return False
    return True
