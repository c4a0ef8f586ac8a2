"""`adapt learn`: train one step on user annotations, without a config file or previous data."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from adapt.categories import Category
from adapt.checkpoint.compatibility import check_config_matches, check_previous_checkpoint
from adapt.checkpoint.heads import StoredHead, split_heads
from adapt.checkpoint.serialization import Checkpoint, load_checkpoint
from adapt.config import parse_overrides, replace_config_values, select_scope
from adapt.config_keys import Scope
from adapt.data.dataset import PanopticDataset
from adapt.data.labels.boxes import describe_model_labels, save_model_labels
from adapt.data.labels.category_mapping import remap_categories
from adapt.data.labels.source import AnnotationSource
from adapt.data.labels.splits import get_source_keys, split_train_val
from adapt.data.labels.summary import LabelSummary, summarize_step
from adapt.data.labels.tiling import write_tiled_dataset
from adapt.data.step_dataset import StepDataset
from adapt.engine.initialization import StepInputs
from adapt.engine.planning import plan_step
from adapt.engine.step_training import train_continual_step
from adapt.errors import InputError
from adapt.inference.scoring import PredictorEvaluator
from adapt.run_directory import WEIGHTS_KEY, RunDirectory
from adapt.steps import get_size_limits, list_categories, read_steps
from adapt.workflows.learn_config import (
    adds_head,
    build_continued_config,
    build_head_config,
    check_overrides,
    get_schedule,
    get_size_config,
    load_first_model_config,
    load_starter_model,
    resolve_updated_classes,
    select_source_head,
)
from adapt.workflows.learn_notes import describe_confusions, describe_coverage, describe_update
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
    only measure forgetting, unless they are in `update_names`. With `tile_size`, the step trains
    on tiles at full resolution. `write_label_page` runs before training.
    """
    values = parse_overrides(overrides)
    check_overrides(values, checkpoint_path)
    previous = load_checkpoint(checkpoint_path) if checkpoint_path else None
    previous_steps = read_steps(previous.cfg) if previous else []
    classes_by_step = previous.cfg.MODEL.CLASSES if previous else []
    previous_classes = list_categories(previous.cfg) if previous else []
    updated_classes = resolve_updated_classes(update_names, previous_classes, values)
    step, run = len(previous_steps), RunDirectory(output_directory)
    val_source = val_source or (train_source if train_source.has_val_split() else None)

    cfg, initial_checkpoint, source_head = _select_start(previous, updated_classes, values)
    run_values = {
        "CONT.TASK": step,
        "DATASETS.TRAIN": [str(train_source.path)],
        "DATASETS.TEST": [str((val_source or train_source).path)],
        "OUTPUT_DIR": str(output_directory),
    }
    if tile_size is None:  # a head that starts from a head of tiles has its scale
        tile_size = values.get("INPUT.TILE_SIZE", cfg.INPUT.TILE_SIZE) or None
    cfg = replace_config_values(cfg, get_size_config(tile_size, values) | values | run_values)
    if previous:
        check_previous_checkpoint(previous, cfg, classes_by_step)
    _check_previous_result(run, step, previous)
    with lock_run_directory(run, "learn"), log_to_step_file(run, step):
        label_directory = run.get_step_directory(step) / "labels"
        train_dataset = _load_train_dataset(
            train_source, label_directory, previous_classes, updated_classes
        )
        new_classes = train_dataset.categories[len(previous_classes) :]
        if val_source:
            val_dataset = _load_val_dataset(val_source, label_directory, train_dataset, new_classes)
        else:
            train_dataset, val_dataset = split_train_val(train_dataset, cfg.SEED)
        train_dataset, val_tiles = _cut_into_tiles(
            train_dataset, val_dataset, tile_size, label_directory
        )
        logger.info(
            "Training on %d labelled images, evaluating on %d", len(train_dataset), len(val_dataset)
        )
        step_dataset = StepDataset(
            train_dataset,
            [*classes_by_step, new_classes],
            updated_labels=[previous_classes.index(category) for category in updated_classes],
        )
        cfg = replace_config_values(cfg, get_schedule(cfg, step_dataset, values))
        if write_label_page:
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
        checkpoint = train_continual_step(cfg, run, inputs, evaluator, True, selector)
        # A finished step is reused, and the scores must be those of its file.
        inference_values = select_scope(read_steps(cfg)[-1].cfg, Scope.INFERENCE)
        check_config_matches(checkpoint, inference_values, _INFERENCE_HINT)
        final_results = []
        if evaluator:  # an update may have left a head out of `cfg`
            evaluator = _build_evaluator(
                checkpoint, cfg, val_dataset, run.get_inference_directory(step)
            )
            entry = evaluator.evaluate_and_save(checkpoint, run, reuse_result=True)
            final_results = entry["per_class"]

    trained_classes = [*updated_classes, *new_classes]
    val_description = (
        f"of {val_source.path}" if val_source else f"held out from {train_source.path}"
    )
    notes = describe_update(checkpoint.cfg, updated_classes)
    notes += describe_coverage(val_dataset, val_description, previous_classes, trained_classes)
    notes += describe_model_labels(val_dataset)
    notes += describe_confusions(checkpoint, new_classes)
    trained_class_names = [category["name"] for category in trained_classes]
    return LearnResult(checkpoint.path, initial_results, final_results, trained_class_names, notes)


def _select_start(
    previous: Checkpoint | None, updated_classes: Sequence[Category], overrides: Mapping[str, Any]
) -> tuple[CfgNode, Checkpoint | None, StoredHead | None]:
    """Return the step's default config, and the `checkpoint` and `source_head` of its inputs."""
    if previous is None:
        starter = load_starter_model(overrides)
        cfg = load_first_model_config(starter is not None, overrides)
        return cfg, starter, split_heads(starter)[1][0] if starter else None
    if not adds_head(overrides):
        return build_continued_config(previous), previous, None
    source_head, is_starter = select_source_head(previous, updated_classes)
    cfg = build_head_config(previous, None if is_starter else source_head, overrides)
    return cfg, previous, source_head


def _cut_into_tiles(
    train_dataset: PanopticDataset,
    val_dataset: PanopticDataset,
    tile_size: int | None,
    label_directory: Path,
) -> list[PanopticDataset]:
    return [
        write_tiled_dataset(dataset, tile_size, label_directory / f"{name}_tiles.json")
        if tile_size and len(dataset)
        else dataset
        for name, dataset in {"train": train_dataset, "val": val_dataset}.items()
    ]


def _load_train_dataset(
    source: AnnotationSource,
    label_directory: Path,
    previous_classes: list[Category],
    updated_classes: Sequence[Category],
) -> PanopticDataset:
    """Return a dataset whose categories are `previous_classes` followed by the new classes."""
    logger.info("Classes in %s:", source.path)
    dataset = source.read_dataset(label_directory / "train.json", previous_classes)
    save_model_labels(dataset, label_directory, "train", "learn")
    dataset = remap_categories(dataset, previous_classes)
    annotated_ids = dataset.all_segments.category_ids[~dataset.all_segments.is_crowd]
    for category in updated_classes:
        if category["id"] not in annotated_ids:
            raise InputError(
                f"{source.path} has no annotation of {category['name']!r} to update it with"
            )
    if len(dataset.categories) <= len(previous_classes) and not updated_classes:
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
    save_model_labels(val_dataset, label_directory, "val", "learn")
    val_dataset = remap_categories(val_dataset, classes, new_classes)
    _warn_split_overlap(train_dataset, val_dataset)
    return val_dataset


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
