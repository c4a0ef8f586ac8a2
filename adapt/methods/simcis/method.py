"""SimCIS's training: pseudo-labels, consistent selection, and queues of virtual queries."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode, configurable
from detectron2.evaluation import inference_context
from torch import Tensor

from adapt.continual import (
    METHOD_REGISTRY,
    ContinualMask2Former,
    Lesson,
    PseudoLabelling,
    StepContext,
    get_kd_weight,
)
from adapt.continual.pseudo_labels import count_targets
from adapt.methods.simcis.decoder import SelectionDecoder, compute_scores
from adapt.methods.simcis.losses import (
    CLASS_WEIGHT,
    compute_supervised_losses,
    focal_loss,
    selection_loss,
)
from adapt.modeling.criterion import Criterion
from adapt.modeling.shares import batch_mean
from adapt.ops.dispatch import autocast_bf16
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.structures import TargetBatch

QUEUE_LENGTH = 80


@METHOD_REGISTRY.register()
class SimCIS(PseudoLabelling):
    runs_in_base_step = uses_teacher_outputs = True
    recipes = ("stock",)
    min_visible_ratio = 0.8
    queues: Tensor  # [K, QUEUE_LENGTH, C], each a ring buffer of selected tokens
    queue_counts: Tensor  # [K] how many tokens each queue has received
    sampling_weights: Tensor  # [K] of the classes of virtual queries

    @configurable
    def __init__(
        self,
        *,
        criterion: Criterion,
        num_classes: int,
        hidden_dim: int,
        kd_weight: float,
        num_virtual_queries: int,
        distills_last_layer: bool,
        teacher_threshold: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.criterion, self.kd_weight = criterion, kd_weight
        self.num_virtual_queries = num_virtual_queries
        self.distills_last_layer, self.teacher_threshold = distills_last_layer, teacher_threshold
        self.register_buffer("queues", torch.zeros(num_classes, QUEUE_LENGTH, hidden_dim))
        self.register_buffer("queue_counts", torch.zeros(num_classes, dtype=torch.int64))
        self.register_buffer("sampling_weights", torch.zeros(num_classes))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        mask_weights = Criterion(cfg).weights._replace(classification=0)
        return super().from_config(cfg) | {
            "criterion": Criterion(cfg, weights=mask_weights, deep_supervision=True),
            "num_classes": sum(map(len, cfg.MODEL.CLASSES)),
            "hidden_dim": cfg.MODEL.MASK_FORMER.HIDDEN_DIM,
            "kd_weight": get_kd_weight(cfg, 2),
            "num_virtual_queries": cfg.CONT.SIMCIS.VIRTUAL_PER_IMAGE,
            "distills_last_layer": cfg.CONT.SIMCIS.DISTILL_LAST_LAYER,
            "teacher_threshold": cfg.CONT.SIMCIS.TEACHER_THRESHOLD,
        }

    def decoder(self, cfg: CfgNode, classes_by_step: Sequence[int]) -> SelectionDecoder:
        return SelectionDecoder(cfg, sum(classes_by_step))

    def start_step(self, model: ContinualMask2Former, step: StepContext) -> None:
        """Give the old classes that have few pseudo-labels more virtual queries."""
        if step.index and self.num_virtual_queries:
            with inference_context(model):
                weights = (count_targets(model, step) + 1) ** -0.5
            self.sampling_weights = weights * (self.queue_counts > 0)

    def targets(self, lesson: Lesson, teacher_masks: LazyMaskBatch | None) -> TargetBatch:
        if lesson.teacher is None or lesson.teacher_outputs is None:
            return lesson.targets
        scores = compute_scores(lesson.teacher_outputs.class_logits[-1], self.teacher_threshold)
        teacher = lesson.teacher._replace(probabilities=scores)
        return super().targets(replace(lesson, teacher=teacher), teacher_masks)

    def losses(self, criterion: Criterion, lesson: Lesson, student: Any) -> dict[str, Tensor]:
        features, targets = lesson.features, lesson.targets
        losses = compute_supervised_losses(self.criterion, student, features.mask_features, targets)
        teacher: Any = lesson.teacher_outputs
        if teacher is None:
            return losses
        logits = student.token_logits.take_along_dim(teacher.token_indices[..., None], dim=1)
        loss = selection_loss(logits, teacher.class_logits[0, ..., :-1])
        if self.distills_last_layer:
            with autocast_bf16(logits.device, features.levels[0].values.dtype == torch.bfloat16):
                logits = student.decoder(features, teacher.token_indices).class_logits[-1]
            loss = loss + selection_loss(logits, teacher.class_logits[-1, ..., :-1])
        losses["loss_kd"] = self.kd_weight * loss
        if self.num_virtual_queries:
            queries, labels = self._sample_queries(self.num_virtual_queries * len(targets.classes))
            loss = focal_loss(student.decoder.classify_virtual_queries(queries), labels)
            num_targets = batch_mean(targets.num_targets.sum().float())
            losses["loss_virtual"] = CLASS_WEIGHT * loss / num_targets
        return losses

    def update_state(self, lesson: Lesson, student: Any) -> None:
        """Append the selected token of each matched query to its class's queue."""
        is_matched = student.matched_labels < len(self.queues)
        entries = student.matched_labels[is_matched], student.query_features[0][is_matched]
        entries_by_rank = [tuple(tensor.cpu() for tensor in entries)]
        if dist.is_initialized():
            entries_by_rank *= dist.get_world_size()
            dist.all_gather_object(entries_by_rank, entries_by_rank[0])
        labels, tokens = (
            torch.cat(t).to(self.queues.device) for t in zip(*entries_by_rank, strict=True)
        )
        is_class = labels[:, None] == torch.arange(len(self.queues), device=labels.device)
        positions = (self.queue_counts + is_class.cumsum(0) - 1)[is_class]
        self.queue_counts += is_class.sum(0)
        is_retained = positions >= self.queue_counts[labels] - QUEUE_LENGTH
        self.queues[labels[is_retained], positions[is_retained] % QUEUE_LENGTH] = tokens[
            is_retained
        ]

    def _sample_queries(self, num_queries: int) -> tuple[Tensor, Tensor]:
        """Return stored tokens [n, C] and their classes [n]."""
        labels = torch.multinomial(self.sampling_weights, num_queries, replacement=True)
        queue_lengths = self.queue_counts[labels].clamp(max=QUEUE_LENGTH)
        rows = (torch.rand(num_queries, device=labels.device) * queue_lengths).long()
        return self.queues[labels, rows], labels
