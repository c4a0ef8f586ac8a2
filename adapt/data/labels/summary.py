"""Counts and sizes of the labels that training or evaluation uses."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from adapt.categories import Category
from adapt.data.augmentation import get_resized_shape
from adapt.data.dataset import PanopticDataset
from adapt.data.formats.panoptic_writer import compute_areas_and_boxes
from adapt.data.labels.samples import LabelSample, draw_samples
from adapt.data.step_dataset import StepDataset
from adapt.errors import InputError

logger = logging.getLogger(__name__)
MIN_OBJECT_SIZE = 4  # the stride of the model's masks, in pixels of its input
# The classes of a step, and the indices of the images that it uses.
StepSelection = tuple[Sequence[Category], NDArray[np.int64]]


class ClassSummary(NamedTuple):
    category: Category
    image_count: int
    segment_count: int  # without crowds
    crowd_count: int
    sizes: list[float]  # the minimum, median and maximum square root of a segment's area
    small_count: int  # things below MIN_OBJECT_SIZE after resizing
    median_input_size: float  # the median size after resizing


class StepSummary(NamedTuple):
    step: int
    image_count: int  # with a segment of `classes`, or negatives
    classes: list[ClassSummary]


class LabelSummary(NamedTuple):
    title: str
    path: Path
    image_root: Path
    image_count: int
    negative_count: int
    input_size: tuple[int, int]  # the short side and the maximum long side after resizing
    steps: list[StepSummary]
    notes: list[str]
    errors: list[str]
    samples: list[LabelSample]

    def describe_small_objects(self) -> list[str]:
        """Return one note on the objects that are too small, or none if there are none."""
        counts = ", ".join(
            f"{row.category['name']} {row.small_count} of {row.segment_count}"
            for step in self.steps
            for row in step.classes
            if row.small_count
        )
        note = (
            f"objects too small to learn, being under {MIN_OBJECT_SIZE} x {MIN_OBJECT_SIZE} pixels "
            f"once images are resized to {self.input_size[0]}: {counts}. "
            "`adapt learn --tile` does not resize"
        )
        return [note] if counts else []


def summarize_labels(
    title: str,
    dataset: PanopticDataset,
    selections: Mapping[int, StepSelection],
    input_size: tuple[int, int],
    has_samples: bool = True,
) -> LabelSummary:
    """Summarize the `selections` of `dataset` by step, with the notes and errors of its report."""
    areas, image_sizes = measure_segments(dataset)
    scales = np.array(
        [
            max(get_resized_shape((height, width), *input_size)) / max(height, width)
            for height, width in image_sizes.clip(min=1).tolist()
        ]
    )
    sizes, image_indices = np.sqrt(areas), dataset.segment_image_indices
    _, category_ids, is_crowd, _ = dataset.all_segments
    negative_indices = dataset.list_negative_indices()
    class_order = np.argsort(category_ids, kind="stable")
    sorted_ids = category_ids[class_order]
    steps, target_rows = [], []
    for step, (classes, step_indices) in selections.items():
        is_selected = np.isin(image_indices, step_indices)
        class_summaries, used_indices = [], [negative_indices]
        for category in classes:
            start, end = np.searchsorted(sorted_ids, [category["id"], category["id"] + 1])
            all_rows = class_order[start:end][is_selected[class_order[start:end]]]
            rows = all_rows[~is_crowd[all_rows]]
            used_indices.append(np.unique(image_indices[rows]))
            measured_rows = rows[areas[rows] > 0]
            class_sizes = sizes[measured_rows]
            input_sizes = class_sizes * scales[image_indices[measured_rows]]
            target_rows.append(measured_rows[np.argsort(class_sizes)])
            class_summaries.append(
                ClassSummary(
                    category,
                    len(used_indices[-1]),
                    len(rows),
                    len(all_rows) - len(rows),
                    np.quantile(class_sizes, [0, 0.5, 1]).tolist() if len(class_sizes) else [],
                    int((input_sizes < MIN_OBJECT_SIZE).sum()) * category["isthing"],
                    float(np.median(input_sizes)) if len(input_sizes) else 0.0,
                )
            )
        steps.append(
            StepSummary(step, len(np.unique(np.concatenate(used_indices))), class_summaries)
        )
    samples = []
    if has_samples:
        all_classes = [category for classes, _ in selections.values() for category in classes]
        indices_by_class = [image_indices[rows] for rows in target_rows]
        samples = draw_samples(dataset, all_classes, indices_by_class, input_size)
    report = dataset.report
    return LabelSummary(
        title,
        report.path if report else dataset.path,
        dataset.image_root,
        len(dataset),
        len(negative_indices),
        input_size,
        steps,
        report.format_notes(example_count=20) if report else [],
        report.errors if report else [],
        samples,
    )


def summarize_step(
    step: int, step_dataset: StepDataset, val_dataset: PanopticDataset, input_size: tuple[int, int]
) -> list[LabelSummary]:
    """Summarize the training and validation labels of a step, and warn of small objects."""
    dataset = step_dataset.dataset
    classes = [c for c in dataset.categories if c["id"] in step_dataset.current_category_ids]
    selection = classes, step_dataset.image_indices
    summaries = [summarize_labels("Training", dataset, {step: selection}, input_size)]
    for message in summaries[0].describe_small_objects():
        logger.warning("%s", message)
    if len(val_dataset):
        val_ids = set(val_dataset.all_segments.category_ids.tolist())
        val_classes = [c for c in dataset.categories if c in classes or c["id"] in val_ids]
        selection = val_classes, np.arange(len(val_dataset))
        summary = summarize_labels("Validation", val_dataset, {step: selection}, input_size)
        is_held_out = val_dataset.report is dataset.report
        summaries.append(summary._replace(notes=[]) if is_held_out else summary)
    return summaries


def measure_segments(dataset: PanopticDataset) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return the area of each segment, or 0 if unreadable, and each image's height and width."""
    areas, image_sizes = dataset.all_segments.areas.copy(), dataset.sizes.copy()
    is_unknown = image_sizes.min(axis=1) <= 0
    is_unknown[dataset.segment_image_indices[areas < 0]] = True
    for index in np.flatnonzero(is_unknown).tolist():
        with suppress(InputError):  # validation reports it
            id_map, segment_ids = dataset.read_id_map(index), dataset.get_segments(index).ids
            image_sizes[index] = id_map.shape
            rows = slice(*dataset.segment_offsets[index : index + 2])
            areas[rows] = [s["area"] for s in compute_areas_and_boxes(id_map, segment_ids.tolist())]
    return areas.clip(min=0), image_sizes
