"""Masks from boxes by SAM 2.1, with a cache so that each is computed once."""

import hashlib
import importlib.util
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors import SafetensorError

from adapt.checkpoint.tensor_files import resolve_model_file
from adapt.data.formats.coco_masks import RLEMask, encode_patch
from adapt.data.formats.coco_schema import Box, load_json
from adapt.data.labels.tiling import iter_tiles
from adapt.errors import InputError
from adapt.ops.dispatch import autocast_bf16
from adapt.structures import Size
from adapt.utils.env import describe_device, resolve_device
from adapt.utils.file_io import compute_file_digest, get_cache_directory, open_atomic
from adapt.utils.image_io import RGBImage, read_image

logger = logging.getLogger(__name__)
CACHE_VERSION = 1  # increment it with any change to the masks
PIXEL_MEAN, PIXEL_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
BOXES_PER_BATCH = 8  # the decoder copies the image's features for each box
WINDOW_SIZE = 1024  # of SAM's input, whose masks have a stride of 4
# A box below MIN_BOX_SIZE in that input is segmented in a window at full resolution, if the image's
# long side exceeds MIN_WINDOWED_SIZE. In a smaller image, that would add too little detail.
MIN_BOX_SIZE, MIN_WINDOWED_SIZE = 32, 1536

Window = tuple[int, int, int, int]  # left, top, right, bottom


class SamBoxSegmenter:
    """The `BoxSegmenter` of a SAM 2 model on the hub or in a directory, loaded on first use."""

    def __init__(self, model_name: str, device_name: str = "auto") -> None:
        self.model_name, self.device_name = model_name, device_name

    def check_available(self) -> None:
        if not importlib.util.find_spec("transformers"):
            raise InputError(
                "masks from boxes need transformers; install it with `pip install '.[boxes]'` in a "
                "clone, or `pip install 'transformers>=5'`"
            )
        _ = self._model_files

    def segment_boxes(self, image_path: Path, boxes: Sequence[Box]) -> list[RLEMask]:
        """Return a mask inside each of `boxes`. The cache has a file for each image and model."""
        cache_path = self._cache_directory / f"{compute_file_digest(image_path)}.json"
        masks: dict[Box, RLEMask] = {}
        if cache_path.is_file():
            masks |= load_json(cache_path, list[tuple[Box, RLEMask]], "the mask cache's")
        if missing_boxes := [box for box in dict.fromkeys(boxes) if box not in masks]:
            image = read_image(image_path)
            size = image.shape[0], image.shape[1]
            for window, window_boxes in group_boxes_by_window(missing_boxes, size).items():
                logits = self._compute_logits(image, window, window_boxes)
                for box, box_logits in zip(window_boxes, logits, strict=True):
                    masks[box] = encode_box_mask(box_logits, window, box, size)
            with open_atomic(cache_path) as stream:
                stream.write(msgspec.json.encode([*masks.items()]))
        return [masks[box] for box in boxes]

    @cached_property
    def _model_files(self) -> list[Path]:
        try:
            names = "config.json", "model.safetensors"
            paths = [resolve_model_file(self.model_name, name, prefer_cache=True) for name in names]
        except InputError as error:
            raise InputError(
                f"masks from boxes need SAM's weights: run `hf download {self.model_name} "
                f"--local-dir DIR` with network access, and pass --box-model DIR ({error})"
            ) from None
        for path in paths:
            if not path.is_file():
                raise InputError(f"--box-model {self.model_name} has no {path.name}")
        return paths

    @cached_property
    def _cache_directory(self) -> Path:
        digest = hashlib.sha256("".join(map(compute_file_digest, self._model_files)).encode())
        return get_cache_directory() / "box_masks" / f"{CACHE_VERSION}-{digest.hexdigest()[:16]}"

    @cached_property
    def _model(self) -> Any:
        import transformers  # optional, and slow to import

        # The hub's files describe the video model, of which `Sam2Model` is a part.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        device, (_, weights_path) = resolve_device(self.device_name), self._model_files
        logger.info("Making masks with %s on %s", self.model_name, describe_device(device))
        error_prefix = f"{weights_path} is not a usable SAM 2 model"
        try:
            loaded: Any = transformers.Sam2Model.from_pretrained(
                weights_path.parent, dtype=torch.float32, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{error_prefix}: {str(error).splitlines()[0]}") from None
        model, info = loaded
        if info["missing_keys"]:  # transformers would leave them random
            raise InputError(f"{error_prefix}: it lacks {min(info['missing_keys'])}")
        return model.to(device).eval()

    @torch.inference_mode()
    def _compute_logits(
        self, image: RGBImage, window: Window, boxes: Sequence[Box]
    ) -> list[NDArray[np.float32]]:
        """Return each box's mask logits [h, w], which cover `window` of `image` [H, W, 3]."""
        model, (left, top, right, bottom) = self._model, window
        input_size, device = model.config.prompt_encoder_config.image_size, model.device
        pixels = torch.tensor(image[top:bottom, left:right]).permute(2, 0, 1)[None]
        pixels = F.interpolate(pixels, (input_size, input_size), mode="bilinear", antialias=True)
        mean, std = torch.tensor([PIXEL_MEAN, PIXEL_STD])[..., None, None]
        with autocast_bf16(device, device.type == "cpu"):  # a GPU is fast enough in fp32
            embeddings = model.get_image_embeddings(((pixels - mean) / std).to(device))
        embeddings = [embedding.float() for embedding in embeddings]
        corners = torch.tensor(boxes).view(-1, 2, 2).cumsum(1) - torch.tensor([left, top])
        corners = corners * input_size / torch.tensor([right - left, bottom - top])
        logits = []
        for batch in corners.view(1, -1, 4).to(device).split(BOXES_PER_BATCH, dim=1):
            outputs = model(image_embeddings=embeddings, input_boxes=batch, multimask_output=False)
            logits += [*outputs.pred_masks[0, :, 0].cpu().numpy()]
        return logits


def group_boxes_by_window(boxes: Sequence[Box], size: Size) -> dict[Window, list[Box]]:
    """Return the boxes by the window of an image of `size` in which SAM segments them."""
    tiles = [tile.window for tile in iter_tiles(size, WINDOW_SIZE)]
    windows = np.array([(x.start, y.start, x.stop, y.stop) for y, x in tiles])
    boxes_by_window = defaultdict(list)
    for box in boxes:
        (left, top, width, height), window = box, (0, 0, size[1], size[0])
        is_small = max(width / size[1], height / size[0]) < MIN_BOX_SIZE / WINDOW_SIZE
        if is_small and max(size) > MIN_WINDOWED_SIZE:
            corners = np.array([left, top, left + width, top + height])
            margins = ((corners - windows) * [1, 1, -1, -1]).min(axis=1)
            if margins.max() >= 0:
                window = tuple(windows[margins.argmax()].tolist())
        boxes_by_window[window].append(box)
    return boxes_by_window


def encode_box_mask(logits: NDArray[np.float32], window: Window, box: Box, size: Size) -> RLEMask:
    """Return the part inside `box` of the mask whose `logits` [h, w] cover `window`."""
    left, top = math.floor(box[0]), math.floor(box[1])
    patch_size = math.ceil(box[0] + box[2]) - left, math.ceil(box[1] + box[3]) - top
    x_scale, y_scale = np.divide(logits.shape[::-1], np.subtract(window[2:], window[:2]))
    to_logits = [  # from the pixel centres of the patch to those of `logits`
        [x_scale, 0, (left - window[0] + 0.5) * x_scale - 0.5],
        [0, y_scale, (top - window[1] + 0.5) * y_scale - 0.5],
    ]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    patch = cv2.warpAffine(
        logits, np.array(to_logits), patch_size, flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    return encode_patch(patch > 0, top, left, size)
