"""An evaluator that finds which classes are confused, and which images have the most errors."""

import heapq
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from adapt.evaluation.evaluator import ContinualEvaluator
from adapt.evaluation.visualization import draw_segments
from adapt.utils.image_io import find_indices, read_image, run_length_encode

NUM_WORST_IMAGES = 12
OVERLAY_SIZE = 480


class ImageErrors(NamedTuple):
    name: str
    num_errors: int  # missed, false and misclassified segments
    ground_truth: Image.Image
    prediction: Image.Image


class ErrorEvaluator(ContinualEvaluator):
    """Matches segments by IoU whatever their class, in one process.

    `evaluate` returns `worst_images`, and `confusion` [K + 1, K + 1] with a row per true class.
    Its last column counts missed segments, and its last row false ones. A class without any label
    in the data set is never counted as false, since its objects may simply be unlabelled.
    """

    def reset(self) -> None:
        self.confusion = np.zeros((len(self.classes) + 1,) * 2, np.int64)
        self.category_ids = np.array([category["id"] for category in self.classes])
        self.is_labelled = np.isin(self.category_ids, self.dataset.all_segments.category_ids)
        self.worst_images: list[tuple[int, int, ImageErrors]] = []  # a min-heap

    def process_image(self, index: int, output: dict[str, Any]) -> None:
        ground_truth_id_map, segments = (
            self.dataset.read_id_map(index),
            self.dataset.get_segments(index),
        )
        id_map, segments_info = output["panoptic_seg"][0].cpu().numpy(), output["panoptic_seg"][1]
        predicted_ids = np.array([segment["id"] for segment in segments_info], np.int64)
        predicted_labels = np.array([segment["category_id"] for segment in segments_info], np.int64)
        true_labels = find_indices(segments.category_ids, self.category_ids)

        # Rows are true segments, void and then other pixels. The last column is for no prediction.
        run_starts, run_lengths = run_length_encode(ground_truth_id_map, id_map)
        rows = find_indices(ground_truth_id_map.flat[run_starts], np.append(segments.ids, 0))
        areas = np.zeros((len(segments.ids) + 2, len(predicted_ids) + 1))
        np.add.at(areas, (rows, find_indices(id_map.flat[run_starts], predicted_ids)), run_lengths)
        intersections, void_areas = areas[:-2, :-1], areas[-2, :-1]
        predicted_areas = areas.sum(0)[:-1]
        unions = areas.sum(1)[:-2, None] + predicted_areas - void_areas - intersections
        is_target = ~segments.is_crowd & (true_labels < len(self.classes))
        is_match = (2 * intersections > unions) & is_target[:, None]
        is_ignored = 2 * (void_areas + intersections[segments.is_crowd].sum(0)) > predicted_areas
        is_false = ~is_match.any(0) & ~is_ignored & self.is_labelled[predicted_labels]

        confusion, (true_rows, columns) = np.zeros_like(self.confusion), is_match.nonzero()
        np.add.at(confusion, (true_labels[true_rows], predicted_labels[columns]), 1)
        np.add.at(confusion[:, -1], true_labels[is_target & ~is_match.any(1)], 1)
        np.add.at(confusion[-1], predicted_labels[is_false], 1)
        self.confusion += confusion

        num_errors, heap = int(confusion.sum() - confusion.trace()), self.worst_images
        if num_errors > (heap[0][0] if len(heap) == NUM_WORST_IMAGES else 0):
            image, categories = (
                read_image(self.dataset.get_image_path(index)),
                self.dataset.categories,
            )
            overlays = (
                draw_segments(image, segment_map, ids, category_ids, categories, OVERLAY_SIZE)
                for segment_map, ids, category_ids in (
                    (ground_truth_id_map, segments.ids, segments.category_ids),
                    (id_map, predicted_ids, self.category_ids[predicted_labels]),
                )
            )
            errors = ImageErrors(str(self.dataset.image_names[index]), num_errors, *overlays)
            push = heapq.heappushpop if len(heap) == NUM_WORST_IMAGES else heapq.heappush
            push(heap, (num_errors, -index, errors))

    def evaluate(self) -> dict[str, Any]:
        worst_images = [errors for *_, errors in sorted(self.worst_images, reverse=True)]
        return {"confusion": self.confusion, "worst_images": worst_images}
