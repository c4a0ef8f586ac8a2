"""Drawn scenes of chosen objects, with labels of chosen classes."""

import numpy as np

from adapt.data.formats.panoptic_writer import PanopticWriter
from adapt.data.synthetic import CATEGORIES, generate_synthetic_sample
from adapt.utils.image_io import write_image

CATEGORIES_BY_NAME = {category["name"]: category for category in CATEGORIES}


def write_scenes(root, split, image_count, thing_names, labelled_names, size=64):
    """Write synthetic images of `thing_names`, and annotate only `labelled_names`."""
    categories = [CATEGORIES_BY_NAME[name] for name in labelled_names]
    thing_categories = [CATEGORIES_BY_NAME[name] for name in thing_names]
    writer = PanopticWriter(root / "annotations" / f"panoptic_{split}.json", categories)
    entries = []
    for index in range(image_count):
        rng = np.random.default_rng([*split.encode(), index])
        image, id_map, segments = generate_synthetic_sample(size, rng, thing_categories)
        segments = [s for s in segments if s["category_id"] in [c["id"] for c in categories]]
        id_map = id_map * np.isin(id_map, [segment["id"] for segment in segments])
        stem = f"{split}_{index}"
        write_image(root / split / f"{stem}.png", image)
        entries.append(writer.write_png(index, f"{stem}.png", stem, id_map, segments))
    writer.write_json(entries)
    return writer.path
