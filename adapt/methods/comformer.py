"""CoMFormer (Cermelli et al., 2023): pseudo-labels and adaptive distillation."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, configurable
from torch import Tensor

from adapt.categories import Category
from adapt.continual import METHOD_REGISTRY, Lesson, PseudoLabelling, get_kd_weight
from adapt.continual.distillation import adaptive_distillation_loss
from adapt.modeling.criterion import Criterion
from adapt.structures import QueryOutputs


@METHOD_REGISTRY.register()
class CoMFormer(PseudoLabelling):
    capturable = True

    @configurable
    def __init__(self, *, kd_weight: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kd_weight = kd_weight

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        kd_weight = get_kd_weight(cfg, get_published_kd_weight(cfg.MODEL.CLASSES))
        return super().from_config(cfg) | {"kd_weight": kd_weight}

    def losses(
        self, criterion: Criterion, lesson: Lesson, student: QueryOutputs
    ) -> dict[str, Tensor]:
        loss = adaptive_distillation_loss(student.class_logits[-1], lesson.teacher_scores)
        return super().losses(criterion, lesson, student) | {"loss_kd": self.kd_weight * loss}


def get_published_kd_weight(classes_by_step: Sequence[Sequence[Category]]) -> float:
    """Return 10, except on 100-50: 5 for panoptic labels, and 0.5 for labels without things."""
    if [*map(len, classes_by_step)] != [100, 50]:
        return 10
    return 5 if any(c["isthing"] for classes in classes_by_step for c in classes) else 0.5
