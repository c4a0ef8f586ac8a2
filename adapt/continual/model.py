"""The continual model: one trunk and up to three decoders.

features = trunk(images)      once; frozen in ADAPT
student(features)             trains
teacher(features)             step t - 1; training only
base(features)                step 0; at inference, and beside a fused teacher
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from torch import Tensor, nn

from adapt.continual.decoders import (
    DecoderOutput,
    build_base_decoder,
    build_step_decoder,
    fuse_decoders,
    run_base_decoder,
    run_decoder,
)
from adapt.continual.method import Lesson, Method, build_method
from adapt.continual.statistics import DESCRIPTOR_NAMES, MASK_STRIDE, ClassStatistics
from adapt.errors import InputError
from adapt.modeling.inputs import BatchedInputs, get_replay_mask, prepare_targets
from adapt.modeling.mask2former import Mask2Former
from adapt.modeling.segmenter import set_derived_keys
from adapt.modeling.state_dict import (
    add_prefix,
    expand_tensors,
    load_state_dict_strict,
    resize_empty_buffers,
    strip_prefix,
)
from adapt.modeling.token_loss import token_class_loss, token_objectness_loss
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.ops.gpu.module_graphs import has_hooks
from adapt.structures import (
    ImageSizes,
    PixelDecoderOutput,
    QueryOutputs,
    QueryPredictions,
    TrainBatch,
)

TRUNK_MODULE_NAMES = "backbone", "pixel_decoder"


@META_ARCH_REGISTRY.register()
class ContinualMask2Former(Mask2Former):
    """The model of one step. `decoder` is the student, and `method` selects the other modules."""

    @configurable
    def __init__(
        self,
        *,
        method: Method,
        teacher: MaskedTransformerDecoder | None,
        base_decoder: MaskedTransformerDecoder | None,
        vote_iou: float,
        is_base_step: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.method, self.teacher, self.base_decoder = method, teacher, base_decoder
        self.vote_iou, self.is_base_step = vote_iou, is_base_step
        self.descriptor_names = getattr(self.backbone, "descriptor_names", DESCRIPTOR_NAMES)
        shapes = self.backbone.output_shape()
        self.pool_sizes = [shapes[name].stride // MASK_STRIDE for name in self.descriptor_names]
        self.statistics: ClassStatistics | None = None  # loaded or collected, never configured
        if vote_iou < 1 and self.decoder.recipe.use_softmax_masks:
            raise InputError("CONT.VOTE_IOU needs sigmoid masks, which this recipe does not have")
        for module in method.frozen(self):
            module.requires_grad_(False)
        self.teacher_trunk: nn.ModuleDict | None = None
        if teacher is not None and not self.trunk_is_frozen:
            trunk = nn.ModuleDict({name: getattr(self, name) for name in TRUNK_MODULE_NAMES})
            self.teacher_trunk = copy.deepcopy(trunk)
        for module in self._list_frozen_modules():
            module.requires_grad_(False)
        self.train()

    @classmethod
    def from_config(
        cls,
        cfg: CfgNode,
        decoder: MaskedTransformerDecoder | None = None,
        backbone: Backbone | None = None,
        pixel_decoder: nn.Module | None = None,
    ) -> dict[str, Any]:
        set_derived_keys(cfg)
        method, step = build_method(cfg), len(cfg.MODEL.CLASSES) - 1
        has_teacher = step > 0 and method.uses_teacher
        decoder = decoder or build_step_decoder(cfg, method, step)
        return super().from_config(cfg, decoder, backbone, pixel_decoder) | {
            "method": method,
            "teacher": build_step_decoder(cfg, method, step - 1) if has_teacher else None,
            "base_decoder": build_base_decoder(cfg, method),
            "vote_iou": cfg.CONT.VOTE_IOU or method.vote_iou,
            "is_base_step": step == 0,
        }

    @property
    def trunk_is_frozen(self) -> bool:
        parameters = *self.backbone.parameters(), *self.pixel_decoder.parameters()
        return not any(parameter.requires_grad for parameter in parameters)

    def can_capture_training(self) -> bool:
        """Return whether a CUDA graph would replay everything that a training iteration does."""
        method = self.method
        is_capturable = vars(type(method)).get("capturable") and not method.has_state_update
        has_module_hooks = any(map(has_hooks, self.modules()))
        return self.uses_cuda_graphs and bool(is_capturable) and not has_module_hooks

    def load_previous_step(self, previous_weights: Mapping[str, Tensor], source: object) -> None:
        """Initialize this step from the previous step's final weights, which `source` names."""
        trunk = {k: t for k, t in previous_weights.items() if k.startswith(TRUNK_MODULE_NAMES)}
        decoder, base_decoder, method, statistics = (
            strip_prefix(previous_weights, f"{name}.")
            for name in ("decoder", "base_decoder", "method", "statistics")
        )
        weights_by_module = {
            "decoder": self.decoder.expand_state_dict(decoder),
            "method": expand_tensors(method, self.method.state_dict()),
            "teacher": decoder,
            "teacher_trunk": trunk,
            "base_decoder": base_decoder or decoder,  # step 0 has one decoder
        }
        weights = dict(trunk)
        for name, module_weights in weights_by_module.items():
            if getattr(self, name) is not None:
                weights |= add_prefix(module_weights, f"{name}.")
        if self.trunk_is_frozen:  # otherwise training invalidates the statistics
            weights |= add_prefix(statistics, "statistics.")
        self.load_weights(weights, source)

    def load_weights(self, weights: Mapping[str, Tensor], source: object) -> None:
        """Load every tensor or raise `InputError`. `weights` may lack class statistics."""
        self.allocate_buffers(weights)
        load_state_dict_strict(self, weights, source)

    def build_statistics(self, num_classes: int) -> ClassStatistics:
        shapes = self.backbone.output_shape()
        channels = [shapes[name].channels for name in self.descriptor_names]
        return ClassStatistics(num_classes, channels, self.pool_sizes)

    def remove_teacher(self) -> None:
        self.teacher = self.teacher_trunk = None

    def compute_losses(
        self,
        batch: BatchedInputs | TrainBatch | Lesson,
        outputs: list[tuple[Lesson, QueryOutputs]] | None = None,
    ) -> dict[str, Tensor]:
        """Return the method's losses, and append the arguments of `update_state` to `outputs`."""
        lesson = batch if isinstance(batch, Lesson) else self.prepare_batch(batch)
        with self.autocast():
            lesson = replace(lesson, features=self.decoder.adapt_features(lesson.features))
            student = self.decoder(lesson.features)
        if outputs is not None:
            outputs.append((lesson, student))
        losses = self.method.losses(self.criterion, lesson, student)
        if self.is_base_step or self.method.uses_token_loss:
            loss_function = token_class_loss if self.is_base_step else token_objectness_loss
            losses |= self.compute_token_losses(lesson.features, lesson.targets, loss_function)
        return losses

    def prepare_batch(self, batch: BatchedInputs | TrainBatch) -> Lesson:
        """Run everything that does not depend on the student: trunk, teacher and targets."""
        images, maps = self.preprocess_image(batch), {}
        with self.autocast():
            if self.teacher_trunk is None:
                features = teacher_features = self.extract_features(images)
            else:
                teacher_features, teacher_maps = _run_trunk(self.teacher_trunk, images)
                features, student_maps = _run_trunk(self, images)
                maps = {name: (student_maps[name], teacher_maps[name]) for name in student_maps}
            teacher, mask_features, teacher_outputs = self._run_teacher(teacher_features)
        targets, teacher_masks = prepare_targets(batch, self.device), None
        if teacher is not None:
            refined = teacher
            if self.method.fuses_teacher:
                teacher_features = replace(teacher_features, mask_features=mask_features)
                refined, mask_features = self.refine_prediction(teacher, teacher_features)
            teacher = teacher._replace(probabilities=refined.probabilities)
            sizes = ImageSizes._make([targets.segment_map.shape[1:]] * 3)
            teacher_masks = self.build_masks(refined.mask_embeddings, mask_features, sizes)
        lesson = Lesson(
            features, targets, teacher, maps, teacher_outputs, get_replay_mask(batch, self.device)
        )
        with torch.no_grad():
            return replace(lesson, targets=self.method.targets(lesson, teacher_masks))

    def extract_features(self, images: Tensor) -> PixelDecoderOutput:
        maps = self.backbone(images)
        uses_maps = self.method.uses_backbone_maps or self.decoder.uses_backbone_maps
        names = self.descriptor_names if uses_maps else ()
        return replace(self.pixel_decoder(maps), backbone_maps=tuple(maps[name] for name in names))

    def predict(self, features: PixelDecoderOutput) -> DecoderOutput:
        return self._fuse_with_base_decoder(self.decoder, features, self.vote_iou)

    def refine_prediction(
        self, prediction: QueryPredictions, features: PixelDecoderOutput
    ) -> tuple[QueryPredictions, Tensor]:
        return self.method.refine_prediction(self, prediction, features)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._list_frozen_modules():
            module.eval()  # batch norms would otherwise update their running statistics
        return self

    def _fuse_with_base_decoder(
        self, decoder: MaskedTransformerDecoder, features: PixelDecoderOutput, vote_iou: float
    ) -> DecoderOutput:
        output, fusion = run_decoder(decoder, features, vote_iou), self.method.fusion
        if self.base_decoder is None or fusion is None:
            return output
        base_output = run_base_decoder(self.base_decoder, features, vote_iou)
        return fuse_decoders(base_output, output, fusion)

    def _run_teacher(
        self, features: PixelDecoderOutput
    ) -> tuple[QueryPredictions | None, Tensor, QueryOutputs | None]:
        """Return the teacher's prediction, its mask features, and the outputs of all its layers."""
        teacher, method = self.teacher, self.method
        if teacher is None:
            return None, features.mask_features, None
        outputs = teacher(teacher.adapt_features(features)) if method.uses_teacher_outputs else None
        if method.fuses_teacher:  # with the method's `vote_iou`: CONT.VOTE_IOU is for inference
            return *self._fuse_with_base_decoder(teacher, features, method.vote_iou), outputs
        features = teacher.adapt_features(features)
        prediction = teacher.get_predictions(outputs) if outputs else teacher.predict(features)
        return prediction, features.mask_features, outputs

    def _list_frozen_modules(self) -> list[nn.Module]:
        previous_modules = self.teacher, self.teacher_trunk, self.base_decoder
        return [*self.method.frozen(self), *(m for m in previous_modules if m is not None)]

    def allocate_buffers(self, weights: Mapping[str, Tensor]) -> None:
        """Give the buffers whose shapes no config determines the shapes that `weights` has."""
        resize_empty_buffers(self.method, strip_prefix(weights, "method."))
        counts = weights.get("statistics.counts")
        if counts is None:
            self.statistics = None
        elif self.statistics is None or self.statistics.counts.shape != counts.shape:
            self.statistics = self.build_statistics(counts.numel()).to(self.device)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Let `load_state_dict`, and so Detectron2's checkpointer, load those buffers too."""
        self.allocate_buffers(strip_prefix(state_dict, prefix))
        super()._load_from_state_dict(state_dict, prefix, *args)


def _run_trunk(trunk: Any, images: Tensor) -> tuple[PixelDecoderOutput, dict[str, Tensor]]:
    """Return the trunk's output, and its backbone maps and mask features as [B, C, h, w]."""
    maps = trunk.backbone(images)
    features = trunk.pixel_decoder(maps)
    return features, maps | {"mask_features": features.mask_features.permute(0, 3, 1, 2)}
