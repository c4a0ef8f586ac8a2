"""Notes on the results of `adapt learn`: validation coverage and confusable classes."""

import math
from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode

from adapt.categories import Category
from adapt.checkpoint.serialization import Checkpoint
from adapt.data.dataset import PanopticDataset
from adapt.engine.best_weights import Progress
from adapt.engine.build import get_last_head, load_model
from adapt.methods.adapt_plus import MultiHeadMask2Former
from adapt.methods.adapt_plus.discriminant import PooledDiscriminant
from adapt.steps import list_categories
from adapt.workflows.learn_update import Choice, get_choice

MIN_CONFUSION = 0.04
MAX_CONFUSABLE_CLASSES = 3


def describe_update(cfg: CfgNode, updated_classes: Sequence[Category]) -> list[str]:
    """Return a note on the heads that now predict each of `updated_classes`."""
    notes = []
    for category in updated_classes:
        if (choice := get_choice(cfg, category)) is Choice.EARLIER:
            notes.append(
                f"{category['name']} is unchanged: the new head gave no clear gain, "
                "and is not used."
            )
        else:
            notes.append(
                f"{category['name']} is now predicted by {choice.value}, which scored best on "
                "these images, so its score is optimistic."
            )
    return notes


def describe_progress(progress: Progress | None) -> list[str]:
    """Return notes on the choices that the held-out images made."""
    if not (progress and progress.scores):
        return []
    notes = [
        f"Training took {progress.seconds / 60:.1f} minutes for {progress.iterations[-1]} "
        f"iterations, and kept the weights after {progress.iterations[progress.best_index]}. "
        "These images chose the weights and the thresholds, so their scores are optimistic."
    ]
    if not progress.has_levelled_off:
        notes.append(
            "The score had not levelled off. To continue, repeat the command with "
            f"--minutes {math.ceil(2 * progress.seconds / 60)}."
        )
    return notes


def describe_coverage(
    val_dataset: PanopticDataset,
    description: str,
    previous_classes: Sequence[Category],
    new_classes: Sequence[Category],
) -> list[str]:
    """Return notes on the class coverage of `val_dataset`. `description` names its source."""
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
        f"All scores cover the same {len(val_dataset)} images {description}: {count_summary}.",
        "Images selected for containing a class overstate its PQ, because false positives "
        "on other images are not counted. To count them, pass --val with unfiltered images.",
    ]
    if unlabelled_count := sum(not image_counts[c["id"]] for c in previous_classes):
        notes.append(
            f"{unlabelled_count} of the {len(previous_classes)} previous classes have no label in "
            "these images, so their PQ is not measured."
        )
    return notes


def describe_confusions(checkpoint: Checkpoint, new_classes: Sequence[Category]) -> list[str]:
    """Return a note for each new class whose features resemble those of previous classes."""
    classes = list_categories(checkpoint.cfg)
    previous_count = len(classes) - len(new_classes)
    if not (previous_count and new_classes):
        return []
    model = load_model(checkpoint, {"MODEL.DEVICE": "cpu"})
    if isinstance(model, MultiHeadMask2Former):
        discriminant = model.discriminant
    else:
        discriminant = PooledDiscriminant.fit(
            [get_last_head(model).statistics], [range(len(classes))]
        )
    if discriminant is None:
        return []
    notes, confusion = [], discriminant.estimate_confusion()[previous_count:, :previous_count]
    for category, row in zip(new_classes, confusion, strict=True):
        error_rates, indices = row.topk(min(MAX_CONFUSABLE_CLASSES, previous_count))
        if names := [classes[i]["name"] for i in indices[error_rates >= MIN_CONFUSION]]:
            notes.append(f"{category['name']} may be confused with: {'; '.join(names)}.")
    if missing_count := int((~discriminant.has_statistics).sum()):
        notes.append(
            f"{missing_count} previous classes have no class statistics, so confusion with them "
            "cannot be estimated."
        )
    return notes
