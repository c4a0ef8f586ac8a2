"""Mapping of the category ids of a user's data set to those of a model."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from adapt.categories import Category, generate_color, match_class_names, normalize_name
from adapt.data.dataset import PanopticDataset
from adapt.utils.image_io import find_indices

logger = logging.getLogger(__name__)


def remap_categories(
    dataset: PanopticDataset,
    model_classes: Sequence[Category],
    new_classes: Sequence[Category] = (),
) -> PanopticDataset:
    """Return `dataset` with `model_classes` as its first categories, followed by its new classes.

    Classes are matched by name. A new class retains its id unless that id is already in use.
    Categories without segments, such as Roboflow's placeholder, are dropped. `new_classes` are
    those of `model_classes` that the log calls new, since the model is about to learn them.
    """
    used_categories = [
        c for c in dataset.categories if c["id"] in dataset.all_segments.category_ids
    ]
    matches = match_class_names(used_categories, model_classes, dataset.path)
    categories = list(model_classes)
    new_categories_by_name: dict[str, Category] = {}
    remapped_ids = []
    next_unused_id = max(c["id"] for c in [*model_classes, *dataset.categories]) + 1
    for category, match in zip(used_categories, matches, strict=True):
        name = normalize_name(category["name"])
        if not match and name not in new_categories_by_name:
            new_categories_by_name[name] = new_category = category.copy()
            if any(new_category["id"] == other["id"] for other in categories):
                new_category["id"], next_unused_id = next_unused_id, next_unused_id + 1
            if any(new_category["color"] == other["color"] for other in categories):
                new_category["color"] = generate_color(new_category["id"])
            categories.append(new_category)
        new_id = (match or new_categories_by_name[name])["id"]
        remapped_ids.append(new_id)
        status = "existing" if match and match not in new_classes else "new"
        logger.info("  %s: %s class, id %d -> %d", category["name"], status, category["id"], new_id)
    rows = find_indices(
        dataset.all_segments.category_ids, np.array([c["id"] for c in used_categories], np.int64)
    )
    return replace(
        dataset,
        categories=categories,
        all_segments=dataset.all_segments._replace(
            category_ids=np.array(remapped_ids, np.int64)[rows]
        ),
    )
