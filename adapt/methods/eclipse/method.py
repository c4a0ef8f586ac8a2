"""ECLIPSE (Kim et al., 2024): the model is frozen, and each step adds prompts and heads."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from adapt.continual import METHOD_REGISTRY, Lesson, Method
from adapt.methods.eclipse.decoder import PromptDecoder
from adapt.modeling import Mask2Former
from adapt.modeling.criterion import Criterion
from adapt.modeling.recipes import RECIPES
from adapt.structures import QueryOutputs


@METHOD_REGISTRY.register()
class Eclipse(Method):
    recipes = "eclipse", "stock"
    capturable = True

    @configurable
    def __init__(self, *, criterion: Criterion) -> None:
        self.criterion = criterion

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        weights = Criterion(cfg).weights._replace(classification=cfg.CONT.ECLIPSE.CLASS_WEIGHT)
        return {"criterion": Criterion(cfg, recipe=RECIPES["eclipse"], weights=weights)}

    def decoder(self, cfg: CfgNode, classes_by_step: Sequence[int]) -> PromptDecoder:
        return PromptDecoder(cfg, classes_by_step)

    def frozen(self, model: Mask2Former) -> list[nn.Module]:
        decoder = model.decoder
        assert isinstance(decoder, PromptDecoder)
        base_modules = set(decoder.children()) - {decoder.groups, decoder.no_object}
        return [model.backbone, model.pixel_decoder, *base_modules, *[*decoder.groups][:-1]]

    def losses(
        self, criterion: Criterion, lesson: Lesson, student: QueryOutputs
    ) -> dict[str, Tensor]:
        """The published code supervises the first and the last prediction only."""
        class_logits, embeddings = (torch.stack([t[0], t[-1]]) for t in student[:2])
        supervised = QueryOutputs(class_logits, embeddings)
        return super().losses(self.criterion, lesson, supervised)
