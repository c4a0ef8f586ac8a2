"""Merging of the segments of each stuff class, which a model predicts as a single segment."""

from pathlib import Path
from typing import Any

import numpy as np

from adapt.data.dataset import PanopticDataset
from adapt.data.formats.coco_schema import ImageEntry
from adapt.data.segments import UNLABELED_ID
from adapt.utils.image_io import IdMap, find_indices, read_image, run_length_encode


class StuffMerger:
    """Rewrites the id maps of `dataset` with a single segment per stuff class."""

    def __init__(self, dataset: PanopticDataset) -> None:
        self.dataset = dataset
        self.stuff_ids = [c["id"] for c in dataset.categories if not c["isthing"]]
        self.indices_by_image_id = {
            image_id: index for index, image_id in enumerate(dataset.image_ids)
        }

    def has_split_stuff(self) -> bool:
        """Return whether an image has several segments of the same stuff class."""
        categories = self.dataset.all_segments.category_ids
        is_stuff = np.isin(categories, self.stuff_ids)
        class_indices = np.searchsorted(np.sort(self.stuff_ids), categories[is_stuff])
        keys = self.dataset.segment_image_indices[is_stuff] * len(self.stuff_ids) + class_indices
        return bool((np.diff(np.sort(keys)) == 0).any())

    def list_images(self) -> list[ImageEntry]:
        return list(map(ImageEntry, self.dataset.image_ids, self.dataset.image_names.tolist()))

    def rasterize(self, image: ImageEntry, image_path: Path) -> tuple[IdMap, list[dict[str, Any]]]:
        """Return the [H, W] id map of `image` and its segments, with stuff merged by class."""
        index = self.indices_by_image_id.get(image.id)
        if index is None:  # an image without annotations
            return np.full(read_image(image_path).shape[:2], UNLABELED_ID, np.int32), []
        id_map = self.dataset.read_id_map(index)
        self.dataset.check_id_map(index, id_map)
        segments: dict[tuple[int, int], dict[str, Any]] = {}
        ids, categories, crowd_flags, _ = (
            column.tolist() for column in self.dataset.get_segments(index)
        )
        merged_ids = []
        for segment_id, category_id, iscrowd in zip(ids, categories, crowd_flags, strict=True):
            is_thing = category_id not in self.stuff_ids
            segment = {
                "id": segment_id,
                "category_id": category_id,
                "iscrowd": int(iscrowd and is_thing),
            }
            key = category_id, segment_id * is_thing
            merged_ids.append(segments.setdefault(key, segment)["id"])
        run_starts, run_lengths = run_length_encode(id_map)
        run_ids = id_map.ravel()[run_starts]
        rows = find_indices(run_ids, np.array(ids, np.int64))
        run_ids = np.where(rows < len(ids), np.array([*merged_ids, 0], np.int32)[rows], run_ids)
        return np.repeat(run_ids, run_lengths).reshape(id_map.shape), [*segments.values()]
