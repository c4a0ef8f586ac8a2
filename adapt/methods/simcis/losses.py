"""SimCIS's supervised loss, and its loss for consistent query selection."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from adapt.methods.simcis.boxes import compute_target_boxes, giou_loss
from adapt.methods.simcis.decoder import SelectionOutputs
from adapt.modeling.criterion import Criterion
from adapt.modeling.shares import batch_mean
from adapt.structures import QueryOutputs, TargetBatch

BOX_WEIGHT, GIOU_WEIGHT = 5, 2


def compute_supervised_losses(
    criterion: Criterion,
    outputs: SelectionOutputs,
    mask_features: Tensor,
    targets: TargetBatch,
    class_weight: float,
) -> dict[str, Tensor]:
    """Return the focal, mask and box losses, and fill `outputs.matched_labels`.

    `criterion` supplies the mask terms, so its classification weight must be 0.
    """
    logits, boxes = outputs.class_logits[..., :-1], outputs.boxes.transpose(0, 1)  # [B, L, Q, 4]
    target_boxes = compute_target_boxes(targets)
    with torch.no_grad():
        labels = targets.classes[:, None, None].expand(*boxes.shape[:3], -1)
        target_logits = logits.transpose(0, 1).gather(3, labels)  # [B, L, Q, N]
        positive_cost, negative_cost = (
            sigmoid_focal_loss(target_logits, torch.full_like(target_logits, v)) for v in (1, 0)
        )
        box_costs = _compute_box_losses(boxes[:, :, :, None], target_boxes[:, None, None])
        cost = class_weight * (positive_cost - negative_cost) + sum(box_costs)
    losses, match = criterion(QueryOutputs(*outputs[:2]), mask_features, targets, cost)
    outputs.matched_labels.copy_(match.labels[-1])

    num_targets = batch_mean(targets.num_targets.sum().float())
    box_loss, giou = _compute_box_losses(
        boxes.take_along_dim(match.queries[..., None], dim=2),
        target_boxes[:, None].take_along_dim(match.targets[..., None], dim=2),
    )
    return losses | {
        "loss_ce": class_weight * focal_loss(logits, match.labels) / num_targets,
        "loss_box": (box_loss * match.is_valid).sum() / num_targets,
        "loss_giou": (giou * match.is_valid).sum() / num_targets,
    }


def focal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the summed focal loss of `logits` [..., K]. The label K has no positive class."""
    is_positive = labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
    return sigmoid_focal_loss(logits, is_positive.float().expand_as(logits), reduction="sum")


def selection_loss(
    student_logits: Tensor, teacher_logits: Tensor, temperature: float = 1.0
) -> Tensor:
    """Return KL(teacher || student) over the old classes, summed over Q and averaged over B.

    Args:
        student_logits: [B, Q, K] at the tokens that the teacher selected.
        teacher_logits: [B, Q, K'].
        temperature: The divisor of both logits. The loss is not scaled by its square.
    """
    student = (student_logits[..., : teacher_logits.shape[-1]] / temperature).log_softmax(-1)
    return F.kl_div(student, (teacher_logits / temperature).softmax(-1), reduction="batchmean")


def _compute_box_losses(boxes: Tensor, target_boxes: Tensor) -> tuple[Tensor, Tensor]:
    l1_distance = (boxes - target_boxes).abs().sum(-1)
    return BOX_WEIGHT * l1_distance, GIOU_WEIGHT * giou_loss(boxes, target_boxes)
