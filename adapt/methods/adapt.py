"""ADAPT: the adaptation strategy, attentive self-distillation and dual-decoder fusion."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from adapt.continual import METHOD_REGISTRY, Lesson, PseudoLabelling, get_kd_weight
from adapt.continual.distillation import (
    adaptive_distillation_loss,
    attentive_distillation_loss,
    get_distillation_mask,
)
from adapt.continual.fusion import FUSIONS, Fusion
from adapt.modeling import Mask2Former
from adapt.modeling.criterion import Criterion
from adapt.structures import QueryOutputs


@METHOD_REGISTRY.register()
class Adapt(PseudoLabelling):
    keeps_base_decoder = True
    capturable = True

    @configurable
    def __init__(
        self,
        *,
        trainable_layers: Sequence[str],
        kd_weight: float,
        alpha: float,
        gamma: float,
        use_unbiased_loss: bool,
        fusion: Fusion | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.trainable_layers, self.fusion = trainable_layers, fusion
        self.kd_weight, self.alpha, self.gamma, self.use_unbiased_loss = (
            kd_weight,
            alpha,
            gamma,
            use_unbiased_loss,
        )

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        distillation_cfg = cfg.CONT.DIST
        return super().from_config(cfg) | {
            "trainable_layers": cfg.CONT.TRAINABLE,
            "kd_weight": get_kd_weight(cfg, 10 if distillation_cfg.UKD else 1),
            "alpha": distillation_cfg.ALPHA,
            "gamma": distillation_cfg.GAMMA,
            "use_unbiased_loss": distillation_cfg.UKD,
            "fusion": FUSIONS[cfg.CONT.FUSION],
        }

    def frozen(self, model: Mask2Former) -> list[nn.Module]:
        """See Section 3.2. Queries and heads always train; Table 3 counts them as 0.29M."""
        names = ("self_attention", "cross_attention", "ffn")
        layers = [
            getattr(model.decoder, name) for name in names if name not in self.trainable_layers
        ]
        return [model.backbone, model.pixel_decoder, *layers]

    def losses(
        self, criterion: Criterion, lesson: Lesson, student: QueryOutputs
    ) -> dict[str, Tensor]:
        losses, match = criterion(student, lesson.features.mask_features, lesson.targets)
        logits, teacher = student.class_logits[-1], lesson.teacher_scores
        if self.use_unbiased_loss:  # the ablation in Table 2
            loss = adaptive_distillation_loss(logits, teacher)
        else:
            num_old_classes, num_classes = teacher.shape[-1] - 1, logits.shape[-1] - 1
            is_distilled = get_distillation_mask(match.labels[-1], num_old_classes, num_classes)
            loss = attentive_distillation_loss(
                logits, teacher, is_distilled, self.alpha, self.gamma
            )
        return losses | {"loss_kd": self.kd_weight * loss}
