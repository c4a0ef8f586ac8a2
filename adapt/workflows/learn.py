"""`adapt learn`: train one step on user annotations, without a config file or previous data."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from adapt.checkpoint.compatibility import check_config_matches, check_previous_checkpoint
from adapt.checkpoint.serialization import Checkpoint, load_checkpoint
from adapt.config import parse_overrides, replace_config_values, select_scope
from adapt.config_keys import Scope
from adapt.data.dataset import PanopticDataset
from adapt.data.labels.boxes import describe_model_labels
from adapt.data.labels.source import AnnotationSource
from adapt.data.labels.summary import LabelSummary, summarize_step
from adapt.data.step_dataset import StepDataset
from adapt.engine.best_weights import Progress
from adapt.engine.held_out import HeldOutTraining
from adapt.engine.initialization import StepInputs
from adapt.engine.planning import plan_step
from adapt.engine.step_training import train_continual_step
from adapt.errors import InputError
from adapt.inference.scoring import PredictorEvaluator
from adapt.run_directory import WEIGHTS_KEY, RunDirectory
from adapt.steps import get_size_limits, list_categories, read_steps
from adapt.thresholds import CLASS_THRESHOLDS_KEY, SCORE_THRESHOLD_KEY
from adapt.workflows.learn_config import get_schedule, select_start
from adapt.workflows.learn_data import cut_into_tiles, load_datasets
from adapt.workflows.learn_diagnosis import diagnose_classes
from adapt.workflows.learn_notes import (
    describe_confusions,
    describe_coverage,
    describe_progress,
    describe_update,
)
from adapt.workflows.learn_options import (
    LearnOptions,
    check_options,
    check_overrides,
    continues_head,
    resolve_updated_classes,
)
from adapt.workflows.learn_sizes import plan_sizes
from adapt.workflows.learn_update import UpdateSelector
from adapt.workflows.run_context import lock_run_directory, log_to_step_file

logger = logging.getLogger(__name__)
_INFERENCE_HINT = "pass the key to evaluate or predict with --set, or choose a different --out"


class LearnResult(NamedTuple):
    checkpoint_path: Path
    initial_results: list[dict[str, Any]]  # per-class results on the held-out images
    final_results: list[dict[str, Any]]
    trained_class_names: list[str]
    notes: list[str]  # caveats on the scores
    progress: Progress | None


def learn_classes(
    checkpoint_path: Path | None,
    train_source: AnnotationSource,
    val_source: AnnotationSource | None,
    output_directory: Path,
    overrides: Sequence[str],
    options: LearnOptions,
    write_label_page: Callable[[Path, list[LabelSummary]], None],
) -> LearnResult:
    """Train one step on the new classes in `train_source`, and evaluate it on held-out images.

    Without `checkpoint_path`, train a base model. Without `val_source`, use the source's own
    validation split, or hold out a part of the training images. Annotations of previous classes
    only measure forgetting, unless `options` name them. `write_label_page` runs before training.
    """
    values = parse_overrides(overrides)
    check_overrides(values, checkpoint_path)
    previous = load_checkpoint(checkpoint_path) if checkpoint_path else None
    check_options(options, values, previous)
    previous_steps = read_steps(previous.cfg) if previous else []
    classes_by_step = previous.cfg.MODEL.CLASSES if previous else []
    previous_classes = list_categories(previous.cfg) if previous else []
    updated_classes = resolve_updated_classes(options.update_names, previous_classes, values)
    step, run = len(previous_steps), RunDirectory(output_directory)
    val_source = val_source or (train_source if train_source.has_val_split() else None)

    cfg, initial_checkpoint, source_head = select_start(
        previous, updated_classes, values, options.model_name
    )
    run_values = {
        "CONT.TASK": step,
        "DATASETS.TRAIN": [str(train_source.path)],
        "DATASETS.TEST": [str((val_source or train_source).path)],
        "OUTPUT_DIR": str(output_directory),
    }
    cfg = replace_config_values(cfg, values | run_values)
    if previous:
        check_previous_checkpoint(previous, cfg, classes_by_step)
    _check_previous_result(run, step, previous)
    with lock_run_directory(run, "learn"), log_to_step_file(run, step):
        label_directory = run.get_step_directory(step) / "labels"
        train_dataset, val_dataset = load_datasets(
            train_source, val_source, label_directory, previous_classes, updated_classes, cfg.SEED
        )
        new_classes = train_dataset.categories[len(previous_classes) :]
        build_step_dataset = partial(
            StepDataset,
            classes_by_step=[*classes_by_step, new_classes],
            updated_labels=[previous_classes.index(category) for category in updated_classes],
        )
        cfg = plan_sizes(cfg, build_step_dataset(train_dataset), options, values)
        train_dataset, val_tiles = cut_into_tiles(
            train_dataset, val_dataset, cfg.INPUT.TILE_SIZE, label_directory
        )
        logger.info(
            "Training on %d labelled images, evaluating on %d", len(train_dataset), len(val_dataset)
        )
        step_dataset = build_step_dataset(train_dataset)
        cfg = replace_config_values(
            cfg, get_schedule(cfg, step_dataset, values, options.max_objects)
        )
        summaries = summarize_step(step, step_dataset, val_tiles, get_size_limits(cfg))
        write_label_page(run.get_step_directory(step), summaries)
        cfg = plan_step(cfg, previous_steps, step_dataset)

        evaluator, initial_results = None, []
        if len(val_dataset):  # before training, so that invalid input fails early
            evaluator = PredictorEvaluator(cfg, val_dataset, run.get_inference_directory(step))
            if previous:
                initial_results = _evaluate_previous_model(cfg, run, previous, val_dataset)
        selector = None
        if updated_classes:
            selector = UpdateSelector(val_dataset, updated_classes, initial_results)
        inputs = StepInputs(step_dataset, initial_checkpoint, source_head)
        held_out = _plan_held_out_training(cfg, run, val_tiles, options.minutes, values)
        checkpoint = train_continual_step(cfg, run, inputs, evaluator, True, selector, held_out)
        # A finished step is reused, and the scores must be those of its file.
        inference_values = select_scope(read_steps(cfg)[-1].cfg, Scope.INFERENCE)
        if held_out and held_out.selects_thresholds:
            del inference_values[CLASS_THRESHOLDS_KEY]
        check_config_matches(checkpoint, inference_values, _INFERENCE_HINT)
        final_results = []
        if evaluator:  # an update may have left a head out of `cfg`
            evaluator = _build_evaluator(
                checkpoint, cfg, val_dataset, run.get_inference_directory(step)
            )
            entry = evaluator.evaluate_and_save(checkpoint, run, reuse_result=True)
            final_results = entry["per_class"]

    trained_classes = [*updated_classes, *new_classes]
    progress = held_out.load_progress() if held_out else None
    val_description = (
        f"of {val_source.path}" if val_source else f"held out from {train_source.path}"
    )
    notes = describe_update(checkpoint.cfg, updated_classes)
    notes += describe_progress(progress)
    notes += describe_coverage(val_dataset, val_description, previous_classes, trained_classes)
    notes += describe_model_labels(val_dataset)
    notes += describe_confusions(checkpoint, new_classes)
    notes += diagnose_classes(
        checkpoint, cfg.MODEL.DEVICE, summaries[0], val_dataset, final_results
    )
    names = [category["name"] for category in trained_classes]
    return LearnResult(checkpoint.path, initial_results, final_results, names, notes, progress)


def _plan_held_out_training(
    cfg: CfgNode,
    run: RunDirectory,
    dataset: PanopticDataset,
    minutes: float | None,
    overrides: Mapping[str, Any],
) -> HeldOutTraining | None:
    """Return None for a step that continues a head, whose old classes `dataset` cannot protect."""
    if continues_head(cfg.CONT.TASK > 0, overrides):
        return None
    has_constant_rate = not cfg.SOLVER.POLY_LR_POWER
    return HeldOutTraining(
        dataset,
        run,
        cfg.CONT.TASK,
        minutes,
        stops_early=has_constant_rate and "SOLVER.MAX_ITER" not in overrides,
        selects_thresholds=overrides.keys().isdisjoint([SCORE_THRESHOLD_KEY, CLASS_THRESHOLDS_KEY]),
    )


def _build_evaluator(
    checkpoint: Checkpoint, run_cfg: CfgNode, dataset: PanopticDataset, output_directory: Path
) -> PredictorEvaluator:
    """Return an evaluator of the model as `checkpoint` stores it, on the device of `run_cfg`."""
    cfg = replace_config_values(checkpoint.cfg, select_scope(run_cfg, Scope.RUN))
    return PredictorEvaluator(cfg, dataset, output_directory)


def _evaluate_previous_model(
    cfg: CfgNode, run: RunDirectory, checkpoint: Checkpoint, val_dataset: PanopticDataset
) -> list[dict[str, Any]]:
    """Return the per-class results of `checkpoint`, or [] if none of its classes is annotated."""
    annotated_ids = val_dataset.all_segments.category_ids
    if not any(category["id"] in annotated_ids for category in list_categories(checkpoint.cfg)):
        return []
    output_directory = run.get_step_directory(cfg.CONT.TASK) / "inference_before"
    evaluator = _build_evaluator(checkpoint, cfg, val_dataset, output_directory)
    results: list[dict[str, Any]] = evaluator(evaluator.build_model(checkpoint))["per_class"]
    return results


def _check_previous_result(run: RunDirectory, step: int, checkpoint: Checkpoint | None) -> None:
    """Raise `InputError` if `run` has results of different weights for the previous step."""
    previous_result = run.load_step_result(step - 1)
    if (
        checkpoint
        and previous_result
        and previous_result["sources"][WEIGHTS_KEY] != checkpoint.digest
    ):
        raise InputError(
            f"{run.results_path} records a different weight digest for step {step - 1} than "
            f"that of {checkpoint.path}; set a different --out"
        )
