"""BalConpas (Chen et al., 2024): distillation of past-class queries, and an optional memory.

With CONT.BALCONPAS.MEMORY_IMAGES it is BalConpas-R. The memory holds indices into the protocol's
data set, so that data set must be the same in every step.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from numpy.typing import NDArray
from torch import Tensor

from adapt.categories import Category
from adapt.continual import (
    METHOD_REGISTRY,
    ContinualMask2Former,
    Lesson,
    PseudoLabelling,
    StepContext,
    get_kd_weight,
)
from adapt.data.dataset import PanopticDataset
from adapt.data.step_dataset import ReplaySample, StepDataset
from adapt.modeling.criterion import Criterion
from adapt.modeling.shares import batch_mean
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.structures import QueryOutputs, TargetBatch
from adapt.utils.image_io import find_indices


@METHOD_REGISTRY.register()
class BalConpas(PseudoLabelling):
    uses_teacher_outputs = True
    min_visible_ratio = 0.8
    memory: Tensor  # [n, 2] rows of an image index and a step whose labels that image has
    external_bytes: Tensor

    @configurable
    def __init__(
        self, *, kd_weight: float, memory_size: int, classes_by_step: list[Any], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.kd_weight, self.memory_size = kd_weight, memory_size
        self.classes_by_step = classes_by_step
        self.register_buffer("memory", torch.empty(0, 2, dtype=torch.int64))
        self.register_buffer("external_bytes", torch.tensor(0))  # of the memory's files

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {
            "kd_weight": get_kd_weight(cfg, 5),
            "memory_size": cfg.CONT.BALCONPAS.MEMORY_IMAGES,
            "classes_by_step": cfg.MODEL.CLASSES,
        }

    def start_step(self, model: ContinualMask2Former, step: StepContext) -> None:
        """Add the previous step's images to the memory, which lets all methods share step 0."""
        if not self.memory_size:
            return
        dataset, is_disjoint = step.step_dataset.dataset, step.cfg.CONT.MODE == "disjoint"
        previous_steps = self.classes_by_step[:-1]
        class_steps = np.repeat(np.arange(step.index), [*map(len, previous_steps)])  # [K']
        counts = count_segments(dataset, [c for classes in previous_steps for c in classes])
        is_trained = np.zeros((len(dataset), step.index), bool)
        for index in range(step.index):
            step_dataset = StepDataset(dataset, previous_steps[: index + 1], is_disjoint)
            is_trained[step_dataset.image_indices, index] = True
        has_labels = np.zeros_like(is_trained)
        has_labels[*self.memory.cpu().numpy().T] = True
        is_stored, has_labels[:, -1] = np.asarray(has_labels.any(1)), is_trained[:, -1]

        old_class_fraction = (class_steps < step.index - 1).mean()
        selected = select_proportional_images(
            counts * has_labels[:, class_steps],
            (counts * is_trained[:, class_steps]).sum(0),
            [
                (is_stored, int(self.memory_size * old_class_fraction)),
                (is_trained[:, -1], self.memory_size),
            ],
        )
        self.memory = torch.from_numpy(np.argwhere(has_labels & selected[:, None])).to(model.device)
        self.external_bytes.fill_(int(dataset.get_file_sizes(np.flatnonzero(selected)).sum()))

    def select_training_data(self, step_dataset: StepDataset) -> StepDataset:
        dataset, memory = step_dataset.dataset, self.memory.cpu().numpy()
        classes = [category for step in self.classes_by_step for category in step]
        all_classes = StepDataset(dataset, [classes])
        class_steps = np.repeat(
            np.arange(len(self.classes_by_step)), [*map(len, self.classes_by_step)]
        )
        samples = []
        for image_index in np.unique(memory[:, 0]):
            image, id_map = dataset.read_sample(image_index)
            target = all_classes.build_target(image_index, id_map)
            label_steps = memory[memory[:, 0] == image_index, 1]
            is_labelled = torch.from_numpy(
                np.isin(class_steps[target.classes.numpy()], label_steps)
            )
            samples.append(ReplaySample(image, target.select_segments(is_labelled)))
        return step_dataset.add_replay_samples(samples)

    def targets(self, lesson: Lesson, teacher_masks: LazyMaskBatch | None) -> TargetBatch:
        """Replayed images get no pseudo-labels."""
        assert lesson.teacher is not None and lesson.is_replayed is not None
        probabilities = lesson.teacher_scores * ~lesson.is_replayed[:, None, None]
        teacher = lesson.teacher._replace(probabilities=probabilities)
        return super().targets(replace(lesson, teacher=teacher), teacher_masks)

    def losses(
        self, criterion: Criterion, lesson: Lesson, student: QueryOutputs
    ) -> dict[str, Tensor]:
        assert lesson.teacher_outputs is not None and lesson.is_replayed is not None
        losses, match = criterion(student, lesson.features.mask_features, lesson.targets)
        if self.memory_size:
            logits, weights = student.class_logits[-len(match.labels) :], criterion.weights
            loss = balanced_class_loss(logits, match.labels, lesson.is_replayed, weights.no_object)
            losses["loss_ce"] = weights.classification * loss
        # An old class's target is a pseudo-label or, on a replayed image, a stored label.
        is_old_class = match.labels[-1] < lesson.teacher_scores.shape[-1] - 1
        assert (
            student.query_features is not None and lesson.teacher_outputs.query_features is not None
        )
        features = student.query_features, lesson.teacher_outputs.query_features
        return losses | {"loss_kd": self.kd_weight * backtrace_loss(*features, is_old_class)}


def backtrace_loss(student: Tensor, teacher: Tensor, is_selected: Tensor) -> Tensor:
    """Return the MSE of query features [L, B, Q, C] over `is_selected` [B, Q], summed over L."""
    errors = (student.float() - teacher.float()).square().mean(-1)
    return (errors * is_selected).sum() / batch_mean(is_selected.sum().float())


def balanced_class_loss(
    logits: Tensor, labels: Tensor, is_replayed: Tensor, no_object_weight: float
) -> Tensor:
    """Return the cross-entropy without "no object" targets on replayed images, summed over L.

    Those images have unlabelled objects. Their "no object" weight moves to the other images.

    Args:
        logits: [L, B, Q, K + 1].
        labels: [L, B, Q].
        is_replayed: [B].
    """
    is_unmatched = labels == logits.shape[-1] - 1
    is_negative = is_unmatched & ~is_replayed[:, None]
    num_matched, num_unmatched, num_negatives = (
        batch_mean(mask[0].sum().float(), 1e-6)
        for mask in (~is_unmatched, is_unmatched, is_negative)
    )
    weights = ~is_unmatched + is_negative * no_object_weight * num_unmatched / num_negatives
    cross_entropy = F.cross_entropy(logits.movedim(-1, 1), labels, reduction="none")
    return (weights * cross_entropy).sum() / (num_matched + no_object_weight * num_unmatched)


def count_segments(dataset: PanopticDataset, classes: Sequence[Category]) -> NDArray[np.int64]:
    """Return the number of segments [images, K] of each of `classes`, without crowds."""
    segments, counts = dataset.all_segments, np.zeros((len(dataset), len(classes) + 1), np.int64)
    labels = find_indices(segments.category_ids, np.array([c["id"] for c in classes]))
    np.add.at(counts, (dataset.segment_image_indices, labels), ~segments.is_crowd)
    return counts[:, :-1]


def select_proportional_images(
    counts: NDArray[np.int64],
    target_counts: NDArray[np.int64],
    stages: Sequence[tuple[NDArray[np.bool_], int]],
) -> NDArray[np.bool_]:
    """Greedily select images whose class distribution is nearest in L1 to `target_counts` [K].

    Args:
        counts: The segments [images, K] of each class.
        stages: Pairs of a candidate mask [images] and the total size at which that stage ends.

    Returns:
        The mask [images] of the selected images.
    """
    is_selected, target = np.zeros(len(counts), bool), target_counts / target_counts.sum()
    for is_candidate, size in stages:
        while is_selected.sum() < size and len(rows := np.flatnonzero(is_candidate & ~is_selected)):
            totals = counts[rows] + counts[is_selected].sum(0)
            distances = np.abs(totals / totals.sum(1, keepdims=True) - target).sum(1)
            is_selected[rows[distances.argmin()]] = True
    return is_selected
