"""Synthetic landscape images with exact panoptic labels, for the demo and for tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from adapt.categories import Category
from adapt.data.formats.panoptic_writer import PanopticWriter
from adapt.utils.image_io import IdMap, RGBImage, write_image

Polygon = NDArray[np.float64]  # [num_vertices, 2] x and y, approximately in [-1, 1]


def _create_star_polygon(num_tips: int, inner_radius: float) -> Polygon:
    angles = np.arange(2 * num_tips) * np.pi / num_tips
    radii = np.tile([1, inner_radius], num_tips)
    return np.stack([np.sin(angles), -np.cos(angles)], 1) * radii[:, None]


STUFF_COLORS = {"sky": (140, 190, 235), "grass": (110, 170, 90), "road": (115, 112, 118)}
THING_TEMPLATES: dict[str, tuple[tuple[int, int, int], Polygon]] = {
    "house": ((200, 85, 65), np.array([(0, -1), (1, -0.2), (0.8, 0.9), (-0.8, 0.9), (-1, -0.2)])),
    "tree": ((25, 95, 55), np.array([(0, -1.1), (1, 0.9), (-1, 0.9)])),
    "ball": ((240, 240, 235), 0.9 * _create_star_polygon(10, 1.0)),
    "star": ((250, 205, 45), 1.15 * _create_star_polygon(5, 0.62)),
    "kite": ((160, 70, 190), np.array([(0, -1.1), (0.95, -0.2), (0, 1.1), (-0.95, -0.2)])),
}
_CLASS_COLORS = STUFF_COLORS | {name: color for name, (color, _) in THING_TEMPLATES.items()}
CATEGORIES = [
    Category(id=i, name=name, isthing=int(name in THING_TEMPLATES), color=list(color))
    for i, (name, color) in enumerate(_CLASS_COLORS.items(), 1)
]
MIN_VISIBLE_FRACTION = 0.6  # of each thing's area, after occlusion by later things


def plan_synthetic_dataset(
    root: Path, split: str, num_images: int
) -> tuple[PanopticWriter, list[Path]]:
    """Return the label writer and the image paths of a split, without writing anything."""
    writer = PanopticWriter(root / "annotations" / f"panoptic_{split}.json", CATEGORIES)
    return writer, [root / split / f"{split}_{index:04}.png" for index in range(num_images)]


def write_synthetic_dataset(
    root: Path, split: str, num_images: int, image_size: int, seed: int
) -> Path:
    """Write a data set in COCO's layout, and return the path of its JSON file."""
    writer, image_paths = plan_synthetic_dataset(root, split, num_images)
    entries = []
    for index, path in enumerate(image_paths):
        image, id_map, segments = generate_synthetic_sample(
            image_size, np.random.default_rng([seed, index])
        )
        write_image(path, image)
        entries.append(writer.write_png(index, path.name, path.stem, id_map, segments))
    writer.write_json(entries)
    return writer.path


def generate_synthetic_sample(
    image_size: int,
    rng: np.random.Generator,
    thing_categories: Sequence[Category] = tuple(CATEGORIES[len(STUFF_COLORS) :]),
) -> tuple[RGBImage, IdMap, list[dict[str, Any]]]:
    """Return an [S, S, 3] image, its [S, S] id map and its segments, where S is `image_size`.

    The image has 3 horizontal stuff regions and up to 6 things, sampled with replacement from
    `thing_categories`. Things may overlap.
    """
    y, x = np.mgrid[:image_size, :image_size] / image_size

    def sample_wave() -> Any:
        return 0.05 * np.sin(x * rng.uniform(2, 7) + rng.uniform(0, 6))

    horizon = rng.uniform(0.25, 0.45) + sample_wave()
    road_edge = rng.uniform(0.68, 0.8) + sample_wave()
    id_map = (1 + (y > horizon) + (y > road_edge)).astype(np.int32)
    category_ids = [1, 2, 3]
    areas: list[Any] = []
    for _ in range(rng.integers(3, 7)):
        category = thing_categories[int(rng.integers(len(thing_categories)))]
        scale, center = rng.uniform(0.11, 0.18), rng.uniform(0.12, 0.88, 2)
        polygon = THING_TEMPLATES[category["name"]][1] * scale + center
        vertices = np.round(polygon * image_size).astype(np.int32)
        candidate_map, segment_id = id_map.copy(), len(category_ids) + 1
        cv2.fillPoly(candidate_map, [vertices], (segment_id,))
        pixel_counts = np.bincount(candidate_map.ravel(), minlength=segment_id + 1)
        *visible_areas, area = pixel_counts[len(STUFF_COLORS) + 1 :]
        if np.all(np.array(visible_areas) >= MIN_VISIBLE_FRACTION * np.array(areas)):
            id_map = candidate_map
            category_ids.append(category["id"])
            areas.append(area)

    colors = np.array([CATEGORIES[category_id - 1]["color"] for category_id in category_ids], float)
    colors += rng.normal(0, 10, colors.shape)
    noise = rng.normal(0, 5, (image_size, image_size, 3))
    image = colors[id_map - 1] * (1.08 - 0.2 * y[..., None]) + noise
    is_edge = id_map > cv2.erode(id_map.astype(np.uint8), np.ones((3, 3)))
    image[is_edge & (id_map > len(STUFF_COLORS))] *= 0.55
    segments = [
        {"id": i, "category_id": c} for i, c in enumerate(category_ids, 1) if (id_map == i).any()
    ]
    return image.clip(0, 255).astype(np.uint8), id_map, segments
