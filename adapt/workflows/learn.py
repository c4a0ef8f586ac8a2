"""`adapt learn`: train one step on user annotations, without a config file or previous data."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from adapt.categories import Category
from adapt.checkpoint.compatibility import check_previous_checkpoint
from adapt.checkpoint.serialization import Checkpoint, load_checkpoint
from adapt.config import merge_config_values
from adapt.data.dataset import PanopticDataset
from adapt.data.labels.category_mapping import remap_categories
from adapt.data.labels.source import AnnotationSource
from adapt.data.labels.splits import get_source_keys, split_train_val
from adapt.data.labels.summary import LabelSummary, summarize_step
from adapt.data.labels.tiling import write_tiled_dataset
from adapt.data.step_dataset import StepDataset
from adapt.engine.build import load_model
from adapt.engine.step_evaluation import StepEvaluator
from adapt.engine.step_training import train_continual_step
from adapt.errors import InputError
from adapt.run_directory import WEIGHTS_KEY, RunDirectory
from adapt.workflows.learn_config import (
    DEFAULT_METHOD,
    build_initial_config,
    check_overrides,
    load_starter_weights,
    resolve_updated_classes,
    set_schedule,
    uses_starter_model,
)
from adapt.workflows.learn_notes import describe_confusions, describe_coverage
from adapt.workflows.run_context import lock_run_directory, log_to_step_file

logger = logging.getLogger(__name__)


class LearnResult(NamedTuple):
    checkpoint_path: Path
    initial_results: list[dict[str, Any]]  # per-class results on the held-out images
    final_results: list[dict[str, Any]]
    new_class_names: list[str]  # class names
    notes: list[str]  # caveats on the scores


def learn_classes(
    checkpoint_path: Path | None,
    train_source: AnnotationSource,
    val_source: AnnotationSource | None,
    output_directory: Path,
    overrides: Sequence[str],
    update_names: Sequence[str] = (),
    tile_size: int | None = None,
    write_label_page: Callable[[Path, list[LabelSummary]], None] | None = None,
) -> LearnResult:
    """Train one step on the new classes in `train_source`, and evaluate it on held-out images.

    Without `checkpoint_path`, train a base model. Without `val_source`, use the source's own
    validation split, or hold out a part of the training images. Annotations of previous classes
    only measure forgetting, unless they are in `update_names`. With `tile_size`, both splits are
    cut into tiles at full resolution. `write_label_page` runs before training.
    """
    check_overrides(overrides, checkpoint_path)
    initial_checkpoint = load_checkpoint(checkpoint_path) if checkpoint_path else None
    cfg = build_initial_config(initial_checkpoint, overrides, tile_size)
    previous_steps, run = cfg.MODEL.CLASSES, RunDirectory(output_directory)
    previous_classes = [category for classes in previous_steps for category in classes]
    step = len(previous_steps)
    cfg.CONT.UPDATE = resolve_updated_classes(cfg, update_names)
    val_source = val_source or (train_source if train_source.has_val_split() else None)
    _check_previous_result(run, step, initial_checkpoint)
    with lock_run_directory(run, "learn"), log_to_step_file(run, step):
        label_directory = run.get_step_directory(step) / "labels"
        train_dataset = _load_train_dataset(
            train_source, label_directory, previous_classes, cfg.CONT.UPDATE
        )
        new_classes = train_dataset.categories[len(previous_classes) :]
        if val_source:
            val_dataset = _load_val_dataset(val_source, label_directory, train_dataset, new_classes)
        else:
            train_dataset, val_dataset = split_train_val(train_dataset, cfg.SEED)
        if tile_size:
            train_dataset, val_dataset = (
                write_tiled_dataset(dataset, tile_size, label_directory / f"{name}_tiles.json")
                if len(dataset)
                else dataset
                for name, dataset in {"train": train_dataset, "val": val_dataset}.items()
            )
        logger.info(
            "Training on %d labelled images, evaluating on %d", len(train_dataset), len(val_dataset)
        )

        step_dataset = StepDataset(
            train_dataset, [*previous_steps, new_classes], updated_labels=cfg.CONT.UPDATE
        )
        cfg.MODEL.CLASSES, cfg.CONT.TASK = [*previous_steps, new_classes], step
        path_values = {
            "DATASETS.TRAIN": [str(train_source.path)],
            "DATASETS.TEST": [str((val_source or train_source).path)],
            "OUTPUT_DIR": str(output_directory),
        }
        merge_config_values(cfg, path_values, "adapt learn")
        set_schedule(cfg, len(step_dataset.image_indices), overrides)
        if initial_checkpoint:
            is_default_method = cfg.CONT.METHOD == DEFAULT_METHOD
            check_previous_checkpoint(
                initial_checkpoint, cfg, previous_steps, allow_method_change=is_default_method
            )
        if write_label_page:
            input_size = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
            summaries = summarize_step(step, step_dataset, val_dataset, input_size)
            write_label_page(run.get_step_directory(step), summaries)
        evaluator = None
        if len(val_dataset):  # construct it before training, so that invalid input fails early
            evaluator = StepEvaluator(cfg, val_dataset, run.get_inference_directory(step))
        initial_weights = initial_checkpoint
        if not initial_checkpoint and uses_starter_model(overrides):
            initial_weights = load_starter_weights(len(new_classes))
        checkpoint = train_continual_step(
            cfg, run, step_dataset, initial_weights, None, resume=True
        )

        initial_results, final_results = [], []
        if evaluator:
            if initial_checkpoint:
                initial_results = _evaluate_initial_model(cfg, run, initial_checkpoint, val_dataset)
            final_results = evaluator.evaluate_and_save(checkpoint, run, reuse=True)["per_class"]
    trained_classes = [*(previous_classes[label] for label in cfg.CONT.UPDATE), *new_classes]
    origin = f"of {val_source.path}" if val_source else f"held out from {train_source.path}"
    notes = describe_coverage(val_dataset, origin, previous_classes, trained_classes)
    notes += describe_confusions(load_model(checkpoint).statistics, previous_classes, new_classes)
    new_names = [category["name"] for category in trained_classes]
    return LearnResult(checkpoint.path, initial_results, final_results, new_names, notes)


def _load_train_dataset(
    source: AnnotationSource,
    label_directory: Path,
    previous_classes: list[Category],
    updated_labels: Sequence[int],
) -> PanopticDataset:
    """Return a dataset whose categories are `previous_classes` followed by the new classes."""
    logger.info("Classes in %s:", source.path)
    dataset = source.read_dataset(label_directory / "train.json", previous_classes)
    dataset = remap_categories(dataset, previous_classes)
    annotated_ids = dataset.all_segments.category_ids[~dataset.all_segments.is_crowd]
    for category in (previous_classes[label] for label in updated_labels):
        if category["id"] not in annotated_ids:
            raise InputError(
                f"{source.path} has no annotation of {category['name']!r} to update it with"
            )
    if len(dataset.categories) <= len(previous_classes) and not updated_labels:
        names = ", ".join(c["name"] for c in previous_classes if c["id"] in annotated_ids)
        raise InputError(
            f"{source.path} has no new class to learn; the model already has {names}. "
            "To train one of those on these labels, pass --update NAME"
        )
    return dataset


def _load_val_dataset(
    source: AnnotationSource,
    label_directory: Path,
    train_dataset: PanopticDataset,
    new_classes: Sequence[Category],
) -> PanopticDataset:
    logger.info("Classes in %s:", source.path)
    classes = train_dataset.categories
    val_dataset = source.read_dataset(label_directory / "val.json", classes, is_validation=True)
    val_dataset = remap_categories(val_dataset, classes, new_classes)
    _warn_split_overlap(train_dataset, val_dataset)
    return val_dataset


def _evaluate_initial_model(
    cfg: CfgNode, run: RunDirectory, checkpoint: Checkpoint, val_dataset: PanopticDataset
) -> list[dict[str, Any]]:
    """Return the per-class results of `checkpoint`, or [] if none of its classes is annotated."""
    previous_steps, annotated_ids = cfg.MODEL.CLASSES[:-1], val_dataset.all_segments.category_ids
    if not any(c["id"] in annotated_ids for classes in previous_steps for c in classes):
        return []
    initial_cfg = cfg.clone()
    initial_cfg.MODEL.CLASSES, initial_cfg.CONT.FUSION = previous_steps, checkpoint.cfg.CONT.FUSION
    output_directory = run.get_step_directory(len(previous_steps)) / "inference_before"
    evaluator = StepEvaluator(initial_cfg, val_dataset, output_directory)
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


def _warn_split_overlap(train_dataset: PanopticDataset, val_dataset: PanopticDataset) -> None:
    val_paths = val_dataset.list_image_paths()
    keys = get_source_keys([*val_paths, *train_dataset.list_image_paths()])
    train_keys = set(keys[len(val_paths) :])
    if shared_paths := [p for p, key in zip(val_paths, keys, strict=False) if key in train_keys]:
        logger.warning(
            "%d images of --val are training images or copies of them, such as %s, so their PQ is "
            "not held out. If --val has a separate image directory, pass it as --val-images.",
            *(len(shared_paths), shared_paths[0]),
        )
