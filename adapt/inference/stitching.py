"""The merge of the segmentations of overlapping tiles into one for the whole image."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from adapt.data.formats.panoptic_writer import compute_areas_and_boxes
from adapt.data.labels.tiling import Tile
from adapt.inference.outputs import Segment, Segmentation
from adapt.utils.image_io import IdMap, RGBImage, run_length_encode

MIN_SEAM_IOU = 0.5  # in the overlap of two tiles, for their segments to be one object
CHUNK_PIXELS = 2**24


def stitch_tiles(image: RGBImage, results: Iterable[tuple[Tile, Segmentation]]) -> Segmentation:
    """Return the segmentation of `image` [H, W, 3], from those of its tiles in row-major order.

    Each pixel takes the prediction of the nearest tile. Things are joined where two tiles agree on
    them, and each stuff class is one segment.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    id_map, semantic = np.zeros(image.shape[:2], np.int32), None
    segments: dict[int, Segment] = {}
    groups, stuff_ids = DisjointSet(), dict[int, int]()
    neighbors: list[tuple[Tile, IdMap]] = []
    for tile, result in results:
        offset = len(segments)  # a tile's ids are 1 to n
        tile_ids = np.where(result.ids > 0, result.ids + offset, 0)
        for segment in result.segments:
            segment_id = offset + segment.id
            segments[segment_id] = segment
            groups.add(segment_id)
            if not segment.is_thing:
                groups.merge(stuff_ids.setdefault(segment.category_id, segment_id), segment_id)
        neighbors = [pair for pair in neighbors if pair[0].window[0].stop > tile.window[0].start]
        for neighbor, neighbor_ids in neighbors:
            overlaps = (
                _crop_to_region(tile_ids, tile, neighbor.window),
                _crop_to_region(neighbor_ids, neighbor, tile.window),
            )
            for segment_id, neighbor_id in match_segments(*overlaps):
                if segments[segment_id].category_id == segments[neighbor_id].category_id:
                    groups.merge(segment_id, neighbor_id)
        neighbors.append((tile, tile_ids))
        id_map[tile.core] = _crop_to_region(tile_ids, tile, tile.core)
        if result.semantic is not None:
            if semantic is None:
                semantic = np.empty(id_map.shape, result.semantic.dtype)
            semantic[tile.core] = _crop_to_region(result.semantic, tile, tile.core)
    return Segmentation(image, id_map, _merge_groups(id_map, segments, groups.subsets()), semantic)


def overlay_results(below: Segmentation, above: Segmentation) -> Segmentation:
    """Return the segments of two results of one image, in which those of `above` hide others."""
    offset, is_covered = max((s.id for s in below.segments), default=0), above.ids > 0
    id_map = np.where(is_covered, above.ids + offset, below.ids)
    segments = {s.id: s for s in below.segments} | {offset + s.id: s for s in above.segments}
    groups: dict[object, set[int]] = defaultdict(set)
    for segment_id, segment in segments.items():
        groups[segment_id if segment.is_thing else ("stuff", segment.category_id)].add(segment_id)
    semantic = below.semantic
    if semantic is not None and above.semantic is not None:
        semantic = np.where(is_covered, above.semantic, semantic)
    merged_segments = _merge_groups(id_map, segments, list(groups.values()))
    return Segmentation(below.image, id_map, merged_segments, semantic)


def _crop_to_region(values: IdMap, tile: Tile, region: tuple[slice, slice]) -> IdMap:
    """Return the part of a tile's `values` [h, w] that lies in `region` of the image."""
    rows, columns = (
        slice(max(0, part.start - window.start), max(0, part.stop - window.start))
        for part, window in zip(region, tile.window, strict=True)
    )
    return values[rows, columns]


def match_segments(tile_map: IdMap, neighbor_map: IdMap) -> list[tuple[int, int]]:
    """Return the pairs of ids whose IoU in the two equally sized maps exceeds `MIN_SEAM_IOU`."""
    if not tile_map.size:
        return []
    run_starts, run_lengths = run_length_encode(tile_map, neighbor_map)
    (tile_ids, rows), (neighbor_ids, columns) = (
        np.unique(id_map.flat[run_starts], return_inverse=True)
        for id_map in (tile_map, neighbor_map)
    )
    intersections = np.zeros((len(tile_ids), len(neighbor_ids)))
    np.add.at(intersections, (rows, columns), run_lengths)
    unions = intersections.sum(1, keepdims=True) + intersections.sum(0) - intersections
    rows, columns = np.nonzero(intersections > MIN_SEAM_IOU * unions)
    pairs = zip(tile_ids[rows].tolist(), neighbor_ids[columns].tolist(), strict=True)
    return [pair for pair in pairs if all(pair)]


def _merge_groups(
    id_map: IdMap, segments: dict[int, Segment], groups: Iterable[set[int]]
) -> list[Segment]:
    """Give each group one id in `id_map`, in place, and return the groups that have pixels."""
    new_ids, merged = np.zeros(max(segments, default=0) + 1, np.int32), []
    for new_id, group in enumerate(groups, 1):
        new_ids[list(group)] = new_id
        merged.append(replace(max((segments[i] for i in group), key=lambda s: s.score), id=new_id))
    for rows in np.array_split(id_map, 1 + id_map.size // CHUNK_PIXELS):
        rows[:] = new_ids[rows]
    geometries = compute_areas_and_boxes(id_map, [segment.id for segment in merged])
    return [
        replace(s, **geometry)
        for s, geometry in zip(merged, geometries, strict=True)
        if geometry["area"]
    ]
