"""The result types of `Predictor`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as rle

from adapt.utils.image_io import IdMap, RGBImage
from adapt.utils.visualizer import SegmentStyle, draw_overlay

VOID_CATEGORY_ID = -1  # in `Segmentation.semantic`; a PNG stores it as white


@dataclass(frozen=True)
class Segment:
    id: int  # its value in `Segmentation.ids`
    name: str
    category_id: int
    is_thing: bool
    score: float
    area: int
    bbox: list[int]  # x, y, width, height
    color: list[int] = field(repr=False)


@dataclass(frozen=True)
class Instance:
    """An instance of a thing class. Its mask may overlap those of other instances."""

    name: str
    category_id: int
    score: float
    segmentation: dict[str, Any] = field(repr=False)  # COCO's RLE

    @property
    def mask(self) -> NDArray[np.bool_]:
        return np.asarray(rle.decode(self.segmentation), bool)


@dataclass(frozen=True)
class Segmentation:
    """The result for one image. All maps are [H, W], its size after EXIF orientation."""

    image: RGBImage = field(repr=False)
    ids: IdMap = field(repr=False)  # 0 where there is no segment
    segments: list[Segment]
    semantic: NDArray[np.int32] | None = field(default=None, repr=False)  # category ids
    instances: list[Instance] | None = None

    def mask(self, segment: Segment) -> NDArray[np.bool_]:
        """Return the binary mask [H, W] of `segment`."""
        return np.equal(self.ids, segment.id)

    def draw(self, longest_side: int | None = None) -> Image.Image:
        """Return the image with the segments overlaid, resized to `longest_side` pixels.

        The default is the image's longest side clamped to [640, 2048], which keeps labels legible.
        """
        styles = [SegmentStyle(s.id, s.color, f"{s.name} {s.score:.0%}") for s in self.segments]
        output_size = longest_side or min(max(*self.ids.shape, 640), 2048)
        return draw_overlay(self.image, self.ids, styles, output_size)
