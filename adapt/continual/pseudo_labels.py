"""Pseudo-labels, as in CoMFormer: the teacher's segments replace the missing old labels."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import Tensor

from adapt.continual.method import Lesson, Method
from adapt.continual.model import ContinualMask2Former
from adapt.continual.step_context import StepContext
from adapt.modeling.postprocessing.panoptic import assign_queries
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.structures import TargetBatch

MIN_OVERLAP_RATIO = 0.5  # a query's assigned pixels outside the ground truth, over its mask area


class PseudoLabelling(Method):
    """The base class of methods whose targets include the teacher's segments."""

    uses_teacher = True
    min_visible_ratio = 0.0  # see `add_pseudo_labels`

    @configurable
    def __init__(self, *, use_pseudo_labels: bool, pseudo_threshold: float) -> None:
        self.use_pseudo_labels, self.pseudo_threshold = use_pseudo_labels, pseudo_threshold

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        distillation_cfg = cfg.CONT.DIST
        return {
            "use_pseudo_labels": distillation_cfg.PSEUDO,
            "pseudo_threshold": distillation_cfg.PSEUDO_THRESHOLD,
        }

    def targets(self, lesson: Lesson, teacher_masks: LazyMaskBatch | None) -> TargetBatch:
        if not self.use_pseudo_labels or teacher_masks is None:
            return lesson.targets
        return add_pseudo_labels(
            lesson.targets,
            lesson.teacher_scores,
            teacher_masks,
            self.pseudo_threshold,
            self.min_visible_ratio,
        )


def add_pseudo_labels(
    targets: TargetBatch,
    probabilities: Tensor,
    masks: LazyMaskBatch,
    threshold: float = 0.0,
    min_visible_ratio: float = 0.0,
) -> TargetBatch:
    """Return `targets` with the teacher's segments appended, so that N grows by Q.

    Args:
        probabilities: The teacher's class probabilities [B, Q, K' + 1].
        masks: The teacher's masks, at the size of the targets.
        threshold: The score that a query must exceed.
        min_visible_ratio: The fraction of a query's mask that its segment must exceed.
    """
    segment_map, classes, num_targets = targets
    is_unlabelled = segment_map == 0
    teacher = assign_queries(probabilities, masks, threshold, is_unlabelled)
    is_accepted = teacher.overlap_ratios > MIN_OVERLAP_RATIO
    is_accepted &= teacher.visible_ratios > min_visible_ratio
    ids = (num_targets[:, None] + is_accepted.cumsum(1)) * is_accepted
    # Rejected queries have id 0, so they write to a leading column that is then dropped.
    classes = F.pad(classes, (1, ids.shape[1])).scatter(1, ids, teacher.classes)[:, 1:]
    segment_map = teacher.build_id_map(ids.to(segment_map.dtype)).where(is_unlabelled, segment_map)
    return TargetBatch(segment_map, classes, num_targets + is_accepted.sum(1))


@torch.no_grad()
def count_targets(model: ContinualMask2Former, step: StepContext) -> Tensor:
    """Return the number of labels and pseudo-labels [K] of each class in the step's sample."""
    counts = torch.zeros(len(model.is_thing), device=model.device)
    for example in step.load_examples("pseudo-labels"):
        (target,) = model.prepare_batch([example]).targets.to_list()
        counts += target.classes.bincount(minlength=len(counts))
    if dist.is_initialized():
        dist.all_reduce(counts)
    return counts
