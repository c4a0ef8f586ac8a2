"""Mask2Former for panoptic segmentation, as a Detectron2 meta-architecture."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import groupby
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from torch import Tensor, nn

from adapt.data.builtin import get_model_classes
from adapt.errors import InputError
from adapt.modeling.backbone.build import build_backbone
from adapt.modeling.backbone.vit import ViTBackbone
from adapt.modeling.criterion import Criterion
from adapt.modeling.inputs import BatchedInputs, get_image_sizes, prepare_images, prepare_targets
from adapt.modeling.pixel_decoder import MSDeformAttnPixelDecoder
from adapt.modeling.postprocessing.panoptic import assign_queries, panoptic_inference
from adapt.modeling.postprocessing.semantic_instance import (
    compute_class_map,
    decode_instances,
    instance_inference,
    semantic_inference,
)
from adapt.modeling.token_loss import token_class_loss
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.modeling.vit_pixel_decoder import ViTPixelDecoder
from adapt.ops.dispatch import autocast_bf16, can_use_triton
from adapt.ops.execution import enable_tf32
from adapt.ops.gpu.module_graphs import ModuleGraphs
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.structures import (
    ImageSizes,
    PixelDecoderOutput,
    QueryPredictions,
    TargetBatch,
    TrainBatch,
)
from adapt.utils.env import resolve_device


@META_ARCH_REGISTRY.register()
class Mask2Former(nn.Module):
    """Mask2Former on Detectron2's list of dicts, each with an RGB `image` [3, H, W].

    In training, each dict also needs a `target`, and the model returns its losses. It accepts a
    collated `TrainBatch` too. In eval mode it returns the results of `inference`.
    """

    pixel_mean: Tensor
    pixel_std: Tensor
    is_thing_table: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        pixel_decoder: nn.Module,
        decoder: MaskedTransformerDecoder,
        criterion: Criterion,
        is_thing: Sequence[bool],
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        score_threshold: float,
        overlap_threshold: float,
        token_class_weight: float = 0.0,
        semantic_on: bool = False,
        instance_on: bool = False,
        bf16_training: bool = False,
        bf16_inference: bool = False,
        use_tf32: bool = False,
        use_triton: bool = False,
        use_cuda_graphs: bool = False,
    ) -> None:
        super().__init__()
        self.backbone, self.pixel_decoder, self.decoder = backbone, pixel_decoder, decoder
        self.criterion, self.is_thing = criterion, is_thing
        self.score_threshold, self.overlap_threshold = score_threshold, overlap_threshold
        self.token_class_weight = token_class_weight
        self.semantic_on, self.instance_on = semantic_on, instance_on
        self.bf16_training, self.bf16_inference = bf16_training, bf16_inference
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std), persistent=False)
        self.register_buffer("is_thing_table", torch.tensor(is_thing), persistent=False)
        self.use_tf32, self.use_triton, self.use_cuda_graphs = use_tf32, use_triton, use_cuda_graphs
        self.inference_graphs = ModuleGraphs()

    @classmethod
    def from_config(
        cls, cfg: CfgNode, decoder: MaskedTransformerDecoder | None = None
    ) -> dict[str, Any]:
        if cfg.INPUT.FORMAT != "RGB":
            raise InputError(f"INPUT.FORMAT must be RGB, not {cfg.INPUT.FORMAT!r}")
        set_derived_keys(cfg)
        is_thing = [bool(category["isthing"]) for step in cfg.MODEL.CLASSES for category in step]
        backbone = build_backbone(cfg)
        is_vit = isinstance(backbone, ViTBackbone)
        pixel_decoder_class = ViTPixelDecoder if is_vit else MSDeformAttnPixelDecoder
        return {
            "backbone": backbone,
            "pixel_decoder": pixel_decoder_class(cfg, backbone.output_shape()),
            "decoder": decoder or MaskedTransformerDecoder(cfg, len(is_thing)),
            "criterion": Criterion(cfg),
            "is_thing": is_thing,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "score_threshold": cfg.MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD,
            "overlap_threshold": cfg.MODEL.MASK_FORMER.TEST.OVERLAP_THRESHOLD,
            "token_class_weight": cfg.MODEL.MASK_FORMER.TOKEN_CLASS_WEIGHT,
            "semantic_on": cfg.MODEL.MASK_FORMER.TEST.SEMANTIC_ON,
            "instance_on": cfg.MODEL.MASK_FORMER.TEST.INSTANCE_ON,
            "bf16_training": cfg.SOLVER.AMP.ENABLED,
            "bf16_inference": cfg.TEST.AMP.ENABLED,
            "use_tf32": cfg.MODEL.TF32,
            "use_triton": cfg.MODEL.TRITON,
            "use_cuda_graphs": cfg.MODEL.CUDA_GRAPHS,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def uses_cuda_graphs(self) -> bool:
        """Without the Triton kernels, matching and postprocessing synchronize with the host."""
        is_enabled = self.use_cuda_graphs and self.use_triton and self.device.type == "cuda"
        return is_enabled and can_use_triton(self.device)

    def train(self, mode: bool = True) -> Self:
        self.inference_graphs.clear()  # fused optimizers do not increment tensor versions
        return super().train(mode)

    def forward(self, batched_inputs: Any, **kwargs: Any) -> Any:
        run_model = self.compute_losses if self.training else self.inference
        return run_model(batched_inputs, **kwargs)

    def compute_losses(self, batch: BatchedInputs | TrainBatch) -> dict[str, Tensor]:
        with self.autocast():
            features = self.extract_features(self.preprocess_image(batch))
            outputs = self.decoder(features)
        targets = prepare_targets(batch, self.device)
        losses, _ = self.criterion(outputs, features.mask_features, targets)
        return losses | self.compute_token_losses(features, targets)

    def compute_token_losses(
        self,
        features: PixelDecoderOutput,
        targets: TargetBatch,
        loss_function: Callable[..., Tensor] = token_class_loss,
    ) -> dict[str, Tensor]:
        if not self.token_class_weight:
            return {}
        loss = loss_function(self.decoder, features.levels[-1], targets)
        return {"loss_token": self.token_class_weight * loss}

    @torch.no_grad()
    def inference(
        self, batched_inputs: BatchedInputs, compact: bool = False
    ) -> list[dict[str, Any]]:
        """Return a dict for each image, at its `height` and `width` if the input has them.

        `panoptic_seg` is an id map [H, W] and its segments. SEMANTIC_ON adds the scores `sem_seg`
        [K, H, W], and INSTANCE_ON adds `instances`, as `Instances`. With `compact`, these two take
        far less memory: `class_map` [H, W], and `detections`, a list of dicts with RLE masks.
        """
        with enable_tf32(self.use_tf32 and self.device.type == "cuda"):
            images = self.preprocess_image(batched_inputs)
            if self.uses_cuda_graphs and not self.training:
                outputs = self.inference_graphs.run(self, self.run_network, images)
            else:
                outputs = self.run_network(images)
            results: list[dict[str, Any]] = []
            for image_sizes, group in groupby(get_image_sizes(batched_inputs)):
                rows = slice(len(results), len(results) + len(list(group)))
                probabilities, embeddings, mask_features = (tensor[rows] for tensor in outputs)
                masks = self.build_masks(embeddings, mask_features, image_sizes)
                results += self._postprocess(probabilities, masks, compact)
        return results

    def run_network(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map normalized `images` [B, 3, H, W] to a `QueryPredictions` and its mask features."""
        with self.autocast():
            features = self.extract_features(images)
            prediction, mask_features = self.predict(features)
        features = replace(features, mask_features=mask_features)
        prediction, mask_features = self.refine_prediction(prediction, features)
        return *prediction, mask_features

    def refine_prediction(
        self, prediction: QueryPredictions, features: PixelDecoderOutput
    ) -> tuple[QueryPredictions, Tensor]:
        """Return the final queries, and the mask features [B, h, w, M] that they multiply."""
        return prediction, features.mask_features

    def _postprocess(
        self, probabilities: Tensor, masks: LazyMaskBatch, compact: bool
    ) -> list[dict[str, Any]]:
        assignment = assign_queries(probabilities, masks, self.score_threshold)
        panoptic = panoptic_inference(assignment, self.is_thing_table, self.overlap_threshold)
        results: list[dict[str, Any]] = [{"panoptic_seg": pair} for pair in panoptic.to_list()]
        for result, scores, image_masks in zip(results, probabilities, masks, strict=True):
            if self.semantic_on and compact:
                result["class_map"] = compute_class_map(scores, image_masks)
            elif self.semantic_on:
                result["sem_seg"] = semantic_inference(scores, image_masks)
            if self.instance_on:
                detections = instance_inference(scores, image_masks, self.is_thing)
                if compact:
                    result["detections"] = detections
                else:
                    result["instances"] = decode_instances(detections, masks.image_sizes.output)
        return results

    def predict(self, features: PixelDecoderOutput) -> tuple[QueryPredictions, Tensor]:
        """Return the queries, and the mask features [B, h, w, M] that they multiply."""
        return self.decoder.predict(features), features.mask_features

    def build_masks(
        self, embeddings: Tensor, features: Tensor, image_sizes: ImageSizes
    ) -> LazyMaskBatch:
        """Return lazy masks from mask embeddings [B, Q, M] and mask features [B, h, w, M]."""
        decoder = self.decoder
        group_size = len(decoder.query_feat.weight) if decoder.recipe.use_softmax_masks else 0
        return LazyMaskBatch(embeddings, features, image_sizes, group_size, self.use_triton)

    def extract_features(self, images: Tensor) -> PixelDecoderOutput:
        return self.pixel_decoder(self.backbone(images))

    def preprocess_image(self, batch: BatchedInputs | TrainBatch) -> Tensor:
        """Return the batch's images, normalized and padded, as [B, 3, H, W] on the device."""
        return prepare_images(batch, self.pixel_mean, self.pixel_std)

    def autocast(self) -> AbstractContextManager[object]:
        """Return the networks' autocast context. Losses and postprocessing run outside it."""
        enabled = self.bf16_training if self.training else self.bf16_inference
        return autocast_bf16(self.device, enabled)


def set_derived_keys(cfg: CfgNode) -> None:
    """Fill an empty MODEL.CLASSES, and resolve MODEL.DEVICE auto for Detectron2's `build_model`."""
    cfg.MODEL["CLASSES"] = get_model_classes(cfg)  # item assignment also works on a frozen config
    if cfg.MODEL.DEVICE == "auto":
        cfg.MODEL["DEVICE"] = str(resolve_device("auto"))
