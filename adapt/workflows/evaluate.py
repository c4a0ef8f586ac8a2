"""`adapt evaluate`: score a checkpoint on a user's labels."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from detectron2.evaluation import DatasetEvaluators

from adapt.data.labels.category_mapping import remap_categories
from adapt.data.labels.source import AnnotationSource
from adapt.data.labels.tiling import check_tile_size, write_tiled_dataset
from adapt.engine.step_evaluation import StepEvaluator
from adapt.errors import InputError
from adapt.evaluation.error_analysis import ErrorEvaluator
from adapt.evaluation.pq import METRICS
from adapt.evaluation.semantic_instance import SemanticEvaluator
from adapt.inference.predictor import Predictor
from adapt.utils.env import describe_device

logger = logging.getLogger(__name__)


class EvaluationResult(NamedTuple):
    # The layout of `adapt score`, as fractions. Each class also has `name`, `class_iou` and `ap`.
    scores: dict[str, Any]
    class_names: list[str]  # of the confusion matrix
    confusion: Any  # this and `worst_images` are from `ErrorEvaluator`
    worst_images: list[Any]


def evaluate_checkpoint(
    checkpoint_path: Path,
    source: AnnotationSource,
    settings: Mapping[str, Any],
    tile_size: int | None = None,
) -> EvaluationResult:
    """Evaluate on the classes that both the model and `source` have, matched by name.

    With `tile_size`, each tile is scored as a separate image, as in `learn_classes`.
    """
    predictor = Predictor(checkpoint_path, {"MODEL.MASK_FORMER.TEST.INSTANCE_ON": True, **settings})
    cfg, classes = predictor.cfg, predictor.classes
    cfg.TEST.PANOPTICAPI = False
    with tempfile.TemporaryDirectory() as directory:
        logger.info("Classes in %s:", source.path)
        dataset = source.read_dataset(Path(directory, "labels.json"), classes, is_validation=True)
        dataset = remap_categories(dataset, classes)
        if not np.isin(dataset.all_segments.category_ids, [c["id"] for c in classes]).any():
            names = ", ".join(category["name"] for category in classes)
            raise InputError(f"{source.path} has none of the model's classes: {names}")
        if unknown_names := [c["name"] for c in dataset.categories[len(classes) :]]:
            logger.warning("Not scored, because the model lacks them: %s", ", ".join(unknown_names))
        if tile_size is not None:
            check_tile_size(tile_size)
            dataset = write_tiled_dataset(dataset, tile_size, Path(directory, "tiles.json"))
        logger.info(
            "Evaluating %d images on %s", len(dataset), describe_device(predictor.model.device)
        )
        evaluator = StepEvaluator(cfg, dataset, Path(directory, "inference"))
        evaluators = [evaluator.evaluator, ErrorEvaluator(dataset, cfg.MODEL.CLASSES)]
        # Semantic inference would give a class to the pixels that the model has no class for.
        if not cfg.MODEL.MASK_FORMER.TEST.SEMANTIC_ON:
            evaluators.append(SemanticEvaluator(dataset, cfg.MODEL.CLASSES))
        evaluator.evaluator = DatasetEvaluators(evaluators)
        results = evaluator(predictor.model)
    class_names = [category["name"] for category in classes]
    return EvaluationResult(
        _convert_scores(results), class_names, results["confusion"], results["worst_images"]
    )


def _convert_scores(results: Mapping[str, Any]) -> dict[str, Any]:
    def to_fraction(percentage: float | None) -> float | None:
        return None if percentage is None else percentage / 100

    per_class, counts = {}, [0, 0]  # of stuff and thing classes
    for index, row in enumerate(results["per_class"]):
        if row["pq"] is not None:
            counts[row["isthing"]] += 1
            per_class[row["id"]] = {key: row[key] for key in ("name", "tp", "fp", "fn", "iou")}
            per_class[row["id"]] |= {metric: to_fraction(row[metric]) for metric in METRICS}
            for key, source in {"class_iou": "iou_per_class", "ap": "ap_per_class"}.items():
                per_class[row["id"]][key] = (
                    to_fraction(results[source][index]) if source in results else None
                )
    groups = {
        "All": (results, sum(counts)),
        "Things": (results["things"], counts[1]),
        "Stuff": (results["stuff"], counts[0]),
    }
    scores: dict[str, Any] = {
        name: {metric: to_fraction(means[metric]["all"]) for metric in METRICS} | {"n": count}
        for name, (means, count) in groups.items()
    }
    means = {key: to_fraction(results.get(key, {}).get("all")) for key in ("miou", "ap")}
    return scores | means | {"per_class": per_class}
