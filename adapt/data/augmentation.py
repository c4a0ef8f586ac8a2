"""Mask2Former's training augmentations. Only the crop region is resized, to save time."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from detectron2.config import CfgNode, configurable
from PIL import Image

from adapt.structures import Size
from adapt.utils.image_io import IdMap, RGBImage

PAD_VALUE = 128


class TrainAugmentation:
    """Rescale, crop, jitter colors, flip, and pad to a square."""

    @configurable
    def __init__(
        self,
        *,
        crop_size: int,
        min_sizes: Sequence[int] = (),
        max_size: int = 0,
        scale_range: tuple[float, float] = (1.0, 1.0),
        use_color_jitter: bool = False,
        use_flip: bool = False,
    ) -> None:
        self.crop_size, self.scale_range = crop_size, scale_range
        self.min_sizes, self.max_size = min_sizes, max_size
        self.use_color_jitter, self.use_flip = use_color_jitter, use_flip

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "crop_size": cfg.INPUT.IMAGE_SIZE,
            "min_sizes": cfg.INPUT.MIN_SIZE_TRAIN,
            "max_size": cfg.INPUT.MAX_SIZE_TRAIN,
            "scale_range": (cfg.INPUT.MIN_SCALE, cfg.INPUT.MAX_SCALE),
            "use_color_jitter": cfg.INPUT.COLOR_AUG_SSD,
            "use_flip": cfg.INPUT.RANDOM_FLIP == "horizontal",
        }

    def __call__(
        self,
        image: RGBImage,
        id_map: IdMap,
        rng: np.random.Generator,
        should_flip: bool | None = None,
    ) -> tuple[RGBImage, IdMap]:
        """Augment an [H, W, 3] `image` and its [H, W] `id_map`, to `crop_size` x `crop_size`.

        If flipping is enabled, `should_flip` replaces its random choice.
        """
        size = id_map.shape[0], id_map.shape[1]
        if self.min_sizes:
            scaled_size = get_resized_shape(size, int(rng.choice(self.min_sizes)), self.max_size)
        else:
            scaled_size = _scale_size(
                size, self.crop_size * rng.uniform(*self.scale_range) / max(size)
            )
        height, width = (min(length, self.crop_size) for length in scaled_size)
        top = rng.integers(scaled_size[0] - height + 1)
        left = rng.integers(scaled_size[1] - width + 1)

        def get_source_coordinates(start: Any, length: int, axis: int) -> Any:
            """Return the source coordinates of the crop's pixel edges and centers on `axis`."""
            return (start + np.arange(2 * length + 1) / 2) * size[axis] / scaled_size[axis]

        y, x = get_source_coordinates(top, height, 0), get_source_coordinates(left, width, 1)
        image = resize_image(image, (height, width), box=(x[0], y[0], x[-1], y[-1]))
        rows, columns = y[1::2].astype(int), x[1::2].astype(int)
        if self.use_color_jitter:
            image = jitter_colors(image, rng)
        if self.use_flip and (rng.random() < 0.5 if should_flip is None else should_flip):
            image, columns = np.asarray(cv2.flip(image, 1)), columns[::-1]
        id_map = id_map.take(rows, axis=0).take(columns, axis=1)
        return pad_to_square(image, id_map, self.crop_size)


def pad_to_square(image: RGBImage, id_map: IdMap, size: int) -> tuple[RGBImage, IdMap]:
    """Pad `image` [H, W, 3] with gray and `id_map` [H, W] with void, at the bottom and right."""
    border = 0, size - id_map.shape[0], 0, size - id_map.shape[1], cv2.BORDER_CONSTANT
    return (
        np.asarray(cv2.copyMakeBorder(image, *border, value=(PAD_VALUE,) * 3)),
        np.asarray(cv2.copyMakeBorder(id_map, *border, value=(0,))),
    )


def get_resized_shape(size: Size, min_size: int, max_size: int) -> Size:
    """Return `size` scaled to a short edge of `min_size`, with the long edge at most `max_size`."""
    return _scale_size(size, min(min_size / min(size), max_size / max(size)))


def resize_image(image: RGBImage, size: Size, box: tuple[float, ...] | None = None) -> RGBImage:
    """Resize `image`, or its region `box`, with Pillow's bilinear filter, as in Detectron2."""
    resized = Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR, box)  # type: ignore[arg-type]
    return np.array(resized)


def jitter_colors(image: RGBImage, rng: np.random.Generator) -> RGBImage:
    """Apply SSD's brightness, contrast, saturation and hue jitter, each with probability 0.5."""
    has_brightness, has_contrast, has_saturation, has_hue, is_contrast_first = rng.random(5) < 0.5
    levels = np.arange(256)

    def build_lut(values: Any) -> RGBImage:
        return np.clip(values, 0, 255).astype(np.uint8)

    brightness_lut = build_lut(levels + has_brightness * rng.uniform(-32, 32))
    contrast_lut = build_lut(levels * (rng.uniform(0.5, 1.5) if has_contrast else 1))
    if not (has_saturation or has_hue):
        return np.asarray(cv2.LUT(image, contrast_lut[brightness_lut]))
    hues = (levels + has_hue * rng.integers(-18, 19)) % 180
    saturations = levels * (rng.uniform(0.5, 1.5) if has_saturation else 1)
    hsv = cv2.cvtColor(
        cv2.LUT(image, contrast_lut[brightness_lut] if is_contrast_first else brightness_lut),
        cv2.COLOR_RGB2HSV,
    )
    hsv = cv2.LUT(hsv, build_lut(np.stack([hues, saturations, levels], axis=-1))[None])
    rgb = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    return np.asarray(rgb if is_contrast_first else cv2.LUT(rgb, contrast_lut))


def _scale_size(size: Size, factor: float) -> Size:
    return max(1, int(size[0] * factor + 0.5)), max(1, int(size[1] * factor + 0.5))
