"""Means of a per-class metric over the base, new and all classes."""

from collections.abc import Mapping, Sequence

from adapt.categories import Category

METRIC_NAMES = {"pq": "PQ", "miou": "mIoU", "ap": "AP"}  # by result key


def average_by_class_group(
    values: Mapping[int, float], classes_by_step: Sequence[Sequence[Category]]
) -> dict[str, float | None]:
    """Return the "base", "new" and "all" means in percent, from fractions keyed by category id.

    Classes missing from `values` are skipped. The mean of an empty group is None.
    """
    base_classes, *incremental_steps = classes_by_step
    new_classes = [category for step in incremental_steps for category in step]
    means: dict[str, float | None] = {}
    for name, group in {
        "base": base_classes,
        "new": new_classes,
        "all": [*base_classes, *new_classes],
    }.items():
        group_values = [values[category["id"]] for category in group if category["id"] in values]
        means[name] = 100 * sum(group_values) / len(group_values) if group_values else None
    return means
