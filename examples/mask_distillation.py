"""A method from outside the package: ADAPT, with the teacher's masks distilled as well.

python examples/mask_distillation.py protocol voc/15-1 CONT.METHOD maskdistillation
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable

from adapt.cli import main
from adapt.config import add_keys
from adapt.continual import METHOD_REGISTRY, Lesson
from adapt.methods import Adapt
from adapt.modeling.criterion import Criterion
from adapt.modeling.shares import batch_mean
from adapt.structures import QueryOutputs

add_keys({"CONT.DIST.MASK_KD": 1.0})


@METHOD_REGISTRY.register()
class MaskDistillation(Adapt):
    @configurable
    def __init__(self, *, mask_weight: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mask_weight = mask_weight

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {"mask_weight": cfg.CONT.DIST.MASK_KD}

    def losses(
        self, criterion: Criterion, lesson: Lesson, student: QueryOutputs
    ) -> dict[str, torch.Tensor]:
        assert lesson.teacher is not None
        features = lesson.features.levels[-1].mask_features.float().mT  # [B, M, S] at stride 8
        logits = student.mask_embeddings[-1] @ features  # [B, Q, S]
        teacher_masks = (lesson.teacher.mask_embeddings @ features).sigmoid()
        bce = F.binary_cross_entropy_with_logits(logits, teacher_masks, reduction="none").mean(-1)
        objectness = 1 - lesson.teacher_scores[..., -1]  # [B, Q]
        loss = (objectness * bce).sum() / batch_mean(objectness.sum())
        mask_losses = {"loss_mask_kd": self.mask_weight * loss}
        return super().losses(criterion, lesson, student) | mask_losses


if __name__ == "__main__":
    main()
