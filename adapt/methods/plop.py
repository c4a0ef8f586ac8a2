"""PLOP (Douillard et al., 2021): pseudo-labels and local pooled distillation of the trunk."""

import math
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor

from adapt.continual import METHOD_REGISTRY, Lesson, PseudoLabelling, get_kd_weight
from adapt.modeling.criterion import Criterion
from adapt.structures import QueryOutputs

GRID_SIZES = 1, 2, 4


@METHOD_REGISTRY.register()
class PLOP(PseudoLabelling):
    capturable = True

    @configurable
    def __init__(self, *, pod_weight: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pod_weight = pod_weight

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        class_counts = [len(step) for step in cfg.MODEL.CLASSES]
        weight = get_kd_weight(cfg, 0.001) * math.sqrt(class_counts[-1] / sum(class_counts))
        return super().from_config(cfg) | {"pod_weight": weight}

    def losses(
        self, criterion: Criterion, lesson: Lesson, student: QueryOutputs
    ) -> dict[str, Tensor]:
        loss = torch.stack([local_pod_loss(*pair) for pair in lesson.maps.values()]).mean()
        return super().losses(criterion, lesson, student) | {"loss_pod": self.pod_weight * loss}


def local_pod_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the L2 distance [B] between the row and column means of two maps' grid cells.

    Means are linear, so the difference is pooled once. A row of cells gives all their column
    means in one reduction, and a column of cells all their row means.
    """
    difference = student.float() - teacher.float()  # [B, C, h, w]
    means = [
        strip.mean(axis).flatten(1)
        for grid_size in GRID_SIZES
        for axis in (2, 3)
        for strip in difference.tensor_split(min(grid_size, difference.shape[axis]), dim=axis)
    ]
    return torch.linalg.vector_norm(torch.cat(means, dim=1), dim=1)
