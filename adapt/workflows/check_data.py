"""`adapt check`: validate a protocol's datasets and count their annotations before training."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode

from adapt.categories import Category
from adapt.config import (
    BUILTIN_CONFIG_DIRECTORY,
    apply_overrides,
    get_config,
    load_config,
    resolve_config_path,
)
from adapt.data.builtin import load_dataset
from adapt.data.dataset import PanopticDataset
from adapt.data.formats.class_map_description import is_description_file
from adapt.data.formats.yolo_description import is_yolo_file
from adapt.data.labels.format_detection import YAML_SUFFIXES
from adapt.data.labels.report import LabelReport
from adapt.data.labels.source import AnnotationSource
from adapt.data.labels.validation import validate_files, validate_targets
from adapt.data.step_dataset import StepDataset
from adapt.errors import InputError
from adapt.evaluation.evaluator import ContinualEvaluator
from adapt.protocol import split_classes_by_step
from adapt.workflows.protocol_runner import load_protocol, load_val_dataset

MAX_REPORTED_ERRORS = 20  # per dataset


class DatasetStatistics(NamedTuple):
    path: Path
    image_count: int
    rows: list[tuple[int, str, int, int]]  # step, class name, image count, segment count


class CheckResult(NamedTuple):
    statistics: list[DatasetStatistics]
    notes: list[str]  # non-fatal: annotations that training skips
    errors: list[str]


def check_data(
    name: str, image_directory: str, overrides: Sequence[str], stuff_names: Sequence[str] = ()
) -> CheckResult:
    """Validate the datasets that `name` refers to, and return their statistics and errors.

    `name` is a protocol, a config file, a dataset name, a class-map YAML file or an
    `adapt learn` annotation file.

    A non-empty `image_directory` replaces DATASETS.TRAIN_IMAGES. `stuff_names` lists the classes
    of an annotation file to treat as stuff.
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
    val_split = None
    with tempfile.TemporaryDirectory() as temporary_directory:
        if path.exists() and not (is_config or is_description):
            report = LabelReport(path, strict=False)
            source = AnnotationSource(
                path,
                Path(image_directory) if image_directory else None,
                stuff_names,
            )
            train_dataset = source.read_dataset(
                Path(temporary_directory) / "labels.json", report=report
            )
            if source.has_val_split():
                val_report = LabelReport(Path(f"{path} (val)"), strict=False)
                val_path = Path(temporary_directory) / "val.json"
                val_split = source.read_dataset(val_path, (), True, val_report), val_report
        else:
            train_dataset = load_dataset(cfg.DATASETS.TRAIN[0], image_directory)
            report = LabelReport(train_dataset.path, strict=False)
        if is_config and (val_dataset := load_val_dataset(cfg)) is not None:
            val_split = val_dataset, LabelReport(val_dataset.path, strict=False)
        return _check_datasets(cfg, train_dataset, report, val_split)


def _is_config(path: Path) -> bool:
    if not path.exists():
        return (BUILTIN_CONFIG_DIRECTORY / path).exists()
    if path.is_dir():
        return any(path.glob("step*.yaml"))
    return path.suffix.lower() in YAML_SUFFIXES and not is_yolo_file(path)


def _check_datasets(
    cfg: CfgNode,
    train_dataset: PanopticDataset,
    report: LabelReport,
    val_split: tuple[PanopticDataset, LabelReport] | None,
) -> CheckResult:
    classes_by_step = split_classes_by_step(
        train_dataset.categories, cfg.CONT.ORDER, cfg.CONT.BASE_CLS, cfg.CONT.INC_CLS
    )
    validate_targets(
        train_dataset, [category for step in classes_by_step for category in step], report
    )
    errors, indices_by_step = [], []
    for step in range(len(classes_by_step)):
        try:
            step_dataset = StepDataset(
                train_dataset, classes_by_step[: step + 1], cfg.CONT.MODE == "disjoint"
            )
            indices_by_step.append(step_dataset.image_indices)
        except InputError as error:
            errors.append(
                f"Step {step}: {error}".replace(str(train_dataset.path), str(report.path))
            )
            indices_by_step.append(np.empty(0, np.int64))
    datasets = [(train_dataset, indices_by_step, report)]
    if val_split:
        val_dataset, val_report = val_split
        datasets.append(
            (val_dataset, [np.arange(len(val_dataset))] * len(classes_by_step), val_report)
        )
        try:
            ContinualEvaluator(val_dataset, classes_by_step)
        except InputError as error:
            errors.append(str(error))

    statistics, notes = [], []
    for dataset, step_indices, report in datasets:
        validate_files(dataset, np.arange(len(dataset)), report)
        notes += [f"{report.path}: {note}" for note in report.format_notes()]
        errors += report.errors[:MAX_REPORTED_ERRORS]
        if (omitted_count := len(report.errors) - MAX_REPORTED_ERRORS) > 0:
            errors.append(f"{report.path}: {omitted_count} more errors")
        rows = []
        for step, (classes, image_indices) in enumerate(
            zip(classes_by_step, step_indices, strict=True)
        ):
            rows += [
                (step, *row)
                for row in _count_by_class(dataset.select_images(image_indices), classes)
            ]
        statistics.append(DatasetStatistics(report.path, len(dataset), rows))
    return CheckResult(statistics, notes, errors)


def _load_first_step_config(name: str, overrides: Sequence[str]) -> CfgNode:
    if resolve_config_path(name).is_dir():
        return next(iter(load_protocol(name, overrides).values()))
    return load_config(name, overrides)


def _count_by_class(
    dataset: PanopticDataset, classes: Sequence[Category]
) -> list[tuple[str, int, int]]:
    """Return (name, image count, segment count) per class and in total, excluding crowds."""
    _, category_ids, is_crowd, _ = dataset.all_segments
    image_indices, category_ids = dataset.segment_image_indices[~is_crowd], category_ids[~is_crowd]
    groups = [(category["name"], [category["id"]]) for category in classes]
    groups.append(("(whole step)", [category["id"] for category in classes]))
    selections = ((name, image_indices[np.isin(category_ids, ids)]) for name, ids in groups)
    return [(name, len(np.unique(indices)), len(indices)) for name, indices in selections]
