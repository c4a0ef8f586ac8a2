"""The shared student's method and model: which decoders it has, and how they are fused."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from torch import Tensor, nn

from adapt.config import replace_config_values
from adapt.continual import METHOD_REGISTRY, ContinualMask2Former, Method, StepContext
from adapt.continual.decoders import (
    DecoderOutput,
    build_base_decoder,
    build_step_decoder,
    fuse_decoders,
    run_base_decoder,
    run_decoder,
)
from adapt.continual.distillation import pad_new_classes
from adapt.continual.method import build_method
from adapt.errors import InputError
from adapt.methods.shared_student.arbitration import rescore_queries
from adapt.methods.shared_student.token_adapter import TokenAdapterDecoder
from adapt.modeling.backbone.vit import has_plain_vit
from adapt.modeling.recipes import RECIPES
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.ops.dispatch import autocast_bf16
from adapt.structures import PixelDecoderOutput, QueryPredictions


@METHOD_REGISTRY.register()
class SharedStudent(Method):
    name = "shared_student"
    keeps_base_decoder = uses_backbone_maps = True
    recipes = tuple(RECIPES)
    vote_iou = 0.5
    is_student_output: Tensor  # [K + 1] the classes that the student trained on, and "no object"

    @configurable
    def __init__(
        self, *, is_student_output: Tensor, objectness_power: float, corrects_masks: bool
    ) -> None:
        self.register_buffer("is_student_output", is_student_output, persistent=False)
        self.objectness_power, self.corrects_masks = objectness_power, corrects_masks
        self.fusion = self._fuse_queries

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        student_cfg, class_counts = cfg.CONT.SHARED_STUDENT, [*map(len, cfg.MODEL.CLASSES)]
        labels = torch.arange(sum(class_counts) + 1)
        is_updated = torch.isin(labels, torch.tensor(student_cfg.UPDATED_CLASSES))
        is_added = labels >= sum(class_counts[: student_cfg.FROZEN_STEPS])
        return {
            "is_student_output": is_added | is_updated,
            "objectness_power": student_cfg.OBJECTNESS_POWER,
            "corrects_masks": has_plain_vit(cfg) and student_cfg.MASK_CORRECTION,
        }

    def decoder(self, cfg: CfgNode, classes_by_step: Sequence[int]) -> MaskedTransformerDecoder:
        has_adapter = has_plain_vit(cfg) and cfg.CONT.SHARED_STUDENT.TOKEN_ADAPTER
        decoder_class = TokenAdapterDecoder if has_adapter else MaskedTransformerDecoder
        return decoder_class(cfg, sum(classes_by_step), recipe=RECIPES["stock"])

    def start_step(self, model: ContinualMask2Former, step: StepContext) -> None:
        raise InputError(f"CONT.METHOD {self.name} cannot train; use adapt_plus")

    def refine_prediction(
        self,
        model: ContinualMask2Former,
        prediction: QueryPredictions,
        features: PixelDecoderOutput,
    ) -> tuple[QueryPredictions, Tensor]:
        """Arbitrate between the two decoders' queries, if the model has class statistics."""
        if model.statistics is None or model.base_decoder is None:
            return super().refine_prediction(model, prediction, features)
        num_queries = len(model.decoder.query_feat.weight)
        with autocast_bf16(model.device, False):
            probabilities, mask_logits = rescore_queries(
                prediction,
                features,
                model.statistics,
                num_student_queries=num_queries,
                is_student_class=self.is_student_output[:-1],
                is_thing=model.is_thing_table,
                score_threshold=model.score_threshold,
                objectness_power=self.objectness_power,
                correct_masks=self.corrects_masks,
                base_softmax_size=num_queries if model.base_decoder.recipe.use_softmax_masks else 0,
            )
        # The edited masks are not linear in the mask features, so their logits [B, h, w, Q] become
        # the mask features, with one-hot embeddings.
        embeddings = torch.eye(mask_logits.shape[-1], device=model.device)
        embeddings = embeddings.expand(len(mask_logits), -1, -1)
        return QueryPredictions(probabilities, embeddings), mask_logits

    def _fuse_queries(self, base: QueryPredictions, student: QueryPredictions) -> QueryPredictions:
        """Apply QLF, in which the student also keeps the base classes that it has trained on."""
        base_probs = pad_new_classes(base.probabilities, len(self.is_student_output) - 1)
        return QueryPredictions(
            torch.cat([base_probs, student.probabilities * self.is_student_output], dim=1),
            torch.cat([base.mask_embeddings, student.mask_embeddings], dim=1),
        )


class FrozenDecoders(nn.Module):
    """The decoders that FROZEN_METHOD trained in the first FROZEN_STEPS steps."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        student_cfg = cfg.CONT.SHARED_STUDENT
        frozen_values = {
            "MODEL.CLASSES": cfg.MODEL.CLASSES[: student_cfg.FROZEN_STEPS],
            "CONT.METHOD": student_cfg.FROZEN_METHOD,
            "CONT.SHARED_STUDENT.FROZEN_STEPS": 1,
            "CONT.SHARED_STUDENT.UPDATED_CLASSES": [],
        }
        cfg = replace_config_values(cfg, frozen_values)
        method = build_method(cfg)
        self.decoder = build_step_decoder(cfg, method, len(cfg.MODEL.CLASSES) - 1)
        self.base_decoder = build_base_decoder(cfg, method)
        self.recipe, self.fusion = self.decoder.recipe, method.fusion
        self.vote_iou = cfg.CONT.VOTE_IOU or method.vote_iou

    def forward(self, features: PixelDecoderOutput) -> DecoderOutput:
        output = run_decoder(self.decoder, features, self.vote_iou)
        if self.base_decoder is None or self.fusion is None:
            return output
        base_output = run_base_decoder(self.base_decoder, features, self.vote_iou)
        return fuse_decoders(base_output, output, self.fusion)


@META_ARCH_REGISTRY.register()
class SharedStudentMask2Former(ContinualMask2Former):
    """Its base decoder is `FrozenDecoders` if it continued another method's later steps."""

    base_decoder: Any

    @classmethod
    def from_config(
        cls,
        cfg: CfgNode,
        decoder: MaskedTransformerDecoder | None = None,
        backbone: Backbone | None = None,
        pixel_decoder: nn.Module | None = None,
    ) -> dict[str, Any]:
        arguments = super().from_config(cfg, decoder, backbone, pixel_decoder)
        has_frozen_steps = cfg.CONT.SHARED_STUDENT.FROZEN_METHOD
        return arguments | ({"base_decoder": FrozenDecoders(cfg)} if has_frozen_steps else {})

    def predict(self, features: PixelDecoderOutput) -> DecoderOutput:
        if not isinstance(self.base_decoder, FrozenDecoders) or self.method.fusion is None:
            return super().predict(features)
        output = run_decoder(self.decoder, features, self.vote_iou)
        return fuse_decoders(self.base_decoder(features), output, self.method.fusion)
