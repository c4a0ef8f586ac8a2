"""Decoding of a PNG mask to one integer per pixel, and detection of anti-aliased edges."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from adapt.errors import InputError
from adapt.utils.image_io import (
    IdMap,
    read_class_map,
    read_image,
    read_image_mode,
    read_label_image,
    run_length_encode,
)

COLOR_FLAG = 1 << 24  # a value with this bit is a color, with red in bits 16 to 23
# Between touching instances, only the few pixels at a junction are on a ramp.
MAX_RAMP_FRACTION = 0.3
MIN_EDGE_VALUE_COUNT = 6
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def pack_color(color: Sequence[int]) -> int:
    red, green, blue = color
    return COLOR_FLAG | red << 16 | green << 8 | blue


def describe_value(value: int) -> str:
    if value & COLOR_FLAG:
        return f"color {value >> 16 & 255},{value >> 8 & 255},{value & 255}"
    return f"value {value}"


def read_mask(path: Path, uses_colors: bool = False) -> IdMap:
    """Return the [H, W] gray levels, palette indices or packed colors. Transparent pixels are 0.

    With `uses_colors`, every pixel of an RGB or palette PNG is a color. Otherwise a palette PNG
    has indices, and the gray pixels of an RGB PNG are gray levels.
    """
    mode = read_image_mode(path)
    if mode == "P" and uses_colors:
        pixels = read_image(path)
    elif mode in ("RGB", "RGBA", "LA"):
        pixels = read_label_image(path)
    else:
        values = read_class_map(path).astype(np.int32)
        if mode == "P" and values.max() == 1:
            _check_binary_palette(path, values)
        return values * 255 if mode == "1" and uses_colors else values
    if mode == "LA":
        values = pixels[..., 0].astype(np.int32)
    else:
        colors = np.asarray(cv2.cvtColor(pixels[..., :3], cv2.COLOR_RGB2BGRA)).view(np.int32)
        values = colors[..., 0] & 0xFFFFFF | COLOR_FLAG
        if not uses_colors:
            levels = values & 255
            np.copyto(values, levels, where=values == levels * 0x010101 | COLOR_FLAG)
    if mode.endswith("A"):
        alpha = pixels[..., -1]
        if ((alpha > 0) & (alpha < alpha.max())).any():
            raise build_soft_edge_error(path)
        values *= alpha > 0
    return values


def has_soft_edges(values: IdMap) -> bool:
    """Return whether the values [H, W] fade into 0, as opposed to being instance ids."""
    run_starts, run_lengths = run_length_encode(values)
    levels = np.union1d(values.ravel()[run_starts], [0])
    if len(levels) <= 2:
        return False
    if len(levels) > 2**16 or (len(levels) < 200 and np.isin([254, 255], levels).all()):
        return True
    run_ranks = np.searchsorted(levels, values.ravel()[run_starts]).astype(np.uint16)
    ranks = np.repeat(run_ranks, run_lengths).reshape(values.shape)
    lowest, highest = cv2.erode(ranks, _CROSS), cv2.dilate(ranks, _CROSS)
    is_outline = (ranks > 0) & (lowest == 0)
    if (is_outline & (highest > ranks)).sum() > MAX_RAMP_FRACTION * is_outline.sum() > 0:
        return True
    # Compression noise and wide blurs have many values without an interior, beside other values.
    is_beside_other = (highest > ranks) | ((lowest > 0) & (lowest < ranks))
    areas, interior_areas, touching_areas = (
        np.bincount(pixels, minlength=len(levels))[1:]
        for pixels in (ranks.ravel(), ranks[lowest == highest], ranks[is_beside_other])
    )
    edge_count = ((interior_areas == 0) & (2 * touching_areas > areas)).sum()
    has_consecutive_ids = levels[-1] == len(levels) - 1 != 255
    min_count = max(MIN_EDGE_VALUE_COUNT, len(levels) / 2)
    return bool(edge_count >= min_count and not has_consecutive_ids)


def build_soft_edge_error(path: Path) -> InputError:
    return InputError(
        f"{path} has intermediate values at its edges, as after anti-aliasing, resizing or JPEG "
        "compression; threshold it, or export it again with hard edges"
    )


def _check_binary_palette(path: Path, indices: IdMap) -> None:
    """Reject the palette [white, black], which PNG optimizers give black and white masks."""
    if np.array_equal(read_image(path), np.dstack([255 - 255 * indices] * 3)) and not indices.all():
        raise InputError(
            f"{path} has white at the palette index 0 and black at 1, so its objects may be the "
            "white or the black pixels; save it in grayscale"
        )
