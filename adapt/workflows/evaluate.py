"""`adapt evaluate`: score a checkpoint on a user's labels."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from detectron2.evaluation import DatasetEvaluators

from adapt.data.dataset import PanopticDataset
from adapt.data.labels.boxes import describe_model_labels, save_model_labels
from adapt.data.labels.category_mapping import remap_categories
from adapt.data.labels.report import LabelReport
from adapt.data.labels.source import AnnotationSource
from adapt.data.labels.validation import validate_labels
from adapt.errors import InputError
from adapt.evaluation.error_analysis import ErrorEvaluator
from adapt.evaluation.evaluator import PanopticEvaluator
from adapt.evaluation.pq import METRICS
from adapt.evaluation.semantic_instance import BoxEvaluator, InstanceEvaluator, SemanticEvaluator
from adapt.inference.predictor import Predictor
from adapt.inference.scoring import score_predictions
from adapt.utils.env import describe_device

logger = logging.getLogger(__name__)
AP_KEYS = "ap", "ap50", "box_ap", "box_ap50"


class EvaluationResult(NamedTuple):
    # The layout of `adapt score`, as fractions. Each class also has `name`, `class_iou`,
    # `precision`, `recall` and the `AP_KEYS`, and their means are at the top level.
    scores: dict[str, Any]
    class_names: list[str]  # of the confusion matrix
    confusion: Any  # this and `worst_images` are from `ErrorEvaluator`
    worst_images: list[Any]


def evaluate_predictor(
    predictor: Predictor,
    source: AnnotationSource,
    settings: Mapping[str, Any],
    output_directory: Path,
) -> EvaluationResult:
    """Score `predictor`, which has `settings`, on the classes that `source` has too, by name."""
    # Instances cannot be joined across tiles.
    if not predictor.uses_tiles and "MODEL.MASK_FORMER.TEST.INSTANCE_ON" not in settings:
        predictor.model.instance_on = True
    classes = predictor.classes
    with tempfile.TemporaryDirectory() as directory:
        logger.info("Classes in %s:", source.path)
        dataset = source.read_dataset(Path(directory, "labels.json"), classes, is_validation=True)
        save_model_labels(dataset, output_directory, "val", "evaluate")
        dataset = remap_categories(dataset, classes)
        if not np.isin(dataset.all_segments.category_ids, [c["id"] for c in classes]).any():
            names = ", ".join(category["name"] for category in classes)
            raise InputError(f"{source.path} has none of the model's classes: {names}")
        if unknown_names := [c["name"] for c in dataset.categories[len(classes) :]]:
            logger.warning("Not scored, because the model lacks them: %s", ", ".join(unknown_names))
        dataset.get_file_sizes(np.arange(len(dataset)))  # raises if a file is missing
        validate_labels(dataset, [], LabelReport(dataset.path))
        logger.info(
            "Evaluating %d images on %s", len(dataset), describe_device(predictor.model.device)
        )
        results = _run_evaluators(predictor, dataset, Path(directory, "inference"))
    class_names = [category["name"] for category in classes]
    scores = _convert_scores(results) | {
        "model_labelled_segments": dataset.count_model_labelled(),
        "notes": describe_model_labels(dataset),
    }
    return EvaluationResult(scores, class_names, results["confusion"], results["worst_images"])


def _run_evaluators(
    predictor: Predictor, dataset: PanopticDataset, output_directory: Path
) -> dict[str, Any]:
    classes_by_step = [predictor.classes]
    evaluators = [
        PanopticEvaluator(dataset, classes_by_step, output_directory),
        SemanticEvaluator(dataset, classes_by_step),
        ErrorEvaluator(dataset, classes_by_step),
    ]
    if predictor.model.instance_on:
        evaluators += [cls(dataset, classes_by_step) for cls in (InstanceEvaluator, BoxEvaluator)]
    return score_predictions(predictor, dataset, DatasetEvaluators(evaluators))


def _convert_scores(results: Mapping[str, Any]) -> dict[str, Any]:
    def to_fraction(percentage: float | None) -> float | None:
        return None if percentage is None else percentage / 100

    per_class, counts = {}, [0, 0]  # of stuff and thing classes
    for index, row in enumerate(results["per_class"]):
        if row["pq"] is not None:
            counts[row["isthing"]] += 1
            class_scores = {key: row[key] for key in ("name", "tp", "fp", "fn", "iou")}
            class_scores |= {metric: to_fraction(row[metric]) for metric in METRICS}
            for key, source in {"class_iou": "iou", **{key: key for key in AP_KEYS}}.items():
                values = results.get(f"{source}_per_class")
                class_scores[key] = to_fraction(values[index]) if values else None
            per_class[row["id"]] = class_scores | {
                "precision": row["tp"] / max(1, row["tp"] + row["fp"]),
                "recall": row["tp"] / max(1, row["tp"] + row["fn"]),
            }
    groups = {
        "All": (results, sum(counts)),
        "Things": (results["things"], counts[1]),
        "Stuff": (results["stuff"], counts[0]),
    }
    scores: dict[str, Any] = {
        name: {metric: to_fraction(means[metric]["all"]) for metric in METRICS} | {"n": count}
        for name, (means, count) in groups.items()
    }
    means = {key: to_fraction(results.get(key, {}).get("all")) for key in ("miou", *AP_KEYS)}
    for key in ("precision", "recall"):
        means[key] = fmean(row[key] for row in per_class.values()) if per_class else None
    return scores | means | {"per_class": per_class}
