"""Training of one step, from its initial weights to `model_final.pth`."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.engine.hooks import PeriodicWriter
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, JSONWriter, TensorboardXWriter
from detectron2.utils.file_io import PathManager

from adapt.checkpoint.compatibility import check_resumable
from adapt.checkpoint.integrity import limit_parameters
from adapt.checkpoint.pretrained import load_backbone_weights
from adapt.checkpoint.serialization import Checkpoint, load_checkpoint, save_checkpoint
from adapt.continual import ContinualMask2Former, StepContext
from adapt.continual.method import get_method_class
from adapt.data.fingerprints import LABELS_KEY, Fingerprint
from adapt.data.step_dataset import StepDataset
from adapt.engine.build import build_model
from adapt.engine.hooks import PeriodicCallback, ProgressBarHook
from adapt.engine.iteration import derive_seed
from adapt.engine.preemption import PreemptionHook
from adapt.engine.solver import get_max_iter
from adapt.engine.step_evaluation import StepEvaluator
from adapt.engine.token_cache import enable_token_cache, uses_token_cache
from adapt.engine.trackers import TrackerWriter, open_trackers
from adapt.engine.trainer import Trainer
from adapt.errors import InputError
from adapt.run_directory import RunDirectory
from adapt.utils.env import describe_device

logger = logging.getLogger(__name__)
INITIAL_WEIGHTS_KEY = "starting weights"  # stored in checkpoints and results
PathManager.set_logging(False)  # iopath's telemetry logger prints a traceback


def train_continual_step(
    cfg: CfgNode,
    run: RunDirectory,
    step_dataset: StepDataset,
    initial_checkpoint: Checkpoint | None,
    evaluator: StepEvaluator | None,
    resume: bool,
) -> Checkpoint:
    """Train the step CONT.TASK in `run`, and return its final checkpoint.

    Args:
        initial_checkpoint: The previous step's model or, in the base step, optional weights.
        evaluator: Runs every TEST.EVAL_PERIOD iterations.
        resume: Whether to continue an unfinished step and return a finished one unchanged. If
            false, an existing checkpoint raises `InputError`.
    """
    step = cfg.CONT.TASK
    final_path, last_path = run.get_final_checkpoint_path(step), run.get_last_checkpoint_path(step)
    fingerprint = Fingerprint(step_dataset.dataset, step_dataset.image_indices)
    initial_digest = initial_checkpoint.digest if initial_checkpoint else ""
    sources = fingerprint.compute_digests() | {INITIAL_WEIGHTS_KEY: initial_digest}
    existing_paths = (path for path in (final_path, last_path) if path.exists())
    if resume_checkpoint := next(map(load_checkpoint, existing_paths), None):
        if not resume:
            raise InputError(
                f"{resume_checkpoint.path} exists; pass --resume to keep it, "
                "or use another OUTPUT_DIR"
            )
        stored_sources = resume_checkpoint.sources
        is_same_source = {
            LABELS_KEY: fingerprint.matches(stored_sources, run.invalid_files_path),
            INITIAL_WEIGHTS_KEY: stored_sources.get(INITIAL_WEIGHTS_KEY) == initial_digest,
        }
        check_resumable(resume_checkpoint, cfg, is_same_source)
        if resume_checkpoint.trainer is None:
            logger.info("Step %d is already trained", step)
            last_path.unlink(missing_ok=True)  # it remains if the run was killed after saving
            return resume_checkpoint

    if comm.is_main_process():
        run.delete_results_from(step)
    model = _initialize_model(cfg, initial_checkpoint, resume_checkpoint)
    with enable_token_cache(cfg, model), fingerprint.record_on_error(run.invalid_files_path):
        trainer_state = resume_checkpoint.trainer if resume_checkpoint else None
        _train_model(cfg, run, model, step_dataset, evaluator, sources, trainer_state)
    return load_checkpoint(final_path)


def _train_model(
    cfg: CfgNode,
    run: RunDirectory,
    model: ContinualMask2Former,
    step_dataset: StepDataset,
    evaluator: StepEvaluator | None,
    sources: dict[str, str],
    trainer_state: dict[str, Any] | None,
) -> None:
    """Run the method's step hooks and the remaining iterations, and save the final checkpoint."""
    # A padded image equals its first training view, whose tokens may be cached.
    pad_size = cfg.INPUT.IMAGE_SIZE if uses_token_cache(cfg, model) else 0
    step, context = cfg.CONT.TASK, StepContext(cfg, step_dataset, get_max_iter(cfg), pad_size)
    step_directory, last_path = run.get_step_directory(step), run.get_last_checkpoint_path(step)
    if trainer_state is None:
        model.method.start_step(model, context)
    training_data = model.method.select_training_data(step_dataset)
    trainer = Trainer(cfg, model, training_data, step_directory, trainer_state)
    _log_step_summary(cfg, trainer)

    def save_last_checkpoint() -> None:
        save_checkpoint(last_path, cfg, model.state_dict(), sources, trainer.state_dict())

    def evaluate_model() -> None:
        results = evaluator(model).get("pq", {}) if evaluator else {}
        scalars = {f"pq/{group}": pq for group, pq in results.items() if pq is not None}
        trainer.storage.put_scalars(**scalars, smoothing_hint=False)

    preemption_hook = PreemptionHook(save_last_checkpoint)
    with (
        open_trackers(cfg, step_directory, resume=trainer_state is not None) as trackers,
        preemption_hook.catch_signals(),
    ):
        hooks = _build_hooks(cfg, step_directory, save_last_checkpoint, evaluate_model, trackers)
        trainer.register_hooks([preemption_hook, *hooks])
        trainer.fit()
        model.method.finish_step(model, context)
        if comm.is_main_process():
            save_checkpoint(run.get_final_checkpoint_path(step), cfg, model.state_dict(), sources)
            last_path.unlink(missing_ok=True)
        comm.synchronize()


def _initialize_model(
    cfg: CfgNode, initial_checkpoint: Checkpoint | None, resume_checkpoint: Checkpoint | None
) -> ContinualMask2Former:
    """Build the model and load its weights. This sets the keys of `cfg` that a checkpoint fixes."""
    checkpoint = resume_checkpoint or initial_checkpoint
    if checkpoint:
        cfg.MODEL.FROZEN_STEPS = checkpoint.cfg.MODEL.FROZEN_STEPS
        cfg.MODEL.FROZEN_METHOD = checkpoint.cfg.MODEL.FROZEN_METHOD
    if initial_checkpoint and cfg.CONT.TASK:
        method_class = get_method_class(cfg.CONT.METHOD)
        method_class.configure_step(cfg, initial_checkpoint.cfg, initial_checkpoint.weights)
    torch.manual_seed(derive_seed(cfg.SEED, cfg.CONT.TASK))
    with limit_parameters(checkpoint.weights, checkpoint.path) if checkpoint else nullcontext():
        model = build_model(cfg)
    if resume_checkpoint:
        model.load_weights(resume_checkpoint.weights, resume_checkpoint.path)
    elif checkpoint and cfg.CONT.TASK:
        model.load_previous_step(checkpoint.weights, checkpoint.path)
    elif checkpoint:
        model.load_weights(checkpoint.weights, checkpoint.path)
        model.statistics = None  # training the backbone invalidates them
    elif cfg.MODEL.BACKBONE.WEIGHTS:
        load_backbone_weights(model.backbone, cfg.MODEL.BACKBONE.WEIGHTS)
    return model


def _build_hooks(
    cfg: CfgNode,
    step_directory: Path,
    save_last_checkpoint: Callable[[], None],
    evaluate_model: Callable[[], None],
    trackers: list[TrackerWriter],
) -> list[HookBase]:
    evaluation_hook = PeriodicCallback(cfg.TEST.EVAL_PERIOD, evaluate_model)
    if not comm.is_main_process():
        return [evaluation_hook]
    writers = [
        CommonMetricPrinter(get_max_iter(cfg)),
        JSONWriter(str(step_directory / "metrics.json")),
        TensorboardXWriter(str(step_directory)),
        *trackers,
    ]
    return [
        PeriodicCallback(cfg.SOLVER.CHECKPOINT_PERIOD, save_last_checkpoint),
        # Save before evaluating, so that a failed evaluation is resumable.
        PeriodicCallback(cfg.TEST.EVAL_PERIOD, save_last_checkpoint),
        evaluation_hook,
        ProgressBarHook(f"step {cfg.CONT.TASK}"),
        PeriodicWriter(writers),
    ]


def _log_step_summary(cfg: CfgNode, trainer: Trainer) -> None:
    step_dataset = trainer.step_dataset
    logger.info("Device: %s", describe_device(trainer.device))
    logger.debug("Config:\n%s", cfg.dump())
    logger.info(
        "Step %d: %d classes, %d images, %d iterations%s, %.2fM parameters to train",
        cfg.CONT.TASK,
        len(step_dataset.current_category_ids),
        len(step_dataset.image_indices),
        get_max_iter(cfg),
        f" (resuming after {trainer.first_iteration})" if trainer.first_iteration else "",
        sum(parameter.numel() for parameter in trainer.runner.parameters) / 1e6,
    )
    num_queries = cfg.MODEL.MASK_FORMER.NUM_OBJECT_QUERIES
    if num_images := (step_dataset.segment_counts > num_queries).sum():
        logger.warning(
            "%d images have more segments than the %d queries; unmatched segments get no loss",
            *(num_images, num_queries),
        )
