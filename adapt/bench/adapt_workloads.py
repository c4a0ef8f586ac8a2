"""ADAPT's workloads, which use the same model, trainer, data loader and cache as the commands."""

from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage

from adapt.bench.benchmark_config import (
    NUM_BASE_CLASSES,
    NUM_BASE_DETECTIONS,
    NUM_NEW_CLASSES,
    NUM_NEW_DETECTIONS,
    NUM_SEGMENTS,
    BenchmarkConfig,
    Workload,
    force_query_scores,
)
from adapt.config import merge_config_values
from adapt.continual import ContinualMask2Former
from adapt.data.ade20k import CATEGORIES
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.dataset_mapper import build_inference_input
from adapt.data.step_dataset import StepDataset
from adapt.engine.build import build_model
from adapt.engine.solver import get_max_iter
from adapt.engine.trainer import Trainer

NUM_CACHED_ITERATIONS = 20


def build_inference_workload(benchmark: BenchmarkConfig, use_bf16: bool, step: int = 1) -> Workload:
    """Return a workload that runs the model of `step` and its post-processing on one image."""
    model = _build_paper_model(_build_step_config(benchmark, step, use_bf16)).eval()
    model.remove_teacher()
    if model.base_decoder is None:
        force_query_scores(model.decoder.classifier, NUM_SEGMENTS)
    else:
        force_query_scores(model.base_decoder.get_submodule("classifier"), NUM_BASE_DETECTIONS)
        force_query_scores(model.decoder.classifier, NUM_NEW_DETECTIONS, NUM_BASE_CLASSES)
    image, _ = benchmark.generate_image()
    batch = [build_inference_input(image, len(image), len(image))]
    return lambda: model(batch)[0]["panoptic_seg"][0].cpu()


def build_base_workload(benchmark: BenchmarkConfig, use_bf16: bool) -> Workload:
    """Return a workload that runs one training iteration of the base step."""
    return _build_training_workload(benchmark, _build_step_config(benchmark, 0, use_bf16), 1)


def build_incremental_workload(benchmark: BenchmarkConfig, use_bf16: bool) -> Workload:
    """Return a workload that runs one training iteration of step 1."""
    return _build_training_workload(benchmark, _build_step_config(benchmark, 1, use_bf16), 1)


def build_cached_workload(benchmark: BenchmarkConfig, use_bf16: bool) -> Workload:
    """Return a workload of `NUM_CACHED_ITERATIONS` iterations on one batch, from an empty cache."""
    cfg = _build_step_config(benchmark, 1, use_bf16)
    cfg.CONT.CACHE.VIEWS = 1
    return _build_training_workload(benchmark, cfg, NUM_CACHED_ITERATIONS)


def get_training_cost(benchmark: BenchmarkConfig) -> dict[str, float]:
    """Return the trainable parameter count, in millions, and the iteration count of step 1."""
    cfg = _build_step_config(benchmark, 1, False)
    num_trainable = sum(p.numel() for p in _build_paper_model(cfg).parameters() if p.requires_grad)
    return {"trained_m": num_trainable / 1e6, "iterations": get_max_iter(cfg)}


def _build_paper_model(cfg: CfgNode) -> ContinualMask2Former:
    model = build_model(cfg)
    assert isinstance(model, ContinualMask2Former), "the benchmark's configs have one head"
    return model


def _build_step_config(benchmark: BenchmarkConfig, step: int, use_bf16: bool) -> CfgNode:
    cfg = benchmark.cfg.clone()
    classes_by_step = [
        CATEGORIES[:NUM_BASE_CLASSES],
        CATEGORIES[NUM_BASE_CLASSES : NUM_BASE_CLASSES + NUM_NEW_CLASSES],
    ]
    overrides = {
        "CONT.TASK": step,
        "MODEL.CLASSES": classes_by_step[: step + 1],
        "INPUT.MIN_SIZE_TRAIN": [cfg.INPUT.IMAGE_SIZE],
        "SOLVER.AMP.ENABLED": use_bf16,
        "TEST.AMP.ENABLED": use_bf16,
    }
    merge_config_values(cfg, overrides, "the benchmark")
    return cfg


def _build_training_workload(
    benchmark: BenchmarkConfig, cfg: CfgNode, num_iterations: int
) -> Workload:
    model = _build_paper_model(cfg)
    if model.teacher is not None:
        force_query_scores(model.teacher.classifier, NUM_SEGMENTS)
    dataset = load_panoptic_dataset(benchmark.write_dataset(cfg.CONT.TASK))
    step_dataset = StepDataset(dataset, cfg.MODEL.CLASSES)

    def build_trainer() -> Trainer:
        return Trainer(cfg, model, step_dataset, benchmark.directory)

    # With caching, each call needs a new trainer in order to start from an empty cache.
    shared_trainer = None if cfg.CONT.CACHE.VIEWS else build_trainer()

    def run_iterations() -> object:
        trainer = shared_trainer or build_trainer()
        with EventStorage() as trainer.storage:
            for _ in range(num_iterations):
                trainer.run_step()
        return trainer.storage.history("total_loss").latest()

    return run_iterations
