"""The division of large images into overlapping square tiles."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adapt.data.augmentation import pad_to_square
from adapt.data.dataset import PanopticDataset, load_panoptic_dataset
from adapt.data.formats.panoptic_writer import EncodedAnnotation, PanopticWriter
from adapt.errors import InputError
from adapt.structures import Size
from adapt.utils.image_io import read_image_size, write_image
from adapt.utils.output_files import OutputSet
from adapt.utils.progress import create_progress_bar

MIN_TILE_SIZE, MAX_TILE_SIZE = 32, 4096
MIN_OVERLAP = 0.25  # of the tile size


class Tile(NamedTuple):
    """Row and column slices of an image."""

    window: tuple[slice, slice]
    core: tuple[slice, slice]  # the part of `window` that is nearest to this tile; cores partition


def check_tile_size(tile_size: int) -> None:
    if not MIN_TILE_SIZE <= tile_size <= MAX_TILE_SIZE:
        raise InputError(
            f"the tile size must be {MIN_TILE_SIZE} to {MAX_TILE_SIZE}, got {tile_size}"
        )


def iter_tiles(image_size: Size, tile_size: int) -> Iterator[Tile]:
    """Yield evenly spaced tiles in row-major order. Only a smaller image has smaller tiles."""
    axes = []
    for length in image_size:
        last_start = max(0, length - tile_size)
        num_gaps = int(np.ceil(last_start / (tile_size * (1 - MIN_OVERLAP))))
        tile_starts = np.linspace(0, last_start, num_gaps + 1).round().astype(int).tolist()
        edges = [
            0,
            *((start + tile_size + next_start) // 2 for start, next_start in pairwise(tile_starts)),
            length,
        ]
        windows = [slice(start, min(start + tile_size, length)) for start in tile_starts]
        axes.append(list(zip(windows, map(slice, edges, edges[1:]), strict=True)))
    for (rows, core_rows), (columns, core_columns) in product(*axes):
        yield Tile((rows, columns), (core_rows, core_columns))


def write_tiled_dataset(dataset: PanopticDataset, tile_size: int, path: Path) -> PanopticDataset:
    """Write the tiles of `dataset` in COCO panoptic format at `path`, and return that data set."""
    writer, image_root = (
        PanopticWriter(path, dataset.categories),
        path.with_name(f"{path.stem}_images"),
    )
    sizes = [read_image_size(image_path) for image_path in dataset.list_image_paths()]
    tiles = [list(iter_tiles(size, tile_size)) for size in sizes]
    stems = [
        f"{index}_{n}" for index, image_tiles in enumerate(tiles) for n in range(len(image_tiles))
    ]
    output_paths = [*writer.list_paths(stems), *(image_root / f"{stem}.png" for stem in stems)]
    entries: list[EncodedAnnotation] = []
    with OutputSet(path.parent, "learn", output_paths, scope=path.stem).replace_files():
        for index in create_progress_bar(range(len(dataset)), "cutting tiles"):
            image, id_map = dataset.read_sample(index)
            segments = dataset.get_segments(index).list_records()
            for tile in tiles[index]:
                stem = stems[len(entries)]
                pixels, ids = pad_to_square(image[tile.window], id_map[tile.window], tile_size)
                write_image(image_root / f"{stem}.png", pixels)
                entries.append(writer.write_png(stem, f"{stem}.png", stem, ids, segments))
        writer.write_json(entries)
    tiled_dataset = load_panoptic_dataset(path, image_root)
    negative_ids = frozenset(
        f"{index}_{n}"
        for index in dataset.list_negative_indices()
        for n in range(len(tiles[index]))
    )
    return replace(
        tiled_dataset,
        is_fully_annotated=dataset.is_fully_annotated,
        negative_ids=negative_ids,
        report=dataset.report,
    )
