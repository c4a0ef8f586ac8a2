"""The likely cause for each class that `adapt learn` has failed to learn."""

from collections.abc import Mapping, Sequence
from typing import Any

from adapt.checkpoint.serialization import Checkpoint
from adapt.data.dataset import PanopticDataset
from adapt.data.labels.summary import ClassSummary, LabelSummary
from adapt.evaluation.error_analysis import ErrorEvaluator
from adapt.inference.predictor import Predictor
from adapt.inference.scoring import score_predictions
from adapt.workflows.learn_sizes import MIN_OBJECT_SIZE

MAX_FAILED_PQ = 10.0
MIN_IMAGES, MIN_SEGMENTS = 10, 20
MIN_CONFUSED_FRACTION = 0.25  # of a class's held-out segments


def diagnose_classes(
    checkpoint: Checkpoint,
    device: str,
    summary: LabelSummary,
    val_dataset: PanopticDataset,
    results: Sequence[Mapping[str, Any]],
) -> list[str]:
    """Return a note for each class of the training `summary` with a PQ near 0 in `results`."""
    failed_ids = {r["id"] for r in results if r["tp"] + r["fn"] and r["pq"] < MAX_FAILED_PQ}
    rows = [row for row in summary.steps[0].classes if row.category["id"] in failed_ids]
    if not rows:
        return []
    predictor = Predictor(checkpoint.path, {"MODEL.DEVICE": device})
    evaluator = ErrorEvaluator(val_dataset, [predictor.classes])
    confusion = score_predictions(predictor, val_dataset, evaluator)["confusion"]
    names, notes = [category["name"] for category in predictor.classes], []
    for row in rows:
        counts = confusion[names.index(name := row.category["name"])]
        confused_counts = {
            other: n for other, n in zip(names, counts, strict=False) if other != name
        }
        causes = list_causes(row, confused_counts, counts.sum())
        notes.append(f"{name} scores near 0: {'; '.join(causes)}.")
    return notes


def list_causes(
    row: ClassSummary, confused_counts: Mapping[str, int], segment_count: int
) -> list[str]:
    """Return the causes that apply to a class with `segment_count` held-out segments.

    `confused_counts` has the number of them that were predicted as each other class, by name.
    """
    causes = []
    if row.category["isthing"] and row.median_input_size < MIN_OBJECT_SIZE:
        causes.append(
            f"its objects are too small, at {row.median_input_size:.0f} pixels in the model's "
            "input, so try a larger --size or --tile"
        )
    if row.image_count < MIN_IMAGES or (
        row.category["isthing"] and row.segment_count < MIN_SEGMENTS
    ):
        causes.append(
            f"it has too few labels, with {row.segment_count} segments in {row.image_count} images"
        )
    causes += [
        f"it is confused with {name} in {count} of {segment_count} held-out segments"
        for name, count in confused_counts.items()
        if count >= MIN_CONFUSED_FRACTION * segment_count
    ]
    return causes or [
        "its size and count are sufficient, so check labels.html, or train longer with --minutes"
    ]
