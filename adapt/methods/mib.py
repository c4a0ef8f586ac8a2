"""MiB (Cermelli et al., 2020): unbiased cross-entropy and unbiased distillation."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor

from adapt.continual import METHOD_REGISTRY, Lesson, Method, get_kd_weight
from adapt.continual.distillation import unbiased_distillation_loss
from adapt.modeling.criterion import Criterion
from adapt.structures import QueryOutputs

MASKED_LOGIT = -1e4  # has probability 0; -inf would give NaN gradients


@METHOD_REGISTRY.register()
class MiB(Method):
    uses_teacher = True
    capturable = True

    @configurable
    def __init__(self, *, kd_weight: float) -> None:
        self.kd_weight = kd_weight

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {"kd_weight": get_kd_weight(cfg, 200)}

    def losses(
        self, criterion: Criterion, lesson: Lesson, student: QueryOutputs
    ) -> dict[str, Tensor]:
        teacher = lesson.teacher_scores
        logits = merge_old_classes(student.class_logits, teacher.shape[-1] - 1)
        losses = super().losses(criterion, lesson, student._replace(class_logits=logits))
        divergence = unbiased_distillation_loss(student.class_logits[-1], teacher)
        return losses | {"loss_kd": self.kd_weight * divergence.mean()}


def merge_old_classes(logits: Tensor, num_old_classes: int) -> Tensor:
    """Return logits [..., K + 1] in which "no object" includes the old classes' probability."""
    old, new, no_object = logits.tensor_split([num_old_classes, -1], dim=-1)
    merged = torch.cat([old, no_object], dim=-1).logsumexp(-1, keepdim=True)
    return torch.cat([torch.full_like(old, MASKED_LOGIT), new, merged], dim=-1)
