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
from adapt.methods.adapt_plus.head_fusion import (
    HeadQueries,
    concatenate_queries,
    correct_masks,
    fuse_heads,
    scale_scores,
)
from adapt.methods.adapt_plus.method import AdaptPlus
from adapt.methods.adapt_plus.resizing import resample_masks, resize_input
from adapt.methods.adapt_plus.routing import TrunkOutput, select_heads
from adapt.modeling.backbone.build import build_backbone
from adapt.modeling.backbone.vit import ViTBackbone
from adapt.modeling.inputs import BatchedInputs, get_image_sizes
from adapt.modeling.mask2former import build_pixel_decoder
from adapt.modeling.recipes import RECIPES
from adapt.modeling.segmenter import QueryBatch, Segmenter
from adapt.modeling.state_dict import load_state_dict_strict, strip_prefix
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.steps import (
    SizeLimits,
    get_head_config,
    get_size_limits,
    group_heads,
    list_head_labels,
    predicts_any_class,
    read_steps,
)
from adapt.structures import ImageSizes

# Of the z-score from `compute_similarity_z_scores`, in a model with classes that lack statistics.
TYPICALITY_THRESHOLD, TYPICALITY_SLOPE = -1.0, 3.0


class HeadSettings(NamedTuple):
    labels: Sequence[int | None]  # the model's class of each output; None if it is ignored
    size_limits: SizeLimits
    tile_size: int
    corrects_masks: bool
    subtracts_from_stuff: bool


@META_ARCH_REGISTRY.register()
class MultiHeadMask2Former(Segmenter):
    """Each head is a complete model of its own classes. Only the last one can train.

    An input's `image` has the size of the config, which is the largest. A head with other
    `size_limits` takes its image from the input's `resized_images`, or else resizes `image`. If
    the input has a `tile_size`, only the heads with that one run, and a tile is never resized.
    """

    output_matrices: Tensor  # [outputs of all heads, K] one-hot, or zero for an ignored output
    is_head_class: Tensor  # [heads, K]
    is_shared_class: Tensor | None  # [K]; None if no two heads have one class
    thresholds: Tensor  # [heads, 2] of the score and of the overlap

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
        self.has_statistics = [False] * len(heads)
        self.active_indices = [
            index
            for index, settings in enumerate(head_settings)
            if predicts_any_class(settings.labels)
        ]
        labels = [-1 if i is None else i for settings in head_settings for i in settings.labels]
        matrices = (torch.tensor(labels)[:, None] == torch.arange(len(self.is_thing))).float()
        self.output_counts = [len(settings.labels) for settings in head_settings]
        is_head_class = torch.stack([m.any(0) for m in matrices.split(self.output_counts)])
        is_shared_class = is_head_class.sum(0) > 1
        buffers = {
            "output_matrices": matrices,
            "is_head_class": is_head_class,
            "is_shared_class": is_shared_class if is_shared_class.any() else None,
            "thresholds": torch.tensor([[h.score_threshold, h.overlap_threshold] for h in heads]),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)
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
        # By default, a head that is alone predicts exactly as it does in a model of its own.
        head_count = sum(map(predicts_any_class, labels_by_head))
        is_fused = head_count > 1 or cfg.CONT.ADAPT_PLUS.SINGLE_HEAD
        for steps, labels in zip(group_heads(read_steps(cfg)), labels_by_head, strict=True):
            head_cfg = get_head_config(steps)
            head = get_model_class(head_cfg)(
                head_cfg, backbone=backbone, pixel_decoder=pixel_decoder
            )
            head.remove_teacher()
            is_plain = len(steps) == 1 and not has_custom_base_step(head_cfg)
            if is_fused and is_plain and head.decoder.recipe is RECIPES["stock"]:
                head.vote_iou = head_cfg.CONT.VOTE_IOU or AdaptPlus.vote_iou
            heads.append(head)
            head_settings.append(_read_head_settings(head_cfg, labels, is_fused))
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
        modules = [self.get_head(index).statistics for index in range(len(self.heads))]
        self.has_statistics = [m is not None and not m.is_missing.any() for m in modules]
        discriminant = PooledDiscriminant.fit(
            modules,
            [settings.labels for settings in self.head_settings],
        )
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
        keys = (item.get("tile_size") for item in batched_inputs)
        rows = zip(batched_inputs, get_image_sizes(batched_inputs), keys, strict=True)
        # Padding changes the outputs, so only images of one size share a backbone pass.
        for (_, tile_size), group in groupby(rows, key=lambda row: row[1:]):
            items = [item for item, *_ in group]
            limits_by_head = {
                index: self.size_limits if tile_size else self.head_settings[index].size_limits
                for index in self.active_indices
                if tile_size in (None, self.head_settings[index].tile_size)
            }
            trunks = {limits: self._run_trunk(items, limits) for limits in limits_by_head.values()}
            for image_sizes in get_image_sizes(items):
                outputs = {limits: next(trunk) for limits, trunk in trunks.items()}
                outputs_by_head = {i: outputs[limits] for i, limits in limits_by_head.items()}
                yield self._predict_image(outputs_by_head, image_sizes)

    def _run_trunk(self, items: BatchedInputs, size_limits: SizeLimits) -> Iterator[TrunkOutput]:
        is_resized = size_limits != self.size_limits
        if is_resized:
            items = [resize_input(item, size_limits) for item in items]
        with self.autocast():
            batch_maps = self.backbone(self.preprocess_image(items))
        head = self.get_head(0)
        for row, image_sizes in enumerate(get_image_sizes(items)):
            maps = {name: tensor[row : row + 1] for name, tensor in batch_maps.items()}
            with self.autocast():
                features = self.pixel_decoder(maps) if self.pixel_decoder else None
            descriptor_maps = tuple(maps[name] for name in head.descriptor_names)
            cell_descriptors = compute_cell_descriptors(descriptor_maps, head.pool_sizes)[0]
            posteriors = (self.discriminant or self._build_zero_scores)(cell_descriptors)
            yield TrunkOutput(maps, features, posteriors, image_sizes, is_resized)

    def _predict_image(
        self, trunk_outputs: Mapping[int, TrunkOutput], image_sizes: ImageSizes
    ) -> QueryBatch:
        """Return the fused queries of the heads that are the keys of `trunk_outputs`."""
        queries = self._run_selected_heads(trunk_outputs, image_sizes)
        if len(self.active_indices) > 1:
            is_vit = self.pixel_decoder is None
            queries = fuse_heads(queries, self.is_thing_table, self.is_shared_class, is_vit)
        probabilities = torch.cat([queries.class_scores, queries.no_object], dim=-1)
        # The fused masks are not linear in any features, so their logits become the mask features,
        # with one-hot embeddings.
        embeddings = torch.eye(probabilities.shape[0], device=self.device)
        features = queries.mask_logits.permute(1, 2, 0).contiguous()
        masks = LazyMaskBatch(embeddings[None], features[None], image_sizes, 0, self.use_triton)
        return QueryBatch(probabilities[None], masks, *queries.thresholds.T)

    def _run_selected_heads(
        self, trunk_outputs: Mapping[int, TrunkOutput], image_sizes: ImageSizes
    ) -> HeadQueries:
        indices = select_heads(
            trunk_outputs, self.is_head_class, self.has_statistics, self.routing_threshold
        )
        heads = [self._run_head(index, trunk_outputs[index], image_sizes) for index in indices]
        return concatenate_queries(heads)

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
        is_inside = (mask_logits > 0).float()
        (descriptors,) = pool_descriptors(is_inside[None], descriptor_maps, head.pool_sizes)

        probabilities, score_threshold = head.apply_class_thresholds(probabilities)
        own_scores, num_queries = probabilities[:, :-1], len(probabilities)
        output_matrix = self.output_matrices.split(self.output_counts)[index]
        ignored_scores = own_scores @ (1 - output_matrix.sum(1, keepdim=True))
        queries = HeadQueries(
            own_scores @ output_matrix,
            probabilities[:, -1:] + ignored_scores,
            mask_logits,
            *self._compare_with_classes(descriptors),
            torch.full([num_queries], index, device=self.device),
            self.is_head_class[index].expand(num_queries, -1),
            torch.full([num_queries], self.has_statistics[index], device=self.device),
            torch.full([num_queries], settings.subtracts_from_stuff, device=self.device),
            self.thresholds[index].expand(num_queries, -1),
        )
        if isinstance(score_threshold, Tensor):
            thresholds = torch.stack([score_threshold, queries.thresholds[:, 1]], dim=-1)
            queries = queries._replace(thresholds=thresholds)
        if not all(self.has_statistics[i] for i in self.active_indices):
            if head.statistics and self.has_statistics[index]:
                # The discriminant cannot predict a class that has no statistics. A mask that is
                # atypical of its predicted class is then likely to be of such a class.
                z_scores = head.statistics.compute_similarity_z_scores(descriptors)
                gates = (TYPICALITY_SLOPE * (z_scores - TYPICALITY_THRESHOLD)).sigmoid()
                queries = scale_scores(queries, gates @ output_matrix)
        elif settings.corrects_masks:
            queries = correct_masks(queries, trunk.cell_posteriors, self.is_thing_table)
        if trunk.is_resized:
            mask_logits = resample_masks(queries.mask_logits, trunk.image_sizes, image_sizes)
            queries = queries._replace(mask_logits=mask_logits)
        return queries

    def _compare_with_classes(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posteriors and the similarities [..., K] of `descriptors` [..., D]."""
        if self.discriminant is None:
            return self._build_zero_scores(descriptors), self._build_zero_scores(descriptors)
        return self.discriminant(descriptors), self.discriminant.compute_similarities(descriptors)

    def _build_zero_scores(self, descriptors: Tensor) -> Tensor:
        return descriptors.new_zeros(*descriptors.shape[:-1], len(self.is_thing))


def _fit_after_loading(model: MultiHeadMask2Former, _: object) -> None:
    model.fit_discriminant()


def _read_head_settings(cfg: CfgNode, labels: Sequence[int | None], is_fused: bool) -> HeadSettings:
    return HeadSettings(
        labels,
        get_size_limits(cfg),
        cfg.INPUT.TILE_SIZE,
        corrects_masks=is_fused and cfg.CONT.ADAPT_PLUS.MASK_CORRECTION,
        subtracts_from_stuff=cfg.CONT.ADAPT_PLUS.SUBTRACT_FROM_STUFF,
    )
