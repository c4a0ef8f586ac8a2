"""Notes on the results of `adapt learn`: validation coverage and confusable classes."""

from collections.abc import Sequence

import numpy as np

from adapt.categories import Category
from adapt.continual.statistics import ClassStatistics
from adapt.data.dataset import PanopticDataset

MIN_CONFUSION = 0.04
MAX_CONFUSABLE_CLASSES = 3


def describe_coverage(
    val_dataset: PanopticDataset,
    origin: str,
    previous_classes: Sequence[Category],
    new_classes: Sequence[Category],
) -> list[str]:
    """Return notes on the class coverage of `val_dataset`. `origin` describes its source."""
    if not len(val_dataset):
        return []
    category_ids = val_dataset.all_segments.category_ids
    image_indices = val_dataset.segment_image_indices
    image_counts = {
        c["id"]: len(np.unique(image_indices[category_ids == c["id"]]))
        for c in (*previous_classes, *new_classes)
    }
    count_summary = ", ".join(f"{c['name']} in {image_counts[c['id']]}" for c in new_classes)
    notes = [
        f"All scores cover the same {len(val_dataset)} images {origin}: {count_summary}.",
        "Images selected for containing a class overstate its PQ, because false positives "
        "on other images are not counted. To count them, pass --val with unfiltered images.",
    ]
    if unlabelled_count := sum(not image_counts[c["id"]] for c in previous_classes):
        notes.append(
            f"{unlabelled_count} of the {len(previous_classes)} previous classes have no label in "
            "these images, so their PQ is not measured."
        )
    return notes


def describe_confusions(
    statistics: ClassStatistics | None,
    previous_classes: Sequence[Category],
    new_classes: Sequence[Category],
) -> list[str]:
    """Return a note for each new class whose features resemble those of previous classes."""
    if statistics is None or not previous_classes:
        return []
    notes, previous_count = [], len(previous_classes)
    confusion = statistics.estimate_confusion()[previous_count:, :previous_count]
    for category, row in zip(new_classes, confusion, strict=True):
        error_rates, indices = row.topk(min(MAX_CONFUSABLE_CLASSES, previous_count))
        if names := [previous_classes[i]["name"] for i in indices[error_rates >= MIN_CONFUSION]]:
            notes.append(f"{category['name']} may be confused with: {'; '.join(names)}.")
    if missing_count := int(statistics.is_missing.sum()):
        notes.append(
            f"{missing_count} previous classes have no class statistics, so confusion with them "
            "cannot be estimated."
        )
    return notes
