"""ADAPT+'s model: one frozen trunk, and heads that were trained independently.

maps = backbone(image)        once for each distinct input size
for each head that the image needs:
    queries = head(maps)      with its own pixel decoder on a ViT, and otherwise a shared one
fuse_heads(all queries)
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple, Self, cast

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn

from adapt.continual import ContinualMask2Former
from adapt.continual.build import get_model_class
from adapt.continual.method import has_custom_base_step
from adapt.continual.statistics import compute_cell_descriptors, pool_descriptors
from adapt.methods.adapt_plus.discriminant import PooledDiscriminant
from adapt.methods.adapt_plus.head_fusion import HeadQueries, correct_masks, fuse_heads
from adapt.methods.adapt_plus.method import AdaptPlus
from adapt.methods.adapt_plus.resizing import resample_masks, resize_input
from adapt.modeling.backbone.build import build_backbone
from adapt.modeling.backbone.vit import ViTBackbone
from adapt.modeling.inputs import BatchedInputs, get_image_sizes
from adapt.modeling.mask2former import build_pixel_decoder
from adapt.modeling.segmenter import QueryBatch, Segmenter
from adapt.modeling.state_dict import load_state_dict_strict, strip_prefix
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.steps import (
    SizeLimits,
    get_head_config,
    get_size_limits,
    group_heads,
    list_head_labels,
    read_steps,
)
from adapt.structures import ImageSizes, PixelDecoderOutput


class HeadSettings(NamedTuple):
    labels: Sequence[int | None]  # the model's class of each output; None if it is ignored
    size_limits: SizeLimits
    corrects_masks: bool


class TrunkOutput(NamedTuple):
    """What the heads of one input size read of one image."""

    maps: dict[str, Tensor]  # the backbone's, each [1, channels, h, w]
    features: PixelDecoderOutput | None  # of the shared pixel decoder
    cell_posteriors: Tensor | None  # [h, w, K] at stride 16
    image_sizes: ImageSizes


@META_ARCH_REGISTRY.register()
class MultiHeadMask2Former(Segmenter):
    """Each head is a complete model of its own classes. Only the last one can train.

    An input's `image` has the size of the config, which is the largest. A head with other
    `size_limits` takes its image from the input's `resized_images`, or else resizes `image`.
    """

    output_matrices: Tensor  # [outputs of all heads, K] one-hot, or zero for an ignored output
    is_head_class: Tensor  # [heads, K]

    @configurable
    def __init__(
        self,
        *,
        pixel_decoder: nn.Module | None,
        heads: Sequence[ContinualMask2Former],
        head_settings: Sequence[HeadSettings],
        size_limits: SizeLimits,
        routing_threshold: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.pixel_decoder, self.heads = pixel_decoder, nn.ModuleList(heads)
        self.head_settings, self.size_limits = head_settings, size_limits
        self.routing_threshold = routing_threshold
        self.discriminant: PooledDiscriminant | None = None
        self.active_indices = [
            index for index, settings in enumerate(head_settings) if {*settings.labels} - {None}
        ]
        labels = [-1 if i is None else i for settings in head_settings for i in settings.labels]
        matrices = (torch.tensor(labels)[:, None] == torch.arange(len(self.is_thing))).float()
        self.output_counts = [len(settings.labels) for settings in head_settings]
        is_head_class = torch.stack([m.any(0) for m in matrices.split(self.output_counts)])
        self.register_buffer("output_matrices", matrices, persistent=False)
        self.register_buffer("is_head_class", is_head_class, persistent=False)
        for name in ("backbone", "pixel_decoder"):
            if (module := getattr(self, name)) is not None:
                module.requires_grad_(False)
                # As a plain attribute of the heads, it appears only once in the state dict.
                for head in heads:
                    vars(head)[name] = head._modules.pop(name)
        self.register_load_state_dict_post_hook(_fit_after_loading)
        self.train()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        arguments, backbone = super().from_config(cfg), build_backbone(cfg)
        is_vit = isinstance(backbone, ViTBackbone)
        # Other backbones' pixel decoders are too large to copy.
        pixel_decoder = None if is_vit else build_pixel_decoder(cfg, backbone)
        heads, head_settings, labels_by_head = [], [], list_head_labels(cfg)
        # A head that is alone predicts exactly as it does in a model of its own.
        is_fused = sum(bool({*labels} - {None}) for labels in labels_by_head) > 1
        for steps, labels in zip(group_heads(read_steps(cfg)), labels_by_head, strict=True):
            head_cfg = get_head_config(steps)
            head = get_model_class(head_cfg)(
                head_cfg, backbone=backbone, pixel_decoder=pixel_decoder
            )
            head.remove_teacher()
            if is_fused and len(steps) == 1 and not has_custom_base_step(head_cfg):
                head.vote_iou = head_cfg.CONT.VOTE_IOU or AdaptPlus.vote_iou
            corrects_masks = is_fused and is_vit and head_cfg.CONT.ADAPT_PLUS.MASK_CORRECTION
            heads.append(head)
            head_settings.append(HeadSettings(labels, get_size_limits(head_cfg), corrects_masks))
        return arguments | {
            "backbone": backbone,
            "pixel_decoder": pixel_decoder,
            "heads": heads,
            "head_settings": head_settings,
            "size_limits": get_size_limits(cfg),
            "routing_threshold": cfg.CONT.ADAPT_PLUS.ROUTING_THRESHOLD,
        }

    def get_head(self, index: int) -> ContinualMask2Former:
        return cast(ContinualMask2Former, self.heads[index])

    def load_weights(self, weights: Mapping[str, Tensor], source: object) -> None:
        """Load every tensor or raise `InputError`. `weights` may lack class statistics."""
        for index in range(len(self.heads)):
            self.get_head(index).allocate_buffers(strip_prefix(weights, f"heads.{index}."))
        load_state_dict_strict(self, weights, source)

    def fit_discriminant(self) -> None:
        """Pool the heads' class statistics. Loading weights calls this."""
        statistics = [
            head.statistics.state_dict() if head.statistics else {} for head in self.heads
        ]  # type: ignore[union-attr]
        labels_by_head = [settings.labels for settings in self.head_settings]
        discriminant = PooledDiscriminant.fit(statistics, labels_by_head)
        self.discriminant = discriminant and discriminant.to(self.device)

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        self.training = mode
        self.heads[-1].train(mode)
        return self

    def forward(self, batched_inputs: BatchedInputs) -> list[dict[str, Any]]:
        return self.inference(batched_inputs)

    def predict_queries(self, batched_inputs: BatchedInputs) -> Iterator[QueryBatch]:
        """Yield each image's queries. Images differ in the heads that they need."""
        all_limits = sorted({self.head_settings[i].size_limits for i in self.active_indices})
        pairs = zip(batched_inputs, get_image_sizes(batched_inputs), strict=True)
        # Padding changes the outputs, so only images of one size share a backbone pass.
        for _, group in groupby(pairs, key=lambda pair: pair[1]):
            items = [item for item, _ in group]
            outputs_by_size = [self._run_trunk(items, limits) for limits in all_limits]
            for image_sizes, *outputs in zip(get_image_sizes(items), *outputs_by_size, strict=True):
                yield self._predict_image(dict(zip(all_limits, outputs, strict=True)), image_sizes)

    def _run_trunk(self, items: BatchedInputs, size_limits: SizeLimits) -> Iterator[TrunkOutput]:
        if size_limits != self.size_limits:
            items = [resize_input(item, size_limits) for item in items]
        with self.autocast():
            batch_maps = self.backbone(self.preprocess_image(items))
        head = self.get_head(0)
        for row, image_sizes in enumerate(get_image_sizes(items)):
            maps = {name: tensor[row : row + 1] for name, tensor in batch_maps.items()}
            with self.autocast():
                features = self.pixel_decoder(maps) if self.pixel_decoder else None
            cell_posteriors = None
            if self.discriminant:
                descriptor_maps = [maps[name] for name in head.descriptor_names]
                descriptors = compute_cell_descriptors(descriptor_maps, head.pool_sizes)
                cell_posteriors = self.discriminant(descriptors[0])
            yield TrunkOutput(maps, features, cell_posteriors, image_sizes)

    def _predict_image(
        self, trunk_outputs: Mapping[SizeLimits, TrunkOutput], image_sizes: ImageSizes
    ) -> QueryBatch:
        indices = self._select_heads(trunk_outputs)
        queries = [
            self._run_head(index, trunk_outputs[self.head_settings[index].size_limits], image_sizes)
            for index in indices
        ]
        probabilities, mask_logits = fuse_heads(queries, self.is_thing_table)
        thresholds = torch.cat(
            [
                probabilities.new_tensor([head.score_threshold, head.overlap_threshold]).expand(
                    len(head_queries.probabilities), -1
                )
                for head, head_queries in zip(map(self.get_head, indices), queries, strict=True)
            ]
        )
        # The fused masks are not linear in any features, so their logits become the mask features,
        # with one-hot embeddings.
        embeddings = torch.eye(len(mask_logits), device=self.device)
        features = mask_logits.permute(1, 2, 0).contiguous()
        masks = LazyMaskBatch(embeddings[None], features[None], image_sizes, 0, self.use_triton)
        return QueryBatch(probabilities[None], masks, *thresholds.T)

    def _select_heads(self, trunk_outputs: Mapping[SizeLimits, TrunkOutput]) -> list[int]:
        """Return the heads of whose classes some cell of the image may be."""
        if not (self.discriminant and self.routing_threshold):
            return self.active_indices
        peaks_by_size = {
            limits: (output.cell_posteriors @ self.is_head_class.float().T).amax((0, 1)).tolist()
            for limits, output in trunk_outputs.items()
            if output.cell_posteriors is not None
        }
        peaks = {
            i: peaks_by_size[self.head_settings[i].size_limits][i] for i in self.active_indices
        }
        threshold = min(self.routing_threshold, max(peaks.values()))
        lacks_statistics = (self.is_head_class & ~self.discriminant.has_statistics).any(1).tolist()
        return [i for i, peak in peaks.items() if not peak < threshold or lacks_statistics[i]]

    def _run_head(self, index: int, trunk: TrunkOutput, image_sizes: ImageSizes) -> HeadQueries:
        head, settings = self.get_head(index), self.head_settings[index]
        descriptor_maps = tuple(trunk.maps[name] for name in head.descriptor_names)
        with self.autocast():
            features = trunk.features or head.pixel_decoder(trunk.maps)
        (probabilities,), embeddings, mask_features = head.run_decoders(
            replace(features, backbone_maps=descriptor_maps)
        )
        (masks,) = head.build_masks(embeddings, mask_features, trunk.image_sizes)
        mask_logits = masks.compute_feature_logits()

        own_scores, no_object = probabilities[:, :-1], probabilities[:, -1:]
        output_matrix = self.output_matrices.split(self.output_counts)[index]
        no_object = no_object + own_scores @ (1 - output_matrix.sum(1, keepdim=True))
        probabilities = torch.cat([own_scores @ output_matrix, no_object], dim=-1)
        is_inside = (mask_logits > 0).float()
        (descriptors,) = pool_descriptors(is_inside[None], descriptor_maps, head.pool_sizes)
        posteriors = self.discriminant(descriptors)
        if settings.corrects_masks and trunk.cell_posteriors is not None:
            mask_logits = correct_masks(
                mask_logits, probabilities, trunk.cell_posteriors, self.is_thing_table
            )
        if settings.size_limits != self.size_limits:
            mask_logits = resample_masks(mask_logits, trunk.image_sizes, image_sizes)
        return HeadQueries(
            probabilities, mask_logits, posteriors, self.is_head_class[index], head.score_threshold
        )


def _fit_after_loading(model: MultiHeadMask2Former, _: object) -> None:
    model.fit_discriminant()
