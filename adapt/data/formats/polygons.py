"""Conversion of id maps to simplified polygons, in coordinates of pixel corners."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

from adapt.structures import Size
from adapt.utils.image_io import IdMap

Ring = NDArray[np.int32]  # [N, 2] x and y; the last point connects to the first
Polygon = list[Ring]  # the outline of a connected region, followed by those of its holes

TOLERANCES = 4.0, 2.0, 1.4, 1.0, 0.75  # in pixels; at 0.7, every step of a diagonal edge remains
MAX_RELATIVE_ERROR = 0.03  # the pixels that simplification may change, over a segment's area
MAX_SPECK_AREA = 32  # in pixels; such parts and holes are removed if that limit allows


def trace_segments(id_map: IdMap) -> dict[int, list[Polygon]]:
    """Return the simplified parts of each segment of `id_map` [H, W], by its id other than 0."""
    from rasterio.features import shapes  # slow to import

    parts_by_id = defaultdict(list)
    for geometry, segment_id in shapes(id_map, id_map != 0, connectivity=8):
        rings = [np.array(points[:-1], np.int32) for points in geometry["coordinates"]]
        parts_by_id[int(segment_id)].append(rings)
    size = id_map.shape[0], id_map.shape[1]
    return {segment_id: _simplify_parts(parts, size) for segment_id, parts in parts_by_id.items()}


def join_rings(rings: Sequence[Ring]) -> Ring:
    """Return one ring that fills the same pixels as `rings` do under the even-odd rule.

    Each further ring is spliced in through a connection of zero width between the nearest points.
    """
    from scipy.spatial import KDTree  # slow to import

    joined, *others = rings
    for ring in others:
        distances, indices = KDTree(ring).query(joined)
        index = int(distances.argmin())
        ring = np.roll(ring, -indices[index], axis=0)
        joined = np.concatenate([joined[: index + 1], ring, ring[:1], joined[index:]])
    return joined


def _simplify_parts(parts: list[Polygon], size: Size) -> list[Polygon]:
    """Return `parts` at the largest tolerance within `MAX_RELATIVE_ERROR`, or else unchanged."""
    rings = [ring for part in parts for ring in part]
    masks = _encode_rings(rings, size)
    area = sum(cv2.contourArea(p[0]) - sum(map(cv2.contourArea, p[1:])) for p in parts)
    for speck_area, tolerance in product((MAX_SPECK_AREA, 0), TOLERANCES):
        simplified = [[_simplify_ring(r, tolerance, speck_area) for r in part] for part in parts]
        new_masks = _encode_rings([ring for part in simplified for ring in part], size)
        error = sum(
            int(rle.area(rle.merge(pair))) - int(rle.area(rle.merge(pair, intersect=True)))
            for pair in map(list, zip(masks, new_masks, strict=True))
        )
        if error <= MAX_RELATIVE_ERROR * area:
            return [[r for r in part if len(r) >= 3] for part in simplified if len(part[0]) >= 3]
    return parts


def _simplify_ring(ring: Ring, tolerance: float, speck_area: int) -> Ring:
    if cv2.contourArea(ring) <= speck_area:
        return ring[:0]
    return np.asarray(cv2.approxPolyDP(ring, tolerance, closed=True)[:, 0], np.int32)


def _encode_rings(rings: Sequence[Ring], size: Size) -> list[Any]:
    """Return the RLE of each filled ring. pycocotools would parse 2 points as a box."""
    polygons = [ring.ravel().tolist() if len(ring) >= 3 else [0] * 6 for ring in rings]
    return list(rle.frPyObjects(polygons, *size))
