"""Attentive self-distillation (Section 3.3), and the unbiased distillation that it replaces."""

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.modeling.shares import batch_mean


def pad_new_classes(probabilities: Tensor, num_classes: int) -> Tensor:
    """Pad `probabilities` [..., K' + 1] to [..., K + 1] with zeros for the new classes (Eq. 2)."""
    num_old_classes = probabilities.shape[-1] - 1
    return torch.cat(
        [
            F.pad(probabilities[..., :num_old_classes], (0, num_classes - num_old_classes)),
            probabilities[..., num_old_classes:],
        ],
        -1,
    )


def get_distillation_mask(labels: Tensor, num_old_classes: int, num_classes: int) -> Tensor:
    """Return the set B of Eq. 1 as a mask [B, Q]: queries whose `labels` are not a new class.

    A query matched to a pseudo-label has an old class, so it is in the set.
    """
    return (labels < num_old_classes) | (labels == num_classes)


def attentive_distillation_loss(
    student_logits: Tensor,
    teacher_probs: Tensor,
    distillation_mask: Tensor,
    alpha: float,
    gamma: float,
) -> Tensor:
    """Compute Eq. 3, with the set B pooled over the batch. `alpha` 1 and `gamma` 0 give Eq. 1.

    Args:
        student_logits: [B, Q, K + 1].
        teacher_probs: [B, Q, K' + 1], over the old classes and "no object".
        distillation_mask: [B, Q] from `get_distillation_mask`.
    """
    teacher_probs = pad_new_classes(teacher_probs, student_logits.shape[-1] - 1)
    cross_entropy = -(teacher_probs * student_logits.log_softmax(-1)).sum(-1)
    modulating_factor = alpha * (1 - teacher_probs[..., -1]) ** gamma
    loss = (modulating_factor * cross_entropy * distillation_mask).sum()
    return loss / batch_mean(distillation_mask.sum().float())


def unbiased_distillation_loss(student_logits: Tensor, teacher_probs: Tensor) -> Tensor:
    """Return MiB's KL divergence [B, Q], with the student's new classes merged into "no object"."""
    old_log_probs, other_log_probs = student_logits.log_softmax(-1).tensor_split(
        [teacher_probs.shape[-1] - 1], dim=-1
    )
    student_log_probs = torch.cat(
        [old_log_probs, other_log_probs.logsumexp(-1, keepdim=True)], dim=-1
    )
    return F.kl_div(student_log_probs, teacher_probs, reduction="none").sum(-1)


def adaptive_distillation_loss(student_logits: Tensor, teacher_probs: Tensor) -> Tensor:
    """Return CoMFormer's mean unbiased divergence, weighted by the teacher's squared objectness."""
    weights = (1 - teacher_probs[..., -1]) ** 2
    divergence = unbiased_distillation_loss(student_logits, teacher_probs)
    return (weights * divergence).sum() / batch_mean(weights.sum(), at_least=1e-6)
