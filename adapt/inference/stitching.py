"""The merge of the segmentations of overlapping tiles into one for the whole image.

An image above `MAX_PIXELS` gets int16 maps where their values allow it, and no full-size temporary.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from adapt.data.formats.panoptic_writer import compute_areas_and_boxes
from adapt.data.labels.tiling import Tile
from adapt.inference.outputs import Segment, Segmentation
from adapt.utils.allocator import release_free_memory
from adapt.utils.image_io import MAX_PIXELS, IdMap, RGBImage, run_length_encode, split_into_strips

MIN_SEAM_IOU = 0.5  # in the overlap of two tiles, for their segments to be one object
REDUCED_PIXELS = 2**24  # the size at which an image above `MAX_PIXELS` is segmented as a whole


class _EncodedRegion(NamedTuple):
    """A run-length encoded rectangle of a map."""

    region: tuple[slice, slice]
    values: NDArray[Any]
    lengths: NDArray[np.intp]


def stitch_tiles(image: RGBImage, results: Iterable[tuple[Tile, Segmentation]]) -> Segmentation:
    """Return the segmentation of `image` [H, W, 3], from those of its tiles in row-major order.

    Each pixel takes the prediction of the nearest tile. Things are joined where two tiles agree on
    them, and each stuff class is one segment.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    id_regions, semantic_regions = [], []  # the maps' dtypes are known only after the last tile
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
        id_regions.append(_encode_core(tile_ids, tile))
        if result.semantic is not None:
            semantic_regions.append(_encode_core(result.semantic, tile))
    new_ids, merged_segments = _merge_groups(segments, groups.subsets())
    id_map = _decode_regions(image, [r._replace(values=new_ids[r.values]) for r in id_regions])
    semantic = _decode_regions(image, semantic_regions) if semantic_regions else None
    return Segmentation(image, id_map, _measure_segments(id_map, merged_segments), semantic)


def overlay_results(below: Segmentation, above: Segmentation) -> Segmentation:
    """Return the segments of two results of one image, in which those of `above` hide others.

    The maps of `below` are overwritten.
    """
    offset = max((s.id for s in below.segments), default=0)
    segments = {s.id: s for s in below.segments} | {offset + s.id: s for s in above.segments}
    groups: dict[object, set[int]] = defaultdict(set)
    for segment_id, segment in segments.items():
        groups[segment_id if segment.is_thing else ("stuff", segment.category_id)].add(segment_id)
    new_ids, merged_segments = _merge_groups(segments, groups.values())
    id_map, semantic = below.ids.astype(_select_dtype(below.image, [new_ids]), copy=False), None
    if below.semantic is not None and above.semantic is not None:
        semantic = below.semantic.astype(np.result_type(below.semantic, above.semantic), copy=False)
    for rows in split_into_strips(id_map.shape):
        above_ids = above.ids[rows].astype(np.int32)
        id_map[rows] = new_ids[np.where(above_ids > 0, above_ids + offset, below.ids[rows])]
        if semantic is not None and above.semantic is not None:
            np.copyto(semantic[rows], above.semantic[rows], where=above_ids > 0)
    return Segmentation(below.image, id_map, _measure_segments(id_map, merged_segments), semantic)


def reduce_large_image(image: RGBImage) -> RGBImage:
    """Return `image`, resized to `REDUCED_PIXELS` if it exceeds `MAX_PIXELS`."""
    if not _is_large(image):
        return image
    scale = (REDUCED_PIXELS / (image.shape[0] * image.shape[1])) ** 0.5
    size = [max(1, round(scale * length)) for length in image.shape[1::-1]]
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA))


def enlarge_result(result: Segmentation, image: RGBImage) -> Segmentation:
    """Return the `result` of `reduce_large_image(image)` at the size of `image`."""
    if not _is_large(image):
        return result
    row_indices, column_indices = (
        ((np.arange(length) + 0.5) * reduced_length / length).astype(np.intp)
        for length, reduced_length in zip(image.shape[:2], result.ids.shape, strict=True)
    )

    def enlarge_map(values: NDArray[Any]) -> NDArray[Any]:
        output = _allocate_map(image, [values])
        for rows in split_into_strips(image.shape):
            output[rows] = values[row_indices[rows]].take(column_indices, axis=1)
        return output

    id_map = enlarge_map(result.ids)
    semantic = None if result.semantic is None else enlarge_map(result.semantic)
    return Segmentation(image, id_map, _measure_segments(id_map, result.segments), semantic)


def _is_large(image: RGBImage) -> bool:
    return image.shape[0] * image.shape[1] > MAX_PIXELS


def _select_dtype(image: RGBImage, arrays: Sequence[NDArray[Any]]) -> np.dtype[Any]:
    """Return the dtype of a map of `image` that holds the values of `arrays`."""
    if _is_large(image) and all(a.min() >= -(2**15) and a.max() < 2**15 for a in arrays):
        return np.dtype(np.int16)
    return arrays[0].dtype


def _allocate_map(image: RGBImage, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if _is_large(image):
        release_free_memory()  # such as the decoder's copy of the image
    return np.empty(image.shape[:2], _select_dtype(image, arrays))


def _encode_core(values: NDArray[Any], tile: Tile) -> _EncodedRegion:
    core = np.ascontiguousarray(_crop_to_region(values, tile, tile.core))
    run_starts, run_lengths = run_length_encode(core)
    return _EncodedRegion(tile.core, core.ravel()[run_starts], run_lengths)


def _decode_regions(image: RGBImage, regions: Sequence[_EncodedRegion]) -> NDArray[Any]:
    """Return the map [H, W] of `image`, which `regions` partition."""
    output = _allocate_map(image, [region.values for region in regions])
    for region, values, lengths in regions:
        output[region] = values.repeat(lengths).reshape(output[region].shape)
    return output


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
    segments: dict[int, Segment], groups: Iterable[set[int]]
) -> tuple[NDArray[np.int32], list[Segment]]:
    """Return a table from each segment's id to its group's, and one segment for each group."""
    new_ids, merged = np.zeros(max(segments, default=0) + 1, np.int32), []
    for new_id, group in enumerate(groups, 1):
        new_ids[list(group)] = new_id
        merged.append(replace(max((segments[i] for i in group), key=lambda s: s.score), id=new_id))
    return new_ids, merged


def _measure_segments(id_map: IdMap, segments: Sequence[Segment]) -> list[Segment]:
    """Return the `segments` that have pixels in `id_map`, with their areas and boxes in it."""
    geometries = compute_areas_and_boxes(id_map, [segment.id for segment in segments])
    return [
        replace(s, **geometry)
        for s, geometry in zip(segments, geometries, strict=True)
        if geometry["area"]
    ]
