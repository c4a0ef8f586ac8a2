"""Evaluators for mIoU, mask AP and box AP. Their ground truth is derived from the segments."""

import contextlib
import io
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.utils import comm
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

from adapt.evaluation.class_groups import average_by_class_group
from adapt.evaluation.evaluator import ContinualEvaluator, gather_to_main_process
from adapt.utils.image_io import find_indices, run_length_encode

Record = dict[str, Any]  # a COCO annotation or detection


class SemanticEvaluator(ContinualEvaluator):
    """Computes mIoU, and `iou_per_class` in learning order, over the classes that have pixels.

    Void pixels are ignored. In panoptic labels, those of a future class are false positives.
    """

    def reset(self) -> None:
        # Rows: ground truth, prediction and intersection. The last column is for other pixels.
        self.pixel_counts = np.zeros((3, len(self.classes) + 1))

    def process_image(self, index: int, output: dict[str, Any]) -> None:
        id_map, segments = self.dataset.read_id_map(index), self.dataset.get_segments(index)
        class_map = self._get_class_map(output).cpu().numpy()
        run_starts, run_lengths = run_length_encode(id_map, class_map)
        run_ids, predicted = id_map.flat[run_starts], class_map.flat[run_starts]
        category_ids = np.array([category["id"] for category in self.classes])
        labels = np.append(find_indices(segments.category_ids, category_ids), len(category_ids))
        expected, areas = labels[find_indices(run_ids, segments.ids)], run_lengths * (run_ids != 0)
        rows = (expected, areas), (predicted, areas), (expected, areas * (expected == predicted))
        self.pixel_counts += [np.bincount(x, weights, len(category_ids) + 1) for x, weights in rows]

    def evaluate(self) -> dict[str, Any]:
        rank_counts = gather_to_main_process(self.pixel_counts)
        if not comm.is_main_process():
            return {}
        class_counts = np.sum(rank_counts, axis=0).T[:-1].tolist()
        ious = {
            category["id"]: intersection / (true_area + predicted_area - intersection)
            for category, (true_area, predicted_area, intersection) in zip(
                self.classes, class_counts, strict=True
            )
            if true_area
        }
        return {
            "miou": average_by_class_group(ious, self.classes_by_step),
            "iou_per_class": [
                100 * ious[c["id"]] if c["id"] in ious else None for c in self.classes
            ],
        }

    def _get_class_map(self, output: dict[str, Any]) -> Tensor:
        """Return the semantic output [H, W] or, without one, the panoptic segments' classes."""
        if "class_map" in output:
            return output["class_map"]
        if "sem_seg" in output:
            return output["sem_seg"].argmax(0)
        id_map, segments = output["panoptic_seg"]
        labels = {segment["id"]: segment["category_id"] for segment in segments}
        ids = range(max(labels, default=0) + 1)
        return id_map.new_tensor([labels.get(i, len(self.classes)) for i in ids])[id_map]


class InstanceEvaluator(ContinualEvaluator):
    """Computes COCO's mask AP and AP50 over the thing classes, with pycocotools."""

    iou_type, key_prefix = "segm", ""

    def reset(self) -> None:
        self.thing_ids = sorted(category["id"] for category in self.classes if category["isthing"])
        self.annotations: list[dict[str, Any]] = []
        self.detections: list[dict[str, Any]] = []

    def process_image(self, index: int, output: dict[str, Any]) -> None:
        id_map = np.asfortranarray(self.dataset.read_id_map(index))
        for segment_id, category_id, is_crowd, _ in zip(
            *self.dataset.get_segments(index), strict=True
        ):
            if category_id in self.thing_ids:
                mask = rle.encode((id_map == segment_id).view(np.uint8))
                labels = {"category_id": int(category_id), "iscrowd": int(is_crowd)}
                box = self.dataset.prompt_boxes.get((self.dataset.image_ids[index], segment_id))
                self.annotations.append(
                    labels | {"segmentation": mask, "image_id": index, "bbox": box}
                )
        if (detections := output.get("detections")) is None:
            detections = instances_to_coco_json(output["instances"].to("cpu"), index)
        detections = self.map_to_dataset_ids(detections)
        self.detections += [d | {"image_id": index, "iscrowd": 0} for d in detections]
        # In a user's labels, void may hide an object of any class, so it is a crowd of each.
        if not self.dataset.is_fully_annotated and not id_map.all():
            crowds = self.list_void_crowds(rle.encode((id_map == 0).view(np.uint8)), detections)
            self.annotations += [crowd | {"image_id": index, "iscrowd": 1} for crowd in crowds]

    def list_void_crowds(self, void_mask: Any, detections: Sequence[Record]) -> list[Record]:
        """Return the crowds that make `detections` in the RLE `void_mask` no false positives."""
        category_ids = {detection["category_id"] for detection in detections}
        return [{"segmentation": void_mask, "category_id": i} for i in category_ids]

    def evaluate(self) -> dict[str, Any]:
        rank_results = gather_to_main_process((self.annotations, self.detections))
        if not comm.is_main_process():
            return {}
        with contextlib.redirect_stdout(io.StringIO()):
            ground_truth, predictions = (
                self._build_coco(chain.from_iterable(records))
                for records in zip(*rank_results, strict=True)
            )
            coco_eval = COCOeval(ground_truth, predictions, self.iou_type)
            coco_eval.params.areaRng, coco_eval.params.maxDets = coco_eval.params.areaRng[:1], [100]
            coco_eval.evaluate()
            coco_eval.accumulate()
        # [IoU thresholds from 0.5 on, classes]. It is -1 for a class without ground truth.
        precisions = coco_eval.eval["precision"].mean(axis=(1, 3, 4))
        results: dict[str, Any] = {}
        for key, values in {"ap": precisions.mean(0), "ap50": precisions[0]}.items():
            scores = {i: v for i, v in zip(self.thing_ids, values.tolist(), strict=True) if v >= 0}
            results[self.key_prefix + key] = average_by_class_group(scores, self.classes_by_step)
            results[f"{self.key_prefix}{key}_per_class"] = [
                100 * scores[c["id"]] if c["id"] in scores else None for c in self.classes
            ]
        return results

    def _build_coco(self, records: Iterable[dict[str, Any]]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": i, "height": 0, "width": 0} for i in range(len(self.dataset))],
            "categories": [{"id": i} for i in self.thing_ids],
            "annotations": [
                record | {"id": record_id, "area": float(rle.area(record["segmentation"]))}
                for record_id, record in enumerate(records, 1)
            ],
        }
        coco.createIndex()
        return coco


class BoxEvaluator(InstanceEvaluator):
    """Computes COCO's box AP and AP50, from masks' bounding boxes or from their prompts."""

    iou_type, key_prefix = "bbox", "box_"

    def list_void_crowds(self, void_mask: Any, detections: Sequence[Record]) -> list[Record]:
        # The box of all void pixels may cover the image, so each detection gets its own crowd.
        return [d for d in detections if rle.iou([d["segmentation"]], [void_mask], [1]) > 0.5]

    def _build_coco(self, records: Iterable[Record]) -> COCO:
        return super()._build_coco(
            record | {"bbox": list(record.get("bbox") or rle.toBbox(record["segmentation"]))}
            for record in records
        )
