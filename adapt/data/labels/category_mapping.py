"""Mapping of the category ids of a user's data set to those of a model."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from adapt.categories import Category, adopt_categories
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
    adopted = adopt_categories(used_categories, model_classes, dataset.path)
    model_ids = {category["id"] for category in model_classes if category not in new_classes}
    remapped_ids = [category["id"] for category in adopted]
    categories = list({c["id"]: c for c in [*model_classes, *adopted]}.values())
    for category, new_id in zip(used_categories, remapped_ids, strict=True):
        status = "existing" if new_id in model_ids else "new"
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
