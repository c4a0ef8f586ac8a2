"""The decoders of earlier steps, and inference with two decoders."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from adapt.continual.fusion import Fusion
from adapt.continual.method import Method
from adapt.continual.query_voting import merge_overlapping_queries
from adapt.modeling.recipes import RECIPES
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.structures import PixelDecoderOutput, QueryPredictions


class DecoderOutput(NamedTuple):
    prediction: QueryPredictions
    mask_features: Tensor  # [B, h, w, M], which the prediction's embeddings multiply


def build_step_decoder(cfg: CfgNode, method: Method, step: int) -> MaskedTransformerDecoder:
    """Build the decoder with the architecture that `method` trained in `step`."""
    class_counts = [len(classes) for classes in cfg.MODEL.CLASSES[: step + 1]]
    return (method if step or method.runs_in_base_step else Method()).decoder(cfg, class_counts)


def build_base_decoder(cfg: CfgNode, method: Method) -> MaskedTransformerDecoder | None:
    """Build the base decoder, or return None if the step has none."""
    has_base_decoder = method.keeps_base_decoder and len(cfg.MODEL.CLASSES) > 1
    return build_step_decoder(cfg, method, 0) if has_base_decoder else None


def run_decoder(
    decoder: MaskedTransformerDecoder, features: PixelDecoderOutput, vote_iou: float
) -> DecoderOutput:
    """Predict, and merge the queries whose masks have an IoU above `vote_iou`."""
    features = decoder.adapt_features(features)
    prediction = decoder.predict(features)
    if vote_iou < 1 and not decoder.recipe.use_softmax_masks:
        prediction = merge_overlapping_queries(prediction, features.mask_features, vote_iou)
    return DecoderOutput(prediction, features.mask_features)


def run_base_decoder(
    decoder: MaskedTransformerDecoder, features: PixelDecoderOutput, vote_iou: float
) -> DecoderOutput:
    """Only a stock decoder votes: the scores of other recipes are no distribution to be summed."""
    return run_decoder(decoder, features, vote_iou if decoder.recipe is RECIPES["stock"] else 1)


def fuse_decoders(base: DecoderOutput, student: DecoderOutput, fusion: Fusion) -> DecoderOutput:
    if base.mask_features is student.mask_features:
        return DecoderOutput(fusion(base.prediction, student.prediction), base.mask_features)
    # Each decoder's embeddings are zero on the channels of the other's mask features.
    paddings = (0, student.mask_features.shape[-1]), (base.mask_features.shape[-1], 0)
    predictions = (
        QueryPredictions(probabilities, F.pad(embeddings, padding))
        for ((probabilities, embeddings), _), padding in zip((base, student), paddings, strict=True)
    )
    mask_features = torch.cat([base.mask_features, student.mask_features], dim=-1)
    return DecoderOutput(fusion(*predictions), mask_features)
