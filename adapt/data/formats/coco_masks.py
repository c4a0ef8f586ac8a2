"""Validation and encoding of COCO polygons and RLEs, which pycocotools' C code does not check."""

from itertools import chain
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

from adapt.errors import InputError

# pycocotools allocates about 100 bytes per pixel of outline, and merges polygons in quadratic time.
MAX_OUTLINE_LENGTH = 1_000_000  # pixels per annotation
MAX_IMAGE_OUTLINE_LENGTH = 10_000_000
MAX_POLYGONS = 2_000  # per annotation
MAX_NORMALIZED_COORDINATE = 1.5  # normalized polygons can extend beyond the image border


class RLEMask(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


Segmentation = list[list[float] | float] | RLEMask  # some tools write a polygon as a flat list


class MaskEncoder:
    """Encodes the segmentations of an image as compressed RLEs.

    Args:
        size: The image's height and width.
        scale: The scale factors for the x and y coordinates of polygons.
    """

    def __init__(self, size: tuple[int, int], scale: tuple[float, float] = (1, 1)) -> None:
        self.size, self.scale = size, np.array(scale)
        self.total_outline_length = 0.0

    def encode(self, segmentation: Segmentation, source: str) -> Any:
        """Return the RLE of `segmentation`, or raise an `InputError` that names `source`."""
        if isinstance(segmentation, RLEMask):
            return self._encode_rle(segmentation, source)
        polygons: Any = segmentation
        if (part_types := set(map(type, segmentation))) == {float}:
            polygons = [segmentation]
        elif float in part_types:
            raise InputError(f"{source} mixes numbers and polygons in its `segmentation`")
        if len(polygons) > MAX_POLYGONS:
            raise InputError(f"{source} exceeds the limit of {MAX_POLYGONS} polygons")
        if any(len(polygon) % 2 for polygon in polygons):
            raise InputError(f"{source} has a polygon with an odd number of coordinates")
        # Drop degenerate polygons of fewer than 3 points, which pycocotools would parse as boxes.
        polygons = [polygon for polygon in polygons if len(polygon) >= 6] or [[0.0] * 6]
        if (self.scale != 1).any():
            polygons = [(np.reshape(p, (-1, 2)) * self.scale).ravel().tolist() for p in polygons]
        self._validate_polygons(polygons, source)
        return rle.merge(rle.frPyObjects(polygons, *self.size))

    def _validate_polygons(self, polygons: list[list[float]], source: str) -> None:
        # Each polygon is followed by its first point, which closes it. Shape: [N, 2].
        points = np.fromiter(chain.from_iterable(p + p[:2] for p in polygons), float).reshape(-1, 2)
        max_coordinate = np.abs(points).max()
        if not np.isfinite(max_coordinate):
            raise InputError(f"{source} has a polygon with a NaN or infinite coordinate")
        if max_coordinate > 4 * max(self.size):
            raise InputError(f"{source} has a polygon far outside the image, at {max_coordinate:g}")
        if 0 < max_coordinate <= MAX_NORMALIZED_COORDINATE * self.scale.max() < min(self.size):
            raise InputError(
                f"{source} has coordinates of at most {max_coordinate:g}, which are normalized "
                "and not in pixels; multiply x by the image's width and y by its height"
            )
        edge_lengths = np.abs(points[1:] - points[:-1]).max(axis=1)
        last_point_indices = (
            np.cumsum([len(polygon) // 2 + 1 for polygon in polygons[:-1]], dtype=int) - 1
        )
        edge_lengths[last_point_indices] = 0  # these edges connect consecutive polygons
        outline_length = edge_lengths.sum()
        self.total_outline_length += outline_length
        if (
            outline_length > MAX_OUTLINE_LENGTH
            or self.total_outline_length > MAX_IMAGE_OUTLINE_LENGTH
        ):
            raise InputError(
                f"{source} exceeds the limit on polygon outlines: {MAX_OUTLINE_LENGTH:,} pixels "
                f"per annotation and {MAX_IMAGE_OUTLINE_LENGTH:,} per image"
            )

    def _encode_rle(self, rle_mask: RLEMask, source: str) -> Any:
        height, width = self.size
        error_prefix = f"{source} has an RLE mask that does not match its {width} x {height} image"
        if rle_mask.size != self.size:
            raise InputError(f"{error_prefix}: its `size` is {list(rle_mask.size)}")
        is_compressed = isinstance(rle_mask.counts, str)
        counts = (
            _decode_counts(rle_mask.counts).tolist()
            if isinstance(rle_mask.counts, str)
            else rle_mask.counts
        )
        if not counts or min(counts) < 0:
            raise InputError(f"{error_prefix}: its `counts` are corrupt")
        if sum(counts) != height * width:
            raise InputError(f"{error_prefix}: its `counts` sum to {sum(counts)} pixels")
        encoded = {"size": [height, width], "counts": rle_mask.counts}
        return encoded if is_compressed else rle.frPyObjects(encoded, height, width)


def list_runs(encoded_mask: Any) -> NDArray[np.int64]:
    """Return the start and end [N, 2] of each foreground run, as column-major pixel indices."""
    counts = encoded_mask["counts"]
    boundaries = _decode_counts(counts if isinstance(counts, str) else counts.decode()).cumsum()
    return boundaries[: len(boundaries) // 2 * 2].reshape(-1, 2)


def encode_patch(patch: NDArray[np.bool_], top: int, left: int, size: tuple[int, int]) -> RLEMask:
    """Return the mask of an image of `size` that is empty except for `patch` at `top`, `left`."""
    height, width = size
    patch = patch[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)]
    columns, rows = np.diff(patch.T, axis=1, prepend=False, append=False).nonzero()
    boundaries = (columns + max(0, left)) * height + rows + max(0, top)
    return RLEMask(size, np.diff(boundaries, prepend=0, append=height * width).tolist())


def _decode_counts(text: str) -> NDArray[np.int64]:
    """Return the run lengths of a compressed RLE, or an empty array if `text` is malformed.

    Each character encodes 5 bits of a signed value and a continuation bit. From index 3 on, value
    i is the difference between run lengths i and i - 2.
    """
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes.min() < 0 or codes.max() >= 64 or codes[-1] & 32:
        return np.empty(0, np.int64)
    ends = np.flatnonzero(codes < 32)
    code_lengths = np.diff(ends, prepend=-1)
    if code_lengths.max() > 6:  # 30 bits suffice for every image within the size limit
        return np.empty(0, np.int64)
    code_starts = ends + 1 - code_lengths
    shifts = 5 * (np.arange(len(codes)) - np.repeat(code_starts, code_lengths))
    counts = np.add.reduceat((codes & 31) << shifts, code_starts) - (
        (codes[ends] >> 4) << 5 * code_lengths
    )
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts
