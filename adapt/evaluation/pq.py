"""Panoptic quality (PQ), by panopticapi's rules, from pixel counts and from recorded areas."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapt.categories import Category
from adapt.data.dataset import PanopticDataset
from adapt.data.segments import SegmentTable
from adapt.errors import InputError
from adapt.utils.image_io import IdMap, find_indices, run_length_encode

logger = logging.getLogger(__name__)
METRICS = ("pq", "sq", "rq")


@dataclass
class PQStat:
    """Counts per class, summed over images."""

    categories: Sequence[Category]
    # [2, 4, classes]. Axis 0: ground-truth areas from pixel counts, or from the `area` fields.
    # Axis 1: true positives, false positives, false negatives and the sum of IoU.
    counts: NDArray[np.float64]
    area_mismatch_count: int = 0  # segments whose `area` field differs from their pixel count

    @classmethod
    def create_empty(cls, categories: Sequence[Category]) -> "PQStat":
        return cls(categories, np.zeros((2, 4, len(categories))))

    def __add__(self, other: "PQStat") -> "PQStat":
        area_mismatch_count = self.area_mismatch_count + other.area_mismatch_count
        return PQStat(self.categories, self.counts + other.counts, area_mismatch_count)

    def select_recorded_areas(self) -> "PQStat":
        """Return the statistics computed from the JSON's `area` fields, as in panopticapi."""
        return PQStat(self.categories, self.counts[::-1])

    def compute_per_class(self) -> dict[int, dict[str, Any]]:
        """Return pq, sq and rq as fractions, and the totals tp, fp, fn and iou, by category id."""
        results = {}
        for category, (tp, fp, fn, iou) in zip(
            self.categories, self.counts[0].T.tolist(), strict=True
        ):
            denominator = (tp + fp / 2 + fn / 2) or 1
            scores = {"pq": iou / denominator, "sq": iou / (tp or 1), "rq": tp / denominator}
            results[category["id"]] = scores | {
                "tp": int(tp),
                "fp": int(fp),
                "fn": int(fn),
                "iou": iou,
            }
        return results

    def get_present_ids(self) -> set[int]:
        """Return the ids of the classes with a nonzero count. Averages exclude the others."""
        return {
            self.categories[index]["id"] for index in np.flatnonzero(self.counts[0].any(axis=0))
        }

    def compute_average(self, group: Iterable[Category]) -> dict[str, Any]:
        """Return the count `n` of present classes in `group`, and their means (None if n is 0)."""
        per_class, present_ids = self.compute_per_class(), self.get_present_ids()
        rows = [per_class[category["id"]] for category in group if category["id"] in present_ids]
        means = {m: sum(row[m] for row in rows) / len(rows) if rows else None for m in METRICS}
        return means | {"n": len(rows)}

    def warn_area_mismatch(self, source: object) -> None:
        if self.area_mismatch_count:
            logger.warning(
                "%s: the `area` of %d segments is not their number of pixels. PQ counts pixels; "
                "`recorded_areas` has the scores by the file's areas, as in panopticapi.",
                *(source, self.area_mismatch_count),
            )


def compute_image_pq(
    dataset: PanopticDataset,
    index: int,
    true_ids: IdMap,
    predicted_ids: IdMap,
    predicted_segments: SegmentTable,
    source: object,
) -> PQStat:
    """Return the PQ statistics of image `index` of `dataset`.

    `true_ids` and `predicted_ids` are [H, W] segment id maps. `source` identifies the prediction
    in error messages.
    """
    true_segments, categories = dataset.get_segments(index), dataset.categories
    if true_ids.shape != predicted_ids.shape:
        raise InputError(
            f"{source} has height and width {predicted_ids.shape}, "
            f"but its ground truth has {true_ids.shape}"
        )
    # Rows are true segments, void, then unlisted ids; columns are the same for the prediction.
    run_starts, run_lengths = run_length_encode(true_ids, predicted_ids)
    run_ids = predicted_ids.ravel()[run_starts]
    rows = find_indices(true_ids.ravel()[run_starts], np.append(true_segments.ids, 0))
    columns = find_indices(run_ids, np.append(predicted_segments.ids, 0))
    shape = len(true_segments.ids) + 2, len(predicted_segments.ids) + 2
    flat_indices = rows * shape[1] + columns
    confusion = np.bincount(flat_indices, run_lengths, shape[0] * shape[1]).reshape(shape)
    true_areas, predicted_areas = confusion.sum(1)[:-2], confusion.sum(0)[:-2]
    intersections, void_areas = confusion[:-2, :-2], confusion[-2, :-2]
    if not true_areas.all():
        dataset.check_id_map(index, true_ids)

    category_ids = np.array([category["id"] for category in categories])
    true_classes = find_indices(true_segments.category_ids, category_ids)
    predicted_classes = find_indices(predicted_segments.category_ids, category_ids)
    for invalid_ids, reason in (
        (run_ids[columns == shape[1] - 1], "is in the PNG but not in the JSON"),
        (predicted_segments.ids[predicted_areas == 0], "is in the JSON but not in the PNG"),
        (
            predicted_segments.ids[predicted_classes == len(category_ids)],
            "has a category that the ground truth lacks",
        ),
    ):
        if len(invalid_ids):
            raise InputError(f"{source}: segment {invalid_ids[0]} {reason}")

    # Like panopticapi, ignore predicted pixels on void or on the last crowd of their class.
    crowd_rows = np.flatnonzero(true_segments.is_crowd)
    last_crowd_rows = dict(zip(true_classes[crowd_rows], crowd_rows, strict=True))
    ignored_areas = void_areas.copy()
    for label, row in last_crowd_rows.items():
        ignored_areas += intersections[row] * (predicted_classes == label)
    is_same_class = (true_classes[:, None] == predicted_classes) & ~true_segments.is_crowd[:, None]

    def count_matches(segment_areas: NDArray[np.floating]) -> list[NDArray[Any]]:
        unions = segment_areas[:, None] + predicted_areas - intersections - void_areas
        is_match = is_same_class & (2 * intersections > unions) & (unions > 0)
        matched_classes = predicted_classes[is_match.nonzero()[1]]
        is_false_positive = ~is_match.any(0) & (2 * ignored_areas <= predicted_areas)
        is_false_negative = ~is_match.any(1) & ~true_segments.is_crowd
        return [
            np.bincount(labels, weights, len(category_ids))
            for labels, weights in (
                (matched_classes, None),
                (predicted_classes[is_false_positive], None),
                (true_classes[is_false_negative], None),
                (matched_classes, intersections[is_match] / unions[is_match]),
            )
        ]

    is_area_mismatch = (true_segments.areas >= 0) & (true_segments.areas != true_areas)
    counts = recorded_counts = count_matches(true_areas)
    if is_area_mismatch.any():
        recorded_counts = count_matches(np.where(is_area_mismatch, true_segments.areas, true_areas))
    mismatch_count = int(is_area_mismatch.sum())
    return PQStat(categories, np.array([counts, recorded_counts], float), mismatch_count)
