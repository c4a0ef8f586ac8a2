"""The base class of the meta-architectures: from images to queries, and on to segments."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.modeling import Backbone
from torch import Tensor, nn

from adapt.data.builtin import get_model_classes
from adapt.errors import InputError
from adapt.modeling.inputs import BatchedInputs, prepare_images
from adapt.modeling.postprocessing.panoptic import assign_queries, panoptic_inference
from adapt.modeling.postprocessing.semantic_instance import (
    compute_class_map,
    decode_instances,
    instance_inference,
    semantic_inference,
)
from adapt.ops.dispatch import autocast_bf16
from adapt.ops.execution import enable_tf32
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.structures import TrainBatch
from adapt.utils.batch_splitting import BatchSplitter
from adapt.utils.env import resolve_device


class QueryBatch(NamedTuple):
    """The final queries of images that have one size."""

    probabilities: Tensor  # [B, Q, K + 1]
    masks: LazyMaskBatch
    score_threshold: float | Tensor  # of all queries, or [Q] or [B, Q]
    overlap_threshold: float | Tensor


class Segmenter(nn.Module):
    """A model on Detectron2's list of dicts, each with an RGB `image` [3, H, W]."""

    pixel_mean: Tensor
    pixel_std: Tensor
    is_thing_table: Tensor

    def __init__(
        self,
        *,
        backbone: Backbone,
        is_thing: Sequence[bool],
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        semantic_on: bool = False,
        instance_on: bool = False,
        bf16_training: bool = False,
        bf16_inference: bool = False,
        use_tf32: bool = False,
        use_triton: bool = False,
    ) -> None:
        super().__init__()
        self.backbone, self.is_thing = backbone, is_thing
        self.semantic_on, self.instance_on = semantic_on, instance_on
        self.bf16_training, self.bf16_inference = bf16_training, bf16_inference
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std), persistent=False)
        self.register_buffer("is_thing_table", torch.tensor(is_thing), persistent=False)
        self.use_tf32, self.use_triton = use_tf32, use_triton
        self.batch_splitter = BatchSplitter()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Return the arguments other than `backbone`."""
        if cfg.INPUT.FORMAT != "RGB":
            raise InputError(f"INPUT.FORMAT must be RGB, not {cfg.INPUT.FORMAT!r}")
        set_derived_keys(cfg)
        return {
            "is_thing": [bool(c["isthing"]) for step in cfg.MODEL.CLASSES for c in step],
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "semantic_on": cfg.MODEL.MASK_FORMER.TEST.SEMANTIC_ON,
            "instance_on": cfg.MODEL.MASK_FORMER.TEST.INSTANCE_ON,
            "bf16_training": cfg.SOLVER.AMP.ENABLED,
            "bf16_inference": cfg.TEST.AMP.ENABLED,
            "use_tf32": cfg.MODEL.TF32,
            "use_triton": cfg.MODEL.TRITON,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def predict_queries(self, batched_inputs: BatchedInputs) -> Iterator[QueryBatch]:
        """Yield the queries of consecutive parts of `batched_inputs`."""
        raise NotImplementedError

    @torch.no_grad()
    def inference(
        self, batched_inputs: BatchedInputs, use_compact_outputs: bool = False
    ) -> list[dict[str, Any]]:
        """Return a dict for each image, at its `height` and `width` if the input has them.

        `panoptic_seg` is an id map [H, W] and its segments. SEMANTIC_ON adds the scores `sem_seg`
        [K, H, W], and INSTANCE_ON adds `instances`, as `Instances`. With `use_compact_outputs`,
        these two take far less memory: `class_map` [H, W], and `detections`, dicts with RLE masks.
        """

        def segment_images(inputs: BatchedInputs) -> list[dict[str, Any]]:
            return [
                result
                for batch in self.predict_queries(inputs)
                for result in self._postprocess(batch, use_compact_outputs)
            ]

        with enable_tf32(self.use_tf32 and self.device.type == "cuda"):
            return self.batch_splitter.run(segment_images, batched_inputs)

    def preprocess_image(self, batch: BatchedInputs | TrainBatch) -> Tensor:
        """Return the batch's images, normalized and padded, as [B, 3, H, W] on the device."""
        return prepare_images(batch, self.pixel_mean, self.pixel_std)

    def autocast(self) -> AbstractContextManager[object]:
        """Return the networks' autocast context. Losses and postprocessing run outside it."""
        enabled = self.bf16_training if self.training else self.bf16_inference
        return autocast_bf16(self.device, enabled)

    def _postprocess(self, queries: QueryBatch, use_compact_outputs: bool) -> list[dict[str, Any]]:
        probabilities, masks, score_threshold, overlap_threshold = queries
        assignment = assign_queries(probabilities, masks, score_threshold)
        panoptic = panoptic_inference(assignment, self.is_thing_table, overlap_threshold)
        results: list[dict[str, Any]] = [{"panoptic_seg": pair} for pair in panoptic.to_list()]
        for result, scores, image_masks in zip(results, probabilities, masks, strict=True):
            if self.semantic_on and use_compact_outputs:
                result["class_map"] = compute_class_map(scores, image_masks)
            elif self.semantic_on:
                result["sem_seg"] = semantic_inference(scores, image_masks)
            if self.instance_on:
                detections = instance_inference(scores, image_masks, self.is_thing)
                if use_compact_outputs:
                    result["detections"] = detections
                else:
                    result["instances"] = decode_instances(detections, masks.image_sizes.output)
        return results


def set_derived_keys(cfg: CfgNode) -> None:
    """Fill an empty MODEL.CLASSES, and resolve MODEL.DEVICE auto for Detectron2's `build_model`."""
    cfg.MODEL["CLASSES"] = get_model_classes(cfg)  # item assignment also works on a frozen config
    if cfg.MODEL.DEVICE == "auto":
        cfg.MODEL["DEVICE"] = str(resolve_device("auto"))
