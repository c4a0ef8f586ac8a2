"""SimCIS's training: pseudo-labels, consistent selection, and queues of virtual queries."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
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
from adapt.continual.query_voting import merge_overlapping_queries
from adapt.errors import InputError
from adapt.methods.simcis.decoder import SelectionDecoder
from adapt.methods.simcis.losses import (
    compute_supervised_losses,
    focal_loss,
    selection_loss,
)
from adapt.methods.simcis.scores import (
    compute_scores,
    compute_sigmoid_scores,
    compute_voting_scores,
)
from adapt.modeling.criterion import Criterion
from adapt.modeling.shares import batch_mean
from adapt.ops.dispatch import autocast_bf16
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.structures import QueryPredictions, TargetBatch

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
        class_weight: float,
        kd_weight: float,
        num_virtual_queries: int,
        distills_last_layer: bool,
        last_layer_temperature: float,
        teacher_threshold: float,
        teacher_vote_iou: float,
        uses_semantic_pseudo_labels: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.criterion, self.class_weight, self.kd_weight = criterion, class_weight, kd_weight
        self.num_virtual_queries = num_virtual_queries
        self.distills_last_layer = distills_last_layer
        self.last_layer_temperature = last_layer_temperature
        self.teacher_threshold, self.teacher_vote_iou = teacher_threshold, teacher_vote_iou
        self.uses_semantic_pseudo_labels = uses_semantic_pseudo_labels
        self.register_buffer("queues", torch.zeros(num_classes, QUEUE_LENGTH, hidden_dim))
        self.register_buffer("queue_counts", torch.zeros(num_classes, dtype=torch.int64))
        self.register_buffer("sampling_weights", torch.zeros(num_classes))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        simcis_cfg = cfg.CONT.SIMCIS
        if not simcis_cfg.LAST_LAYER_TEMPERATURE:
            raise InputError("CONT.SIMCIS.LAST_LAYER_TEMPERATURE must be positive, not 0")
        mask_weights = Criterion(cfg).weights._replace(classification=0)
        return super().from_config(cfg) | {
            "criterion": Criterion(cfg, weights=mask_weights, deep_supervision=True),
            "num_classes": sum(map(len, cfg.MODEL.CLASSES)),
            "hidden_dim": cfg.MODEL.MASK_FORMER.HIDDEN_DIM,
            "class_weight": simcis_cfg.CLASS_WEIGHT,
            "kd_weight": get_kd_weight(cfg, 2),
            "num_virtual_queries": simcis_cfg.VIRTUAL_PER_IMAGE,
            "distills_last_layer": simcis_cfg.DISTILL_LAST_LAYER,
            "last_layer_temperature": simcis_cfg.LAST_LAYER_TEMPERATURE,
            "teacher_threshold": simcis_cfg.TEACHER_THRESHOLD,
            "teacher_vote_iou": simcis_cfg.TEACHER_VOTE_IOU,
            "uses_semantic_pseudo_labels": simcis_cfg.SEMANTIC_PSEUDO_LABELS,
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
        if teacher_masks is None or lesson.teacher_outputs is None:
            return lesson.targets
        teacher = self._predict_teacher(lesson.teacher_outputs.class_logits[-1], teacher_masks)
        teacher_masks = replace(teacher_masks, embeddings=teacher.mask_embeddings)
        targets = super().targets(replace(lesson, teacher=teacher), teacher_masks)
        return (
            merge_same_class_targets(targets, lesson.targets.num_targets)
            if self.uses_semantic_pseudo_labels
            else targets
        )

    def losses(self, criterion: Criterion, lesson: Lesson, student: Any) -> dict[str, Tensor]:
        features, targets = lesson.features, lesson.targets
        losses = compute_supervised_losses(
            self.criterion, student, features.mask_features, targets, self.class_weight
        )
        teacher: Any = lesson.teacher_outputs
        if teacher is None:
            return losses
        logits = student.token_logits.take_along_dim(teacher.token_indices[..., None], dim=1)
        loss = selection_loss(logits, teacher.class_logits[0, ..., :-1])
        if self.distills_last_layer:
            with autocast_bf16(logits.device, features.levels[0].values.dtype == torch.bfloat16):
                logits = student.decoder(features, teacher.token_indices).class_logits[-1]
            loss = loss + selection_loss(
                logits, teacher.class_logits[-1, ..., :-1], self.last_layer_temperature
            )
        losses["loss_kd"] = self.kd_weight * loss
        if self.num_virtual_queries:
            queries, labels = self._sample_queries(self.num_virtual_queries * len(targets.classes))
            loss = focal_loss(student.decoder.classify_virtual_queries(queries), labels)
            num_targets = batch_mean(targets.num_targets.sum().float())
            losses["loss_virtual"] = self.class_weight * loss / num_targets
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

    def _predict_teacher(self, class_logits: Tensor, masks: LazyMaskBatch) -> QueryPredictions:
        """Return the candidates for pseudo-labels, from the teacher's logits [B, Q, K' + 1]."""
        if self.teacher_vote_iou < 1:
            # Duplicate queries divide an object, so each would fail `min_visible_ratio`.
            scores = compute_voting_scores(class_logits, self.teacher_threshold)
            prediction = QueryPredictions(scores, masks.embeddings)
            return merge_overlapping_queries(prediction, masks.features, self.teacher_vote_iou)
        is_semantic = self.uses_semantic_pseudo_labels
        score_function = compute_sigmoid_scores if is_semantic else compute_scores
        return QueryPredictions(
            score_function(class_logits, self.teacher_threshold), masks.embeddings
        )

    def _sample_queries(self, num_queries: int) -> tuple[Tensor, Tensor]:
        """Return stored tokens [n, C] and their classes [n]."""
        labels = torch.multinomial(self.sampling_weights, num_queries, replacement=True)
        queue_lengths = self.queue_counts[labels].clamp(max=QUEUE_LENGTH)
        rows = (torch.rand(num_queries, device=labels.device) * queue_lengths).long()
        return self.queues[labels, rows], labels


def merge_same_class_targets(targets: TargetBatch, num_labels: Tensor) -> TargetBatch:
    """Merge the segments of each class, except for each image's first `num_labels` [B]."""
    segment_map, classes, num_targets = targets
    indices = torch.arange(classes.shape[1], device=classes.device)
    is_same = (classes[..., None] == classes[:, None]) & (indices >= num_labels[:, None, None])
    first_indices = (is_same | (indices[:, None] == indices)).byte().argmax(-1)
    is_first = (first_indices == indices) & (indices < num_targets[:, None])
    ids = is_first.cumsum(1)
    # The other segments write to a leading column that is then dropped.
    classes = F.pad(torch.zeros_like(classes), (1, 0)).scatter(1, ids * is_first, classes)[:, 1:]
    id_table = F.pad(ids.gather(1, first_indices), (1, 0)).to(segment_map.dtype)
    segment_map = id_table.gather(1, segment_map.flatten(1).long()).view_as(segment_map)
    return TargetBatch(segment_map, classes, is_first.sum(1))
