"""The Python interface for inference from a checkpoint."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from itertools import batched, groupby
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from detectron2.config import CfgNode
from numpy.typing import NDArray
from PIL import Image

from adapt.categories import Category
from adapt.checkpoint.compatibility import get_default_device_config
from adapt.checkpoint.serialization import get_weights_uri, load_checkpoint
from adapt.config import parse_config_values
from adapt.config_keys import Scope, get_scope
from adapt.data.build import get_test_batch_size
from adapt.data.dataset_mapper import build_inference_input
from adapt.data.formats.panoptic_writer import compute_areas_and_boxes
from adapt.data.labels.tiling import check_tile_size, iter_tiles
from adapt.engine.build import load_model
from adapt.errors import InputError
from adapt.inference.outputs import VOID_CATEGORY_ID, Instance, Segment, Segmentation
from adapt.inference.stitching import (
    enlarge_result,
    overlay_results,
    reduce_large_image,
    stitch_tiles,
)
from adapt.modeling.segmenter import Segmenter
from adapt.steps import (
    SizeLimits,
    get_size_limits,
    list_categories,
    list_size_limits,
    list_tile_sizes,
    override_config,
    read_steps,
)
from adapt.thresholds import CLASS_THRESHOLDS_KEY, SCORE_THRESHOLD_KEY, override_thresholds
from adapt.utils.image_io import MAX_PIXELS, MAX_TILED_PIXELS, RGBImage, convert_to_rgb, read_image

ImageLike = str | os.PathLike[str] | Image.Image | NDArray[Any]


class Predictor:
    """Segments a path, a PIL image or an RGB array, or an iterable of them.

    Args:
        checkpoint: The path of an ADAPT checkpoint.
        settings: Values of inference and device keys, such as `{"MODEL.DEVICE": "cpu"}`.
        tile_size: If set, images are not resized, but segmented in overlapping tiles of this size.
            By default, only the heads that were trained on tiles segment them.
        threshold: The score that a segment must exceed, in place of the model's thresholds.
        class_thresholds: Thresholds by class name, which take precedence over `threshold`.
        min_area: Segments with fewer pixels are removed.

    Attributes:
        classes: The model's categories, in the order of its outputs.
        cfg: The model's config, which Detectron2's `DefaultPredictor` accepts.
        uses_tiles: Whether any head segments tiles.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        settings: Mapping[str, Any] | None = None,
        tile_size: int | None = None,
        *,
        threshold: float | None = None,
        class_thresholds: Mapping[str, float] | None = None,
        min_area: int = 0,
    ) -> None:
        if min_area < 0:
            raise InputError(f"the minimum area must be non-negative, not {min_area}")
        loaded_checkpoint = load_checkpoint(checkpoint)
        overrides = get_default_device_config() | parse_config_values(
            settings or {}, "the settings"
        )
        for key in overrides:
            if get_scope(key) not in Scope.PREDICTION:
                raise InputError(f"{key} cannot be changed at inference")
        if tile_size is not None:
            check_tile_size(tile_size)
            overrides["INPUT.TILE_SIZE"] = tile_size
        overrides["MODEL.WEIGHTS"] = get_weights_uri(loaded_checkpoint)
        class_thresholds = dict(overrides.get(CLASS_THRESHOLDS_KEY, ()), **class_thresholds or {})
        if overrides.keys() & {SCORE_THRESHOLD_KEY, CLASS_THRESHOLDS_KEY}:
            overrides[CLASS_THRESHOLDS_KEY] = []  # the stored ones would hide the setting
        cfg = override_config(loaded_checkpoint.cfg, overrides, "the settings")
        cfg = override_thresholds(cfg, threshold, class_thresholds)
        check_tile_config(cfg)
        self._set_model(cfg, load_model(replace(loaded_checkpoint, cfg=cfg)), min_area)

    @classmethod
    def from_model(cls, cfg: CfgNode, model: Segmenter) -> Self:
        """Return a predictor of a `model` in eval mode, which was built from `cfg`."""
        predictor = cls.__new__(cls)
        predictor._set_model(cfg, model)
        return predictor

    def _set_model(self, cfg: CfgNode, model: Segmenter, min_area: int = 0) -> None:
        self.cfg, self.model, steps = cfg.clone(), model, read_steps(cfg)
        self.cfg.defrost()  # it is the caller's, and the model does not read it again
        self.classes: list[Category] = list_categories(cfg)
        self._head_limits, self._tile_sizes = list_size_limits(steps), list_tile_sizes(steps)
        self.uses_tiles, self.min_area = any(self._tile_sizes), min_area
        self.max_pixels = MAX_TILED_PIXELS if self.uses_tiles else MAX_PIXELS

    @overload
    def __call__(self, images: ImageLike) -> Segmentation: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, images: Iterable[ImageLike]) -> list[Segmentation]: ...

    def __call__(self, images: Any) -> Segmentation | list[Segmentation]:
        is_single = isinstance(images, str | os.PathLike | Image.Image)
        if is_single or (isinstance(images, np.ndarray) and images.ndim != 4):
            return next(self.stream([images]))
        return list(self.stream(images))

    def stream(self, images: Iterable[ImageLike]) -> Iterator[Segmentation]:
        """Yield each image's result, with at most one batch of images in memory."""
        arrays = (_load_image(image, self.max_pixels) for image in images)
        results = self._segment_images(arrays, 0)
        if self.uses_tiles:
            results = (
                reduce(overlay_results, (self._segment_tiles(image, s) for s in self._tile_sizes))
                for image in arrays
            )
        yield from map(self._remove_small_segments, results)

    def _remove_small_segments(self, result: Segmentation) -> Segmentation:
        """Apply `min_area`. It follows stitching, since a tile may hold a sliver of an object."""
        for segment in result.segments:
            if segment.area < self.min_area:
                left, top, width, height = segment.bbox
                window = slice(top, top + height), slice(left, left + width)
                is_inside = result.ids[window] == segment.id
                result.ids[window][is_inside] = 0
                if result.semantic is not None and self.cfg.MODEL.MASK_FORMER.TEST.SEMANTIC_VOID:
                    result.semantic[window][is_inside] = VOID_CATEGORY_ID
        return replace(result, segments=[s for s in result.segments if s.area >= self.min_area])

    def _segment_tiles(self, image: RGBImage, tile_size: int) -> Segmentation:
        """Return the result of the heads that have `tile_size`, which is 0 for the whole image."""
        if not tile_size:
            return enlarge_result(next(self._segment_images([reduce_large_image(image)], 0)), image)
        tiles = list(iter_tiles((image.shape[0], image.shape[1]), tile_size))
        results = self._segment_images((image[tile.window] for tile in tiles), tile_size)
        return stitch_tiles(image, zip(tiles, results, strict=True))

    def _segment_images(self, images: Iterable[RGBImage], tile_size: int) -> Iterator[Segmentation]:
        for size, group in groupby(images, key=lambda image: image.shape[:2]):
            limits: SizeLimits = (min(size), max(size)) if tile_size else get_size_limits(self.cfg)
            head_limits = () if tile_size else self._head_limits
            for batch in batched(group, get_test_batch_size(size, *limits)):
                inputs = [
                    build_inference_input(image, *limits, head_limits) | {"tile_size": tile_size}
                    for image in batch
                ]
                outputs = self.model.inference(inputs, use_compact_outputs=True)
                yield from map(self._build_segmentation, batch, outputs)

    def _build_segmentation(self, image: RGBImage, output: dict[str, Any]) -> Segmentation:
        id_tensor, segments_info = output["panoptic_seg"]
        id_map, segments = id_tensor.cpu().numpy(), []
        geometries = compute_areas_and_boxes(id_map, [info["id"] for info in segments_info])
        for info, geometry in zip(segments_info, geometries, strict=True):
            category = self.classes[info["category_id"]]
            label = category["name"], category["id"], info["isthing"]
            segments.append(
                Segment(info["id"], *label, info["score"], **geometry, color=category["color"])
            )
        semantic = instances = None
        if "class_map" in output:
            category_ids = np.array([category["id"] for category in self.classes])
            if np.abs(category_ids).max() < 2**31:
                category_ids = category_ids.astype(np.int32)
            semantic = category_ids[output["class_map"].cpu().numpy()]
            if self.cfg.MODEL.MASK_FORMER.TEST.SEMANTIC_VOID:
                semantic[id_map == 0] = VOID_CATEGORY_ID
        if "detections" in output:
            pairs = ((self.classes[d["category_id"]], d) for d in output["detections"])
            instances = [
                Instance(c["name"], c["id"], d["score"], d["segmentation"]) for c, d in pairs
            ]
        return Segmentation(image, id_map, segments, semantic, instances)


def check_tile_config(cfg: CfgNode) -> None:
    """Raise `InputError` if a head of `cfg` has tiles that `Predictor` cannot segment."""
    for tile_size in filter(None, list_tile_sizes(read_steps(cfg))):
        check_tile_size(tile_size)
        if cfg.MODEL.MASK_FORMER.TEST.INSTANCE_ON:
            raise InputError(
                "with tiles, MODEL.MASK_FORMER.TEST.INSTANCE_ON must be False; "
                "INPUT.TILE_SIZE 0 turns a model's own tiles off"
            )


def _load_image(image: ImageLike, max_pixels: int) -> RGBImage:
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image), max_pixels)
    if isinstance(image, Image.Image):
        return convert_to_rgb(image)
    array = np.asarray(image)
    if (
        array.dtype != np.uint8
        or array.ndim < 2
        or array.shape[2:] not in ((), (3,), (4,))
        or not array.size
    ):
        raise InputError(
            f"an image array must be uint8 [H, W, 3] in RGB order, or grayscale or RGBA, "
            f"not {array.dtype} {list(array.shape)}"
        )
    return array if array.shape[2:] == (3,) else convert_to_rgb(Image.fromarray(array))
