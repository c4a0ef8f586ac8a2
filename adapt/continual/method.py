"""The base class and the registry of continual learning methods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from detectron2.config import CfgNode, configurable
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from adapt.continual.fusion import Fusion
from adapt.continual.step_context import StepContext
from adapt.data.step_dataset import StepDataset
from adapt.errors import InputError
from adapt.modeling import Mask2Former
from adapt.modeling.criterion import Criterion
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.structures import PixelDecoderOutput, QueryOutputs, QueryPredictions, TargetBatch

METHOD_REGISTRY = Registry("METHOD")  # CONT.METHOD is a class's `name`, or its name in lower case


@dataclass(frozen=True)
class Lesson:
    """The inputs and the supervision of the student decoder for one batch."""

    features: PixelDecoderOutput
    targets: TargetBatch
    teacher: QueryPredictions | None
    # If the trunk trains: the student's and the teacher's res2 ... res5 and mask features.
    maps: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # [B, C, h, w]
    teacher_outputs: QueryOutputs | None = None  # of every layer; see `uses_teacher_outputs`
    is_replayed: Tensor | None = None  # [B] true for the images from `add_replay_samples`

    @property
    def teacher_scores(self) -> Tensor:
        """Probabilities [B, Q, K' + 1] over the old classes and "no object"."""
        assert self.teacher is not None, "the method must set `uses_teacher`"
        return self.teacher.probabilities


class Method(nn.Module):
    """A continual learning method. docs/adding-a-method.md describes every hook.

    The default implementation is fine-tuning: no frozen modules, no teacher and no distillation
    loss. A method's parameters train, and its parameters and buffers are saved in checkpoints and
    copied to the next step. A buffer that is registered empty takes the shape of the stored one.
    The `model` of the hooks is the `ContinualMask2Former` that contains the method.
    """

    # If false, the base step is plain Mask2Former, and its checkpoint is valid for all methods.
    runs_in_base_step: ClassVar[bool] = False
    # If true, a later step trains a model of its own classes on the frozen trunk, as a base step
    # does, and adds it to the previous model as a head.
    trains_own_head: ClassVar[bool] = False
    uses_teacher: bool = False  # run the model of step t - 1 while training
    uses_teacher_outputs: ClassVar[bool] = False  # fill `Lesson.teacher_outputs`
    fuses_teacher: ClassVar[bool] = False  # the teacher predicts as at inference
    keeps_base_decoder: ClassVar[bool] = False  # store the decoder of step 0 for inference
    uses_backbone_maps: ClassVar[bool] = False  # fill `backbone_maps` for `refine_prediction`
    uses_token_loss: ClassVar[bool] = False  # TOKEN_CLASS_WEIGHT also applies after the base step
    recipes: ClassVar[Sequence[str]] = "stock", "comformer"  # the supported RECIPE values
    fusion: Fusion | None = None  # combines the base decoder's prediction with the student's
    vote_iou: float = 1.0  # at inference, queries whose masks have a higher IoU are merged
    # Whether a CUDA graph may replay this class's hooks, whose Python code then runs only in the
    # first two iterations. It is not inherited: each class declares it for the code that it adds.
    capturable: ClassVar[bool] = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Initialize the module here, so that a subclass need not call `super().__init__()`."""
        method = super().__new__(cls)
        nn.Module.__init__(method)
        return method

    @configurable
    def __init__(self) -> None:
        pass

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {}

    def decoder(self, cfg: CfgNode, classes_by_step: Sequence[int]) -> MaskedTransformerDecoder:
        """Build the decoder of the last step in `classes_by_step`, a class count for each step."""
        return MaskedTransformerDecoder(cfg, sum(classes_by_step))

    def frozen(self, model: Mask2Former) -> list[nn.Module]:
        """Return the modules that do not train. If the trunk trains, the teacher has a copy."""
        return []

    def start_step(self, model: Any, step: StepContext) -> None:
        """Run on every process before the step's first iteration, but not when it resumes."""

    def select_training_data(self, step_dataset: StepDataset) -> StepDataset:
        """Return the data to train on. This runs after `start_step`, and again on resuming."""
        return step_dataset

    def targets(self, lesson: Lesson, teacher_masks: LazyMaskBatch | None) -> TargetBatch:
        """Return the student's targets. `lesson.targets` holds the step's ground truth."""
        return lesson.targets

    def losses(
        self, criterion: Criterion, lesson: Lesson, student: QueryOutputs
    ) -> dict[str, Tensor]:
        """Return the weighted scalar losses. Normalize by a count with `batch_mean`.

        Under gradient accumulation this runs twice for each micro-batch, so it must not change
        state. Use `update_state` for that.
        """
        return criterion(student, lesson.features.mask_features, lesson.targets)[0]

    def update_state(self, lesson: Lesson, student: QueryOutputs) -> None:
        """Run once for each micro-batch of this process, after the optimizer's update."""

    def finish_step(self, model: Any, step: StepContext) -> None:
        """Run on every process after the step's last iteration, before `model` is saved."""

    def refine_prediction(
        self,
        model: Any,
        prediction: QueryPredictions,
        features: PixelDecoderOutput,
    ) -> tuple[QueryPredictions, Tensor]:
        """Return the final queries after fusion, and their mask features [B, h, w, M]."""
        return prediction, features.mask_features

    @property
    def has_state_update(self) -> bool:
        return type(self).update_state is not Method.update_state


def get_method_class(name: str) -> type[Method]:
    """Return the registered class for the CONT.METHOD value `name`."""
    method_classes = _list_method_classes()
    if name not in method_classes:
        raise InputError(f"CONT.METHOD is {name!r}, not one of {sorted(method_classes)}")
    return method_classes[name]


def has_custom_base_step(cfg: CfgNode) -> bool:
    """Return whether CONT.METHOD is registered and sets `runs_in_base_step`."""
    return _list_method_classes().get(cfg.CONT.METHOD, Method).runs_in_base_step


def build_method(cfg: CfgNode) -> Method:
    """Return CONT.METHOD's instance, or the default `Method` in a plain base step."""
    method_class = get_method_class(cfg.CONT.METHOD)
    if cfg.MODEL.MASK_FORMER.RECIPE not in method_class.recipes:
        recipes = " or ".join(method_class.recipes)
        raise InputError(f"CONT.METHOD {cfg.CONT.METHOD} needs MODEL.MASK_FORMER.RECIPE {recipes}")
    if method_class.trains_own_head and len(cfg.MODEL.CLASSES) > 1:
        raise InputError(
            f"CONT.METHOD {cfg.CONT.METHOD} has a head for each step, which this config does not "
            "describe; train with the adapt command, and use the config of its checkpoint"
        )
    is_active = len(cfg.MODEL.CLASSES) > 1 or method_class.runs_in_base_step
    return method_class(cfg) if is_active else Method()


def get_kd_weight(cfg: CfgNode, default: float) -> float:
    """Return CONT.DIST.KD_WEIGHT, or the method's published `default` if it is null."""
    weight = cfg.CONT.DIST.KD_WEIGHT
    return default if weight is None else float(weight)


def _list_method_classes() -> dict[str, type[Method]]:
    return {vars(cls).get("name", key.lower()): cls for key, cls in METHOD_REGISTRY}
