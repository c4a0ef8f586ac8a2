"""Quick scores of one head on held-out images, for the choices that training makes."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context

from adapt.continual import ContinualMask2Former
from adapt.data.dataset import PanopticDataset, sample_evenly
from adapt.data.dataset_mapper import InferenceMapper
from adapt.data.segments import SegmentTable
from adapt.evaluation.pq import PQStat, compute_image_pq
from adapt.modeling.postprocessing.panoptic import assign_queries, panoptic_inference
from adapt.modeling.segmenter import QueryBatch
from adapt.steps import get_size_limits, list_categories

MAX_IMAGES = 24  # with objects, and at most as many without
IMAGES_PER_CLASS = 4  # if this is more
THRESHOLDS = 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9
MIN_THRESHOLD_GAIN = 1.0  # in PQ, over the default threshold


class HeadScorer:
    """Scores a head that has `cfg` alone, so that no other head affects a choice.

    Attributes:
        classes: The head's classes that have a segment in the images.
    """

    def __init__(self, cfg: CfgNode, dataset: PanopticDataset) -> None:
        self.dataset, self.head_classes = dataset, list_categories(cfg)
        self.mapper = InferenceMapper(dataset, *get_size_limits(cfg))
        indices_by_class = {c["id"]: dataset.list_class_images(c["id"]) for c in self.head_classes}
        self.classes = [c for c in self.head_classes if len(indices_by_class[c["id"]])]
        limit = max(IMAGES_PER_CLASS, MAX_IMAGES // max(1, len(self.classes)))
        groups = [*indices_by_class.values(), dataset.list_negative_indices()]
        self.image_indices = sorted({i for group in groups for i in sample_evenly(group, limit)})

    def compute_mean_pq(self, head: ContinualMask2Former) -> float:
        return float(self._compute_pq(head, [head.score_threshold]).mean())

    def select_thresholds(self, head: ContinualMask2Former) -> dict[str, float]:
        """Return a threshold by name, for each class that gains from another than the default."""
        default_pq, *rows = self._compute_pq(head, [head.score_threshold, *THRESHOLDS])
        # Averaging with the neighbors prefers a broad maximum to one that is noise.
        padded = np.array([rows[0], *rows, rows[-1]])
        smoothed = (padded[:-2] + 2 * padded[1:-1] + padded[2:]) / 4
        return {
            category["name"]: THRESHOLDS[index]
            for column, (category, index) in enumerate(
                zip(self.classes, smoothed.argmax(0), strict=True)
            )
            if smoothed[index, column] > default_pq[column] + MIN_THRESHOLD_GAIN
        }

    @torch.no_grad()
    def _compute_pq(self, head: ContinualMask2Former, thresholds: Sequence[float]) -> np.ndarray:
        """Return PQ [thresholds, classes]. The first threshold acts as OBJECT_MASK_THRESHOLD."""
        totals = [PQStat.create_empty(self.dataset.categories) for _ in thresholds]
        with inference_context(head):
            for index in self.image_indices:
                item = self.mapper[index]
                if item["height"] > item["image"].shape[1]:  # masks cost less at the input size
                    item = {"image": item["image"]}
                (queries,) = head.predict_queries([item])
                true_ids = self.dataset.read_id_map(index)
                for row, threshold in enumerate(thresholds):
                    if row == 1:  # as under CLASS_THRESHOLDS
                        queries.probabilities[..., -1] = 0
                    prediction = self._segment_image(head, queries, threshold, true_ids.shape)
                    totals[row] += compute_image_pq(
                        self.dataset, index, true_ids, *prediction, "the prediction"
                    )
        tables = (total.compute_per_class() for total in totals)
        return 100 * np.array([[table[c["id"]]["pq"] for c in self.classes] for table in tables])

    def _segment_image(
        self,
        head: ContinualMask2Former,
        queries: QueryBatch,
        threshold: float,
        size: Sequence[int],
    ) -> tuple[np.ndarray, SegmentTable]:
        assignment = assign_queries(queries.probabilities, queries.masks, threshold)
        panoptic = panoptic_inference(assignment, head.is_thing_table, queries.overlap_threshold)
        ((id_map, segments),) = panoptic.to_list()
        return (
            cv2.resize(id_map.cpu().numpy(), size[::-1], interpolation=cv2.INTER_NEAREST_EXACT),
            SegmentTable.from_predictions(
                [s["id"] for s in segments],
                [self.head_classes[s["category_id"]]["id"] for s in segments],
            ),
        )
