"""Rendering of a panoptic id map as an overlay on its image."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from adapt.categories import normalize_name
from adapt.utils.image_io import IdMap, RGBImage, find_indices

OPACITY = 0.6


class SegmentStyle(NamedTuple):
    """The color and text label of a segment."""

    id: int
    color: Sequence[int]
    label: str


def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's copy of DejaVu Sans. Pillow's built-in font has no accented letters."""
    spec = find_spec("matplotlib")  # locates the package without the cost of importing it
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def draw_overlay(
    image: RGBImage, id_map: IdMap, styles: Sequence[SegmentStyle], max_size: int
) -> Image.Image:
    """Return `image` with each segment in `styles` colored, outlined and labelled.

    Args:
        image: [H, W, 3] RGB.
        id_map: [H, W] segment ids. Pixels whose id is not in `styles` are darkened.
        styles: The segments to draw.
        max_size: The length of the output's long edge, in pixels.
    """
    scale = max_size / max(id_map.shape)
    size = max(1, round(id_map.shape[1] * scale)), max(1, round(id_map.shape[0] * scale))
    overlay = cv2.resize(
        image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    )
    id_map = np.asarray(cv2.resize(id_map, size, interpolation=cv2.INTER_NEAREST_EXACT), np.int32)
    segment_ids = np.array([style.id for style in styles], np.int64)
    style_indices = find_indices(id_map, segment_ids).astype(np.uint16)

    palette = np.array([*(style.color for style in styles), (0, 0, 0)], np.uint8)
    overlay = cv2.addWeighted(overlay, 1 - OPACITY, palette.take(style_indices, axis=0), OPACITY, 0)
    is_edge = cv2.morphologyEx(style_indices, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) > 0
    overlay[is_edge] = 255

    canvas = Image.fromarray(overlay)
    draw, font = ImageDraw.Draw(canvas), load_font(max(11, max_size // 70))
    # Labels are centered on the distance transform's maximum, which is always inside the segment.
    is_interior = np.pad(~is_edge[1:-1, 1:-1], 1).astype(np.uint8)[: size[1], : size[0]]
    distances = cv2.distanceTransform(is_interior, cv2.DIST_L2, 3).ravel()
    max_distances = np.zeros(len(styles) + 1, np.float32)
    np.maximum.at(max_distances, style_indices.ravel(), distances)
    peak_indices = np.flatnonzero(distances == max_distances[style_indices.ravel()])
    for index, style in enumerate(styles):
        if max_distances[index] >= max_size / 200:  # a label would occlude a smaller segment
            segment_peaks = peak_indices[style_indices.flat[peak_indices] == index]
            y, x = divmod(int(segment_peaks[len(segment_peaks) // 2]), size[0])
            label = normalize_name(style.label)
            half_width = draw.textlength(label, font) / 2
            position = min(max(x, half_width), size[0] - half_width), y
            draw.text(position, label, "white", font, "mm", stroke_width=1, stroke_fill="black")
    return canvas
