"""Training of one step, from its initial weights to `model_final.pth`."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.engine.hooks import PeriodicWriter
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, JSONWriter, TensorboardXWriter

from adapt.checkpoint.compatibility import check_resumable
from adapt.checkpoint.serialization import Checkpoint, load_checkpoint, save_checkpoint
from adapt.continual import StepContext
from adapt.continual.statistics_collection import collect_statistics
from adapt.data.fingerprints import LABELS_KEY, Fingerprint
from adapt.data.step_dataset import StepDataset
from adapt.engine.best_weights import StopTraining
from adapt.engine.build import Model, get_last_head
from adapt.engine.held_out import STATE_KEY, HeldOutTraining
from adapt.engine.hooks import PeriodicCallback, ProgressBarHook
from adapt.engine.initialization import StepInputs, initialize_model
from adapt.engine.planning import plan_head
from adapt.engine.preemption import PreemptionHook
from adapt.engine.solver import get_max_iter
from adapt.engine.step_evaluation import StepEvaluator
from adapt.engine.token_cache import enable_token_cache, uses_token_cache
from adapt.engine.trackers import TrackerWriter, open_trackers
from adapt.engine.trainer import Trainer
from adapt.errors import InputError
from adapt.methods.adapt_plus import MultiHeadMask2Former
from adapt.run_directory import RunDirectory
from adapt.utils.env import describe_device

logger = logging.getLogger(__name__)
INITIAL_WEIGHTS_KEY = "starting weights"  # stored in checkpoints and results
UPDATED_CLASSES_KEY = "updated classes"


def train_continual_step(
    cfg: CfgNode,
    run: RunDirectory,
    inputs: StepInputs,
    evaluator: StepEvaluator | None,
    resume: bool,
    select_config: Callable[[Checkpoint], CfgNode] | None = None,
    held_out: HeldOutTraining | None = None,
) -> Checkpoint:
    """Train the last step of `cfg`, from `plan_step`, and return its final checkpoint.

    Args:
        evaluator: Runs every TEST.EVAL_PERIOD iterations.
        resume: Whether to continue an unfinished step and return a finished one unchanged. If
            false, an existing checkpoint raises `InputError`.
        select_config: Returns the config to save the trained model with.
        held_out: Chooses the weights, the duration and the thresholds. It can extend a step.
    """
    step_dataset, initial_checkpoint = inputs.step_dataset, inputs.checkpoint
    step = cfg.CONT.TASK
    final_path, last_path = run.get_final_checkpoint_path(step), run.get_last_checkpoint_path(step)
    fingerprint = Fingerprint(step_dataset.dataset, step_dataset.image_indices)
    initial_digest = initial_checkpoint.digest if initial_checkpoint else ""
    sources = fingerprint.compute_digests() | {INITIAL_WEIGHTS_KEY: initial_digest}
    # MODEL.CLASSES has only a step's new classes.
    updated_labels = step_dataset.current_labels[
        step_dataset.current_labels < step_dataset.class_offset
    ]
    if len(updated_labels):
        sources[UPDATED_CLASSES_KEY] = str(updated_labels.tolist())
    resume_checkpoint = _load_existing_checkpoint(cfg, run, resume, fingerprint, sources)
    trainer_state = resume_checkpoint.trainer if resume_checkpoint else None
    is_extension = resume_checkpoint is not None and trainer_state is None
    if resume_checkpoint and is_extension:
        last_path.unlink(missing_ok=True)  # it remains if the run was killed after saving
        trainer_state = held_out.load_extension_state() if held_out else None
        if trainer_state is None:
            logger.info("Step %d is already trained", step)
            return resume_checkpoint

    if comm.is_main_process():
        run.delete_results_from(step)
    model = initialize_model(cfg, inputs, resume_checkpoint)

    def save_last_checkpoint(trainer_state: dict[str, Any]) -> None:
        if held_out and is_extension:  # the final checkpoint stays valid meanwhile
            held_out.save_state(trainer_state)
        else:
            save_checkpoint(last_path, cfg, model.state_dict(), sources, trainer_state)

    def save_final_checkpoint() -> None:
        final_cfg = held_out.store_thresholds(cfg) if held_out else cfg
        checkpoint = Checkpoint(final_path, final_cfg, model.state_dict(), "", sources, None)
        final_cfg = select_config(checkpoint) if select_config else final_cfg
        save_checkpoint(final_path, final_cfg, checkpoint.weights, sources)
        last_path.unlink(missing_ok=True)

    callbacks = _Callbacks(
        save_last_checkpoint,
        save_final_checkpoint,
        lambda: evaluator(model) if evaluator else {},
    )
    with enable_token_cache(cfg, model), fingerprint.record_on_error(run.invalid_files_path):
        step_directory = run.get_step_directory(step)
        _train_model(cfg, model, step_dataset, step_directory, trainer_state, callbacks, held_out)
    return load_checkpoint(final_path)


def _load_existing_checkpoint(
    cfg: CfgNode, run: RunDirectory, resume: bool, fingerprint: Fingerprint, sources: dict[str, str]
) -> Checkpoint | None:
    """Return the step's final or else its last checkpoint, after checking that it is this run's."""
    step = cfg.CONT.TASK
    paths = run.get_final_checkpoint_path(step), run.get_last_checkpoint_path(step)
    checkpoint = next((load_checkpoint(path) for path in paths if path.exists()), None)
    if checkpoint is None:
        return None
    if not resume:
        raise InputError(
            f"{checkpoint.path} exists; pass --resume to keep it, or use another OUTPUT_DIR"
        )
    is_same_source = {
        LABELS_KEY: fingerprint.matches_digests(checkpoint.sources, run.invalid_files_path)
    }
    for key in (INITIAL_WEIGHTS_KEY, UPDATED_CLASSES_KEY):
        is_same_source[key] = checkpoint.sources.get(key) == sources.get(key)
    check_resumable(checkpoint, cfg, is_same_source)
    return checkpoint


class _Callbacks(NamedTuple):
    save_last_checkpoint: Callable[[dict[str, Any]], None]  # takes the trainer's state
    save_final_checkpoint: Callable[[], None]
    evaluate_model: Callable[[], dict[str, Any]]


def _train_model(
    cfg: CfgNode,
    model: Model,
    step_dataset: StepDataset,
    step_directory: Path,
    trainer_state: dict[str, Any] | None,
    callbacks: _Callbacks,
    held_out: HeldOutTraining | None,
) -> None:
    """Run the method's step hooks and the remaining iterations, and save the final checkpoint."""
    step, head, head_cfg = cfg.CONT.TASK, get_last_head(model), cfg
    if head is not model:
        head_cfg, step_dataset = plan_head(cfg), step_dataset.use_own_labels()
    # A padded image equals its first training view, whose tokens may be cached.
    pad_size = cfg.INPUT.IMAGE_SIZE if uses_token_cache(cfg, head) else 0
    context = StepContext(head_cfg, step_dataset, get_max_iter(cfg), pad_size)
    if trainer_state is None:
        if step and (head is not model or head.trunk_is_frozen):
            collect_statistics(head, context)
        if isinstance(model, MultiHeadMask2Former):
            model.fit_discriminant()
        head.method.start_step(head, context)
    training_data = head.method.select_training_data(step_dataset)
    trainer_cfg = held_out.plan_schedule(head_cfg) if held_out else head_cfg
    trainer = Trainer(trainer_cfg, head, training_data, step_directory, trainer_state)
    minutes = held_out.minutes if held_out else None
    max_iter = None if minutes else get_max_iter(cfg)
    _log_step_summary(cfg, trainer, f"{minutes:g} minutes" if minutes else f"{max_iter} iterations")
    if held_out:  # its hook runs first, so that a checkpoint has the state after the iteration
        trainer.register_hooks([held_out.build_hook(head_cfg, head, trainer_state)])

    def get_trainer_state() -> dict[str, Any]:
        return trainer.state_dict() | ({STATE_KEY: held_out.hook.state_dict()} if held_out else {})

    def save_last_checkpoint() -> None:
        callbacks.save_last_checkpoint(get_trainer_state())

    def evaluate_model() -> None:
        results = callbacks.evaluate_model().get("pq", {})
        scalars = {f"pq/{group}": pq for group, pq in results.items() if pq is not None}
        trainer.storage.put_scalars(**scalars, smoothing_hint=False)

    preemption_hook = PreemptionHook(save_last_checkpoint)
    with (
        open_trackers(cfg, step_directory, resume=trainer_state is not None) as trackers,
        preemption_hook.catch_signals(),
    ):
        hooks = _build_hooks(
            cfg, max_iter, step_directory, save_last_checkpoint, evaluate_model, trackers
        )
        trainer.register_hooks([preemption_hook, *hooks])
        with suppress(StopTraining):
            trainer.fit()
        if held_out:
            held_out.finish_training(head, get_trainer_state())
        if not step:  # the backbone is now final
            head.statistics = None  # an extended step has already collected them once
            collect_statistics(head, context)
        head.method.finish_step(head, context)
        if comm.is_main_process():
            callbacks.save_final_checkpoint()
        comm.synchronize()


def _build_hooks(
    cfg: CfgNode,
    max_iter: int | None,
    step_directory: Path,
    save_last_checkpoint: Callable[[], None],
    evaluate_model: Callable[[], None],
    trackers: list[TrackerWriter],
) -> list[HookBase]:
    evaluation_hook = PeriodicCallback(cfg.TEST.EVAL_PERIOD, evaluate_model)
    if not comm.is_main_process():
        return [evaluation_hook]
    writers = [
        CommonMetricPrinter(max_iter),
        JSONWriter(str(step_directory / "metrics.json")),
        TensorboardXWriter(str(step_directory)),
        *trackers,
    ]
    return [
        PeriodicCallback(cfg.SOLVER.CHECKPOINT_PERIOD, save_last_checkpoint),
        # Save before evaluating, so that a failed evaluation is resumable.
        PeriodicCallback(cfg.TEST.EVAL_PERIOD, save_last_checkpoint),
        evaluation_hook,
        ProgressBarHook(f"step {cfg.CONT.TASK}", max_iter),
        PeriodicWriter(writers),
    ]


def _log_step_summary(cfg: CfgNode, trainer: Trainer, duration: str) -> None:
    step_dataset = trainer.step_dataset
    logger.info("Device: %s", describe_device(trainer.device))
    logger.debug("Config:\n%s", cfg.dump())
    logger.info(
        "Step %d: %d classes, %d images, %s%s, %.2fM parameters to train",
        cfg.CONT.TASK,
        len(step_dataset.current_category_ids),
        len(step_dataset.image_indices),
        duration,
        f" (resuming after {trainer.first_iteration})" if trainer.first_iteration else "",
        sum(parameter.numel() for parameter in trainer.runner.parameters) / 1e6,
    )
    num_queries = cfg.MODEL.MASK_FORMER.NUM_OBJECT_QUERIES
    if num_images := (step_dataset.segment_counts > num_queries).sum():
        logger.warning(
            "%d images have more segments than the %d queries; unmatched segments get no loss",
            *(num_images, num_queries),
        )
