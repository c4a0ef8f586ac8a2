"""Select PQ computed from the annotation file's `area` fields, as published PQ is."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

# This data set's `area` fields equal its pixel counts, so both PQ definitions agree.
_EXACT_AREA_DATASET = "coco_2017_val_panoptic"


def select_recorded_areas(steps: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the `steps` that have recorded-area scores, with `pq` replaced by those scores.

    The result is empty if the last step has none.
    """
    selected_steps = []
    for step in steps:
        has_exact_areas = Path(step["config"]["DATASETS.TEST"][0]).stem == _EXACT_AREA_DATASET
        scores = step.get("recorded_areas") or step.get("panopticapi") or (has_exact_areas and step)
        if scores:
            rows = [r | {"pq": r.get("pq_recorded_areas", r["pq"])} for r in step["per_class"]]
            selected_steps.append(step | {"pq": scores["pq"], "per_class": rows})
        elif step is steps[-1]:
            return []
    return selected_steps
