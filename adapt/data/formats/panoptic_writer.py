"""Output of segmentations in COCO panoptic format."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import msgspec
import numpy as np

from adapt.categories import Category
from adapt.utils.file_io import open_atomic
from adapt.utils.image_io import (
    IdMap,
    find_indices,
    run_length_encode,
    split_into_strips,
    write_id_map,
)


class EncodedAnnotation(NamedTuple):
    """The JSON entries of an image, serialized early to reduce memory use."""

    image: msgspec.Raw
    annotation: msgspec.Raw


class PanopticWriter:
    """Writes a JSON file, and PNGs in the directory with the same stem."""

    def __init__(self, path: Path, categories: Sequence[Category]) -> None:
        self.path, self.categories = path, categories

    def get_png_path(self, stem: str) -> Path:
        return self.path.with_suffix("") / f"{stem}.png"

    def list_paths(self, stems: Iterable[str]) -> list[Path]:
        """Return the JSON path, followed by the PNG path of each of `stems`."""
        return [self.path, *map(self.get_png_path, stems)]

    def remove_stale_json(self) -> None:
        """Delete the existing JSON file, which becomes stale once its PNGs are overwritten."""
        self.path.unlink(missing_ok=True)

    def write_png(
        self,
        image_id: int | str,
        image_name: str,
        stem: str,
        id_map: IdMap,
        segments: Sequence[dict[str, Any]],
    ) -> EncodedAnnotation:
        """Write the [H, W] `id_map` as `stem`.png, and return the entries for `write_json`.

        Each of `segments` requires `id` and `category_id`. Segments with zero area are omitted.
        """
        write_id_map(self.get_png_path(stem), id_map)
        areas_and_boxes = compute_areas_and_boxes(id_map, [segment["id"] for segment in segments])
        segments_info = [
            {"iscrowd": 0, **area_and_box, **segment}
            for segment, area_and_box in zip(segments, areas_and_boxes, strict=True)
        ]
        segments_info = [segment for segment in segments_info if segment["area"]]
        image = {
            "id": image_id,
            "file_name": image_name,
            "height": len(id_map),
            "width": id_map.shape[1],
        }
        annotation = {
            "image_id": image_id,
            "file_name": f"{stem}.png",
            "segments_info": segments_info,
        }
        return EncodedAnnotation(*(msgspec.Raw(json.dumps(part)) for part in (image, annotation)))

    def write_json(self, entries: Sequence[EncodedAnnotation]) -> None:
        images, annotations = [e.image for e in entries], [e.annotation for e in entries]
        categories = msgspec.Raw(json.dumps(self.categories))
        contents = {"images": images, "annotations": annotations, "categories": categories}
        with open_atomic(self.path) as stream:
            stream.write(msgspec.json.encode(contents))


def compute_areas_and_boxes(id_map: IdMap, segment_ids: Sequence[int]) -> list[dict[str, Any]]:
    """Return the `area` and `bbox` (x, y, width, height) of each of `segment_ids` in `id_map`."""
    num_rows = len(segment_ids) + 1  # the last row accumulates all other ids
    keys, width = np.array(segment_ids, np.int64), id_map.shape[1]
    min_xy, max_xy = np.full((num_rows, 2), id_map.size), np.full((num_rows, 2), -1)
    areas = np.zeros(num_rows, int)
    for strip in split_into_strips(id_map.shape):
        run_starts, run_lengths = run_length_encode(id_map[strip])
        rows = find_indices(id_map[strip].ravel()[run_starts], keys)
        run_starts += strip.start * width
        start_y, start_x = np.divmod(run_starts, width)
        end_y, end_x = np.divmod(run_starts + run_lengths - 1, width)
        is_wrapped = start_y < end_y  # a run over several rows includes x = 0 and x = width - 1
        np.minimum.at(min_xy[:, 0], rows, np.where(is_wrapped, 0, start_x))
        np.minimum.at(min_xy[:, 1], rows, start_y)
        np.maximum.at(max_xy[:, 0], rows, np.where(is_wrapped, width - 1, end_x))
        np.maximum.at(max_xy[:, 1], rows, end_y)
        areas += np.bincount(rows, run_lengths, num_rows).astype(int)
    boxes = np.hstack([min_xy, max_xy - min_xy + 1]) * (areas[:, None] > 0)
    return [
        {"area": area, "bbox": box}
        for area, box in zip(areas[:-1].tolist(), boxes[:-1].tolist(), strict=True)
    ]


def deduplicate_stems(names: Iterable[str | Path]) -> list[str]:
    """Return the stem of each of `names`, with a numeric suffix on case-insensitive duplicates."""
    stems = [PurePath(name).stem for name in names]
    reserved_stems = {stem.casefold() for stem in stems}
    stem_counts: Counter[str] = Counter()
    for index, stem in enumerate(stems):
        key = stem.casefold()
        stem_counts[key] += 1
        if stem_counts[key] > 1:
            while (unique_stem := f"{stem}-{stem_counts[key]}").casefold() in reserved_stems:
                stem_counts[key] += 1
            reserved_stems.add(unique_stem.casefold())
            stems[index] = unique_stem
    return stems
