"""The Detectron2 evaluator for PQ, and the base class of all evaluators."""

import contextlib
import importlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from adapt.categories import Category, get_category_key
from adapt.data.dataset import PanopticDataset, load_panoptic_dataset
from adapt.data.formats.panoptic_writer import EncodedAnnotation, PanopticWriter, deduplicate_stems
from adapt.data.segments import SegmentTable
from adapt.errors import InputError
from adapt.evaluation.class_groups import average_by_class_group
from adapt.evaluation.pq import METRICS, PQStat, compute_image_pq
from adapt.evaluation.visualization import SampleVisualizer
from adapt.utils.output_files import OutputSet

ClassesByStep = Sequence[Sequence[Category]]


class ContinualEvaluator(DatasetEvaluator):
    """Compares with the ground truth, and averages over the classes seen so far.

    Panoptic ground truth is complete. In class maps, future classes are background or void.

    Each input needs its `image_id` in `dataset`. On the main process, `evaluate` returns
    percentages for the base, new and all classes, with None for a group without classes.
    """

    def __init__(self, dataset: PanopticDataset, classes_by_step: ClassesByStep) -> None:
        self.classes_by_step = classes_by_step
        self.classes = [category for step in classes_by_step for category in step]
        self.dataset = dataset.relabel_unseen_classes([category["id"] for category in self.classes])
        self.index_by_id = {image_id: index for index, image_id in enumerate(dataset.image_ids)}
        dataset_keys = set(map(get_category_key, dataset.categories))
        for category in self.classes:
            if get_category_key(category) not in dataset_keys:
                raise InputError(
                    f"{dataset.path} lacks the model's class {category['name']!r} "
                    f"(id {category['id']}, isthing {category['isthing']})"
                )

    def process(self, inputs: Sequence[dict[str, Any]], outputs: Sequence[dict[str, Any]]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            self.process_image(self.index_by_id[item["image_id"]], output)

    def process_image(self, index: int, output: dict[str, Any]) -> None:
        raise NotImplementedError

    def map_to_dataset_ids(self, records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return `records` with each `category_id` converted from a class index to an id."""
        return [r | {"category_id": self.classes[r["category_id"]]["id"]} for r in records]


class PanopticEvaluator(ContinualEvaluator):
    """Computes PQ, SQ and RQ, and writes the predictions to `output_directory`/panoptic.json."""

    def __init__(
        self,
        dataset: PanopticDataset,
        classes_by_step: ClassesByStep,
        output_directory: Path,
        use_panopticapi: bool = False,
    ) -> None:
        super().__init__(dataset, classes_by_step)
        self.writer = PanopticWriter(output_directory / "panoptic.json", dataset.categories)
        self.stems = deduplicate_stems(dataset.image_names)
        self.visualizer = SampleVisualizer(self.dataset, output_directory / "samples")
        if use_panopticapi and dataset.path.suffix != ".json":
            raise InputError(f"TEST.PANOPTICAPI needs a COCO panoptic file, got {dataset.path}")
        if use_panopticapi and len(load_panoptic_dataset(dataset.path)) != len(dataset):
            raise InputError(f"TEST.PANOPTICAPI cannot score a subset of {dataset.path}")
        self.panopticapi = _import_panopticapi() if use_panopticapi else None

    def plan_outputs(self) -> OutputSet:
        """Return the files of one evaluation, for a directory that belongs to a run."""
        paths = self.writer.list_paths(self.stems) + self.visualizer.list_paths()
        return OutputSet(self.writer.path.parent, "train", paths, scope="evaluation")

    def reset(self) -> None:
        self.pq_stat = PQStat.create_empty(self.dataset.categories)
        self.annotations: dict[int, EncodedAnnotation] = {}
        self.writer.remove_stale_json()

    def process_image(self, index: int, output: dict[str, Any]) -> None:
        dataset, (id_tensor, segments_info) = self.dataset, output["panoptic_seg"]
        id_map, segments_info = id_tensor.cpu().numpy(), self.map_to_dataset_ids(segments_info)
        segments = SegmentTable.from_predictions(
            [s["id"] for s in segments_info], [s["category_id"] for s in segments_info]
        )
        ground_truth_id_map, image_path = dataset.read_id_map(index), dataset.get_image_path(index)
        self.pq_stat += compute_image_pq(
            dataset, index, ground_truth_id_map, id_map, segments, image_path
        )
        ground_truth = ground_truth_id_map, dataset.get_segments(index)
        self.visualizer.save_if_selected(index, ground_truth, (id_map, segments))
        names = dataset.image_ids[index], str(dataset.image_names[index]), self.stems[index]
        self.annotations[index] = self.writer.write_png(*names, id_map, segments_info)

    def evaluate(self) -> dict[str, Any]:
        rank_results = gather_to_main_process((self.pq_stat, self.annotations))
        if not comm.is_main_process():
            return {}
        pq_stat = PQStat.create_empty(self.dataset.categories)
        annotations: dict[int, EncodedAnnotation] = {}
        for rank_stat, rank_annotations in rank_results:
            pq_stat += rank_stat
            annotations |= rank_annotations
        self.writer.write_json([annotations[index] for index in sorted(annotations)])
        pq_stat.warn_area_mismatch(self.dataset.path)

        rows, present_ids = pq_stat.compute_per_class(), pq_stat.get_present_ids()
        if not self.dataset.is_fully_annotated:
            present_ids &= set(self.dataset.all_segments.category_ids.tolist())
        present_classes = [category for category in self.classes if category["id"] in present_ids]
        recorded_rows = pq_stat.select_recorded_areas().compute_per_class()
        results: dict[str, Any] = self._average_metrics(rows, present_classes) | {
            "things": self._average_metrics(rows, [c for c in present_classes if c["isthing"]]),
            "stuff": self._average_metrics(rows, [c for c in present_classes if not c["isthing"]]),
            "recorded_areas": self._average_metrics(recorded_rows, present_classes),
        }
        results["per_class"] = []
        for category in self.classes:
            category_id = category["id"]
            row = rows[category_id] | {"pq_recorded_areas": recorded_rows[category_id]["pq"]}
            for metric in (*METRICS, "pq_recorded_areas"):
                row[metric] = 100 * row[metric] if category_id in present_ids else None
            results["per_class"].append({**category, **row})
        if model_labelled_count := self.dataset.count_model_labelled():
            results["model_labelled_segments"] = model_labelled_count
        if self.panopticapi:
            json_paths = self.dataset.path, self.writer.path
            png_directories = self.dataset.panoptic_root, self.writer.path.with_suffix("")
            with contextlib.redirect_stdout(io.StringIO()):
                reference = self.panopticapi.pq_compute(*map(str, (*json_paths, *png_directories)))
            results["panopticapi"] = self._average_metrics(reference["per_class"], present_classes)
        return results

    def _average_metrics(
        self, rows: Mapping[int, Mapping[str, Any]], classes: Sequence[Category]
    ) -> dict[str, Any]:
        """Return each metric's mean over `classes` by class group, from `rows` by category id."""
        return {
            metric: average_by_class_group(
                {c["id"]: rows[c["id"]][metric] for c in classes}, self.classes_by_step
            )
            for metric in METRICS
        }


def gather_to_main_process(value: Any) -> list[Any]:
    """Return every process's `value` on the main one. Detectron2 0.6 rejects a mixed backend."""
    values = [value] * comm.get_world_size()
    if dist.is_initialized():
        dist.gather_object(value, values if comm.is_main_process() else None)
    return values


def _import_panopticapi() -> Any:
    try:
        return importlib.import_module("panopticapi.evaluation")
    except ImportError:
        raise InputError(
            "TEST.PANOPTICAPI needs panopticapi: pip install '.[panopticapi]'"
        ) from None
