"""Baseline workloads: transformers' Mask2Former, and an unoptimized ADAPT built from its modules.

Batches are precomputed, so these iterations exclude data loading, unlike `adapt_workloads`.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from adapt.bench.benchmark_config import (
    NUM_BASE_CLASSES,
    NUM_NEW_CLASSES,
    NUM_SEGMENTS,
    BenchmarkConfig,
    Workload,
    force_query_scores,
)
from adapt.continual.distillation import attentive_distillation_loss
from adapt.modeling.backbone.resnet import BLOCKS_PER_STAGE


def build_inference_workload(benchmark: BenchmarkConfig, use_bf16: bool) -> Workload:
    """Return a workload that runs one decoder and transformers' post-processing on one image."""
    model = _build_model(benchmark, NUM_BASE_CLASSES + NUM_NEW_CLASSES).eval()
    images, _, _ = build_batch(benchmark, 1, 0)
    force_query_scores(model.class_predictor, NUM_SEGMENTS)
    processor = transformers.Mask2FormerImageProcessor()

    @torch.no_grad()
    def run_inference() -> object:
        with torch.autocast(benchmark.device.type, torch.bfloat16, use_bf16):
            outputs = model(images)
        return processor.post_process_panoptic_segmentation(
            outputs, 0.8, label_ids_to_fuse=set(), target_sizes=[(images.shape[2], images.shape[3])]
        )[0]["segmentation"].cpu()

    return run_inference


def build_base_workload(benchmark: BenchmarkConfig, use_bf16: bool) -> Workload:
    """Return a workload that runs one training iteration of the base step."""
    model = _build_model(benchmark, NUM_BASE_CLASSES)
    images, masks, labels = build_batch(benchmark, benchmark.batch_size, 0)
    return build_training_workload(
        model, lambda: model(images, masks, labels).loss, benchmark, use_bf16
    )


def build_incremental_workload(benchmark: BenchmarkConfig, use_bf16: bool) -> Workload:
    """Return a workload that runs one training iteration of step 1.

    The teacher and the student share one forward pass of the frozen backbone and pixel decoder.
    The student is trained with pseudo-labels and the distillation loss of Eq. 3.
    """
    model = _build_model(benchmark, NUM_BASE_CLASSES + NUM_NEW_CLASSES)
    feature_extractor, student = model.model.pixel_level_module, model.model.transformer_module
    teacher = copy.deepcopy(student)
    teacher_classifier = nn.Linear(
        model.config.hidden_dim, NUM_BASE_CLASSES + 1, device=benchmark.device
    )
    for module in (
        feature_extractor,
        teacher,
        *(layer.self_attn for layer in student.decoder.layers),
    ):
        module.requires_grad_(False).eval()
    force_query_scores(teacher_classifier, NUM_SEGMENTS)
    images, true_masks, true_labels = build_batch(benchmark, benchmark.batch_size, 1)
    matchings: list[Any] = []
    model.criterion.matcher.register_forward_hook(lambda _, __, output: matchings.append(output))

    def compute_loss() -> Tensor:
        with torch.no_grad():
            pixel_outputs = feature_extractor(images)
            features = pixel_outputs.decoder_hidden_states, pixel_outputs.decoder_last_hidden_state
            teacher_outputs = teacher(*features)
            teacher_states = teacher_outputs.intermediate_hidden_states[-1].transpose(0, 1)
            probabilities = teacher_classifier(teacher_states).float().softmax(-1)
            teacher_masks = teacher_outputs.masks_queries_logits[-1]
            targets = map(_add_pseudo_labels, probabilities, teacher_masks, true_masks, true_labels)
            masks, labels = map(list, zip(*targets, strict=True))
        outputs = student(*features)
        mask_logits = outputs.masks_queries_logits
        logits = [
            model.class_predictor(states.transpose(0, 1))
            for states in outputs.intermediate_hidden_states
        ]
        auxiliary_logits = model.get_auxiliary_logits(logits, mask_logits)
        matchings.clear()
        losses = model.get_loss_dict(mask_logits[-1], logits[-1], masks, labels, auxiliary_logits)
        is_distilled = torch.ones_like(probabilities[..., 0], dtype=torch.bool)
        for index, (query_indices, target_indices) in enumerate(matchings[0]):
            is_distilled[index, query_indices] = labels[index][target_indices] < NUM_BASE_CLASSES
        return sum(losses.values()) + attentive_distillation_loss(
            logits[-1], probabilities, is_distilled, 4, 3
        )

    return build_training_workload(model, compute_loss, benchmark, use_bf16)


def _add_pseudo_labels(
    probabilities: Tensor, mask_logits: Tensor, masks: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Return one image's `masks` and `labels`, extended by the teacher's accepted predictions."""
    scores, classes = probabilities.max(-1)
    keep = classes < NUM_BASE_CLASSES
    upsampled = F.interpolate(mask_logits[None, keep].float(), masks.shape[1:], mode="bilinear")
    mask_scores = upsampled[0].sigmoid()
    argmax_indices = (scores[keep, None, None] * mask_scores).argmax(0)
    query_indices = torch.arange(len(mask_scores), device=mask_scores.device)[:, None, None]
    is_assigned = (argmax_indices == query_indices) & (masks.sum(0) == 0)
    is_in_mask = mask_scores >= 0.5
    has_min_overlap = 2 * is_assigned.sum((1, 2)) > is_in_mask.sum((1, 2))
    is_accepted = has_min_overlap & (is_assigned & is_in_mask).flatten(1).any(1)
    return (
        torch.cat([masks, (is_assigned & is_in_mask)[is_accepted]]),
        torch.cat([labels, classes[keep][is_accepted]]),
    )


def _build_model(benchmark: BenchmarkConfig, num_classes: int) -> Any:
    transformers.logging.set_verbosity_error()
    model_cfg, mask_former_cfg = benchmark.cfg.MODEL, benchmark.cfg.MODEL.MASK_FORMER
    stem_channels, is_bottleneck = (
        model_cfg.RESNETS.STEM_OUT_CHANNELS,
        model_cfg.RESNETS.DEPTH >= 50,
    )
    backbone_kwargs = {
        "embedding_size": stem_channels,
        "hidden_sizes": [
            stem_channels * 2**stage * (4 if is_bottleneck else 1) for stage in range(4)
        ],
        "depths": list(BLOCKS_PER_STAGE[model_cfg.RESNETS.DEPTH]),
        "layer_type": "bottleneck" if is_bottleneck else "basic",
        "out_features": ["stage1", "stage2", "stage3", "stage4"],
    }
    model_kwargs = {
        "backbone_config": transformers.ResNetConfig(**backbone_kwargs),
        "num_labels": num_classes,
        "feature_size": mask_former_cfg.HIDDEN_DIM,
        "hidden_dim": mask_former_cfg.HIDDEN_DIM,
        "mask_feature_size": model_cfg.SEM_SEG_HEAD.MASK_DIM,
        "encoder_layers": model_cfg.SEM_SEG_HEAD.TRANSFORMER_ENC_LAYERS,
        "encoder_feedforward_dim": model_cfg.SEM_SEG_HEAD.TRANSFORMER_ENC_DIM_FEEDFORWARD,
        "decoder_layers": mask_former_cfg.DEC_LAYERS,
        "dim_feedforward": mask_former_cfg.DIM_FEEDFORWARD,
        "num_attention_heads": mask_former_cfg.NHEADS,
        "num_queries": mask_former_cfg.NUM_OBJECT_QUERIES,
        "train_num_points": mask_former_cfg.TRAIN_NUM_POINTS,
    }
    model: Any = transformers.Mask2FormerForUniversalSegmentation(
        transformers.Mask2FormerConfig(**model_kwargs)
    )
    for module in model.train().modules():
        if isinstance(module, nn.BatchNorm2d):  # frozen, as in the paper
            module.requires_grad_(False).eval()
    return model.to(benchmark.device)


def build_batch(
    benchmark: BenchmarkConfig, batch_size: int, step: int
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    image, id_map = (
        torch.from_numpy(array).to(benchmark.device) for array in benchmark.generate_image()
    )
    masks = [
        (id_map == torch.arange(1, NUM_SEGMENTS + 1, device=id_map.device)[:, None, None]).float()
        for _ in range(batch_size)
    ]
    labels = torch.tensor(benchmark.get_labels(step), device=benchmark.device)
    normalized = (image.permute(2, 0, 1) - 116.0) / 58
    return normalized.expand(batch_size, -1, -1, -1).contiguous(), masks, [labels] * batch_size


def build_training_workload(
    model: nn.Module, compute_loss: Callable[[], Tensor], benchmark: BenchmarkConfig, use_bf16: bool
) -> Workload:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)

    def run_iteration() -> None:
        optimizer.zero_grad()
        with torch.autocast(benchmark.device.type, torch.bfloat16, use_bf16):
            loss = compute_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.01, foreach=True)
        optimizer.step()

    return run_iteration
