"""Scores of exactly what `Predictor` returns, which for tiles is more than the model's output."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator, inference_context

from adapt.data.dataset import PanopticDataset
from adapt.engine.step_evaluation import StepEvaluator
from adapt.inference.outputs import Segmentation
from adapt.inference.predict_files import get_num_io_threads
from adapt.inference.predictor import Predictor, check_tile_config
from adapt.modeling.segmenter import Segmenter
from adapt.utils.image_io import find_indices, read_image
from adapt.utils.progress import create_progress_bar
from adapt.utils.threads import map_in_threads


class PredictorEvaluator(StepEvaluator):
    """Evaluates a model through `Predictor`, in one process."""

    def __init__(self, cfg: CfgNode, dataset: PanopticDataset, output_directory: Path) -> None:
        check_tile_config(cfg)
        super().__init__(cfg, dataset, output_directory)

    def _evaluate_model(self, model: Segmenter) -> dict[str, Any]:
        with inference_context(model):
            predictor = Predictor.from_model(self.cfg, model)
            return score_predictions(predictor, self.dataset, self.evaluator)


def score_predictions(
    predictor: Predictor, dataset: PanopticDataset, evaluator: DatasetEvaluator
) -> dict[str, Any]:
    evaluator.reset()
    labels = {category["id"]: label for label, category in enumerate(predictor.classes)}

    def process_result(pair: tuple[int | str, Segmentation]) -> None:
        image_id, result = pair
        evaluator.process([{"image_id": image_id}], [_convert_result(result, labels)])

    num_threads = get_num_io_threads(predictor)
    images = map_in_threads(read_image, dataset.list_image_paths(), num_threads)
    image_ids = create_progress_bar(dataset.image_ids, "evaluating")
    pairs = zip(image_ids, predictor.stream(images), strict=True)
    for _ in map_in_threads(process_result, pairs, min(1, num_threads)):  # they add up in order
        pass
    return dict(evaluator.evaluate())


def _convert_result(result: Segmentation, labels: Mapping[int, int]) -> dict[str, Any]:
    """Return `result` as a model's output, which has the `labels` of its category ids."""
    segments_info = [{"id": s.id, "category_id": labels[s.category_id]} for s in result.segments]
    output: dict[str, Any] = {"panoptic_seg": (torch.from_numpy(result.ids), segments_info)}
    if result.semantic is not None:
        class_map = find_indices(result.semantic, np.array(list(labels)))
        output["class_map"] = torch.from_numpy(class_map)
    output["detections"] = [
        vars(instance) | {"category_id": labels[instance.category_id]}
        for instance in result.instances or ()
    ]
    return output
