"""Baseline workloads for the frozen ViT: transformers' EoMT-S, which has the same ViT-S inside."""

from typing import Any

import torch
import transformers

from adapt.bench.benchmark_config import (
    NUM_BASE_CLASSES,
    NUM_SEGMENTS,
    BenchmarkConfig,
    Workload,
    force_query_scores,
)
from adapt.bench.transformers_workloads import build_batch, build_training_workload

EOMT_SMALL = {
    "hidden_size": 384,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "num_blocks": 3,
}


def build_inference_workload(benchmark: BenchmarkConfig, use_bf16: bool) -> Workload:
    """Return a workload that runs the model and transformers' post-processing on one image."""
    model = _build_model(benchmark).eval()
    model.attn_mask_probs.zero_()  # a trained EoMT has annealed its masked attention away
    images, _, _ = build_batch(benchmark, 1, 0)
    force_query_scores(model.class_predictor, NUM_SEGMENTS)
    size = images.shape[2]
    processor = transformers.EomtImageProcessor(size={"shortest_edge": size, "longest_edge": size})

    @torch.no_grad()
    def run_inference() -> object:
        with torch.autocast(benchmark.device.type, torch.bfloat16, use_bf16):
            outputs = model(images)
        results = processor.post_process_panoptic_segmentation(outputs, [(size, size)])
        return results[0]["segmentation"].cpu()

    return run_inference


def build_base_workload(benchmark: BenchmarkConfig, use_bf16: bool) -> Workload:
    """Return a workload that runs one training iteration. EoMT trains its ViT."""
    model = _build_model(benchmark).train()
    images, masks, labels = build_batch(benchmark, benchmark.batch_size, 0)
    return build_training_workload(
        model, lambda: model(images, masks, labels).loss, benchmark, use_bf16
    )


def _build_model(benchmark: BenchmarkConfig) -> Any:
    mask_former_cfg = benchmark.cfg.MODEL.MASK_FORMER
    values = EOMT_SMALL | {
        "num_labels": NUM_BASE_CLASSES,
        "image_size": benchmark.cfg.INPUT.IMAGE_SIZE,
        "num_queries": mask_former_cfg.NUM_OBJECT_QUERIES,
        "train_num_points": mask_former_cfg.TRAIN_NUM_POINTS,
    }
    config_class: Any = transformers.EomtConfig
    model: Any = transformers.EomtForUniversalSegmentation(config_class(**values))
    return model.to(benchmark.device)
