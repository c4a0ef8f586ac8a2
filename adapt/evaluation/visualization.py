"""Overlays of sampled validation images, saved so that reports do not need the dataset."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from adapt.categories import Category
from adapt.data.dataset import PanopticDataset
from adapt.data.segments import SegmentTable
from adapt.utils.image_io import IdMap, RGBImage, read_image
from adapt.utils.visualizer import SegmentStyle, draw_overlay

NUM_SAMPLES, MAX_IMAGE_SIZE = 5, 320


class SampleVisualizer:
    """Writes N-image.jpg, N-truth.jpg and N-prediction.jpg for evenly spaced dataset indices."""

    def __init__(self, dataset: PanopticDataset, output_directory: Path) -> None:
        self.dataset, self.output_directory = dataset, output_directory
        indices = np.linspace(0, len(dataset) - 1, NUM_SAMPLES, dtype=int)
        self.sample_indices = sorted(set(indices.tolist()))

    def list_paths(self) -> list[Path]:
        kinds = "image", "truth", "prediction"
        return [
            self.output_directory / f"{n}-{kind}.jpg" for n in range(NUM_SAMPLES) for kind in kinds
        ]

    def save_if_selected(
        self,
        index: int,
        ground_truth: tuple[IdMap, SegmentTable],
        prediction: tuple[IdMap, SegmentTable],
    ) -> None:
        if index not in self.sample_indices:
            return
        image = read_image(self.dataset.get_image_path(index))
        visualizations = {
            name: draw_segments(
                image, id_map, *segments[:2], self.dataset.categories, MAX_IMAGE_SIZE
            )
            for name, (id_map, segments) in {
                "truth": ground_truth,
                "prediction": prediction,
            }.items()
        }
        visualizations["image"] = Image.fromarray(image).resize(visualizations["truth"].size)
        self.output_directory.mkdir(exist_ok=True, parents=True)
        sample_index = self.sample_indices.index(index)
        for name, visualization in visualizations.items():
            visualization.save(self.output_directory / f"{sample_index}-{name}.jpg", quality=88)


def draw_segments(
    image: RGBImage,
    id_map: IdMap,
    segment_ids: NDArray[np.int64],
    category_ids: NDArray[np.int64],
    categories: Sequence[Category],
    max_size: int,
) -> Image.Image:
    """Return the overlay of the segments [N] of `id_map`, with a long side of `max_size`."""
    categories_by_id = {category["id"]: category for category in categories}
    styles = [
        SegmentStyle(segment_id, categories_by_id[i]["color"], categories_by_id[i]["name"])
        for segment_id, i in zip(segment_ids.tolist(), category_ids.tolist(), strict=True)
    ]
    return draw_overlay(image, id_map, styles, max_size)
