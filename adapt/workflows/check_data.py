"""`adapt check`: validate a protocol's datasets and count their annotations before training."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode

from adapt.config import (
    BUILTIN_CONFIG_DIRECTORY,
    apply_overrides,
    get_config,
    load_config,
    parse_overrides,
    replace_config_values,
    resolve_config_path,
)
from adapt.data.builtin import load_dataset
from adapt.data.dataset import PanopticDataset
from adapt.data.formats.class_map_description import is_description_file
from adapt.data.formats.yolo_description import is_yolo_file
from adapt.data.labels.boxes import BoxOptions, save_model_labels
from adapt.data.labels.format_detection import YAML_SUFFIXES
from adapt.data.labels.report import LabelReport
from adapt.data.labels.source import AnnotationSource
from adapt.data.labels.summary import LabelSummary, summarize_labels
from adapt.data.labels.validation import validate_files, validate_targets
from adapt.data.step_dataset import StepDataset
from adapt.errors import InputError
from adapt.evaluation.evaluator import ContinualEvaluator
from adapt.protocol import split_classes_by_step
from adapt.workflows.learn_config import load_first_model_config
from adapt.workflows.protocol_runner import load_protocol, load_val_dataset

MAX_REPORTED_ERRORS = 20  # per dataset


class CheckResult(NamedTuple):
    statistics: list[LabelSummary]
    notes: list[str]  # non-fatal: annotations that training skips
    errors: list[str]


def check_data(
    name: str,
    image_directory: str,
    overrides: Sequence[str],
    stuff_names: Sequence[str] = (),
    output_directory: Path | None = None,
    box_options: BoxOptions | None = None,
) -> CheckResult:
    """Validate the datasets that `name` refers to, and return their statistics and errors.

    `name` is a protocol, a config file, a dataset name, a class-map YAML file or an
    `adapt learn` annotation file.

    A non-empty `image_directory` replaces DATASETS.TRAIN_IMAGES. `stuff_names` lists the classes
    of an annotation file to treat as stuff. With `output_directory`, the statistics include
    overlays, and the masks that were made from boxes are saved there.
    """
    path = Path(name)
    is_description = is_description_file(path)
    is_config = not is_description and _is_config(path)
    cfg = (
        _load_first_step_config(name, overrides)
        if is_config
        else get_config({"DATASETS.TRAIN": [name]})
    )
    apply_overrides(cfg, overrides)
    image_directory = image_directory or cfg.DATASETS.TRAIN_IMAGES
    val_dataset, input_cfg = None, cfg.INPUT
    with tempfile.TemporaryDirectory() as temporary_directory:
        if path.exists() and not (is_config or is_description):
            values = parse_overrides(overrides)
            input_cfg = replace_config_values(load_first_model_config(True, values), values).INPUT
            source = AnnotationSource(
                path,
                Path(image_directory) if image_directory else None,
                stuff_names,
                box_options or BoxOptions(),
            )
            train_dataset = source.read_dataset(
                Path(temporary_directory) / "labels.json", report=LabelReport(path, strict=False)
            )
            if source.has_val_split():
                val_report = LabelReport(Path(f"{path} (val)"), strict=False)
                val_path = Path(temporary_directory) / "val.json"
                val_dataset = source.read_dataset(val_path, (), True, val_report)
            for split, dataset in {"train": train_dataset, "val": val_dataset}.items():
                if output_directory and dataset:
                    save_model_labels(dataset, output_directory, split, "check")
        else:
            train_dataset = load_dataset(cfg.DATASETS.TRAIN[0], image_directory)
            val_dataset = load_val_dataset(cfg) if is_config else None
        input_size = input_cfg.MIN_SIZE_TEST, input_cfg.MAX_SIZE_TEST
        return _check_datasets(cfg, train_dataset, val_dataset, input_size, bool(output_directory))


def _is_config(path: Path) -> bool:
    if not path.exists():
        return (BUILTIN_CONFIG_DIRECTORY / path).exists()
    if path.is_dir():
        return any(path.glob("step*.yaml"))
    return path.suffix.lower() in YAML_SUFFIXES and not is_yolo_file(path)


def _check_datasets(
    cfg: CfgNode,
    train_dataset: PanopticDataset,
    val_dataset: PanopticDataset | None,
    input_size: tuple[int, int],
    has_samples: bool,
) -> CheckResult:
    classes_by_step = split_classes_by_step(
        train_dataset.categories, cfg.CONT.ORDER, cfg.CONT.BASE_CLS, cfg.CONT.INC_CLS
    )
    report = _get_report(train_dataset)
    validate_targets(
        train_dataset, [category for step in classes_by_step for category in step], report
    )
    indices_by_step = []
    for step in range(len(classes_by_step)):
        try:
            step_dataset = StepDataset(
                train_dataset, classes_by_step[: step + 1], cfg.CONT.MODE == "disjoint"
            )
            indices_by_step.append(step_dataset.image_indices)
        except InputError as error:
            report.add_error(
                f"Step {step}: {error}".replace(str(train_dataset.path), str(report.path))
            )
            indices_by_step.append(np.empty(0, np.int64))
    splits = [("Training", train_dataset, report, indices_by_step)]
    if val_dataset is not None:
        report, val_indices = _get_report(val_dataset), np.arange(len(val_dataset))
        splits.append(("Validation", val_dataset, report, [val_indices] * len(classes_by_step)))
        try:
            ContinualEvaluator(val_dataset, classes_by_step)
        except InputError as error:
            report.add_error(str(error))

    summaries, notes, errors = [], [], []
    for title, dataset, report, step_indices in splits:
        validate_files(dataset, np.arange(len(dataset)), report)
        selections = dict(enumerate(zip(classes_by_step, step_indices, strict=True)))
        summary = summarize_labels(
            title, replace(dataset, report=report), selections, input_size, has_samples
        )
        summaries.append(summary)
        split_notes = report.format_notes() + summary.describe_small_objects()
        notes += [f"{report.path}: {note}" for note in split_notes]
        errors += report.errors[:MAX_REPORTED_ERRORS]
        if (omitted_count := len(report.errors) - MAX_REPORTED_ERRORS) > 0:
            errors.append(f"{report.path}: {omitted_count} more errors")
    return CheckResult(summaries, notes, errors)


def _get_report(dataset: PanopticDataset) -> LabelReport:
    return dataset.report or LabelReport(dataset.path, strict=False)


def _load_first_step_config(name: str, overrides: Sequence[str]) -> CfgNode:
    if resolve_config_path(name).is_dir():
        return next(iter(load_protocol(name, overrides).values()))
    return load_config(name, overrides)
