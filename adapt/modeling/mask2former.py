"""Mask2Former for panoptic segmentation, as a Detectron2 meta-architecture."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from torch import Tensor, nn

from adapt.modeling.backbone.build import build_backbone
from adapt.modeling.backbone.vit import ViTBackbone
from adapt.modeling.criterion import Criterion
from adapt.modeling.inputs import BatchedInputs, get_image_sizes, prepare_targets
from adapt.modeling.pixel_decoder import MSDeformAttnPixelDecoder
from adapt.modeling.segmenter import QueryBatch, Segmenter
from adapt.modeling.token_loss import token_class_loss
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.modeling.vit_pixel_decoder import ViTPixelDecoder
from adapt.ops.dispatch import can_use_triton
from adapt.ops.gpu.module_graphs import ModuleGraphs
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.steps import list_categories
from adapt.structures import (
    ImageSizes,
    PixelDecoderOutput,
    QueryPredictions,
    TargetBatch,
    TrainBatch,
)
from adapt.thresholds import get_class_thresholds


@META_ARCH_REGISTRY.register()
class Mask2Former(Segmenter):
    """In training, each input dict also needs a `target`, and the model returns its losses.

    It accepts a collated `TrainBatch` too. In eval mode it returns the results of `inference`.
    """

    class_thresholds: Tensor | None  # [K], negative for a class that has `score_threshold`

    @configurable
    def __init__(
        self,
        *,
        pixel_decoder: nn.Module,
        decoder: MaskedTransformerDecoder,
        criterion: Criterion,
        score_threshold: float,
        overlap_threshold: float,
        class_thresholds: Sequence[float | None] = (),
        token_class_weight: float = 0.0,
        use_cuda_graphs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.pixel_decoder, self.decoder, self.criterion = pixel_decoder, decoder, criterion
        self.score_threshold, self.overlap_threshold = score_threshold, overlap_threshold
        values = [-1.0 if value is None else value for value in class_thresholds]
        table = torch.tensor(values) if max(values, default=-1) >= 0 else None
        self.register_buffer("class_thresholds", table, persistent=False)
        self.token_class_weight, self.use_cuda_graphs = token_class_weight, use_cuda_graphs
        self.inference_graphs = ModuleGraphs()

    @classmethod
    def from_config(
        cls,
        cfg: CfgNode,
        decoder: MaskedTransformerDecoder | None = None,
        backbone: Backbone | None = None,
        pixel_decoder: nn.Module | None = None,
    ) -> dict[str, Any]:
        arguments = super().from_config(cfg)
        backbone = backbone or build_backbone(cfg)
        thresholds = get_class_thresholds(cfg)
        return arguments | {
            "backbone": backbone,
            "pixel_decoder": pixel_decoder or build_pixel_decoder(cfg, backbone),
            "decoder": decoder or MaskedTransformerDecoder(cfg, len(arguments["is_thing"])),
            "criterion": Criterion(cfg),
            "score_threshold": cfg.MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD,
            "overlap_threshold": cfg.MODEL.MASK_FORMER.TEST.OVERLAP_THRESHOLD,
            "class_thresholds": [
                thresholds.get(c["name"]) for c in list_categories(cfg) if thresholds
            ],
            "token_class_weight": cfg.MODEL.MASK_FORMER.TOKEN_CLASS_WEIGHT,
            "use_cuda_graphs": cfg.MODEL.CUDA_GRAPHS,
        }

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

    def predict_queries(self, batched_inputs: BatchedInputs) -> Iterator[QueryBatch]:
        images = self.preprocess_image(batched_inputs)
        if self.uses_cuda_graphs and not self.training:
            outputs = self.inference_graphs.run(self, self.run_network, images)
        else:
            outputs = self.run_network(images)
        start = 0
        for image_sizes, group in groupby(get_image_sizes(batched_inputs)):
            rows = slice(start, start := start + len(list(group)))
            probabilities, embeddings, mask_features = (tensor[rows] for tensor in outputs)
            masks = self.build_masks(embeddings, mask_features, image_sizes)
            probabilities, score_threshold = self.apply_class_thresholds(probabilities)
            yield QueryBatch(probabilities, masks, score_threshold, self.overlap_threshold)

    def apply_class_thresholds(self, probabilities: Tensor) -> tuple[Tensor, float | Tensor]:
        """Return `probabilities` [..., Q, K + 1], and one score threshold or one for each query.

        A query whose top class has its own threshold loses its "no object" probability, which
        would otherwise make every threshold below 0.5 act as 0.5 in a head with one class.
        """
        if self.class_thresholds is None:
            return probabilities, self.score_threshold
        class_scores, no_object = probabilities[..., :-1], probabilities[..., -1:]
        thresholds = self.class_thresholds[class_scores.argmax(-1)]
        probabilities = torch.cat([class_scores, no_object * (thresholds < 0)[..., None]], dim=-1)
        return probabilities, thresholds.where(thresholds >= 0, self.score_threshold)

    def run_network(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map normalized `images` [B, 3, H, W] to a `QueryPredictions` and its mask features."""
        with self.autocast():
            features = self.extract_features(images)
        return self.run_decoders(features)

    def run_decoders(self, features: PixelDecoderOutput) -> tuple[Tensor, Tensor, Tensor]:
        """Return the results of `run_network`, from the trunk's output."""
        with self.autocast():
            prediction, mask_features = self.predict(features)
        features = replace(features, mask_features=mask_features)
        prediction, mask_features = self.refine_prediction(prediction, features)
        return *prediction, mask_features

    def refine_prediction(
        self, prediction: QueryPredictions, features: PixelDecoderOutput
    ) -> tuple[QueryPredictions, Tensor]:
        """Return the final queries, and the mask features [B, h, w, M] that they multiply."""
        return prediction, features.mask_features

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


def build_pixel_decoder(cfg: CfgNode, backbone: Backbone) -> nn.Module:
    is_vit = isinstance(backbone, ViTBackbone)
    return (ViTPixelDecoder if is_vit else MSDeformAttnPixelDecoder)(cfg, backbone.output_shape())
