"""The input size, tiles and query count of an `adapt learn` step, chosen from its labels."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from adapt.config import replace_config_values
from adapt.data.labels.summary import measure_segments
from adapt.data.step_dataset import StepDataset
from adapt.modeling.inputs import SIZE_DIVISIBILITY
from adapt.utils.env import resolve_device
from adapt.workflows.learn_options import (
    SIZE_KEYS,
    VIT_NAMES,
    LearnOptions,
    continues_head,
    has_size_overrides,
)

logger = logging.getLogger(__name__)
# Lengths in pixels. An object's size is the square root of its area.
MIN_INPUT_SIZE, MAX_INPUT_SIZE, MAX_MAGNIFICATION = 256, 896, 2
CROP_SIZES = {"cpu": 448, "cuda": 640}  # also the input size for large objects, and the tile size
TARGET_OBJECT_SIZE = 24  # a token and a half
MIN_OBJECT_SIZE = 10  # below it at MAX_INPUT_SIZE, a larger image is cut into tiles
SMALL_OBJECT_QUANTILE = 0.25
SCALE_JITTER = 1.3
QUERIES_PER_SEGMENT, MAX_QUERIES = 1.25, 300


def plan_sizes(
    cfg: CfgNode, step_dataset: StepDataset, options: LearnOptions, overrides: Mapping[str, Any]
) -> CfgNode:
    """Return `cfg` with the step's input sizes and tile size. `overrides` take precedence.

    The labels choose them for a new class on one of `VIT_NAMES`. Other steps keep those of `cfg`.
    """
    size, tile_size = options.size, options.tile_size
    if not (size or tile_size):  # a head that starts from a head of tiles has its scale
        tile_size = cfg.INPUT.TILE_SIZE
    has_new_head = not continues_head(cfg.CONT.TASK > 0, overrides)
    has_known_vit = cfg.MODEL.BACKBONE.NAME == "Timm" and cfg.MODEL.TIMM.NAME in VIT_NAMES.values()
    is_chosen = size or tile_size or options.update_names or has_size_overrides(overrides)
    if has_new_head and has_known_vit and not is_chosen:
        # Tiles give no instance masks.
        allows_tiles = (
            "INPUT.TILE_SIZE" not in overrides and not cfg.MODEL.MASK_FORMER.TEST.INSTANCE_ON
        )
        size, is_tiled = _choose_size(cfg, step_dataset, allows_tiles)
        tile_size = size if is_tiled else None
    values = get_size_config(tile_size, overrides)
    if size:
        values |= _get_jittered_size_config(cfg, size)
    return replace_config_values(cfg, values | dict(overrides))


def _choose_size(cfg: CfgNode, step_dataset: StepDataset, allows_tiles: bool) -> tuple[int, bool]:
    """Return the long side that images are resized to and False, or a tile size and True."""
    crop_size, dataset = _get_crop_size(cfg), step_dataset.dataset
    areas, image_sizes = measure_segments(dataset)
    long_sides = image_sizes.max(axis=1).clip(min=1)
    long_side = int(np.median(long_sides[step_dataset.image_indices]))
    relative_sizes = np.sqrt(areas) / long_sides[dataset.segment_image_indices]
    is_used = (areas > 0) & ~dataset.all_segments.is_crowd
    relative_size, name = 1.0, ""
    for category in dataset.categories:
        rows = is_used & (dataset.all_segments.category_ids == category["id"])
        if (
            category["isthing"]
            and category["id"] in step_dataset.current_category_ids
            and rows.any()
        ):
            quantile = float(np.quantile(relative_sizes[rows], SMALL_OBJECT_QUANTILE))
            relative_size, name = min((relative_size, name), (quantile, category["name"]))

    observation = (
        f"a quarter of the {name} segments are under {relative_size * long_side:.0f} pixels"
    )
    needs_tiles = relative_size * MAX_INPUT_SIZE < MIN_OBJECT_SIZE and long_side > MAX_INPUT_SIZE
    if needs_tiles and allows_tiles:
        logger.info(
            "Tiles of %d pixels (--tile): %s, in images of %d", crop_size, observation, long_side
        )
        return crop_size, True
    default_size = max(MIN_INPUT_SIZE, min(crop_size, long_side))
    needed_size = min(TARGET_OBJECT_SIZE / relative_size, MAX_MAGNIFICATION * long_side)
    size = min(max(default_size, needed_size), MAX_INPUT_SIZE)
    size = math.ceil(size / SIZE_DIVISIBILITY) * SIZE_DIVISIBILITY
    reason = observation if needed_size > default_size else "no class needs more"
    logger.info("Input size %d (--size): %s, in images of %d", size, reason, long_side)
    return size, False


def _get_jittered_size_config(cfg: CfgNode, size: int) -> dict[str, Any]:
    """Return the keys that test at a long side of `size`, and train on crops at similar scales."""
    crop_size = min(size, _get_crop_size(cfg))
    return dict.fromkeys(SIZE_KEYS, size) | {
        "INPUT.MIN_SIZE_TRAIN": [],
        "INPUT.IMAGE_SIZE": crop_size,
        "INPUT.MIN_SCALE": size / crop_size / SCALE_JITTER,
        "INPUT.MAX_SCALE": size / crop_size * SCALE_JITTER,
    }


def get_size_config(tile_size: int | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the input sizes that follow from `tile_size`, or from INPUT.IMAGE_SIZE alone."""
    size = tile_size or (
        overrides.keys().isdisjoint(SIZE_KEYS) and overrides.get("INPUT.IMAGE_SIZE")
    )
    values = dict.fromkeys([*SIZE_KEYS, "INPUT.IMAGE_SIZE"], size) | {
        "INPUT.MIN_SIZE_TRAIN": [size]
    }
    return (values if size else {}) | {"INPUT.TILE_SIZE": tile_size or 0}


def choose_query_count(cfg: CfgNode, step_dataset: StepDataset, max_objects: int | None) -> int:
    """Return enough queries for `max_objects`, or else for the most crowded image.

    A query finds at most one segment. The count of `cfg` is the minimum, since the initial head has
    trained that many.
    """
    segment_count = max_objects or int(step_dataset.segment_counts.max())
    needed_count = math.ceil(QUERIES_PER_SEGMENT * segment_count)
    needed_count = needed_count if max_objects else min(needed_count, MAX_QUERIES)
    query_count = max(int(cfg.MODEL.MASK_FORMER.NUM_OBJECT_QUERIES), needed_count)
    logger.info(
        "%d queries (--max-objects): an image has up to %d segments", query_count, segment_count
    )
    return query_count


def _get_crop_size(cfg: CfgNode) -> int:
    return CROP_SIZES[resolve_device(cfg.MODEL.DEVICE).type]
